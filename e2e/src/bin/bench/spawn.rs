//! Runs a second of `/bin/true` under the supervisor, beside spawning it and nothing more.

use std::{process::Command, thread, time::Instant};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use outrigger_client::{NewRun, kinds::RunSpec};
use outrigger_e2e::{Stack, until};

use crate::{report::Report, runs::check_succeeded};

const PROGRAM: &str = "/bin/true";
const RUNS: usize = 4000;
const THREADS: usize = 2;
const PER_CALL: usize = 200;

fn spawn_limit() -> anyhow::Result<f64> {
    let (began, spawn) = (Instant::now(), |_| Command::new(PROGRAM).status().is_ok_and(|status| status.success()));
    let threads = [(); THREADS].map(|()| thread::spawn(move || (0..RUNS / THREADS).all(spawn)));
    ensure!(threads.into_iter().all(|thread| thread.join().unwrap_or_default()), "{PROGRAM} failed");
    Ok(RUNS as f64 / began.elapsed().as_secs_f64())
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (_agent, (sql, _connection)) =
        (stack.agent("spawner", &["--slots", "64"]).await, stack.sql("database-superuser.url").await);
    let run = NewRun::new(&RunSpec::command([PROGRAM]));
    for round in 1..=rounds as usize {
        let (limit, began) = (spawn_limit()?, Instant::now());
        let calls = stream::repeat_with(|| stack.client.submit_all(vec![run.clone(); PER_CALL])).take(RUNS / PER_CALL);
        calls.buffer_unordered(4).try_for_each(async |_| Ok(())).await?;
        let open = "SELECT FROM queue UNION ALL SELECT FROM leases LIMIT 1";
        until("the runs end", async || sql.query_opt(open, &[]).await.is_ok_and(|row| row.is_none())).await;
        let rate = RUNS as f64 / began.elapsed().as_secs_f64();
        check_succeeded(&sql, round * RUNS).await?;
        report.of("Runs of /bin/true", "a second").beside("the spawn limit", [limit, rate]).at_least(0.5);
    }
    Ok(())
}
