//! An idempotency key stands for one request. Sent with another, it is refused, and never answered with the earlier run.

use outrigger_db::Stored;
use outrigger_model::{kinds::RunSpec, parse_json, parse_spec};
use outrigger_proto::{Reason, v1::Submission};
use serde_json::Value;
use tonic::Status;

pub fn reused(run: &str) -> Status {
    Reason::IdempotencyKeyReused.status(format!("this key started run {run}, whose spec differs; give another key"))
}

/// Gives the earlier run's spec. Labels can be changed later, and so can a job, so those show nothing.
pub fn check_same(submission: &Submission, earlier: &Stored) -> Result<RunSpec, Status> {
    let stored: RunSpec = earlier.parse_spec()?;
    let mut wanted: Value = parse_json(if submission.spec.is_empty() { "{}" } else { &submission.spec }, "spec")?;
    if !submission.job.is_empty() {
        let patch = std::mem::replace(&mut wanted, serde_json::json!(stored));
        json_patch::merge(&mut wanted, &patch);
    }
    let mut wanted: RunSpec = parse_spec(&wanted.to_string())?;
    // Control chose that, or a migration did.
    if wanted.lacks_placement() {
        (wanted.placement.machine, wanted.placement.anywhere) =
            (stored.placement.machine.clone(), stored.placement.anywhere);
    }
    if wanted == stored { Ok(stored) } else { Err(reused(&earlier.name)) }
}
