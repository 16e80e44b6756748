//! What a run that has ended is tried again with.

use outrigger_db::resources::{Filter, Stored};
use outrigger_model::{
    Kind,
    kinds::{Phase, RunSpec, RunStatus, to_json},
    names::{JOB_LABEL, PARENT_LABEL},
    parse_spec,
};
use outrigger_proto::{Reason, v1::Submission};
use tonic::Status;

use super::invalid;
use crate::Control;

fn phase(run: &Stored) -> Phase {
    serde_json::from_str::<RunStatus>(&run.status).unwrap_or_default().phase
}

impl Control {
    /// With `failed`, only what did not succeed. Also gives the job that the new run is to be named for.
    pub(super) async fn again(&self, project: &str, run: Stored, failed: bool) -> Result<(Submission, String), Status> {
        let refuse = |why: &str| Err(Reason::Refused.status(format!("run {} {why}", run.name)));
        let mut spec: RunSpec = parse_spec(&run.spec).map_err(invalid)?;
        match (&mut spec.rollout, phase(&run)) {
            (_, phase) if !phase.is_final() => return refuse("has not ended; wait for it, or cancel it"),
            (None, Phase::Succeeded) if failed => return refuse("succeeded; leave out --failed to run it again"),
            (Some(rollout), _) if failed => {
                let selector = format!("{PARENT_LABEL}={}", run.name).parse().map_err(Status::internal)?;
                let (mut children, mut machines) = (0, std::collections::BTreeSet::new());
                let machine = |child: &Stored| serde_json::from_str::<RunSpec>(&child.spec).ok()?.placement.machine;
                let note = |page: Vec<Stored>, _| {
                    children += page.len();
                    machines.extend(page.iter().filter(|child| phase(child) != Phase::Succeeded).filter_map(machine));
                };
                self.db.snapshot(&Filter { selector, ..Filter::all(project, Kind::Run) }, note).await?;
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
        labels.remove(PARENT_LABEL);
        let job = labels.get(JOB_LABEL).cloned().unwrap_or_default();
        Ok((Submission { spec: to_json(&spec), labels, ..Submission::default() }, job))
    }
}
