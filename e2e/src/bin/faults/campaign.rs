//! Seed after seed of faults, and the sum of what they showed.

use std::{collections::BTreeMap, fs, path::Path};

use clap::Args;
use futures::future::try_join_all;
use outrigger_e2e::in_time;
use rand::{RngExt, seq::SliceRandom};
use serde::{Deserialize, Serialize};

use crate::{
    check,
    fault::Fault,
    sandbox,
    work::{Pace, Work},
    world::World,
};

const TALLY: &str = "tally.json";

#[derive(Args)]
pub struct Campaign {
    /// How many seeds.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=1000))]
    seeds: u64,
    /// For each seed. Every kind comes once before any comes again.
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u32).range(1..=1000))]
    faults: u32,
    /// The fewest runs for each seed.
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    runs: u32,
    /// Only faults of these kinds, such as Promote.
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    only: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Tally {
    /// By kind of fault, the seconds until all work flowed again.
    recoveries: BTreeMap<String, Vec<f64>>,
    counts: BTreeMap<String, usize>,
}

impl Campaign {
    pub async fn run(&self, first: u64) -> anyhow::Result<()> {
        let mut sum = Tally::default();
        for seed in first..first + self.seeds {
            let Tally { recoveries, counts } =
                serde_json::from_slice(&fs::read(sandbox::run(seed).await?.path().join(TALLY))?)?;
            recoveries.into_iter().for_each(|(kind, times)| sum.recoveries.entry(kind).or_default().extend(times));
            counts.into_iter().for_each(|(what, count)| *sum.counts.entry(what).or_default() += count);
        }
        println!("\n| Fault | Times | Work flows after, median, s | At worst, s |\n|---|---|---|---|");
        for (kind, times) in &mut sum.recoveries {
            times.sort_by(f64::total_cmp);
            println!("| {kind} | {} | {:.1} | {:.1} |", times.len(), times[times.len() / 2], times[times.len() - 1]);
        }
        println!("\n| Checked | Count |\n|---|---|");
        sum.counts.iter().for_each(|(what, count)| println!("| {what} | {count} |"));
        let faults: usize = sum.recoveries.values().map(Vec::len).sum();
        println!("\nEvery invariant held through {faults} faults, over {} seeds.", self.seeds);
        Ok(())
    }

    pub async fn run_one(&self, dir: &Path, pace: Pace) -> anyhow::Result<()> {
        let (work, mut tally) = (Work::start(World::start(dir, &[]).await?, pace).await?, Tally::default());
        let (mut dice, mut deck, mut left) = (pace.dice("faults"), Vec::new(), self.faults as usize);
        let faults = async {
            while left > 0 {
                if deck.is_empty() {
                    deck = Fault::deck(&mut dice);
                    deck.retain(|fault| self.only.is_empty() || self.only.contains(&fault.kind()));
                    deck.shuffle(&mut dice);
                }
                let first = deck.pop().ok_or_else(|| anyhow::anyhow!("--only names no kind of fault"))?;
                let second = deck.pop_if(|second| left > 1 && first.goes_with(*second) && dice.random_bool(0.4));
                let faults: Vec<_> =
                    [first].into_iter().chain(second).map(|fault| (fault, Fault::duration(&mut dice))).collect();
                println!("seed {} at {:.3}: {faults:?}", pace.seed, jiff::Timestamp::now());
                in_time("a fault", try_join_all(faults.iter().map(|(fault, lasts)| fault.strike(&work, *lasts))))
                    .await?;
                let took = work.flows_again().await?.as_secs_f64();
                faults.iter().for_each(|(fault, _)| tally.recoveries.entry(fault.kind()).or_default().push(took));
                left -= faults.len();
            }
            work.has_submitted(self.runs as usize).await;
            Ok(())
        };
        let history = work.during(faults).await?;
        check::all(&history)?;
        tally.counts = history.counts();
        let full = work.world.sites.iter().map(|site| site.agent.borrow().lines_with("cannot spool"));
        tally.counts.insert("Times that a spool met a full disk".into(), full.flatten().map(|lines| lines.len()).sum());
        tally.counts.insert("Planted faults that their checker caught".into(), check::planted::all(&history)?);
        Ok(fs::write(dir.join(TALLY), serde_json::to_vec(&tally)?)?)
    }
}
