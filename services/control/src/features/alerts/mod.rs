//! Alerts: reading them off each project's feed, and sending them through the outbox.

mod address;
mod architectures;
mod events;
mod format;
mod outbox;
mod send;

use std::{sync::Arc, time::Duration};

pub use architectures::AboutArchitecture;
use futures::future::join_all;
use outrigger_db::{
    Db, Result,
    alerts::{Notice, Reading},
    feed::Read,
    resources::Filter,
};
use outrigger_model::{
    Action, Kind,
    kinds::{AlertRuleSpec, to_json},
};
use outrigger_proto::v1::{
    TestAlertRuleRequest, TestAlertRuleResponse, TestedTarget, alert_service_server::AlertService,
};
use outrigger_runtime::{Lifecycle, Pace};
pub use send::Sender;
use tonic::{Request, Response, Status};

use self::{
    events::Happening,
    format::{Alert, digest},
};
use crate::{Control, recovery::Recovery};

const POLL: Duration = Duration::from_secs(1);
/// A caller waits for a test.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn start(lifecycle: &Lifecycle, db: &Db, sender: Arc<Sender>, recovery: Arc<Recovery>, offline_after: Duration) {
    outbox::start(lifecycle, db, sender);
    let db = db.clone();
    lifecycle.tasks.every("alerts", lifecycle.admission.clone(), POLL, None, move || {
        // After an outage of our own, machines have as long to return as after one of theirs.
        round(db.clone(), Some(offline_after).filter(|after| recovery.active_for() >= *after))
    });
}

async fn round(db: Db, offline_after: Option<Duration>) -> Result<Pace> {
    let mut more = false;
    for reading in db.alert_readings().await? {
        match raise(&db, &reading, offline_after).await {
            Ok(behind) => more |= behind,
            Err(error) => tracing::warn!(project = reading.project, %error, "alerts could not be raised"),
        }
    }
    Ok(Pace::again_if(more))
}

/// Says whether the feed has more.
async fn raise(db: &Db, reading: &Reading, offline_after: Option<Duration>) -> Result<bool> {
    let project = &reading.project;
    let (changes, through, more) = match db.read_feed(project, Kind::Run, reading.cursor).await? {
        Read::Changes { changes, through, more, .. } => (changes, through, more),
        Read::Expired | Read::Foreign => {
            tracing::warn!(project, "the feed no longer leads on from where alerts were read, so some may be missed");
            (Vec::new(), db.head(project).await?, false)
        }
    };
    let machines = db.machines_with_news(project, offline_after).await?;
    if through == reading.cursor && machines.is_empty() {
        return Ok(false);
    }
    let of_runs =
        changes.into_iter().filter_map(|(_, change)| Happening::of_run(change)).flat_map(Happening::with_its_machine);
    let happenings: Vec<_> = of_runs.chain(machines.into_iter().map(Happening::of_machine)).collect();

    let subjects: Vec<_> = happenings.iter().filter(|it| it.lasts).map(|it| it.alert.subject.as_str()).collect();
    let mut troubles = db.troubles(project, &subjects).await?;
    let news: Vec<_> = happenings.into_iter().filter_map(|happening| happening.judge(&mut troubles)).collect();
    let rules = if news.is_empty() { Vec::new() } else { db.list_all(&Filter::all(project, Kind::AlertRule)).await? };

    let mut notices = Vec::new();
    for rule in rules {
        let Ok(spec) = serde_json::from_str::<AlertRuleSpec>(&rule.spec) else { continue };
        for alert in news.iter().filter(|news| news.concerns(&spec)).map(|news| news.alert.under(project, &rule)) {
            notices.extend(spec.targets.iter().map(to_json).map(|target| Notice {
                rule: rule.name.clone(),
                lane: digest(&[project, &alert.subject, &target]),
                alert: to_json(&alert),
                target,
            }));
        }
    }
    db.raise_alerts(reading, through, &troubles, &notices).await?;
    Ok(more)
}

#[tonic::async_trait]
impl AlertService for Control {
    async fn test_alert_rule(
        &self,
        request: Request<TestAlertRuleRequest>,
    ) -> Result<Response<TestAlertRuleResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let TestAlertRuleRequest { project, rule } = request.get_ref();
        let project = principal.may(Action::Write, project)?;
        principal.may_change("")?;
        let rule = self.find_one(&Filter::all(project, Kind::AlertRule), rule).await?;
        let (spec, alert) = (
            serde_json::from_str::<AlertRuleSpec>(&rule.spec).unwrap_or_default(),
            Alert::test().under(project, &rule),
        );
        let tests = spec.targets.iter().map(async |target| {
            let error = match tokio::time::timeout(TEST_TIMEOUT, self.alerts.send(target, &alert)).await {
                Ok(sent) => sent.err().map(|failure| failure.why).unwrap_or_default(),
                Err(_) => format!("it did not answer within {TEST_TIMEOUT:?}"),
            };
            TestedTarget { kind: target.kind.to_string(), error }
        });
        Ok(Response::new(TestAlertRuleResponse { targets: join_all(tests).await }))
    }
}
