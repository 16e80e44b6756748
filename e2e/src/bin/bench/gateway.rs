//! The gateway and its tunnel, beside two nginx proxies with TLS 1.3 between them.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use axum::{Router, body::Body, routing::put};
use futures::TryStreamExt;
use http::{Request, Uri};
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{Origin, Process, Stack, figure, send, until};
use serde_json::json;

use crate::{
    distance::Relay,
    free_port, nginx,
    paced::{Arrivals, millis},
    report::{Report, percentile},
};

const PEER: &str = "the nginx pair";
const BODY: [u8; 100] = [b'x'; 100];
const LARGE: u64 = 1 << 30;

const SECONDS: u32 = 4;

/// Two ways to the same origins: side 0 is the pair, and side 1 is Outrigger.
struct Paths<'a> {
    stack: &'a Stack,
    outer: u16,
    authorization: String,
    _servers: (Origin, [Process; 2], [Process; 2]),
}

async fn count(body: Body) -> String {
    let bytes = body.into_data_stream().try_fold(0, async |sum, data| Ok(sum + data.len())).await;
    format!("size: {}\n", bytes.unwrap_or_default())
}

impl<'a> Paths<'a> {
    async fn start(stack: &'a Stack, between: u16, inner: u16) -> anyhow::Result<Self> {
        let (small, large, outer) = (free_port()?, free_port()?, free_port()?);
        stack.write("small", BODY);
        fs::File::create(stack.scratch("large"))?.set_len(LARGE)?;
        let sink = Origin::serve(Router::new().route("/sink", put(count))).await;
        // An origin for each, so that a download does not hold up small requests there.
        let routes = [("small", small), ("large", large), ("sink", sink.url.parse::<Uri>()?.port_u16().unwrap_or(80))];
        let origin = |port, sendfile| nginx::origin(stack, &format!("127.0.0.1:{port}"), sendfile);
        let origins = [origin(small, "off")?, origin(large, "on")?].map(|mut nginx| Process::start(&mut nginx));
        let _servers = (sink, origins, nginx::pair(stack, [outer, between, inner], &routes)?);
        let provider =
            |(name, port)| Resource::new(Kind::Provider, name, json!({"url": format!("http://127.0.0.1:{port}")}));
        stack.client.apply(&routes.map(provider)).await?;

        let paths = Self { stack, outer, authorization: format!("Bearer {}", stack.fact("/gatewayToken")), _servers };
        for side in 0..2 {
            let request = || Request::get(paths.url(side, "small")).header("authorization", &paths.authorization);
            until("it serves the file", async || send(request(), "").await.is_ok_and(|it| it.body == BODY[..])).await;
        }
        Ok(paths)
    }

    fn url(&self, side: usize, name: &str) -> String {
        match side {
            0 => format!("http://127.0.0.1:{}/{name}", self.outer),
            _ => format!("{}/p/{name}/{name}", self.stack.fact("/gateway")),
        }
    }

    /// In ms, of small requests at a rate on each of some connections.
    fn latencies(&self, side: usize, connections: u32, rate: u32) -> anyhow::Result<Vec<f64>> {
        let (url, authorization): (Uri, _) = (self.url(side, "small").parse()?, &self.authorization);
        thread::scope(|scope| {
            let start = |_| {
                thread::sleep(Duration::from_secs(1) / rate / connections);
                scope.spawn(|| paced_requests(&url, authorization, rate))
            };
            let threads: Vec<_> = (0..connections).map(start).collect();
            let results = threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a caller panicked"))?);
            Ok(results.collect::<anyhow::Result<Vec<_>>>()?.concat())
        })
    }

