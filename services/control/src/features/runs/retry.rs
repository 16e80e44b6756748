//! What a run that has ended is tried again with.

use std::collections::BTreeSet;

use outrigger_db::{Stored, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{Graph, Phase, Progress, RunSpec, RunStatus, StepPhase, WorkflowRun, WorkflowSpec},
    names::{FIRED_BY_LABEL, JOB_LABEL, PARENT_LABEL},
};
use outrigger_proto::{
    Reason,
    v1::{Submitted, applied::Outcome},
};
use tonic::Status;

use super::{Runs, request::Wanted};
use crate::{
    authz::{self, Subject, Verb},
    features::{
        placement::{Choices, run_name},
        workflows,
    },
};

fn phase(run: &Stored) -> outrigger_db::Result<Phase> {
    Ok(run.parse_status::<RunStatus>()?.phase)
}

/// The machine of a rollout's child, and how the child ended.
fn outcome(child: &Stored) -> outrigger_db::Result<(String, Phase)> {
    Ok((child.parse_spec::<RunSpec>()?.placement.machine.unwrap_or_default(), phase(child)?))
}

/// The machines on which a rollout did not succeed. Gives nothing if too many of its children are gone to tell.
fn unsucceeded(
    named: Option<&BTreeSet<String>>,
    progress: Progress,
    children: &[(String, Phase)],
) -> Option<BTreeSet<String>> {
    let machines = |has_succeeded: bool| -> BTreeSet<String> {
        let such = children.iter().filter(|(_, phase)| (*phase == Phase::Succeeded) == has_succeeded);
        such.map(|(machine, _)| machine.clone()).collect()
    };
    let (well, ill) = (machines(true), machines(false));
    let succeeded = well.len().max(progress.succeeded as usize);
    match named {
        // A machine that it names has no child if it did not match, and has not succeeded either.
        Some(named) if well.len() == succeeded => Some(named - &well),
        _ => (succeeded + ill.len() >= named.map_or(progress.total as usize, BTreeSet::len)).then_some(ill),
    }
}

impl Runs {
    pub async fn retry(
        &self,
        subject: &Subject,
        project: &str,
        run: &str,
        failed: bool,
        idempotency_key: &str,
    ) -> Result<Submitted, Status> {
        let (_, earlier) = self.find(&authz::filter(subject, Verb::Get, Kind::Run, "")?, run).await?;
        let mut wanted = self.again(project, earlier, failed).await?;
        wanted.is_as_stored = self.is_stored_workflow(subject, &wanted).await;
        let job = wanted.spec.workflow.as_ref().map(|it| it.name.clone()).or(wanted.job.clone()).unwrap_or_default();
        let resumes = wanted.spec.workflow.as_ref().is_some_and(|it| it.resumes.is_some());
        let checked = self.check(subject, wanted, false).await?;
        let key = if idempotency_key.is_empty() { String::new() } else { format!("{run}\0{idempotency_key}") };
        let name = run_name(&job, &key);
        // It would do again what the first retry has done.
        if resumes
            && let Some(later) = self.context.db.retry_of(project, &job, run).await?.filter(|later| *later != name)
        {
            let why = format!(
                "run {run} has been retried as run {later}; retry that one, or leave out --failed to run it all"
            );
            return Err(Reason::Refused.status(why));
        }
        let mut draft = checked.draft(name.clone(), &Default::default());
        draft.pin(&self.context, &mut Choices::new(&self.context.db, project), "").await?;
        let created =
            self.resources.store(subject, project, vec![draft], false).await?[0].outcome() == Outcome::Created;
        Ok(Submitted {
            name,
            created,
            rollout: checked.template.is_rollout(),
            workflow: checked.template.is_workflow(),
        })
    }

    /// Whether starting its workflow now would run the same, so that the verb `start` is enough.
    async fn is_stored_workflow(&self, subject: &Subject, wanted: &Wanted) -> bool {
        let mut spec = wanted.spec.clone();
        let Some(workflow) = &mut spec.workflow else { return false };
        (workflow.resumes, workflow.undone) = Default::default();
        let now = self.of_workflow(subject, &workflow.name.clone(), &wanted.parameters).await;
        now.is_ok_and(|now| now.spec == spec && now.labels == wanted.labels)
    }

    /// Takes each step's `undoes` from the workflow as it is now, so that its author can settle what a retry keeps.
    async fn refresh_undoes(&self, project: &str, workflow: &mut WorkflowRun) -> outrigger_db::Result<()> {
        let found = self.context.db.find(&Filter::all(project, Kind::Workflow), &workflow.name).await?.pop();
        let Some(stored) = found else { return Ok(()) };
        for now in stored.parse_spec::<WorkflowSpec>()?.steps {
            if let Some(step) = workflow.steps.iter_mut().find(|step| step.name == now.name) {
                step.undoes = now.undoes.or(step.undoes.take());
            }
        }
        Ok(())
    }

