//! Deletes what is past its time, and logs that are past their budget, in bounded batches.

use std::time::{Duration, Instant};

use outrigger_db::{Db, Result};
use outrigger_runtime::Pace;

use crate::{
    features::context::Context,
    store::{blobs, sweep},
};

/// Logs can grow quickly, so their budget is looked at often.
const BUDGET_POLL: Duration = Duration::from_secs(2);

pub fn start(context: &Context) {
    let (feed, runs) = (context.config.retention.feed.get(), context.config.retention.runs.get());
    let period = (feed.min(runs) / 2).clamp(Duration::from_millis(500), Duration::from_secs(60));
    context.every("retention", period, &[], move |context| round(context.db, feed, runs));
    context.every("log budget", BUDGET_POLL, &[], |context| {
        trim_logs(context.db, context.config.limits.project_log_bytes)
    });
}

async fn trim_logs(db: Db, budget: u64) -> Result<Pace> {
    let began = Instant::now();
    let (over, runs) = db.logs_over(budget).await?;
    let rest = sweep::rest(began.elapsed(), runs);
    let reason =
        format!("its output was removed, as the oldest of a project whose logs passed their budget of {budget} bytes");
    for mut excess in over {
        while excess.bytes > 0
            && let freed @ 1.. = db.remove_oldest_logs(&excess, &reason).await?
        {
            tracing::info!(excess.project, bytes = freed, "removed the oldest logs, for limits.project_log_bytes");
            excess.bytes -= freed;
        }
    }
    tokio::time::sleep(rest).await;
    Ok(Pace::Idle)
}

async fn round(db: Db, feed: Duration, runs: Duration) -> Result<Pace> {
    let mut found = db.prune_tokens().await? | db.prune_usage().await? | db.collect_blob(blobs::GRACE).await?;
    db.prune_conditions().await?;
    for project in db.projects().await? {
        found |= db.prune_feed(&project, feed).await?;
        found |= db.prune_runs(&project, runs).await?;
    }
    Ok(Pace::again_if(found))
}