    async fn requests(&self, side: usize) -> anyhow::Result<f64> {
        let script = self.stack.write("token.lua", format!("wrk.headers['Authorization'] = '{}'", self.authorization));
        let arguments = ["-t1", "-c64", &format!("-d{SECONDS}s"), "-s", &script, &self.url(side, "small")];
        let report = Process::start(Command::new("wrk").args(arguments)).finish().await.ok();
        ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "some requests failed:\n{report}");
        figure(&report, "Requests/sec:")
    }

    fn curl(&self, write_out: &str, arguments: &[&str]) -> Process {
        let token = format!("@{}", self.stack.path("gateway.header").display());
        let common = ["-fsS", "--fail-early", "--noproxy", "*", "-H", &token, "-H", "Expect:", "-w", write_out];
        Process::start(Command::new("curl").args(common).args(arguments))
    }

    fn downloads(&self, side: usize, times: usize) -> Process {
        let one = ["-o", "/dev/null", &self.url(side, "large")];
        self.curl("size: %{size_download} speed: %{speed_download}\n", &one.repeat(times))
    }

    fn upload(&self, side: usize) -> Process {
        self.curl("speed: %{speed_upload}\n", &["-T", &self.stack.scratch("large"), &self.url(side, "sink")])
    }

    fn p99_in_a_download(&self, side: usize) -> anyhow::Result<f64> {
        let mut download = self.downloads(side, 100);
        let latencies = self.latencies(side, 16, 16)?;
        ensure!(download.ended().is_none(), "the download ended early: {}", download.stderr());
        let written = figure(&fs::read_to_string(format!("/proc/{}/io", download.pid()))?, "wchar:")?;
        ensure!(written > LARGE as f64 / 4.0, "the download stalled after {written} bytes");
        Ok(percentile(&latencies, 99))
    }
}

fn paced_requests(url: &Uri, authorization: &str, rate: u32) -> anyhow::Result<Vec<f64>> {
    let host = url.authority().map_or("", |host| host.as_str());
    let request = format!("GET {} HTTP/1.1\r\nhost: {host}\r\nauthorization: {authorization}\r\n\r\n", url.path());
    let (mut connection, mut reply, mut arrivals) = (TcpStream::connect(host)?, [0; 4096], Arrivals::a_second(rate));
    connection.set_nodelay(true)?;
    connection.set_read_timeout(Some(outrigger_e2e::PATIENCE))?;
    let one = |_| {
        let (due, mut length) = (arrivals.next_blocking(), 0);
        connection.write_all(request.as_bytes())?;
        while !reply[..length].ends_with(&BODY) {
            let more = connection.read(&mut reply[length..])?;
            length += more;
            ensure!(more > 0 && reply.starts_with(b"HTTP/1.1 200"), "a request failed");
        }
        Ok(millis(due.elapsed()))
    };
    (0..rate * SECONDS).map(one).collect()
}

async fn megabytes(mut curl: Process) -> anyhow::Result<f64> {
    let report = curl.finish().await.ok();
    ensure!(figure(&report, "size:")? == LARGE as f64, "the transfer was cut short: {report}");
    Ok(figure(&report, "speed:")? / 1e6)
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (stack, inner) = (Stack::start().await, free_port()?);
    let paths = Paths::start(&stack, inner, inner).await?;
    for _ in 0..rounds {
        let requests = [paths.requests(0).await?, paths.requests(1).await?];
        report.of("Tunnel, requests at 64 connections", "a second").beside(PEER, requests).at_least(1.4);
        let down = [megabytes(paths.downloads(0, 1)).await?, megabytes(paths.downloads(1, 1)).await?];
        report.of("Tunnel, a download", "MB/s").beside(PEER, down).at_least(1.25);
        let up = [megabytes(paths.upload(0)).await?, megabytes(paths.upload(1)).await?];
        report.of("Tunnel, an upload", "MB/s").beside(PEER, up).at_least(1.25);
        let p50 = [percentile(&paths.latencies(0, 1, 500)?, 50), percentile(&paths.latencies(1, 1, 500)?, 50)];
        report.of("Tunnel, p50 at one connection", "ms").beside(PEER, p50).at_most(1.1);
        let p99 = [paths.p99_in_a_download(0)?, paths.p99_in_a_download(1)?];
        report.of("Tunnel, p99 during a download", "ms").beside(PEER, p99).at_most(0.5);
    }
    Ok(())
}

pub async fn at_a_distance(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (to_inner, to_edge, inner) = (Relay::start()?, Relay::start()?, free_port()?);
    let advertised = format!("127.0.0.1:{}", to_edge.port);
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__ADVERTISE__NODE_EDGE", &advertised)]).await;
    to_edge.target.get_or_init(|| stack.fact("/processes/node-edge/grpc"));
    to_inner.target.get_or_init(|| format!("127.0.0.1:{inner}"));
    let _agent = stack.agent("far", &[]).await;
    let paths = Paths::start(&stack, to_inner.port, inner).await?;
    for _ in 0..rounds {
        let down = [megabytes(paths.downloads(0, 1)).await?, megabytes(paths.downloads(1, 1)).await?];
        report.of("Tunnel, a download over 50 ms", "MB/s").beside(PEER, down);
    }
    Ok(())
}
