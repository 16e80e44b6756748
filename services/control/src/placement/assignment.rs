//! Turns offers into signed batches.

use outrigger_db::queue::Offer;
use outrigger_identity::signing::Signer;
use outrigger_model::kinds::RunSpec;
use outrigger_proto::{
    internal::v1::DispatchResponse,
    v1::{Assignment, Batch, Command, Handler, assignment::Work},
};
use prost::Message;
use uuid::Uuid;

use super::board::Delivery;

/// A batch ends once it has passed this.
const BATCH_BYTES: usize = 1024 * 1024;

fn assignment(offer: Offer) -> Assignment {
    // With no work, the worker fails the attempt, and the run gets an end like any other.
    let mut assignment =
        Assignment { fence: Some(offer.fence), run: offer.run, lost_after_ms: 60_000, ..Assignment::default() };
    let Ok(spec) = serde_json::from_str::<RunSpec>(&offer.spec) else { return assignment };
    assignment.lost_after_ms = spec.lost_after().millis();
    assignment.timeout_ms = spec.timeout.unwrap_or_default().millis();
    assignment.working_dir = spec.working_dir.unwrap_or_default();
    assignment.env = spec.env;
    assignment.work = Some(match (spec.handler, spec.script) {
        (Some(name), _) => Work::Handler(Handler { name, input: spec.input.to_string() }),
        (None, Some(script)) => Work::Script(script),
        (None, None) => Work::Command(Command { argv: spec.command }),
    });
    assignment
}

pub fn sign(signer: &Signer, delivery: Delivery) -> Vec<DispatchResponse> {
    let mut rest = delivery.offers.into_iter().map(assignment).peekable();
    let mut responses = Vec::new();
    while rest.peek().is_some() {
        let (mut assignments, mut bytes) = (Vec::new(), 0);
        while let Some(assignment) = rest.next_if(|_| bytes < BATCH_BYTES) {
            bytes += assignment.encoded_len();
            assignments.push(assignment);
        }
        let batch = Batch {
            id: Uuid::new_v4().as_bytes().to_vec().into(),
            machine_uid: delivery.worker.machine.to_string(),
            challenge: delivery.challenge.clone(),
            assignments,
        };
        responses.push(DispatchResponse {
            session: delivery.session,
            assignments: batch.assignments.len() as u32,
            batch: Some(signer.sign(&batch)),
        });
    }
    responses
}
