//! What someone who retries a workflow may not expect.

use outrigger_client::{Client, Kind, Reference, Resource, kinds::RunSpec};
use serde_json::{Value, json};

/// A retry takes `undoes` from the workflow as it is now, so a change of that is no surprise.
fn without_undoes(mut steps: Value) -> Value {
    for step in steps.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        step.remove("undoes");
    }
    steps
}

/// Absent if the run is no workflow's, or cannot be read. The retry itself then says what is wrong.
pub async fn of_retry(client: &Client, run: &str) -> Option<Vec<String>> {
    let run = client.get(&Reference::new(Kind::Run, run)).await.ok()?;
    let workflow = serde_json::from_value::<RunSpec>(run.spec).ok()?.workflow?;
    let jobs = workflow.jobs.iter().map(|(name, job)| (Kind::Job, name, "", json!(job.spec)));
    let mut notes = Vec::new();
    for (kind, name, part, then) in jobs.chain([(Kind::Workflow, &workflow.name, "/steps", json!(workflow.steps))]) {
        let differs = |now: Resource| now.spec.pointer(part).cloned().map(without_undoes) != Some(without_undoes(then));
        if client.get(&Reference::new(kind, name)).await.is_ok_and(differs) {
            let kind = kind.singular();
            notes.push(format!("warning: {kind} {name} has changed since, and this runs it as it was; `run workflow/{}` runs it as it is", workflow.name));
        }
    }
    Some(notes)
}
