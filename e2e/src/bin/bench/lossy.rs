//! The tunnel on a link that loses packets, beside rathole.

use std::{fs, process::Command};

use anyhow::ensure;
use futures::future::join_all;
use http::Request;
use nix::sys::signal::Signal;
use outrigger_client::{Kind, Resource};
use outrigger_e2e::{LossyLink, Process, Stack, figure, send, until};
use serde_json::json;

use crate::{free_port, nginx, report::Report};

const PEER: &str = "rathole";
const SMALL: [u8; 2048] = [b'x'; 2048];
const SECONDS: u32 = 8;
/// curl's code for the end of its time.
const TIMED_OUT: i32 = 28;
const ORIGIN_PORT: u16 = 8080;

/// Two ways to one origin: side 0 is rathole, and side 1 is Outrigger.
struct Paths {
    stack: Stack,
    link: LossyLink,
    outer: u16,
    authorization: String,
    agent: Option<Process>,
    _servers: [Process; 3],
}

/// Its server and its client, with the Noise transport so that it encrypts too.
fn rathole(stack: &Stack, link: &LossyLink, outer: u16) -> anyhow::Result<[Process; 2]> {
    let command = |side: &str, addresses: [String; 2]| {
        let [own, service] = addresses;
        let config = format!(
            "[{side}]\n{own}\ndefault_token = 'bench'\n[{side}.transport]\ntype = 'noise'\n\
             [{side}.transport.noise]\npattern = 'Noise_XX_25519_ChaChaPoly_BLAKE2s'\n\
             [{side}.services.origin]\nnodelay = true\n{service}\n"
        );
        let mut command = Command::new("rathole");
        command.arg(stack.write(&format!("rathole-{side}.toml"), config));
        command
    };
    let (between, origin) = (free_port()?, format!("{}:{ORIGIN_PORT}", LossyLink::FAR_LOOPBACK));
    let server = [between, outer].map(|port| format!("bind_addr = '127.0.0.1:{port}'"));
    let client = [format!("remote_addr = '127.0.0.1:{between}'"), format!("local_addr = '{origin}'")];
    Ok([command("server", server), link.far(&command("client", client))].map(|mut it| Process::start(&mut it)))
}

impl Paths {
    async fn start() -> anyhow::Result<Self> {
        let (link, stack, outer) =
            (LossyLink::start().await, Stack::start_with(&["--no-agent"], &[]).await, free_port()?);
        stack.write("small", SMALL);
        fs::File::create(stack.scratch("large"))?.set_len(1 << 30)?;
        let address = format!("{}:{ORIGIN_PORT}", LossyLink::FAR_LOOPBACK);
        // With sendfile, a head and its body leave apart, and rathole holds the second back for 40 ms.
        let origin = Process::start(&mut link.far(&nginx::origin(&stack, &address, "off")?));
        let [server, client] = rathole(&stack, &link, outer)?;
        let spec = json!({"url": format!("http://{address}"), "placement": {"machine": "far"}});
        stack.client.apply(&[Resource::new(Kind::Provider, "origin", spec)]).await?;
        stack.write("far.token", stack.join_token("far").await);
        let authorization = format!("Bearer {}", stack.fact("/gatewayToken"));
        Ok(Self { stack, link, outer, authorization, agent: None, _servers: [origin, server, client] })
    }

    fn url(&self, side: usize, name: &str) -> String {
        match side {
            0 => format!("http://127.0.0.1:{}/{name}", self.outer),
            _ => format!("{}/p/origin/{name}", self.stack.fact("/gateway")),
        }
    }

    /// With a new agent, so that no work finds the tunnels that an earlier one has asked for.
    async fn afresh(&mut self) {
        if let Some(mut agent) = self.agent.take() {
            agent.stop(Signal::SIGTERM).await;
        }
        let [dir, token] = ["far", "far.token"].map(|name| self.stack.scratch(name));
        let command = self.stack.command(&["agent", "--dir", &dir, "--name", "far", "--join-file", &token]);
        self.agent.insert(Process::start(&mut self.link.far(&command))).printed("the node is connected").await;
        for side in 0..2 {
            let request = || Request::get(self.url(side, "small")).header("authorization", &self.authorization);
            until("it serves the file", async || send(request(), "").await.is_ok_and(|it| it.body == SMALL[..])).await;
        }
    }

    /// In MB/s, of all together.
    async fn downloads(&self, side: usize, count: usize) -> anyhow::Result<f64> {
        let token = format!("@{}", self.stack.path("gateway.header").display());
        let one = async |_| {
            let mut curl = Command::new("curl");
            curl.args(["-fs", "--noproxy", "*", "-H", &token, "-o", "/dev/null", "-w", "size: %{size_download}"]);
            let ended =
                Process::start(curl.args(["-m", &SECONDS.to_string(), &self.url(side, "large")])).finish().await;
            ensure!(ended.code == Some(TIMED_OUT), "a download failed with curl's code {:?}", ended.code);
            figure(str::from_utf8(&ended.stdout)?, "size:")
        };
        let bytes = join_all((0..count).map(one)).await.into_iter().sum::<anyhow::Result<f64>>()?;
        Ok(bytes / 1e6 / f64::from(SECONDS))
    }

    /// How many a second, and their p50 in ms.
    async fn requests(&self, side: usize) -> anyhow::Result<[f64; 2]> {
        let script = format!(
            "wrk.headers['Authorization'] = '{}'
             function done(_, latency) print('median: ' .. latency:percentile(50) / 1000) end",
            self.authorization
        );
        let mut wrk = Command::new("wrk");
        wrk.args([
            "-t1",
            "-c32",
            "--timeout",
            "30s",
            &format!("-d{SECONDS}s"),
            "-s",
            &self.stack.write("load.lua", script),
        ]);
        let report = Process::start(wrk.arg(self.url(side, "small"))).finish().await.ok();
        ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "some requests failed:\n{report}");
        Ok([figure(&report, "Requests/sec:")?, figure(&report, "median:")?])
    }
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let mut paths = Paths::start().await?;
    for _ in 0..rounds {
        paths.afresh().await;
        let theirs = [paths.downloads(0, 1).await?, paths.downloads(0, 8).await?];
        let [their_rate, their_p50] = paths.requests(0).await?;
        for (has_bbr, how) in [(true, ""), (false, " without BBR")] {
            paths.link.allow_bbr(has_bbr).await;
            paths.afresh().await;
            let one = [theirs[0], paths.downloads(1, 1).await?];
            let figure = report.of(format!("Lossy link{how}, one download"), "MB/s").beside(PEER, one);
            has_bbr.then(|| figure.at_least(10.0));
            paths.afresh().await;
            let (eight, target) = ([theirs[1], paths.downloads(1, 8).await?], if has_bbr { 2.0 } else { 1.0 });
            report.of(format!("Lossy link{how}, eight downloads"), "MB/s").beside(PEER, eight).at_least(target);
            paths.afresh().await;
            let [rate, p50] = paths.requests(1).await?;
            report
                .of(format!("Lossy link{how}, small requests"), "a second")
                .beside(PEER, [their_rate, rate])
                .at_least(1.0);
            report.of(format!("Lossy link{how}, their p50"), "ms").beside(PEER, [their_p50, p50]).at_most(1.2);
        }
    }
    Ok(())
}
