//! Measures Outrigger beside its peers. Only the ratios of one run mean anything.

mod architectures;
mod chart;
mod chat;
mod console;
mod conversations;
mod dead_rows;
mod distance;
mod etcd;
mod fleet;
mod footprint;
mod gateway;
mod growth;
mod history;
mod lossy;
mod machines;
mod nginx;
mod overload;
mod paced;
mod prefixes;
mod report;
mod runs;
mod simulated;
mod spawn;
mod ssh;
mod start;
mod watch;
mod workflows;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use crate::report::Report;

/// Measures Outrigger beside its peers, in alternating rounds on this machine.
#[derive(Parser)]
struct Options {
    /// Which benchmarks to run [default: all]
    names: Vec<Benchmark>,
    /// How many turns peer and product take. `machines` and `dead-rows` run once.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=20))]
    rounds: u32,
    /// How many machines `machines` simulates.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(2..=10_000))]
    machines: u32,
    /// How long `dead-rows` keeps its transaction open.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=60))]
    minutes: u32,
    /// Where each benchmark's JSON goes, and a chart of all that are there.
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    #[arg(long, hide = true)]
    simulate: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Latency and deliveries a second to watchers, beside etcd; and the memory for each cluster.
    Watch,
    /// A page of the fleet's Deployments with 1,000 clusters, beside 100.
    Fleet,
    /// Runs a second from submit to recorded result, beside a bare PostgreSQL queue.
    Runs,
    /// The same, where a commit takes 2 ms.
    SlowCommits,
    /// Runs a second of /bin/true under the supervisor, beside bare spawns.
    Spawn,
    /// From submit to start on an idle system, beside Nomad and Temporal.
    Start,
    /// From one step to the next, beside Temporal; and each step of a fan-out to 10,000, beside one to 1,000.
    Workflows,
    /// Latency, requests a second and MB/s through the gateway, beside a pair of nginx proxies.
    Gateway,
    /// A download with 50 ms of round trip between node and edge, beside the same pair.
    Distance,
    /// Downloads and small requests on a link of 100 Mbit/s, 50 ms and 1% loss, beside rathole.
    Lossy,
    /// The latency that the gateway adds to a chat request, beside LiteLLM.
    Chat,
    /// The share of prompts that four simulated origins have cached, beside sglang-router and "fewest in flight".
    Prefixes,
    /// The time to a first token on two llama-servers, beside "fewest in flight".
    FirstToken,
    /// The time to a first prompt and the MB/s of cp, beside OpenSSH through `ssh -R`.
    Ssh,
    /// The agent's size, and the memory and CPU of idle processes.
    Footprint,
    /// Memory, reconnecting and one rollout, with 10,000 simulated machines.
    Machines,
    /// Placing, listing and starting with ten times the history, queue and schedules.
    Growth,
    /// Searching a million runs and their audit entries.
    History,
    /// Runs at half the best rate while another transaction stays open.
    DeadRows,
    /// Runs and requests that are served, and refused, at ten times the best rate.
    Overload,
    /// Ticks a second of 1,500 embedded architectures on one agent.
    Architectures,
    /// The runs page with 100,000 runs and the log view with 50 MB, in Chromium.
    Console,
}

/// A port that was free just now.
fn free_port() -> std::io::Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Options { mut names, rounds, machines, minutes, out, simulate } = Options::parse();
    if let Some(plan) = simulate {
        return simulated::run(&plan).await;
    }
    if cfg!(debug_assertions) {
        eprintln!("warning: a debug build measures nothing useful; run scripts/bench");
    }
    if names.is_empty() {
        names = Benchmark::value_variants().into();
    }
    for name in names {
        let alone = ["lossy".into(), format!("--rounds={rounds}"), format!("--out={}", out.display())];
        if let (Benchmark::Lossy, Some(mut inside)) = (name, outrigger_e2e::in_own_network(alone)) {
            anyhow::ensure!(inside.status()?.success(), "lossy failed");
            continue;
        }
        let report = &mut Report::default();
        match name {
            Benchmark::Watch => watch::measure(report, rounds).await,
            Benchmark::Fleet => fleet::measure(report, rounds).await,
            Benchmark::Runs => runs::measure(report, rounds).await,
            Benchmark::SlowCommits => runs::with_slow_commits(report, rounds).await,
            Benchmark::Spawn => spawn::measure(report, rounds).await,
            Benchmark::Start => start::measure(report, rounds).await,
            Benchmark::Workflows => workflows::measure(report, rounds).await,
            Benchmark::Gateway => gateway::measure(report, rounds).await,
            Benchmark::Distance => gateway::at_a_distance(report, rounds).await,
            Benchmark::Lossy => lossy::measure(report, rounds).await,
            Benchmark::Chat => chat::measure(report, rounds).await,
            Benchmark::Prefixes => prefixes::simulated(report, rounds).await,
            Benchmark::FirstToken => prefixes::with_llama(report, rounds).await,
            Benchmark::Ssh => ssh::measure(report, rounds).await,
            Benchmark::Footprint => footprint::measure(report, rounds).await,
            Benchmark::Machines => machines::measure(report, machines as usize).await,
            Benchmark::Growth => growth::measure(report, rounds).await,
            Benchmark::History => history::measure(report, rounds).await,
            Benchmark::DeadRows => dead_rows::measure(report, minutes).await,
            Benchmark::Overload => overload::measure(report, rounds).await,
            Benchmark::Architectures => architectures::measure(report, rounds).await,
            Benchmark::Console => console::measure(report, rounds).await,
        }?;
        println!("\n{report}");
        report.save(&out, name.to_possible_value().unwrap_or_default().get_name())?;
    }
    let chart = out.join("chart.svg");
    std::fs::write(&chart, chart::draw(&Report::all_in(&out)?))?;
    println!("The figures are in {}, and their chart is {}.", out.display(), chart.display());
    Ok(())
}
