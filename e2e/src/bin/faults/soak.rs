//! Steady work, with faults that kill none of Outrigger's processes, and samples of all that might grow.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    slice,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::Args;
use outrigger_e2e::{SERVICES, figure};
use rand::seq::IndexedRandom;

use crate::{
    check,
    fault::Fault,
    work::{Pace, Work},
    world::{Link, WATCH, World, daemon::Daemon, postgres::Server},
};

/// With these, all that is bounded reaches its bound in the first third.
const SETTINGS: [(&str, &str); 3] =
    [("CONTROL__RETENTION__RUNS", "1m"), ("CONTROL__RETENTION__FEED", "1m"), ("WATCH__LIMITS__BUFFER_BYTES", "262144")];
const SAMPLES_A_FAULT: u32 = 3;
const BETWEEN_SAMPLES: Duration = Duration::from_secs(8);
/// Nothing prunes these.
const GROWING: [&str; 2] = ["audit", "receipts"];

#[derive(Args)]
pub struct Soak {
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(2..=1440))]
    minutes: u64,
}

struct Series {
    samples: Vec<f64>,
    /// So much growth is noise, however small the figure.
    slack: f64,
}

impl Series {
    /// The median of each third.
    fn thirds(&self) -> [f64; 3] {
        std::array::from_fn(|third| {
            let mut part = self.samples[self.samples.len() * third / 3..self.samples.len() * (third + 1) / 3].to_vec();
            part.sort_by(f64::total_cmp);
            part[part.len() / 2]
        })
    }

    /// The first third is for warming up. Steady growth from nothing would make the last 67% more than the second.
    fn levels_off(&self) -> bool {
        let [_, second, last] = self.thirds();
        last <= second * 1.1 + self.slack
    }
}

/// Its memory in MB, its threads and its open files.
fn usage(daemon: &Daemon) -> anyhow::Result<[f64; 3]> {
    let pid = daemon.pid().context("a process has gone")?;
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    Ok([
        figure(&status, "RssAnon:")? / 1e3,
        figure(&status, "Threads:")?,
        fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64,
    ])
}

async fn sample(work: &Work, all: &mut BTreeMap<String, Series>) -> anyhow::Result<()> {
    let world = &work.world;
    let mut note = |name: String, value: f64, slack: f64| {
        all.entry(name).or_insert(Series { samples: Vec::new(), slack }).samples.push(value)
    };
    // Connections move between the replicas of a service, so those are summed.
    let services = SERVICES.into_iter().zip(&world.services).map(|(name, replicas)| (name, &replicas[..]));
    let agents = world.sites.iter().map(|site| (&*site.name, slice::from_ref(&site.agent)));
    for (name, daemons) in services.chain(agents).chain([("operator", slice::from_ref(&work.cluster.operator))]) {
        let all: Vec<_> = daemons.iter().map(|daemon| usage(&daemon.borrow())).collect::<Result<_, _>>()?;
        for (index, (what, slack)) in [("MB", 1.0), ("threads", 2.0), ("open files", 5.0)].into_iter().enumerate() {
            note(format!("{name}, {what}"), all.iter().map(|one| one[index]).sum(), slack * all.len() as f64);
        }
    }
    for (index, service) in SERVICES.into_iter().enumerate() {
        let tasks = world.metric(index, 0, "tasks").await + world.metric(index, 1, "tasks").await;
        note(format!("{service}, tasks"), tasks, 10.0);
    }
    let sql = "SELECT relname::text, pg_total_relation_size(relid) FROM pg_stat_user_tables";
    for row in world.postgres.query(Server::Primary, sql).await? {
        note(format!("table {}, MB", row.get::<_, &str>(0)), row.get::<_, i64>(1) as f64 / 1e6, 0.25);
    }
    Ok(())
}

impl Soak {
    pub async fn run(&self, dir: &Path, pace: Pace) -> anyhow::Result<()> {
        let work = Work::start(World::start(dir, &SETTINGS).await?, pace).await?;
        let (mut dice, mut all, mut struck, began) = (pace.dice("faults"), BTreeMap::new(), 0, Instant::now());
        let length = Duration::from_secs(60 * self.minutes);
        let faults = async {
            while began.elapsed() < length {
                let mut deck = Fault::deck(&mut dice);
                // A crash resets the counts by which PostgreSQL decides to vacuum, and these come too often for that.
                deck.retain(|fault| {
                    fault.kills_nothing()
                        && !matches!(fault, Fault::CrashPostgres(_) | Fault::KillBackend | Fault::Promote)
                });
                let fault = deck.choose(&mut dice).context("there is no fault")?;
                println!("at {:.3}: {fault:?}", jiff::Timestamp::now());
                fault.strike(&work, Fault::duration(&mut dice)).await?;
                work.flows_again().await?;
                struck += 1;
                for _ in 0..SAMPLES_A_FAULT {
                    // The few watchers may all be on one replica, and the other would warm up whenever a fault moved
                    // them. Later they stay, so that what grows with a stream's age shows.
                    if began.elapsed() < length / 3 {
                        work.world.relay(Link::Outer(WATCH)).cut();
                    }
                    tokio::time::sleep(BETWEEN_SAMPLES).await;
                    sample(&work, &mut all).await?;
                }
            }
            Ok(())
        };
        let history = work.during(faults).await?;
        check::all(&history)?;

        println!("\n| Median of | The first third | The second | The last |\n|---|---|---|---|");
        for (name, series) in &all {
            let [first, second, last] = series.thirds();
            println!("| {name} | {first:.1} | {second:.1} | {last:.1} |");
        }
        for table in GROWING {
            all.remove(&format!("table {table}, MB"));
            let sql = format!("SELECT count(*), pg_total_relation_size('outrigger.{table}') FROM outrigger.{table}");
            let row = work.world.postgres.query(Server::Primary, &sql).await?.remove(0);
            println!("\n{table} has {} rows in {} bytes.", row.get::<_, i64>(0), row.get::<_, i64>(1));
        }
        println!("\nThere were {struck} faults. {:?}", history.counts());
        let growing: Vec<_> = all.iter().filter(|(_, series)| !series.levels_off()).map(|(name, _)| name).collect();
        ensure!(growing.is_empty(), "these do not level off: {growing:?}");
        println!("All else levels off.");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Series;

    #[test]
    fn steady_growth_does_not_level_off_but_a_warm_up_and_a_spike_do() {
        let levels_off =
            |at: fn(f64) -> f64| Series { samples: (0..90).map(f64::from).map(at).collect(), slack: 1.0 }.levels_off();
        assert!(!levels_off(|time| 20.0 + time / 4.0));
        assert!(levels_off(|time| time.min(30.0)));
        assert!(levels_off(|time| if time == 80.0 { 500.0 } else { 20.0 }));
    }
}
