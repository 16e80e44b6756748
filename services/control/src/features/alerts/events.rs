//! Which changes are worth an alert, and to which rules.

use std::collections::BTreeSet;

use jiff::Timestamp;
use outrigger_db::{Stored, alerts::Troubles, conditions::News, feed::Change};
use outrigger_model::{
    Labels,
    kinds::{AlertEvent, AlertRuleSpec, Approval, MachinePhase, Phase, RunSpec, RunStatus, Stdout, StepOf},
    names::{ARCHITECTURE_LABEL, FIRED_BY_LABEL, JOB_LABEL, PARENT_LABEL, STEP_LABEL, WORKFLOW_LABEL},
};

use super::format::Alert;

/// Something that went wrong, or went well and so may be a recovery.
#[derive(Clone)]
pub struct Happening {
    event: AlertEvent,
    labels: Labels,
    /// Whether its subject can recover. A run that belongs to no job cannot.
    pub lasts: bool,
    pub alert: Alert,
    /// What it recovers from.
    ends: BTreeSet<AlertEvent>,
}

/// A rollout's children speak for themselves, so its parent speaks only if it has none, or fails for those that it skipped.
fn event_of(status: &RunStatus) -> Option<AlertEvent> {
    let is_scheduled = status.scheduled_at.is_some() && status.attempts.is_empty();
    let has_begun = status.steps.iter().any(|step| !step.run.is_empty());
    match status.phase {
        // It had ended, and was told of, before its output was removed.
        _ if status.stdout == Some(Stdout::Removed) => None,
        Phase::Succeeded => Some(AlertEvent::Recovered),
        Phase::Failed if status.rollout.is_some_and(|it| it.skipped > 0 && it.failed == 0) => Some(AlertEvent::Failed),
        _ if status.rollout.is_some_and(|progress| progress.total > 0) => None,
        phase if phase.is_failure() => Some(AlertEvent::Failed),
        Phase::Skipped if is_scheduled => Some(AlertEvent::Missed),
        Phase::Queued if is_scheduled && status.late => Some(AlertEvent::Missed),
        Phase::Cancelled if is_scheduled && !has_begun && status.reason.contains("replaced by run") => {
            Some(AlertEvent::Missed)
        }
        _ => None,
    }
}

impl Happening {
    fn new(event: AlertEvent, source: Stored, lasts: bool, alert: Alert) -> Self {
        let alert = Alert { id: format!("{}/{}", source.uid, source.revision), event: event.to_string(), ..alert };
        Self { event, labels: source.labels.0, lasts, alert, ends: BTreeSet::new() }
    }

    /// A success is an event of its own, and for a job it may be a recovery too.
    pub fn of_run(Change { op, resource: run, previous_labels, .. }: Change) -> outrigger_db::Result<Vec<Self>> {
        // An architecture speaks for its own runs.
        if op == "DELETED" || previous_labels.is_some() || run.labels.0.contains_key(ARCHITECTURE_LABEL) {
            return Ok(Vec::new());
        }
        // Whoever had a session saw how it ended.
        if run.labels.0.contains_key(outrigger_model::ssh::LABEL) && run.parse_spec::<RunSpec>()?.is_session() {
            return Ok(Vec::new());
        }
        let status: RunStatus = run.parse_status()?;
        // A workflow speaks for its steps, but for one that is a job's run too.
        if run.labels.0.contains_key(STEP_LABEL)
            && let Some(of) = run.parse_spec::<RunSpec>()?.step
        {
            let event = match event_of(&status) {
                _ if op == "ADDED" && of.approval.is_some() => Some(AlertEvent::ApprovalPending),
                Some(AlertEvent::Missed) if status.phase == Phase::Queued => Some(AlertEvent::Missed),
                _ if run.labels.0.contains_key(JOB_LABEL) => None,
                _ => return Ok(Vec::new()),
            };
            if let Some(event) = event {
                return Ok(vec![Self::of_step(event, run, *of)]);
            }
        }
        let events = match event_of(&status) {
            Some(AlertEvent::Recovered) => [
                (run.labels.0.contains_key(JOB_LABEL) || !status.steps.is_empty()).then_some(AlertEvent::Recovered),
                status.rollout.is_none().then_some(AlertEvent::Succeeded),
            ],
            other => [other, None],
        };
        events.into_iter().flatten().map(|event| Self::of_event(event, run.clone(), status.clone())).collect()
    }

