//! What someone who retries a workflow may not expect.

use outrigger_client::{
    Client, Kind, Reference,
    kinds::{RunSpec, RunStatus, When},
};
use serde_json::json;

/// Absent if the run is no workflow's, or cannot be read. The retry itself then says what is wrong.
pub async fn of_retry(client: &Client, run: &str, keeps: bool) -> Option<Vec<String>> {
    let run = client.get(&Reference::new(Kind::Run, run)).await.ok()?;
    let status: RunStatus = run.status_as().ok()?;
    let workflow = serde_json::from_value::<RunSpec>(run.spec).ok()?.workflow?;
    let jobs = workflow.jobs.iter().map(|(name, job)| (Kind::Job, name, "", json!(job.spec)));
    let mut notes = Vec::new();
    for (kind, name, part, then) in jobs.chain([(Kind::Workflow, &workflow.name, "/steps", json!(workflow.steps))]) {
        if client.get(&Reference::new(kind, name)).await.is_ok_and(|now| now.spec.pointer(part) != Some(&then)) {
            let kind = kind.singular();
            notes.push(format!("warning: {kind} {name} has changed since, and this runs it as it was; `run workflow/{}` runs it as it is", workflow.name));
        }
    }
    for (step, status) in workflow.steps.iter().zip(&status.steps) {
        if keeps && step.when == When::Always && step.undoes.is_empty() && !status.run.is_empty() {
            notes.push(format!("warning: step {} has run, and the steps before it are kept; if it takes back what one did, give it undoes", step.name));
        }
    }
    Some(notes)
}
