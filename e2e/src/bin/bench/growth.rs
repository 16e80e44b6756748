//! Two installations side by side, of which one has ten times the history, queue and schedules.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, ensure};
use outrigger_client::{Filter, Kind, NewRun, Resource, kinds::RunSpec};
use outrigger_e2e::{Stack, in_time, until};
use serde_json::{Value, json};

use crate::{
    footprint::memory,
    paced::millis,
    report::{Report, percentile},
    start::Starts,
};

const PEER: &str = "a tenth of the size";
const SAMPLES: usize = 100;

/// Copies the first run, which must have ended. Running them all would take minutes, and leave the same rows.
pub async fn copy_first_run(stack: &Stack, times: usize) -> anyhow::Result<()> {
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let same =
        "lane, revision, created_at, due, lost_after_ms, project, labels, spec, scope, phase, exit_code, finished_at,
                attempt, token, machine, cluster, started_at";
    let copy = format!(
        "INSERT INTO runs (uid, name, {same}) SELECT gen_random_uuid(), 'run-' || left(md5(n::text), 14), {same}
         FROM (SELECT * FROM runs ORDER BY id LIMIT 1) first, generate_series(1, {times}) n"
    );
    sql.batch_execute(&copy).await?;
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] {
        sql.batch_execute(statement).await?;
    }
    Ok(())
}

struct Installation {
    stack: Stack,
    starts: Starts,
}

impl Installation {
    async fn of_size(schedules: usize) -> anyhow::Result<Self> {
        let stack = Stack::start_with(&[], &[("CONTROL__LIMITS__QUEUED_RUNS", "1000000")]).await;
        stack.cli(&["run", "--", "/bin/true"]).await.ok();
        let spec = json!({"command": ["/bin/true"], "schedule": {"cron": "0 0 29 2 *"}});
        let jobs: Vec<_> = (0..schedules).map(|n| Resource::new(Kind::Job, format!("j{n}"), spec.clone())).collect();
        for some in jobs.chunks(100) {
            stack.client.apply(some).await?;
            stack.client.submit_all(vec![NewRun::new(&RunSpec::handler("backlog", Value::Null)); 1000]).await?;
        }
        let (sql, _connection) = stack.sql("database-superuser.url").await;
        let planned = async || sql.query("SELECT FROM schedules WHERE due > now()", &[]).await.map(|rows| rows.len());
        until("every schedule has its time", async || planned().await.is_ok_and(|count| count == schedules)).await;
        copy_first_run(&stack, 100 * schedules).await?;
        Ok(Self { starts: Starts::of(&stack, "begin").await?, stack })
    }

    /// The time from one start to the next, while a worker of one slot takes from the queue.
    async fn next_of_the_queue(&self) -> anyhow::Result<f64> {
        let mut starts = Starts::of(&self.stack, "backlog").await?;
        let mut times = Vec::new();
        while times.len() < SAMPLES {
            times.push(in_time("a start", starts.times.recv()).await.context("the worker ended")?);
        }
        Ok(percentile(&times.windows(2).map(|two| millis(two[1] - two[0])).collect::<Vec<_>>(), 50))
    }

    async fn page(&self, kind: Kind) -> anyhow::Result<f64> {
        let (filter, mut after, mut times) = (Filter::new(kind), None, Vec::new());
        for _ in 0..SAMPLES {
            let began = Instant::now();
            let page = self.stack.client.page(&filter, 100, after.as_deref()).await?;
            times.push(millis(began.elapsed()));
            ensure!(page.items.len() == 100, "a page is short");
            after = page.next;
        }
        Ok(percentile(&times, 50))
    }

    /// Of one more replica of control.
    fn start_up(&self) -> anyhow::Result<f64> {
        let (mut command, began) = (self.stack.second_control_command(), Instant::now());
        let mut control = command.stderr(Stdio::piped()).spawn()?;
        let mut log = BufReader::new(control.stderr.take().context("a pipe")?).lines().map_while(Result::ok);
        ensure!(log.any(|line| line.contains("admitting requests")), "control did not start");
        let took = began.elapsed();
        control.kill().and(control.wait())?;
        Ok(millis(took))
    }

    async fn round(&mut self) -> anyhow::Result<[(&'static str, f64); 5]> {
        let start_ups = (0..5).map(|_| self.start_up()).collect::<anyhow::Result<Vec<_>>>()?;
        Ok([
            ("Placing a new run", self.starts.p50(&self.stack, SAMPLES as u32, 50).await?),
            ("Placing the next of the queue", self.next_of_the_queue().await?),
            ("A page of 100 runs", self.page(Kind::Run).await?),
            ("A page of 100 jobs", self.page(Kind::Job).await?),
            ("Control's start-up", percentile(&start_ups, 50)),
        ])
    }
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (mut small, mut large) = (Installation::of_size(1000).await?, Installation::of_size(10_000).await?);
    for _ in 0..rounds {
        for ((work, theirs), (_, ours)) in small.round().await?.into_iter().zip(large.round().await?) {
            report.of(work, "ms").beside(PEER, [theirs, ours]).at_most(1.5);
        }
    }
    let [small, large] = [small, large].map(|it| memory(it.stack.pid("control"), "Rss:"));
    report.of("Control's memory", "MB").beside(PEER, [small? / 1e6, large? / 1e6]).at_most(10.0);
    Ok(())
}