    fn of_step(event: AlertEvent, run: Stored, StepOf { workflow, run: whole, name, approval, .. }: StepOf) -> Self {
        let (subject, summary, reason) = match approval {
            Some(Approval { message, .. }) => (
                format!("run/{whole}/{name}"),
                format!("Workflow {workflow} waits for approval"),
                format!("{message} (outrigger approve run/{whole} --step {name})").trim_start().into(),
            ),
            None => (
                format!("workflow/{workflow}"),
                format!("Workflow {workflow} missed its time"),
                format!("step {name} has not started five minutes after it was due"),
            ),
        };
        let alert = Alert {
            subject,
            summary,
            reason,
            run: Some(whole),
            workflow: Some(workflow),
            at: Timestamp::now(),
            ..Alert::default()
        };
        Self::new(event, run, event == AlertEvent::Missed, alert)
    }

    fn of_event(event: AlertEvent, run: Stored, status: RunStatus) -> outrigger_db::Result<Self> {
        let job = run.labels.0.get(JOB_LABEL).cloned();
        let workflow = run.labels.0.get(WORKFLOW_LABEL).filter(|_| !status.steps.is_empty()).cloned();
        let RunSpec { placement, step, .. } = run.parse_spec()?;
        let is_one_of_many = match &step {
            Some(of) => placement.machine.as_ref() == Some(&of.part),
            None => [PARENT_LABEL, FIRED_BY_LABEL].iter().any(|label| run.labels.0.contains_key(*label)),
        };
        let tied_to = placement.machine;
        let subject = match (&job, tied_to.as_ref().filter(|_| is_one_of_many)) {
            (Some(job), Some(machine)) => format!("job/{job}/{machine}"),
            (Some(job), None) => format!("job/{job}"),
            (None, _) => {
                workflow.as_ref().map_or_else(|| format!("run/{}", run.name), |name| format!("workflow/{name}"))
            }
        };
        let machine = Some(status.machine).filter(|name| !name.is_empty()).or(tied_to);
        let what = match (&job, &workflow) {
            (Some(job), _) => format!("Job {job}"),
            (_, Some(workflow)) => format!("Workflow {workflow}"),
            _ => format!("Run {}", run.name),
        };
        let lasts = (job.is_some() || workflow.is_some()) && event != AlertEvent::Succeeded;
        let how = match (event, status.phase) {
            (AlertEvent::Recovered, _) => "has recovered",
            (AlertEvent::Succeeded, _) => "succeeded",
            (AlertEvent::Missed, _) => "missed its time",
            (_, Phase::TimedOut) => "timed out",
            (_, Phase::Lost) => "was lost",
            _ => "failed",
        };
        let alert = Alert {
            subject,
            summary: format!("{what} {how}{}", machine.as_ref().map(|name| format!(" on {name}")).unwrap_or_default()),
            reason: if status.phase == Phase::Queued {
                "it has not started five minutes after it was due".into()
            } else {
                status.reason
            },
            run: Some(run.name.clone()),
            job,
            workflow,
            machine,
            at: status.finished_at.unwrap_or_else(Timestamp::now),
            ..Alert::default()
        };
        let mut happening = Self::new(event, run, lasts, alert);
        if event == AlertEvent::Succeeded {
            happening.alert.id += "/succeeded";
        }
        Ok(happening)
    }

    pub fn of_condition(News { subject, holds, since, detail }: News) -> Self {
        let (event, at): (_, Timestamp) =
            (if holds { detail.event } else { AlertEvent::Recovered }, since.try_into().unwrap_or_default());
        let alert = Alert {
            id: format!("{subject}/{at}"),
            event: event.to_string(),
            subject,
            summary: if holds { detail.summary } else { detail.recovery },
            reason: if holds { detail.reason } else { String::new() },
            machine: detail.machine,
            at,
            ..Alert::default()
        };
        Self { event, labels: detail.labels, lasts: true, alert, ends: BTreeSet::new() }
    }

    /// A job's success on a machine also ends that machine's trouble in a rollout, as when a child is tried again.
    pub fn with_its_machine(self) -> impl Iterator<Item = Self> {
        let is_of_job = self.event == AlertEvent::Recovered
            && self.alert.job.is_some()
            && self.alert.subject.matches('/').count() == 1;
        let own = self.alert.machine.as_ref().filter(|_| is_of_job).map(|machine| {
            let [id, subject] = [&self.alert.id, &self.alert.subject].map(|whole| format!("{whole}/{machine}"));
            Self { alert: Alert { id, subject, ..self.alert.clone() }, ..self.clone() }
        });
        [self].into_iter().chain(own)
    }

