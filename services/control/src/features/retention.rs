//! Deletes what is past its time, and logs that are past their budget, in bounded batches.

use std::time::{Duration, Instant};

use outrigger_db::{Db, Result};
use outrigger_runtime::{Lifecycle, Pace};

use crate::{config::Retention, sweep};

/// Logs can grow quickly, so their budget is looked at often.
const BUDGET_POLL: Duration = Duration::from_secs(2);

pub fn keep_logs_within(lifecycle: &Lifecycle, db: &Db, budget: u64) {
    let db = db.clone();
    lifecycle
        .tasks
        .every("log budget", lifecycle.admission.clone(), BUDGET_POLL, None, move || trim_logs(db.clone(), budget));
}

async fn trim_logs(db: Db, budget: u64) -> Result<Pace> {
    let began = Instant::now();
    let (over, runs) = db.logs_over(budget).await?;
    let rest = sweep::rest(began.elapsed(), runs);
    let reason =
        format!("its output was removed, as the oldest of a project whose logs passed their budget of {budget} bytes");
    for (project, mut excess) in over {
        while excess > 0
            && let freed @ 1.. = db.remove_oldest_logs(&project, excess, &reason).await?
        {
            tracing::info!(project, bytes = freed, "removed the oldest logs, for limits.project_log_bytes");
            excess -= freed;
        }
    }
    tokio::time::sleep(rest).await;
    Ok(Pace::Idle)
}

pub fn start(lifecycle: &Lifecycle, db: &Db, config: &Retention) {
    let (db, feed, runs) = (db.clone(), config.feed.get(), config.runs.get());
    let period = (feed.min(runs) / 2).clamp(Duration::from_millis(500), Duration::from_secs(60));
    lifecycle
        .tasks
        .every("retention", lifecycle.admission.clone(), period, None, move || round(db.clone(), feed, runs));
}

async fn round(db: Db, feed: Duration, runs: Duration) -> Result<Pace> {
    let mut found = db.prune_tokens().await? | db.prune_usage().await? | db.collect_blob(crate::blobs::GRACE).await?;
    for project in db.projects().await? {
        found |= db.prune_feed(&project, feed).await?;
        found |= db.prune_runs(&project, runs).await?;
    }
    Ok(Pace::again_if(found))
}
