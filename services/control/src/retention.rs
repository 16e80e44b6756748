//! Deletes what is past its time, in bounded batches.

use std::time::Duration;

use outrigger_db::{Db, Result};
use outrigger_runtime::{Lifecycle, Pace};

use crate::config::Retention;

pub fn start(lifecycle: &Lifecycle, db: &Db, config: &Retention) {
    let (db, feed, runs) = (db.clone(), config.feed.get(), config.runs.get());
    let period = (feed.min(runs) / 2).clamp(Duration::from_millis(500), Duration::from_secs(60));
    lifecycle
        .tasks
        .every("retention", lifecycle.admission.clone(), period, None, move || round(db.clone(), feed, runs));
}

async fn round(db: Db, feed: Duration, runs: Duration) -> Result<Pace> {
    let mut found = db.prune_tokens().await? | db.prune_usage().await?;
    for project in db.projects().await? {
        found |= db.prune_feed(&project, feed).await?;
        found |= db.prune_runs(&project, runs).await?;
    }
    Ok(Pace::again_if(found))
}
