//! Sends what is in the outbox until it is taken. A replica that dies while it sends leaves that to the next.

use std::{sync::Arc, time::Duration};

use outrigger_db::{Db, Hint, Result, alerts::Claimed, audit::NewEntry, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{AlertRuleSpec, Target, to_json},
};
use outrigger_runtime::{Labels, Lifecycle, Pace};
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::sync::Semaphore;

use super::{
    format::Alert,
    send::{Retry, Sender},
};

const POLL: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 256;
/// How long a replica that has died keeps the others from its alerts.
const CLAIM: Duration = Duration::from_secs(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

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
        let (target, alert): (Target, Alert) =
            (serde_json::from_str(&notice.target)?, serde_json::from_str(&notice.alert)?);
        let rule = self.db.find(&Filter::all(&project, Kind::AlertRule), &notice.rule).await?.pop();
        let targets = rule.map(|rule| rule.parse_spec::<AlertRuleSpec>()).transpose()?.map(|spec| spec.targets);
        // A target that the rule no longer has was corrected, if one of its kind is left, and else removed.
        let mut successors = targets.into_iter().flatten().filter(|own| own.kind == target.kind).collect::<Vec<_>>();
        successors.extend(notice.rule.starts_with(super::architectures::OF_POLICY).then_some(target));
        successors.sort_by_key(|own| to_json(own) == notice.target);
        let Some(target) = successors.pop() else { return Ok(self.db.drop_notice(id).await?) };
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
