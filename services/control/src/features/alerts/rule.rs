//! The AlertRule kind, and testing a rule.

use std::time::Duration;

use futures::future::join_all;
use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{AlertRuleSpec, Target},
};
use outrigger_proto::v1::TestedTarget;
use serde_json::{Value, json};
use tonic::Status;

use super::{Sender, check_target, format::Alert};

use crate::authz::Verb;
use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

/// A caller waits for a test.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[tonic::async_trait]
impl Behaviour for AlertRuleSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        self.targets.iter().filter_map(Target::secret).collect()
    }

    /// Its alerts tell of the whole project, and quote output.
    fn powers(&self) -> Vec<Power> {
        let kinds = [Kind::Run, Kind::Job, Kind::Daemon, Kind::Machine, Kind::Provider, Kind::Architecture];
        kinds
            .map(|kind| Power::OnAll(Verb::Get, kind))
            .into_iter()
            .chain([Power::OnAll(Verb::Logs, Kind::Run)])
            .collect()
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, context: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        for (index, target) in self.targets.iter().enumerate() {
            check_target(&context.config.alerts, target, &format!("spec.targets[{index}]"))?;
        }
        draft.item.hook = Some(Hook::new("on_alert_rule_applied"));
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(Hook::new("on_alert_rule_deleted"))).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        super::start(context)
    }
}

/// Sends a test alert to each of a rule's targets.
pub async fn test_rule(sender: &Sender, project: &str, rule: &Stored) -> Result<Vec<TestedTarget>, Status> {
    let spec: AlertRuleSpec = rule.parse_spec()?;
    let alert = Alert::test().under(project, rule);
    let tests = spec.targets.iter().map(async |target| {
        let error = match tokio::time::timeout(TEST_TIMEOUT, sender.send(target, &alert)).await {
            Ok(sent) => sent.err().map(|failure| failure.why).unwrap_or_default(),
            Err(_) => format!("it did not answer within {TEST_TIMEOUT:?}"),
        };
        TestedTarget { kind: target.kind.to_string(), error }
    });
    Ok(join_all(tests).await)
}