    /// With `failed`, only what did not succeed.
    async fn again(&self, project: &str, run: Stored, failed: bool) -> Result<Wanted, Status> {
        let refuse = |why: &str| Err(Reason::Refused.status(format!("run {} {why}", run.name)));
        let mut spec: RunSpec = run.parse_spec()?;
        if spec.is_session() {
            return refuse("is an ssh session, which cannot be made again");
        }
        if let Some(step) = &spec.step {
            return refuse(&format!("is a step of a workflow; retry run {} with --failed", step.run));
        }
        match (&mut spec.rollout, phase(&run)?) {
            (_, phase) if !phase.is_final() => return refuse("has not ended; wait for it, or cancel it"),
            (None, Phase::Succeeded) if failed => return refuse("succeeded; leave out --failed to run it again"),
            (Some(rollout), _) if failed => {
                let selector = format!("{PARENT_LABEL}={}", run.name).parse().map_err(Status::internal)?;
                let mut outcomes = Vec::new();
                let note = |page: Vec<Stored>, _| outcomes.extend(page.iter().map(outcome));
                self.context.db.snapshot(&Filter { selector, ..Filter::all(project, Kind::Run) }, note).await?;
                let children = outcomes.into_iter().collect::<outrigger_db::Result<Vec<_>>>()?;
                let progress = run.parse_status::<RunStatus>()?.rollout.unwrap_or_default();
                // One that was skipped or cancelled before it had children is tried whole.
                if progress.total > 0 || !children.is_empty() {
                    let Some(machines) = unsucceeded(rollout.machines.as_ref(), progress, &children) else {
                        return refuse(
                            "has lost children to a delete or to retention, so it is not known where it did not succeed; leave out --failed to run it on every machine, or start it anew with --machine",
                        );
                    };
                    if machines.is_empty() {
                        return refuse("succeeded on every machine; leave out --failed to run it again");
                    }
                    rollout.machines = Some(machines);
                }
            }
            _ => {}
        }
        let RunStatus { parameters, overrides, steps: earlier, .. } = run.parse_status()?;
        let mut steps = None;
        if let Some(workflow) = &mut spec.workflow {
            // One that ended before it began has taken nothing over.
            let has_begun = earlier.iter().any(|step| !step.kept && step.phase != StepPhase::Pending);
            let source = if has_begun { Some(run.name.clone()) } else { workflow.resumes.take() };
            workflow.resumes = source.filter(|_| failed);
            if failed {
                self.refresh_undoes(project, workflow).await?;
            }
            workflow.undone = match failed {
                true if has_begun => workflows::undone(workflow, &earlier),
                true => std::mem::take(&mut workflow.undone),
                false => Default::default(),
            };
            if failed {
                let graph = Graph::of(&workflow.steps)?;
                let next = workflows::kept_by_retry(workflow, &graph, &earlier);
                if let Some(doubt) = workflows::doubt(workflow, &graph, &earlier, &next) {
                    return refuse(&format!(
                        "cannot keep its steps: {doubt}; in workflow {}, give the former `undoes: [STEP]` or `undoes: []` and retry again, or leave out --failed to run it all",
                        workflow.name
                    ));
                }
                steps = Some(next);
            }
        }
        let mut labels = run.labels.0;
        labels.retain(|key, _| ![PARENT_LABEL, FIRED_BY_LABEL].contains(&key.as_str()));
        Ok(Wanted {
            spec,
            job: labels.get(JOB_LABEL).cloned(),
            parameters,
            overrides,
            is_as_stored: false,
            labels,
            steps,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_child_that_is_gone_is_never_taken_to_have_succeeded_or_to_have_failed() {
        let progress: Progress = from_value(json!({"total": 2, "succeeded": 1, "failed": 1})).unwrap();
        let both = [("a".to_owned(), Phase::Succeeded), ("b".to_owned(), Phase::Failed)];
        let (named, b) = (BTreeSet::from(["a", "b"].map(str::to_owned)), BTreeSet::from(["b".to_owned()]));
        for (named, left, expected) in [
            (None, &both[..], Some(&b)),
            (None, &both[1..], Some(&b)),
            (None, &both[..1], None),
            (None, &both[..0], None),
            (Some(&named), &both[..], Some(&b)),
            (Some(&named), &both[1..], Some(&b)),
            (Some(&named), &both[..1], Some(&b)),
            (Some(&named), &both[..0], None),
        ] {
            assert_eq!(unsucceeded(named, progress, left).as_ref(), expected, "{named:?} {left:?}");
        }
    }
}
