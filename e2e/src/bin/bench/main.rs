//! Measures Outrigger beside its peers. Only the ratios of one run mean anything.

mod architectures;
mod etcd;
mod gateway;
mod runs;
mod watch;

use clap::{Parser, ValueEnum};

/// Measures Outrigger beside its peers, in alternating rounds on this machine.
#[derive(Parser)]
struct Options {
    /// Which benchmarks to run [default: all]
    names: Vec<Benchmark>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=20))]
    rounds: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// Runs a second from submit to recorded result, beside a bare PostgreSQL queue.
    Runs,
    /// Latency, requests a second and MB/s through the gateway, beside a pair of nginx proxies.
    Gateway,
    /// Latency and deliveries a second to watchers, beside etcd; and the memory for each cluster.
    Watch,
    /// Ticks a second of 1,500 embedded architectures on one agent. It has no peer.
    Architectures,
}

/// The rate of each round, for a peer and then for each way that Outrigger is measured.
struct Rates<const N: usize> {
    names: [&'static str; N],
    rounds: Vec<[f64; N]>,
}

impl<const N: usize> Rates<N> {
    fn new(names: [&'static str; N]) -> Self {
        Self { names, rounds: Vec::new() }
    }

    fn record(&mut self, rates: [f64; N]) {
        eprintln!("round {}: {rates:.0?}", self.rounds.len() + 1);
        self.rounds.push(rates);
    }

    fn print(&self, unit: &str) {
        let summary = |value: &dyn Fn(&[f64; N]) -> f64, digits: usize| {
            let mut values: Vec<_> = self.rounds.iter().map(value).collect();
            values.sort_by(f64::total_cmp);
            format!(
                "{:.digits$} ({:.digits$} to {:.digits$})",
                values[values.len() / 2],
                values[0],
                values[values.len() - 1]
            )
        };
        println!("\n| | {unit}: median (range) | Times the peer |\n|---|---|---|");
        for (index, name) in self.names.iter().enumerate() {
            let ratio = if index == 0 { String::new() } else { summary(&|round| round[index] / round[0], 2) };
            println!("| {name} | {} | {ratio} |", summary(&|round| round[index], 0));
        }
    }
}

/// The number that follows `label` in a program's report.
fn figure(report: &str, label: &str) -> anyhow::Result<f64> {
    let found = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    found.ok_or_else(|| anyhow::anyhow!("there is no {label:?} in:\n{report}"))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Options { names, rounds } = Options::parse();
    anyhow::ensure!(!cfg!(debug_assertions), "a debug build measures nothing useful; run scripts/bench");
    let wanted = |name| names.is_empty() || names.contains(&name);
    if wanted(Benchmark::Runs) {
        runs::measure(rounds).await?;
    }
    if wanted(Benchmark::Gateway) {
        gateway::measure(rounds).await?;
    }
    if wanted(Benchmark::Watch) {
        watch::measure(rounds).await?;
    }
    if wanted(Benchmark::Architectures) {
        architectures::measure(rounds).await?;
    }
    Ok(())
}
