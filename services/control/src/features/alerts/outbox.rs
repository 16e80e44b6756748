//! Sends what is in the outbox until it is taken. A replica that dies while it sends leaves that to the next.

use std::{sync::Arc, time::Duration};

use outrigger_db::{Db, Hint, Result, alerts::Claimed, audit::NewEntry, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{AlertRuleSpec, Target, to_json},
};
use outrigger_runtime::{Labels, Lifecycle, Pace};
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::{
    format::{Alert, digest},
    send::{Retry, Sender},
};

const POLL: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 256;
/// How long a replica that has died keeps the others from its alerts.
const CLAIM: Duration = Duration::from_secs(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

/// An alert as the outbox stores it.
#[derive(Serialize, Deserialize)]
struct Queued {
    #[serde(flatten)]
    alert: Alert,
    /// Digests of the targets of the same kind that its rule had then, each of which has a notice of its own.
    #[serde(default)]
    targets: Vec<String>,
}

fn digest_of(target: &Target) -> String {
    digest(&[&to_json(target)])
}

/// What to store of an alert for `target`, which is one of `all`.
pub fn queued(alert: &Alert, target: &Target, all: &[Target]) -> String {
    let targets = all.iter().filter(|other| other.kind == target.kind).map(digest_of).collect();
    to_json(&Queued { alert: alert.clone(), targets })
}

/// Where an alert goes now. A target that its rule has lost was corrected if the rule has gained one of its kind, and else removed.
fn successor(target: Target, then: &[String], now: &[Target]) -> Option<Target> {
    if now.contains(&target) {
        return Some(target);
    }
    let gained: Vec<_> = now.iter().filter(|it| it.kind == target.kind && !then.contains(&digest_of(it))).collect();
    let mut lost = then.iter().filter(|old| !now.iter().any(|it| digest_of(it) == **old));
    let place = lost.position(|old| *old == digest_of(&target)).unwrap_or_default();
    gained.get(place).or(gained.last()).copied().cloned()
}

struct Outbox {
    db: Db,
    sender: Arc<Sender>,
    tries: Family<Labels<1>, Counter>,
    /// Each try is a task, so that a slow target holds up no other.
    permits: Arc<Semaphore>,
}

pub fn start(lifecycle: &Lifecycle, db: &Db, sender: Arc<Sender>) {
    let tries =
        lifecycle.metrics.register("alert_deliveries", "Tries at sending an alert to a target", Family::default());
    let outbox = Arc::new(Outbox { db: db.clone(), sender, tries, permits: Semaphore::new(AT_ONCE).into() });
    let (tasks, hint) = (lifecycle.tasks.clone(), db.hints().receiver(&[Hint::Outbox]));
    lifecycle.tasks.every("outbox", lifecycle.admission.clone(), POLL, Some(hint), move || {
        let (outbox, tasks) = (outbox.clone(), tasks.clone());
        async move {
            for claimed in outbox.db.claim_notices(outbox.permits.available_permits(), CLAIM).await? {
                let (outbox, permit) = (outbox.clone(), outbox.permits.clone().acquire_owned().await);
                tasks.spawn(async move {
                    if let Err(error) = outbox.deliver(claimed).await {
                        tracing::warn!(%error, "a try at an alert could not be recorded");
                    }
                    drop(permit);
                });
            }
            Result::<_>::Ok(Pace::Idle)
        }
    });
}

impl Outbox {
    async fn deliver(&self, Claimed { id, project, notice, attempts, age }: Claimed) -> anyhow::Result<()> {
        let (target, Queued { alert, targets: then }): (Target, Queued) =
            (serde_json::from_str(&notice.target)?, serde_json::from_str(&notice.alert)?);
        let rule = self.db.find(&Filter::all(&project, Kind::AlertRule), &notice.rule).await?.pop();
        let spec = rule.map(|rule| rule.parse_spec::<AlertRuleSpec>()).transpose()?;
        let mut now = spec.map(|spec| spec.targets).unwrap_or_default();
        now.extend(notice.rule.starts_with(super::architectures::OF_POLICY).then(|| target.clone()));
        let Some(target) = successor(target, &then, &now) else { return Ok(self.db.drop_notice(id).await?) };
        let count = |outcome| self.tries.get_or_create(&[("outcome", outcome)]).inc();
        let keep_claim = async {
            loop {
                tokio::time::sleep(CLAIM / 4).await;
                let _ = self.db.keep_claim(id, CLAIM).await;
            }
        };
        let sent = tokio::select! {
            sent = self.sender.send(&target, &alert) => sent,
            never = keep_claim => never,
        };
        let Err(failure) = sent else {
            count("delivered");
            self.db.resume_target(&project, &notice.target).await?;
            return Ok(self.db.drop_notice(id).await?);
        };
        tracing::warn!(project, rule = notice.rule, attempts, "an alert to {} failed: {}", target.kind, failure.why);
        if let Retry::SlowDown(asked) = failure.retry {
            self.db.pause_target(&project, &notice.target, asked).await?;
        }
        if failure.retry != Retry::Never && age < GIVE_UP_AFTER {
            count("failed");
            return Ok(self
                .db
                .postpone_notice(id, Duration::from_secs(1 << attempts.min(16)).min(LONGEST_BACKOFF))
                .await?);
        }
        count("dropped");
        let entry = NewEntry {
            project,
            actor: "control".into(),
            action: "drop-alert".into(),
            targets: vec![format!("alertrule/{}", notice.rule)],
            refused: false,
            detail: format!("{}; to {}: {}", alert.summary, target.kind, failure.why.replace('\0', "")),
        };
        self.db.audit(&[entry]).await?;
        Ok(self.db.drop_notice(id).await?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_str, from_value, json};

    use super::*;

    #[test]
    fn an_alert_goes_to_the_target_that_took_the_place_of_its_own_and_to_no_other() {
        let hooks = |names: &str| -> Vec<Target> {
            let hook = |name| from_value(json!({"kind": "webhook", "url": format!("https://{name}.example")})).unwrap();
            names.chars().map(hook).collect()
        };
        let before = hooks("ab");
        for (now, expected) in [("ba", "ab"), ("xb", "xb"), ("bx", "xb"), ("ax", "ax"), ("xy", "xy"), ("b", "b")] {
            let sent_to = |target: &Target| {
                let stored: Queued = from_str(&queued(&Alert::default(), target, &before)).unwrap();
                successor(target.clone(), &stored.targets, &hooks(now))
            };
            assert_eq!(before.iter().filter_map(sent_to).collect::<Vec<_>>(), hooks(expected), "{now}");
        }
    }
}
