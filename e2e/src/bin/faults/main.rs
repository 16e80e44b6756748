//! Runs all of Outrigger's work under faults, records what happens, and checks that against the invariants.
//! `docs/contributing/testing.md` gives the method.

mod applies;
mod campaign;
mod check;
mod fault;
mod history;
mod sandbox;
mod soak;
mod work;
mod world;

use std::{path::PathBuf, time::Duration};

use clap::{Parser, Subcommand};

/// Puts Outrigger through faults, in network namespaces of its own.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Options {
    #[command(subcommand)]
    trial: Trial,
    /// The first seed. A seed decides the faults and the work, but not how they interleave.
    #[arg(long, global = true, default_value_t = 1)]
    seed: u64,
    /// Runs a second. The other work follows it.
    #[arg(long, global = true, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rate: u32,
    /// The seconds within which all work must flow again after a fault.
    #[arg(long, global = true, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=120))]
    flow_within: u64,
    /// The directory of one seed, which this process is to run inside its sandbox.
    #[arg(long, global = true, hide = true)]
    inside: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Trial {
    /// One fault after another, in a new installation for each seed.
    Campaign(campaign::Campaign),
    /// Steady work with a short retention, to see whether anything grows without end.
    Soak(soak::Soak),
    /// A fault in each apply of an OpenTofu architecture.
    Applies(applies::Applies),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Options { trial, seed, rate, flow_within, inside } = Options::parse();
    let pace = work::Pace { seed, rate, flow_within: Duration::from_secs(flow_within) };
    match (trial, inside) {
        (Trial::Campaign(campaign), None) => campaign.run(seed).await,
        (Trial::Campaign(campaign), Some(dir)) => campaign.run_one(&dir, pace).await,
        (Trial::Applies(applies), Some(dir)) => applies.run(&dir, pace).await,
        (Trial::Soak(_) | Trial::Applies(_), None) => sandbox::run(seed).await.map(drop),
        (Trial::Soak(soak), Some(dir)) => soak.run(&dir, pace).await,
    }
}
