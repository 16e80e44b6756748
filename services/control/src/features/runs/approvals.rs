//! A person's answer to a step that waits for one.

use outrigger_db::{Stored, audit::NewEntry};
use outrigger_model::{
    Invalid, Kind,
    kinds::{Phase, RunSpec, RunStatus, Step, WorkflowRun},
    unknown_name,
};
use outrigger_proto::{Reason, v1::DecideRequest};
use tonic::Status;

use super::Runs;
use crate::authz::{self, Subject, Target, Verb, allows, authorise};

const MAX_COMMENT_BYTES: usize = 512;

/// With no name, an answer that is sent twice could reach the next question, so there must be only one.
fn approval<'a>(workflow: &'a WorkflowRun, name: &str) -> Result<&'a Step, String> {
    let approvals: Vec<_> = workflow.steps.iter().filter(|step| step.approval.is_some()).collect();
    let names: Vec<_> = approvals.iter().map(|step| step.name.as_str()).collect();
    match (&approvals[..], name) {
        ([], _) => Err(format!("workflow {} has no approval", workflow.name)),
        ([only], "") => Ok(only),
        (_, "") => Err(format!("give --step, with one of {}", names.join(", "))),
        _ => approvals
            .iter()
            .copied()
            .find(|step| step.name == name)
            .ok_or_else(|| unknown_name("approval", name, &names)),
    }
}

/// A rule may give the verb on workflows, or on their runs.
fn authorise_answer(subject: &Subject, run: &Stored, workflow: &WorkflowRun) -> Result<(), Status> {
    if allows(subject, Verb::Approve, Target::Kind(Kind::Run).within(&run.scope).one(&run.name, &run.labels.0)) {
        return Ok(());
    }
    authorise(
        subject,
        Verb::Approve,
        Target::Kind(Kind::Workflow).within(&run.scope).one(&workflow.name, &workflow.labels),
    )
    .map(drop)
}

impl Runs {
    /// Gives the step's name.
    pub async fn decide(&self, subject: &Subject, request: DecideRequest) -> Result<String, Status> {
        let DecideRequest { project, run, mut step, approved, comment } = request;
        if comment.len() > MAX_COMMENT_BYTES || comment.contains(char::is_control) {
            return Err(Invalid::new("comment", "it is one line of 512 bytes at most").into());
        }
        let filter = authz::filter(subject, Verb::Get, Kind::Run, &project)?;
        let (_, mut run) = self.find(&filter, &run).await?;
        if let Some(of) = run.parse_spec::<RunSpec>()?.step.filter(|of| step.is_empty() || of.name == step) {
            (run, step) = (self.find(&filter, &of.run).await?.1, of.name);
        }
        let refuse = |why: String| Reason::Refused.status(why);
        let workflow = run.parse_spec::<RunSpec>()?.workflow;
        let workflow = workflow.ok_or_else(|| refuse(format!("run {} is not a workflow's", run.name)))?;
        authorise_answer(subject, &run, &workflow)?;
        let name = &approval(&workflow, &step).map_err(Invalid::at("step"))?.name;

        let RunStatus { steps, phase: whole, .. } = run.parse_status()?;
        let status = steps.into_iter().find(|status| status.name == *name).unwrap_or_default();
        let Some((id, _)) = self.context.db.find_run(&filter.project, &status.run).await? else {
            let now = if whole.is_final() {
                format!("its workflow has ended {whole}")
            } else {
                format!("it is {}", status.phase)
            };
            return Err(refuse(format!("step {name} does not wait for an answer: {now}")));
        };
        let (phase, action, done) =
            if approved { (Phase::Succeeded, "approve", "approved") } else { (Phase::Failed, "reject", "rejected") };
        let comment = if comment.trim().is_empty() { String::new() } else { format!(": {}", comment.trim()) };
        let reason = format!("{done} by {}{comment}", subject.starter());
        let entry = NewEntry {
            project: filter.project.clone(),
            actor: subject.actor(),
            action: action.into(),
            targets: vec![format!("run/{}", run.name), format!("workflow/{}", workflow.name)],
            refused: false,
            detail: format!("step {name}{comment}"),
        };
        if !self.context.db.decide_step(id, phase, &reason, &entry).await? {
            let found = self.context.db.find_run(&filter.project, &status.run).await?;
            let earlier = found.map(|(_, run)| run.parse_status::<RunStatus>()).transpose()?.unwrap_or_default();
            // The reply to the same answer may have been lost.
            if (earlier.phase, &earlier.reason) != (phase, &reason) {
                let why = if earlier.phase.is_final() { &earlier.reason } else { "its time is up" };
                return Err(refuse(format!("step {name} no longer waits for an answer: {why}")));
            }
        }
        Ok(name.clone())
    }
}
