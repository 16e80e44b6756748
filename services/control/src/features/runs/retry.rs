//! What a run that has ended is tried again with.

use outrigger_db::{Stored, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{Phase, RunSpec, RunStatus, to_json},
    names::{FIRED_BY_LABEL, JOB_LABEL, PARENT_LABEL},
};
use outrigger_proto::{
    Reason,
    v1::{Submission, Submitted, applied::Outcome},
};
use tonic::Status;

use super::Runs;
use crate::{
    authz::Subject,
    features::{
        placement::{Choices, run_name},
        resources::Draft,
    },
};

fn phase(run: &Stored) -> outrigger_db::Result<Phase> {
    Ok(run.parse_status::<RunStatus>()?.phase)
}

/// The machine of a rollout's child, unless the child has succeeded.
fn machine_to_retry(child: &Stored) -> outrigger_db::Result<Option<String>> {
    Ok(if phase(child)? == Phase::Succeeded { None } else { child.parse_spec::<RunSpec>()?.placement.machine })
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
        let (_, earlier) = self.find(subject, project, run).await?;
        let (again, job) = self.again(project, earlier, failed).await?;
        let (template, _) = self.template(subject, project, "", &again.spec).await?;
        let key = if idempotency_key.is_empty() { String::new() } else { format!("{run}\0{idempotency_key}") };
        let name = run_name(&job, &key);
        let mut draft = Draft::of_run(&template, name.clone(), again.labels);
        draft.pin(&self.context, &mut Choices::new(&self.context.db, project), "").await?;
        let created =
            self.resources.store(subject, project, vec![draft], false).await?[0].outcome() == Outcome::Created;
        Ok(Submitted { name, created, rollout: template.is_rollout() })
    }

    /// With `failed`, only what did not succeed. Also gives the job that the new run is to be named for.
    async fn again(&self, project: &str, run: Stored, failed: bool) -> Result<(Submission, String), Status> {
        let refuse = |why: &str| Err(Reason::Refused.status(format!("run {} {why}", run.name)));
        let mut spec: RunSpec = run.parse_spec()?;
        match (&mut spec.rollout, phase(&run)?) {
            (_, phase) if !phase.is_final() => return refuse("has not ended; wait for it, or cancel it"),
            (None, Phase::Succeeded) if failed => return refuse("succeeded; leave out --failed to run it again"),
            (Some(rollout), _) if failed => {
                let selector = format!("{PARENT_LABEL}={}", run.name).parse().map_err(Status::internal)?;
                let mut outcomes = Vec::new();
                let note = |page: Vec<Stored>, _| outcomes.extend(page.iter().map(machine_to_retry));
                self.context.db.snapshot(&Filter { selector, ..Filter::all(project, Kind::Run) }, note).await?;
                let children = outcomes.len();
                let machines = outcomes
                    .into_iter()
                    .filter_map(Result::transpose)
                    .collect::<Result<std::collections::BTreeSet<_>, _>>()?;
                // One that was skipped or cancelled before it had children is tried whole.
                if children > 0 && machines.is_empty() {
                    return refuse("succeeded on every machine; leave out --failed to run it again");
                } else if children > 0 {
                    rollout.machines = Some(machines);
                }
            }
            _ => {}
        }
        let mut labels = run.labels.0;
        labels.retain(|key, _| ![PARENT_LABEL, FIRED_BY_LABEL].contains(&key.as_str()));
        let job = labels.get(JOB_LABEL).cloned().unwrap_or_default();
        Ok((Submission { spec: to_json(&spec), labels, ..Submission::default() }, job))
    }
}
