//! Requests a second through the gateway and its tunnel, beside two nginx proxies with TLS 1.3 between them.

use std::{fs, net::TcpListener, process::Command};

use anyhow::ensure;
use http::Request;
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{Process, Stack, send, until};
use serde_json::json;

use crate::{Rates, figure};

const BODY: [u8; 100] = [b'x'; 100];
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

fn proxy(listen: &str, upstream: u16, scheme: &str) -> String {
    format!(
        "upstream next {{ server 127.0.0.1:{upstream}; keepalive 128; keepalive_requests 10000000; }}
         server {{ listen 127.0.0.1:{listen}; location / {{ proxy_pass {scheme}://next; proxy_ssl_protocols TLSv1.3; {PROXY} }} }}"
    )
}

pub async fn measure(rounds: u32) -> anyhow::Result<()> {
    let stack = Stack::start().await;
    let [origin, inner, outer] = [(); 3]
        .map(|()| TcpListener::bind("127.0.0.1:0"))
        .map(|listener| listener.and_then(|listener| listener.local_addr()));
    let [origin, inner, outer] = [origin?.port(), inner?.port(), outer?.port()];
    stack.write("small", BODY);
    let pem = stack.path("node-edge/tls.pem").display().to_string();
    let tls = format!(
        "ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256; ssl_certificate {pem}; ssl_certificate_key {pem};"
    );
    let _servers = [
        nginx(
            &stack,
            "origin",
            &format!("open_file_cache max=10; server {{ listen 127.0.0.1:{origin}; root {}; }}", stack.scratch("")),
        )?,
        nginx(&stack, "inner", &(tls + &proxy(&format!("{inner} ssl"), origin, "http")))?,
        nginx(&stack, "outer", &proxy(&outer.to_string(), inner, "https"))?,
    ];
    stack
        .client
        .apply(&[Resource::new(Kind::Provider, "web", json!({"url": format!("http://127.0.0.1:{origin}")}))])
        .await?;

    let authorization = format!("Bearer {}", stack.fact("/gatewayToken"));
    let script = stack.write("token.lua", format!("wrk.headers['Authorization'] = '{authorization}'"));
    let urls = [format!("http://127.0.0.1:{outer}/small"), stack.fact("/gateway") + "/p/web/small"];
    for url in &urls {
        until("it serves the file", async || {
            send(Request::get(url).header("authorization", &authorization), "")
                .await
                .is_ok_and(|reply| reply.body == BODY[..])
        })
        .await;
    }
    let wrk = async |url: &str| {
        let report =
            Process::start(Command::new("wrk").args(["-t1", "-c64", "-d4s", "-s", &script, url])).finish().await.ok();
        ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "some requests failed:\n{report}");
        figure(&report, "Requests/sec:")
    };
    let mut rates = Rates::new(["The nginx pair", "Outrigger"]);
    for _ in 0..rounds {
        rates.record([wrk(&urls[0]).await?, wrk(&urls[1]).await?]);
    }
    rates.print("Requests a second");
    Ok(())
}
