//! The gateway and its tunnel, beside two nginx proxies with TLS 1.3 between them.

use std::{fs, net::TcpListener, process::Command};

use anyhow::ensure;
use http::Request;
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{Process, Stack, send, until};
use serde_json::json;

use crate::{Rates, figure};

const BODY: [u8; 100] = [b'x'; 100];
const LARGE: u64 = 1 << 30;
const PERCENTILES: &str =
    "done = function(_, latency) print('p50: ' .. latency:percentile(50) .. ' p99: ' .. latency:percentile(99)) end";
const PROXY: &str = "proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;";

/// One nginx with one worker.
fn nginx(stack: &Stack, name: &str, http: &str) -> anyhow::Result<Process> {
    let dir = stack.scratch(name);
    fs::create_dir(&dir)?;
    let user = if nix::unistd::geteuid().is_root() { "user root;" } else { "" };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {dir}/{kind};"))
        .concat();
    let config = format!(
        "{user} daemon off; worker_processes 1; pid {dir}/pid; events {{ worker_connections 1024; }}
         http {{ access_log off; keepalive_requests 10000000; {temporary} {http} }}"
    );
    Ok(Process::start(Command::new("nginx").args([
        "-e",
        "stderr",
        "-c",
        &stack.write(&format!("{name}.conf"), config),
    ])))
}

/// What is under `/bulk/` may go to another port than the rest.
fn proxy(listen: &str, [small, bulk]: [u16; 2], scheme: &str) -> String {
    let upstream = |name, port| {
        format!("upstream {name} {{ server 127.0.0.1:{port}; keepalive 128; keepalive_requests 10000000; }}")
    };
    let location = |path, name| {
        format!("location {path} {{ proxy_pass {scheme}://{name}; proxy_ssl_protocols TLSv1.3; {PROXY} }}")
    };
    let (upstreams, locations) =
        (upstream("small", small) + &upstream("bulk", bulk), location("/", "small") + &location("/bulk/", "bulk"));
    format!("{upstreams} server {{ listen 127.0.0.1:{listen}; {locations} }}")
}

pub async fn measure(rounds: u32) -> anyhow::Result<()> {
    let stack = Stack::start().await;
    let [origin, bulk, inner, outer] = [(); 4]
        .map(|()| TcpListener::bind("127.0.0.1:0"))
        .map(|listener| listener.and_then(|listener| listener.local_addr()));
    let [origin, bulk, inner, outer] = [origin?.port(), bulk?.port(), inner?.port(), outer?.port()];
    stack.write("small", BODY);
    fs::create_dir(stack.scratch("bulk"))?;
    fs::File::create(stack.scratch("bulk/large"))?.set_len(LARGE)?;
    let files = |port| {
        format!(
            "sendfile on; open_file_cache max=10; server {{ listen 127.0.0.1:{port}; root {}; }}",
            stack.scratch("")
        )
    };
    let pem = stack.path("node-edge/tls.pem").display().to_string();
    let tls = format!(
        "ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256; ssl_certificate {pem}; ssl_certificate_key {pem};"
    );
    let _servers = [
        // Two origins, so that a download does not hold up small requests there.
        nginx(&stack, "small-origin", &files(origin).replace("sendfile on;", ""))?,
        nginx(&stack, "bulk-origin", &files(bulk))?,
        nginx(&stack, "inner", &(tls + &proxy(&format!("{inner} ssl"), [origin, bulk], "http")))?,
        nginx(&stack, "outer", &proxy(&outer.to_string(), [inner; 2], "https"))?,
    ];
    let provider =
        |(name, port)| Resource::new(Kind::Provider, name, json!({"url": format!("http://127.0.0.1:{port}")}));
    stack.client.apply(&[("web", origin), ("bulk", bulk)].map(provider)).await?;

    let authorization = format!("Bearer {}", stack.fact("/gatewayToken"));
    let script = stack.write("token.lua", format!("wrk.headers['Authorization'] = '{authorization}'\n{PERCENTILES}"));
    let large = [format!("http://127.0.0.1:{outer}/bulk/large"), stack.fact("/gateway") + "/p/bulk/bulk/large"];
    let urls = [format!("http://127.0.0.1:{outer}/small"), stack.fact("/gateway") + "/p/web/small"];
    for url in &urls {
        until("it serves the file", async || {
            send(Request::get(url).header("authorization", &authorization), "")
                .await
                .is_ok_and(|reply| reply.body == BODY[..])
        })
        .await;
    }
    let wrk = async |side: usize, connections: &str, label: &str| {
        let report = Process::start(Command::new("wrk").args(["-t1", connections, "-d4s", "-s", &script, &urls[side]]))
            .finish()
            .await
            .ok();
        ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "some requests failed:\n{report}");
        figure(&report, label)
    };
    let download = |side: usize, times: usize| {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "-w", "size: %{size_download} speed: %{speed_download}\n", "-H"]);
        curl.arg(format!("@{}", stack.path("gateway.header").display()));
        Process::start(curl.args(["-o", "/dev/null", &large[side]].repeat(times)))
    };
    let megabytes = async |side| {
        let report = download(side, 1).finish().await.ok();
        ensure!(figure(&report, "size:")? == LARGE as f64, "the download was cut short: {report}");
        Ok(figure(&report, "speed:")? / 1e6)
    };
    let beside_a_download = async |side| {
        let mut download = download(side, 100);
        let p99 = wrk(side, "-c1", "p99:").await;
        ensure!(download.ended().is_none(), "the download ended early: {}", download.stderr());
        p99
    };
    let [mut latency, mut requests, mut speed, mut tail] =
        [(); 4].map(|()| Rates::new(["The nginx pair", "Outrigger"]));
    for _ in 0..rounds {
        latency.record([wrk(0, "-c1", "p50:").await?, wrk(1, "-c1", "p50:").await?]);
        requests.record([wrk(0, "-c64", "Requests/sec:").await?, wrk(1, "-c64", "Requests/sec:").await?]);
        speed.record([megabytes(0).await?, megabytes(1).await?]);
        tail.record([beside_a_download(0).await?, beside_a_download(1).await?]);
    }
    latency.print("p50 at one connection, in µs");
    requests.print("Requests a second at 64 connections");
    speed.print("MB/s of one download");
    tail.print("p99 at one connection during a download, in µs");
    Ok(())
}