    pub fn of_machine(machine: Stored) -> outrigger_db::Result<Self> {
        let (site, status) = machine.clone().into_machine()?;
        let (event, how) = match status.phase {
            MachinePhase::Online => (AlertEvent::Recovered, "is online again"),
            _ => (AlertEvent::MachineOffline, "is offline"),
        };
        let alert = Alert {
            subject: format!("machine/{}", site.name),
            summary: format!("Machine {} in cluster {} {how}", site.name, site.cluster),
            machine: Some(site.name),
            at: status.worker.since.max(status.node.since).unwrap_or_else(Timestamp::now),
            ..Alert::default()
        };
        Ok(Self::new(event, machine, true, alert))
    }

    /// Notes it among the troubles, and gives it if it is news. Each failure is; a run of missed times is news once.
    pub fn judge(mut self, troubles: &mut Troubles) -> Option<Self> {
        let is_news = match self.event {
            _ if !self.lasts => true,
            AlertEvent::Recovered => {
                self.ends = std::mem::take(troubles.get_mut(&self.alert.subject)?);
                !self.ends.is_empty()
            }
            event => {
                troubles.entry(self.alert.subject.clone()).or_default().insert(event) || event == AlertEvent::Failed
            }
        };
        is_news.then_some(self)
    }

    pub fn concerns(&self, rule: &AlertRuleSpec) -> bool {
        concerns(rule, self.event, &self.ends, &self.labels)
    }
}

/// A rule hears of a recovery only from what it would have heard of, unless it asks for nothing else.
pub fn concerns<'a>(
    rule: &AlertRuleSpec,
    event: AlertEvent,
    ends: impl IntoIterator<Item = &'a AlertEvent>,
    labels: &Labels,
) -> bool {
    let heard = ends.into_iter().any(|event| rule.events.contains(event)) || rule.events == [AlertEvent::Recovered];
    rule.events.contains(&event)
        && (event != AlertEvent::Recovered || heard)
        && rule.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

#[cfg(test)]
mod tests {
    use AlertEvent::{Failed, MachineOffline, Missed, Recovered};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_run_is_an_event_only_when_it_has_gone_wrong_or_well() {
        let due = "2026-01-01T00:00:00Z";
        for (status, expected) in [
            (json!({"phase": "Running", "scheduledAt": due, "late": true}), None),
            (json!({"phase": "Queued", "scheduledAt": due, "late": true}), Some(Missed)),
            (json!({"phase": "Skipped", "scheduledAt": due}), Some(Missed)),
            (json!({"phase": "Skipped"}), None),
            (json!({"phase": "Cancelled", "scheduledAt": due, "reason": "cancelled on request"}), None),
            (json!({"phase": "Cancelled", "scheduledAt": due, "reason": "replaced by run a"}), Some(Missed)),
            (json!({"phase": "TimedOut"}), Some(Failed)),
            (json!({"phase": "Failed", "stdout": "Removed"}), None),
            (json!({"phase": "Failed", "rollout": {"total": 2}}), None),
            (json!({"phase": "Failed", "rollout": {"total": 2, "succeeded": 1, "skipped": 1}}), Some(Failed)),
            (json!({"phase": "Failed", "rollout": {"total": 0}}), Some(Failed)),
        ] {
            assert_eq!(event_of(&from_value(status.clone()).unwrap()), expected, "{status}");
        }
    }

    #[test]
    fn each_failure_is_told_but_missed_times_and_a_recovery_once() {
        let told = |wanted: &[AlertEvent], events: &[AlertEvent]| {
            let (rule, mut troubles) = (from_value(json!({"events": wanted})).unwrap(), Troubles::new());
            let happening = |event| Happening {
                event,
                labels: Labels::new(),
                lasts: true,
                alert: Alert::default(),
                ends: BTreeSet::new(),
            };
            let news = events.iter().filter_map(|event| happening(*event).judge(&mut troubles));
            news.filter(|news| news.concerns(&rule)).map(|news| news.event).collect::<Vec<_>>()
        };
        let events = [Recovered, Failed, Failed, Missed, Missed, Recovered, Recovered, Missed, Recovered];
        assert_eq!(told(&[Failed, Missed, Recovered], &events), [Failed, Failed, Missed, Recovered, Missed, Recovered]);
        assert_eq!(told(&[Failed, Recovered], &events), [Failed, Failed, Recovered]);
        assert_eq!(told(&[Recovered], &events), [Recovered, Recovered]);
        assert_eq!(told(&[MachineOffline, Recovered], &events), []);
    }
}
