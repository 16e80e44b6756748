//! The alerts of an architecture's step. They enter the outbox in the commit of that step.

use jiff::Timestamp;
use outrigger_db::{Stored, alerts::Notice};
use outrigger_model::{
    kinds::{AlertEvent, AlertRuleSpec, ArchitectureStatus, Target, to_json},
    names::ARCHITECTURE_LABEL,
};

use super::{
    events::concerns,
    format::{Alert, digest},
    outbox::queued,
};

/// What a notice's rule starts with if it is a tier's of an escalation. No AlertRule has such a name.
pub const OF_POLICY: &str = "remediationpolicy/";

pub struct AboutArchitecture<'a> {
    pub project: &'a str,
    pub architecture: &'a Stored,
    pub status: &'a ArchitectureStatus,
    /// Of the step.
    pub id: i64,
    pub now: Timestamp,
}

impl AboutArchitecture<'_> {
    fn notice(&self, event: AlertEvent, rule: String, to: &Target, all: &[Target]) -> Notice {
        let Stored { cluster, namespace, name, uid, .. } = self.architecture;
        let (subject, target) = (format!("architecture/{cluster}/{namespace}/{name}"), to_json(to));
        let how = match event {
            AlertEvent::Drifted => "has drifted",
            AlertEvent::PlanPending => "has a plan that waits for approval",
            AlertEvent::Recovered if rule.starts_with(OF_POLICY) => "no longer waits for approval",
            AlertEvent::Recovered => "has recovered",
            _ => "failed",
        };
        let lane = digest(&[self.project, &subject, &target]);
        let alert = Alert {
            id: digest(&[&uid.to_string(), &self.id.to_string(), &rule, &event.to_string()]),
            event: event.to_string(),
            project: self.project.into(),
            rule: rule.clone(),
            subject,
            summary: format!("Architecture {name} in cluster {cluster} {how}"),
            reason: self.status.reason.clone(),
            machine: Some(self.status.machine.clone()).filter(|name| !name.is_empty()),
            at: self.now,
            ..Alert::default()
        };
        Notice { rule, lane, target, alert: queued(&alert, to, all) }
    }

    /// Each event has, for a recovery, what it ends. `tiers` are of the policy with that name.
    pub fn notices(
        &self,
        rules: &[Stored],
        events: &[(AlertEvent, Vec<AlertEvent>)],
        policy: &str,
        tiers: &[(AlertEvent, Target)],
    ) -> outrigger_db::Result<Vec<Notice>> {
        let mut notices: Vec<_> = tiers
            .iter()
            .map(|(event, target)| self.notice(*event, format!("{OF_POLICY}{policy}"), target, &[]))
            .collect();
        let mut labels = self.architecture.labels.0.clone();
        labels.insert(ARCHITECTURE_LABEL.into(), self.architecture.name.clone());
        for rule in rules {
            let spec: AlertRuleSpec = rule.parse_spec()?;
            for (event, _) in events.iter().filter(|(event, ends)| concerns(&spec, *event, ends, &labels)) {
                let all = &spec.targets;
                notices.extend(all.iter().map(|target| self.notice(*event, rule.name.clone(), target, all)));
            }
        }
        Ok(notices)
    }
}
