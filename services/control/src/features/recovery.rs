//! Settles the leases that have ended or expired, at start and from then on, and brings cancelled runs to their end.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_db::{
    Db, Hint, Result,
    cancellation::Abandoned,
    parse_stored,
    queue::{DueLease, Next},
};

use outrigger_model::kinds::{Phase, Retry, RunSpec};
use outrigger_orders::due_times::PAST_DEADLINE;
use outrigger_runtime::Pace;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

use crate::{features::context::Context, store::sweep::Strain};

const PAGE: usize = 256;
const POLL: Duration = Duration::from_secs(1);
/// Start-up settles this many pages at most, and leaves the rest to the loop.
const PAGES_AT_START: usize = 40;

/// How long a worker that seems online has to end a cancelled run. It needs 12 seconds at most.
const CANCEL_PATIENCE: Duration = Duration::from_secs(30);

pub struct Recovery {
    context: Context,
    db: Db,
    expired: Counter,
}

/// A round that reads the whole table of leases, and says whether it has more to do.
async fn scan(strain: Arc<Mutex<Strain>>, round: impl Future<Output = Result<bool>>) -> Result<Pace> {
    let began = Instant::now();
    Ok(if round.await? { Pace::Again } else { Pace::Resting(strain.lock().rest(began.elapsed())) })
}

impl Recovery {
    pub fn start(context: &Context) -> Arc<Self> {
        let expired = context.lifecycle.metrics.register(
            "leases_expired",
            "Attempts that were lost because their machine fell silent",
            Counter::default(),
        );
        let recovery = Arc::new(Self { context: context.clone(), db: context.db.clone(), expired });
        let (own, strain) = (recovery.clone(), Arc::default());
        context.every("recovery", POLL, &[Hint::Leases], move |_| {
            let recovery = own.clone();
            scan(Arc::clone(&strain), async move { Ok(recovery.settle_page().await? == PAGE) })
        });
        let strain = Arc::default();
        context.every("cancellation", POLL, &[Hint::Cancelled], move |Context { db, .. }| {
            scan(Arc::clone(&strain), async move {
                abandon_revoked(&db).await?;
                db.pursue_cancelled(CANCEL_PATIENCE).await
            })
        });
        let replica_timeout = context.config.recovery.replica_timeout.get();
        context.every("replicas", replica_timeout / 8, &[], move |context| async move {
            if !grace_is_over(&context) {
                return Ok(Pace::Idle);
            }
            context.db.drop_silent_machines(replica_timeout).await.map(Pace::again_if)
        });
        recovery
    }

    /// At start, and after each outage of the database. Says what it found.
    pub async fn recover(&self) -> Result<String> {
        self.context.uptime.restart();

        let mut settled = 0;
        for _ in 0..PAGES_AT_START {
            let page = self.settle_page().await?;
            settled += page;
            if page < PAGE {
                break;
            }
        }
        let (queued, held) = self.db.open_runs().await?;
        Ok(format!("{settled} leases settled, {held} still held, {queued} runs queued"))
    }

    async fn settle_page(&self) -> Result<usize> {
        let mut by_project: HashMap<String, Vec<_>> = HashMap::new();
        for lease in self.db.due_leases(grace_is_over(&self.context), PAGE).await? {
            let next = next_for(&lease);
            by_project.entry(lease.project.clone()).or_default().push((lease, next));
        }
        let mut settled = 0;
        for (project, decisions) in by_project {
            settled += self.db.settle(&project, &decisions).await?;
            self.expired
                .inc_by(decisions.iter().filter(|(lease, _)| lease.started && lease.outcome.is_none()).count() as u64);
        }
        Ok(settled)
    }
}

fn grace_is_over(context: &Context) -> bool {
    context.uptime.active_for() >= context.config.recovery.grace.get()
}

/// A run whose spec cannot be read ends with that as its reason, since nobody knows whether it may be tried again.
fn next_for(lease: &DueLease) -> Next {
    match parse_stored::<RunSpec>(&lease.spec, || "its spec".into()) {
        Ok(spec) => after_attempt(&spec.retry, lease),
        Err(error) => Next::Finish { phase: lease.outcome.unwrap_or(Phase::Lost), reason: Some(error.to_string()) },
    }
}

/// A run on a revoked machine ends at once, unless another attempt is to follow. That one waits, as the concurrency key
/// does, until the job is known to have stopped.
async fn abandon_revoked(db: &Db) -> Result<()> {
    let last = |lease: DueLease| {
        let Next::Finish { phase, reason } = next_for(&lease) else { return None };
        Some(Abandoned { project: lease.project, run: lease.run, phase, reason: reason.unwrap_or_default() })
    };
    db.abandon(db.leases_of_revoked().await?.into_iter().filter_map(last).collect()).await.map(drop)
}

/// What becomes of a run whose lease has ended without success.
fn after_attempt(retry: &Retry, lease: &DueLease) -> Next {
    if !lease.started {
        // Only control ends an offer in these two ways, and what it found would be the same next time.
        return match lease.outcome {
            Some(phase @ Phase::Failed) => Next::Finish { phase, reason: lease.reason.clone() },
            Some(phase @ Phase::Skipped) => Next::Finish { phase, reason: Some(PAST_DEADLINE.into()) },
            _ => Next::Requeue,
        };
    }
    if lease.stop.is_some() {
        return Next::Finish { phase: Phase::Cancelled, reason: lease.stop.clone() };
    }
    let (phase, reason) = match lease.outcome {
        Some(phase) => (phase, lease.reason.clone()),
        None => {
            let silent = || format!("machine {} was silent for longer than lostAfter", lease.machine);
            (Phase::Lost, Some(lease.reason.clone().unwrap_or_else(silent)))
        }
    };
    match retry.after(lease.attempt, phase) {
        None => Next::Finish { phase, reason },
        Some(wait) => {
            Next::Retry { phase, reason, after: wait.get(), waiting: retry.waiting(lease.attempt, phase, wait) }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_run_is_tried_again_only_where_that_is_asked_for_and_safe() {
        let ended = |attempt, outcome| DueLease { started: true, attempt, outcome, ..DueLease::default() };
        let (thrice, thrice_if_lost) = (json!({"attempts": 3}), json!({"attempts": 3, "onLost": true}));
        for (retry, lease, expected) in [
            (&json!({}), DueLease::default(), "requeue"),
            (&json!({}), ended(1, Some(Phase::Failed)), "Failed"),
            (&thrice, ended(1, Some(Phase::Failed)), "again in 10s"),
            (&thrice, ended(2, Some(Phase::TimedOut)), "again in 20s"),
            (&thrice, ended(3, Some(Phase::TimedOut)), "TimedOut"),
            (&thrice, ended(1, None), "Lost"),
            (&thrice, ended(1, Some(Phase::Lost)), "Lost"),
            (&thrice_if_lost, ended(1, None), "again in 10s"),
            (&thrice_if_lost, DueLease { stop: Some("asked".into()), ..ended(1, None) }, "Cancelled"),
            (&json!({"attempts": 100}), ended(99, Some(Phase::Failed)), "again in 3600s"),
        ] {
            let next = match after_attempt(&from_value(retry.clone()).unwrap(), &lease) {
                Next::Requeue => "requeue".to_owned(),
                Next::Finish { phase, .. } => phase.to_string(),
                Next::Retry { after, .. } => format!("again in {after:?}"),
            };
            assert_eq!(next, expected, "{retry} {lease:?}");
        }
    }
}
