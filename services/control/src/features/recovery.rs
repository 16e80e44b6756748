//! Settles the leases that have ended or expired, at start and from then on, and brings cancelled runs to their end.

use std::{collections::HashMap, sync::Arc, time::Duration};

use outrigger_db::{
    Db, Hint, Result,
    cancellation::Abandoned,
    queue::{DueLease, Next},
};

use outrigger_model::kinds::{Phase, Retry, RunSpec};
use outrigger_runtime::{Lifecycle, Pace};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;

use crate::config;

const PAGE: usize = 256;
const POLL: Duration = Duration::from_secs(1);
/// Start-up settles this many pages at most, and leaves the rest to the loop.
const PAGES_AT_START: usize = 40;
const LONGEST_BACKOFF: Duration = Duration::from_secs(3600);

/// How long a worker that seems online has to end a cancelled run. It needs 12 seconds at most.
const CANCEL_PATIENCE: Duration = Duration::from_secs(30);
pub const PAST_DEADLINE: &str = "it had not started by its startDeadline";

pub struct Recovery {
    db: Db,
    config: config::Recovery,
    /// For a while after this, silence proves nothing: it was we who were away.
    active_since: Mutex<Instant>,
    expired: Counter,
}

impl Recovery {
    pub fn start(lifecycle: &Lifecycle, db: &Db, config: &config::Recovery) -> Arc<Self> {
        let expired = lifecycle.metrics.register(
            "leases_expired",
            "Attempts that were lost because their machine fell silent",
            Counter::default(),
        );
        let recovery = Arc::new(Self {
            db: db.clone(),
            config: config.clone(),
            expired,
            active_since: Mutex::new(Instant::now()),
        });
        let (leases, replicas, admission) = (recovery.clone(), recovery.clone(), &lifecycle.admission);
        lifecycle.tasks.every(
            "recovery",
            admission.clone(),
            POLL,
            Some(db.hints().receiver(Hint::Leases)),
            move || {
                let recovery = leases.clone();
                async move { recovery.settle_page().await.map(|settled| Pace::again_if(settled == PAGE)) }
            },
        );
        let (cancelled, db) = (db.hints().receiver(Hint::Cancelled), db.clone());
        lifecycle.tasks.every("cancellation", admission.clone(), POLL, Some(cancelled), move || {
            let db = db.clone();
            async move {
                abandon_revoked(&db).await?;
                db.pursue_cancelled(CANCEL_PATIENCE).await.map(Pace::again_if)
            }
        });
        lifecycle.tasks.every("replicas", admission.clone(), config.replica_timeout.get() / 8, None, move || {
            let recovery = replicas.clone();
            async move {
                if !recovery.grace_is_over() {
                    return Ok(Pace::Idle);
                }
                recovery.db.drop_silent_machines(recovery.config.replica_timeout.get()).await.map(Pace::again_if)
            }
        });
        recovery
    }

    /// At start, and after each outage of the database. Says what it found.
    pub async fn recover(&self) -> Result<String> {
        *self.active_since.lock() = Instant::now();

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

    pub fn active_for(&self) -> Duration {
        self.active_since.lock().elapsed()
    }

    fn grace_is_over(&self) -> bool {
        self.active_for() >= self.config.grace.get()
    }

    /// How long a machine must have been offline to count as away. None does until we have been back for as long.
    pub fn away_after(&self) -> Duration {
        Some(self.config.away_after.get()).filter(|after| self.active_for() >= *after).unwrap_or(Duration::MAX)
    }

    async fn settle_page(&self) -> Result<usize> {
        let mut by_project: HashMap<String, Vec<_>> = HashMap::new();
        for lease in self.db.due_leases(self.grace_is_over(), PAGE).await? {
            let retry = serde_json::from_str::<RunSpec>(&lease.spec).unwrap_or_default().retry;
            let next = after_attempt(&retry, &lease);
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

/// A run on a revoked machine ends at once, unless another attempt is to follow. That one waits, as the concurrency key
/// does, until the job is known to have stopped.
async fn abandon_revoked(db: &Db) -> Result<()> {
    let last = |lease: DueLease| {
        let retry = serde_json::from_str::<RunSpec>(&lease.spec).unwrap_or_default().retry;
        let Next::Finish { phase, reason } = after_attempt(&retry, &lease) else { return None };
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
    // A lost attempt may have done its work already, and only the job's owner knows whether twice is safe.
    if lease.attempt >= retry.attempts || phase == Phase::Cancelled || (phase == Phase::Lost && !retry.on_lost) {
        return Next::Finish { phase, reason };
    }
    let first = retry.backoff.get();
    let after = first.saturating_mul(2_u32.saturating_pow(lease.attempt - 1)).min(LONGEST_BACKOFF.max(first));
    let wait = outrigger_model::Duration::from_millis(after.as_millis() as u64);
    Next::Retry {
        phase,
        reason,
        after,
        waiting: format!(
            "attempt {} of {} ended {phase}; the next follows after {wait}",
            lease.attempt, retry.attempts
        ),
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
