//! Ticks a second of embedded architectures, each of which keeps one file.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use outrigger_client::{Filter, Kind, Resource};
use outrigger_e2e::Stack;
use serde_json::json;

use crate::report::Report;

const COUNT: usize = 1500;
const MODULE: &str = "variable \"path\" {}\nresource \"file\" \"own\" {\n path = var.path\n content = \"right\"\n}";
const LONGEST_ROUND: Duration = Duration::from_secs(600);

/// Gives the rate at which receipts came, once there are so many more of them.
async fn ticks(sql: &tokio_postgres::Client, seen: &mut usize, more: usize, start: Instant) -> anyhow::Result<f64> {
    *seen += more;
    while sql.query_one("SELECT count(*) FROM outrigger.receipts", &[]).await?.get::<_, i64>(0) < *seen as i64 {
        ensure!(start.elapsed() < LONGEST_ROUND, "the ticks have not ended");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(more as f64 / start.elapsed().as_secs_f64())
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let stack = Stack::start().await;
    let ((sql, _connection), mut seen) = (stack.sql("database-owner.url").await, 0);
    let names: Vec<_> = (0..COUNT).map(|index| format!("a{index}")).collect();
    let one = |name: &String| {
        let spec = json!({"source": {"inline": MODULE}, "bindings": {"path": stack.scratch(name)}, "interval": "24h"});
        Resource::new(Kind::Architecture, name, spec)
    };
    let start = Instant::now();
    for some in names.chunks(100) {
        stack.client.apply(&some.iter().map(one).collect::<Vec<_>>()).await?;
    }
    // Each applies, and soon ticks once more to see that this has held.
    ticks(&sql, &mut seen, 2 * COUNT, start).await?;
    report
        .of(format!("{COUNT} new architectures are applied and checked again"), "s")
        .is(start.elapsed().as_secs_f64());
    for name in &names {
        ensure!(fs::read_to_string(stack.scratch(name))? == "right", "{name} has not made its file");
    }

    for _ in 0..rounds {
        let start = Instant::now();
        let ask = async |name| stack.client.reconcile(&Filter::new(Kind::Architecture).named(name)).await.map(drop);
        stream::iter(&names).map(ask).buffer_unordered(16).try_collect::<()>().await?;
        report.of("Ticks that find no drift", "a second").is(ticks(&sql, &mut seen, COUNT, start).await?);
    }
    let failed = sql.query_one("SELECT count(*) FROM outrigger.receipts WHERE body LIKE '%\"Failed\"%'", &[]).await?;
    ensure!(failed.get::<_, i64>(0) == 0, "some ticks failed");

    Ok(())
}
