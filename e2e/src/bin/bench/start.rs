//! From submit to start on an idle system, beside Nomad and Temporal.

use std::{
    process::Stdio,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use outrigger_client::{LogEvent, NewRun, kinds::RunSpec};
use outrigger_e2e::{Stack, in_time};
use outrigger_worker::Worker;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::mpsc,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    paced::{Arrivals, millis},
    report::{Report, percentile},
};

const RATE: u32 = 4;
const RUNS: u32 = 12;

/// A server and its client, in a network namespace that has only loopback.
pub struct Peer {
    process: Child,
    orders: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    pub fn start(stack: &Stack, name: &str) -> anyhow::Result<Self> {
        let python = std::env::var("WORKER_PYTHON").context("WORKER_PYTHON is not set; run scripts/bench")?;
        let as_root = (!nix::unistd::geteuid().is_root()).then_some("--map-root-user");
        let mut command = Command::new("unshare");
        command.args(as_root).args(["--net", "--", &python, concat!(env!("CARGO_MANIFEST_DIR"), "/start_peers.py")]);
        let mut process =
            command.args([name, &stack.scratch(name)]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (orders, answers) = process.stdin.take().zip(process.stdout.take()).context("pipes")?;
        Ok(Self { process, orders, answers: BufReader::new(answers).lines() })
    }

    /// In ms. `shape` is the rate of the runs or, for a chain, the number of its steps.
    pub async fn p50(&mut self, runs: u32, shape: u32) -> anyhow::Result<f64> {
        self.orders.write_all(format!("{runs} {shape}\n").as_bytes()).await?;
        let answer = in_time("a peer", self.answers.next_line()).await?.context("a peer failed")?;
        Ok(percentile(&serde_json::from_str::<Vec<f64>>(&answer)?, 50))
    }

    pub async fn stop(mut self) -> anyhow::Result<()> {
        drop(self.orders);
        ensure!(self.process.wait().await?.success(), "a peer did not stop cleanly");
        Ok(())
    }
}

/// A worker of one slot that tells when its handler begins.
pub struct Starts {
    handler: &'static str,
    pub times: mpsc::UnboundedReceiver<Instant>,
    _worker: AbortOnDropHandle<()>,
}

impl Starts {
    pub async fn of(stack: &Stack, handler: &'static str) -> anyhow::Result<Self> {
        let (began, times) = mpsc::unbounded_channel();
        let worker = Worker::join(stack.scratch(handler), &stack.join_token("local").await, handler).await?;
        let worker = worker.handler(handler, move |_| std::future::ready(Ok(began.send(Instant::now()).is_ok())));
        Ok(Self { handler, times, _worker: AbortOnDropHandle::new(tokio::spawn(worker.run(std::future::pending()))) })
    }

    /// In ms.
    pub async fn p50(&mut self, stack: &Stack, runs: u32, rate: u32) -> anyhow::Result<f64> {
        let run = NewRun::new(&RunSpec::handler(self.handler, serde_json::Value::Null));
        let (mut arrivals, mut latencies) = (Arrivals::a_second(rate), Vec::new());
        for _ in 0..runs {
            let due = arrivals.next().await;
            stack.client.submit(run.clone()).await?;
            latencies.push(millis(in_time("a start", self.times.recv()).await.context("the worker ended")? - due));
        }
        Ok(percentile(&latencies, 50))
    }
}

/// The command says itself when it ran.
async fn p50_of_commands(stack: &Stack) -> anyhow::Result<f64> {
    let (mut arrivals, mut runs, mut latencies) = (Arrivals::a_second(RATE), Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let due = arrivals.next().await;
        let due = SystemTime::UNIX_EPOCH.elapsed()? - due.elapsed();
        runs.push((due, stack.client.submit(NewRun::new(&RunSpec::command(["/bin/date", "+%s%N"]))).await?));
    }
    for (due, run) in runs {
        let events: Vec<_> = stack.client.logs(&run.name, true).try_collect().await?;
        let said = events.iter().find_map(|event| if let LogEvent::Stdout(data) = event { Some(data) } else { None });
        let began = str::from_utf8(said.context("a run printed nothing")?)?.trim().parse()?;
        latencies.push(millis(Duration::from_nanos(began) - due));
    }
    Ok(percentile(&latencies, 50))
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let stack = Stack::start().await;
    let (mut nomad, mut temporal) = (Peer::start(&stack, "nomad")?, Peer::start(&stack, "temporal")?);
    let mut starts = Starts::of(&stack, "begin").await?;
    // The first round warms each up.
    for round in 0..=rounds {
        let handlers = [temporal.p50(RUNS, RATE).await?, starts.p50(&stack, RUNS, RATE).await?];
        let commands = [nomad.p50(RUNS, RATE).await?, p50_of_commands(&stack).await?];
        if round > 0 {
            // The target is set by the better peer.
            report.of("Submit to start of a handler, p50", "ms").beside("Temporal", handlers).at_most(0.12);
            report.of("Submit to start of a command, p50", "ms").beside("Nomad", commands);
        }
    }
    nomad.stop().await.and(temporal.stop().await)
}
