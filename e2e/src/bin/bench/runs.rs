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
use futures::{StreamExt, TryStreamExt, stream};
use outrigger_client::{NewRun, kinds::RunSpec};
use outrigger_e2e::{Process, Stack, in_time};
use outrigger_worker::Worker;
use tokio_postgres::Client;

use crate::{Rates, figure};

const SLOTS: u32 = 1024;
const PEER_CLIENTS: usize = 16;
const PEER_ROWS: usize = 24_000;
const CLAIM: &str = "DELETE FROM queue WHERE id = (SELECT id FROM queue ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED);";

pub async fn measure(rounds: u32) -> anyhow::Result<()> {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    sql.batch_execute("CREATE DATABASE peer").await?;
    // The peer gets the same server, and is spared TLS.
    let url = stack.read("database-superuser.url");
    let peer_url = format!("{}/peer?sslmode=disable", url.split_once("/postgres?").map_or("", |(server, _)| server));

    let handled = Arc::new(AtomicUsize::new(0));
    let count = handled.clone();
    let worker = Worker::join(stack.scratch("worker"), &stack.join_token("local").await, "worker").await?.slots(SLOTS);
    let worker = worker.handler("nothing", move |_| {
        count.fetch_add(1, Ordering::Relaxed);
        std::future::ready(Ok(()))
    });
    let _worker = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(worker.run(std::future::pending())));

    let ours = Ours { stack: &stack, sql: &sql, handled: &handled };
    ours.round(2000, 200, 4).await?;
    let mut rates = Rates::new([
        "The bare queue",
        "Outrigger, 200 runs a call from 4 callers",
        "Outrigger, 1 run a call from 256 callers",
    ]);
    for _ in 0..rounds {
        rates.record([
            bare_queue(&stack, &peer_url).await?,
            ours.round(30_000, 200, 4).await?,
            ours.round(12_000, 1, 256).await?,
        ]);
    }
    rates.print("A second");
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

struct Ours<'a> {
    stack: &'a Stack,
    sql: &'a Client,
    handled: &'a AtomicUsize,
}

impl Ours<'_> {
    async fn round(&self, runs: usize, per_call: usize, callers: usize) -> anyhow::Result<f64> {
        let run = NewRun::new(&RunSpec::handler("nothing", serde_json::Value::Null));
        let (goal, began) = (self.handled.load(Ordering::Relaxed) + runs, Instant::now());
        let calls =
            stream::repeat_with(|| self.stack.client.submit_all(vec![run.clone(); per_call])).take(runs / per_call);
        calls.buffer_unordered(callers).try_for_each(async |_| Ok(())).await?;
        // A result is recorded by the commit that deletes its lease.
        in_time("the results", async {
            while self.handled.load(Ordering::Relaxed) < goal
                || self.sql.query_opt("SELECT FROM leases LIMIT 1", &[]).await?.is_some()
            {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            anyhow::Ok(())
        })
        .await?;
        let took = began.elapsed();

        let counts = self
            .sql
            .query_one("SELECT count(*), count(*) FILTER (WHERE phase = 'Succeeded' AND attempt = 1) FROM runs", &[])
            .await?;
        let counts =
            [counts.get::<_, i64>(0) as usize, counts.get::<_, i64>(1) as usize, self.handled.load(Ordering::Relaxed)];
        ensure!(counts == [goal; 3], "of {goal} runs, {counts:?} are stored, succeeded and handled");
        Ok(runs as f64 / took.as_secs_f64())
    }
}
