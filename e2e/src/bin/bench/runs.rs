//! Runs a second, from submit to recorded result, with a handler that does nothing.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures::{FutureExt, StreamExt, TryStreamExt, future::OptionFuture, stream};
use outrigger_client::{NewRun, kinds::RunSpec};
use outrigger_e2e::{Process, Stack, figure};
use outrigger_worker::Worker;
use tokio_postgres::Client;

use tokio_util::task::AbortOnDropHandle;

use crate::report::Report;

pub const PER_CALL: usize = 200;
const PEER: &str = "the bare queue";
const LONGEST_WAIT: Duration = Duration::from_secs(1800);

pub const SLOTS: u32 = 1024;
const PEER_CLIENTS: usize = 16;
const PEER_ROWS: usize = 24_000;
const CLAIM: &str = "DELETE FROM queue WHERE id = (SELECT id FROM queue ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED);";

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    compare(report, &Ours::start().await?, rounds, "Runs").await
}

/// Each flush of the WAL first waits 2 ms, and serves all the commits that came meanwhile.
pub async fn with_slow_commits(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let ours = Ours::start().await?;
    for statement in
        ["ALTER SYSTEM SET commit_delay = 2000", "ALTER SYSTEM SET commit_siblings = 0", "SELECT pg_reload_conf()"]
    {
        ours.sql.batch_execute(statement).await?;
    }
    compare(report, &ours, rounds, "Runs with commits of 2 ms").await
}

async fn compare(report: &mut Report, ours: &Ours, rounds: u32, work: &str) -> anyhow::Result<()> {
    ours.sql.batch_execute("CREATE DATABASE peer").await?;
    // The peer gets the same server, and is spared TLS.
    let url = ours.stack.read("database-superuser.url");
    let peer_url = format!("{}/peer?sslmode=disable", url.split_once("/postgres?").map_or("", |(server, _)| server));
    ours.round(2000, PER_CALL, 4).await?;
    for _ in 0..rounds {
        let theirs = bare_queue(&ours.stack, &peer_url).await?;
        let batched = ours.round(30_000, PER_CALL, 4).await?;
        report.of(format!("{work}, {PER_CALL} a call"), "a second").beside(PEER, [theirs, batched]).at_least(1.5);
        let single = ours.round(12_000, 1, 256).await?;
        report.of(format!("{work}, one a call"), "a second").beside(PEER, [theirs, single]).at_least(1.0);
    }
    Ok(())
}

/// pgbench claims one row with `SKIP LOCKED` and deletes it, from a table that is filled beforehand.
async fn bare_queue(stack: &Stack, url: &str) -> anyhow::Result<f64> {
    let (sql, _connection) = outrigger_db::Target::parse(url, None)?.connect().await?;
    sql.batch_execute(&format!(
        "DROP TABLE IF EXISTS public.queue; CREATE TABLE public.queue (id bigint PRIMARY KEY, payload text);
         INSERT INTO public.queue SELECT id, '{{}}' FROM generate_series(1, {PEER_ROWS}) id; ANALYZE public.queue"
    ))
    .await?;
    let mut pgbench = Command::new("pgbench");
    pgbench.args([
        "-n",
        "-M",
        "prepared",
        "-j",
        "2",
        "-f",
        &stack.write("claim.sql", CLAIM),
        &format!("-c{PEER_CLIENTS}"),
        &format!("-t{}", PEER_ROWS / PEER_CLIENTS),
    ]);
    let config: tokio_postgres::Config = url.parse()?;
    pgbench.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "postgres"), ("PGDATABASE", "peer"), ("PGSSLMODE", "disable")]);
    pgbench
        .env("PGPORT", config.get_ports()[0].to_string())
        .env("PGPASSWORD", str::from_utf8(config.get_password().unwrap_or_default())?);
    let report = Process::start(&mut pgbench).finish().await.ok();
    ensure!(sql.query_opt("SELECT FROM public.queue LIMIT 1", &[]).await?.is_none(), "pgbench left rows");
    figure(&report, "tps =")
}

/// A rollout's parent does not count.
pub async fn check_succeeded(sql: &Client, expected: usize) -> anyhow::Result<()> {
    let query =
        "SELECT count(*), count(*) FILTER (WHERE phase = 'Succeeded' AND attempt = 1) FROM runs WHERE lane IS NOT NULL";
    let counts = sql.query_one(query, &[]).await.map(|row| [0, 1].map(|index| row.get::<_, i64>(index) as usize))?;
    ensure!(counts == [expected; 2], "of {expected} runs, {counts:?} are stored and succeeded");
    Ok(())
}

/// A stack with one worker.
pub struct Ours {
    _worker: AbortOnDropHandle<()>,
    pub stack: Stack,
    sql: Client,
    _connection: Box<dyn Send>,
    handled: Arc<AtomicUsize>,
}

impl Ours {
    pub async fn start() -> anyhow::Result<Self> {
        Self::start_with(100_000, SLOTS, Duration::ZERO).await
    }

    /// With a limit on the queue, and a time that each run takes.
    pub async fn start_with(queued_runs: usize, slots: u32, takes: Duration) -> anyhow::Result<Self> {
        let limit = [("CONTROL__LIMITS__QUEUED_RUNS", &*queued_runs.to_string())];
        let (stack, handled) = (Stack::start_with(&["--no-agent"], &limit).await, Arc::new(AtomicUsize::new(0)));
        let ((sql, connection), count) = (stack.sql("database-superuser.url").await, handled.clone());
        let worker = Worker::join(stack.scratch("worker"), &stack.join_token("local").await, "worker").await?;
        let worker = worker.slots(slots).handler("nothing", move |_| {
            count.fetch_add(1, Ordering::Relaxed);
            OptionFuture::from((!takes.is_zero()).then(|| tokio::time::sleep(takes))).map(|_| Ok(()))
        });
        let _worker = AbortOnDropHandle::new(tokio::spawn(worker.run(std::future::pending())));
        Ok(Self { _worker, stack, sql, _connection: Box::new(connection), handled })
    }

    pub fn handled(&self) -> usize {
        self.handled.load(Ordering::Relaxed)
    }

    pub async fn submit(&self, runs: usize) -> anyhow::Result<()> {
        let run = NewRun::new(&RunSpec::handler("nothing", serde_json::Value::Null));
        Ok(self.stack.client.submit_all(vec![run; runs]).await.map(drop)?)
    }

    /// Waits for so many results in all. A result is recorded by the commit that deletes its lease.
    pub async fn recorded(&self, goal: usize) -> anyhow::Result<()> {
        let began = Instant::now();
        while self.handled() < goal || self.sql.query_opt("SELECT FROM leases LIMIT 1", &[]).await?.is_some() {
            ensure!(began.elapsed() < LONGEST_WAIT, "the runs have not ended");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    pub async fn check(&self, goal: usize) -> anyhow::Result<()> {
        ensure!(self.handled() == goal, "{goal} runs were handled {} times", self.handled());
        check_succeeded(&self.sql, goal).await
    }

    pub async fn round(&self, runs: usize, per_call: usize, callers: usize) -> anyhow::Result<f64> {
        let (goal, began) = (self.handled() + runs, Instant::now());
        let calls = stream::repeat_with(|| self.submit(per_call)).take(runs / per_call);
        calls.buffer_unordered(callers).try_collect::<()>().await?;
        self.recorded(goal).await?;
        let took = began.elapsed();
        self.check(goal).await?;
        Ok(runs as f64 / took.as_secs_f64())
    }
}
