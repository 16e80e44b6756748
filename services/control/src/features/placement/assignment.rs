//! Turns offers into signed batches, with their secrets sealed to the machine.

use outrigger_db::{Result, audit::NewEntry, machines::Worker, queue::Offer};
use outrigger_identity::sealing;
use outrigger_model::kinds::{ENGINE_HANDLERS, RunSpec, with_unix_lines};
use outrigger_proto::{
    internal::v1::DispatchResponse,
    v1::{Assignment, Batch, Command, Folders, Handler, assignment::Work},
};
use outrigger_telemetry::step;
use prost::Message;
use uuid::Uuid;

use super::{
    board::Delivery,
    choice::{Choices, Unplaced},
};
use crate::features::context::Context;

/// An engine's input is not in its run's spec. Whoever owns such runs makes it when the run is offered.
#[tonic::async_trait]
pub trait EngineInput: Send + Sync {
    /// The input, or why the run cannot start.
    async fn input(&self, context: &Context, worker: &Worker, offer: &Offer) -> Result<Result<String, String>>;
}

/// A batch ends once it has passed this.
const BATCH_BYTES: usize = 1024 * 1024;

/// The assignment for an offer and the audit entry for its secrets, or why the run cannot start.
async fn assignment(
    context: &Context,
    engine: &dyn EngineInput,
    worker: &Worker,
    offer: &Offer,
) -> Result<Result<(Assignment, Option<NewEntry>), String>> {
    let Context { db, secrets, .. } = context;
    let Ok(spec) = serde_json::from_str::<RunSpec>(&offer.spec) else {
        return Ok(Err("this release cannot read its spec".into()));
    };
    // It was queued while no machine could take it, and several may have joined since.
    if let Some(unplaced) = Unplaced::of(&spec)
        && let Err(why) = Choices::new(db, &worker.project).only_machine(&unplaced).await?
    {
        return Ok(Err(format!("spec.placement: {why}")));
    }
    let step = step!(
        offer.traceparent.as_deref().unwrap_or_default(),
        "place",
        outrigger.run = offer.run,
        outrigger.machine = worker.site.name
    );
    let input = match &spec.handler {
        Some(name) if name.starts_with(ENGINE_HANDLERS) => engine.input(context, worker, offer).await?,
        _ => Ok(spec.input.to_string()),
    };
    let input = match input {
        Ok(input) => input,
        Err(why) => return Ok(Err(why)),
    };
    let mut whereabouts = vec![("OUTRIGGER_MACHINE", &worker.site.name), ("OUTRIGGER_CLUSTER", &worker.site.cluster)];
    let mut folders = Folders { are_needed: spec.has_folders(), ..Folders::default() };
    if let Some(of) = &spec.step {
        whereabouts.extend([("OUTRIGGER_WORKFLOW_RUN", &of.run), ("OUTRIGGER_STEP", &of.name)]);
        folders.is_step = true;
        folders.has_inputs = spec.handler.is_none()
            && !of.inputs.is_empty()
            && db.has_artifacts(&worker.project, &of.run, &of.inputs).await?;
    }
    let whereabouts = whereabouts.into_iter();
    let mut assignment = Assignment {
        traceparent: step.traceparent(),
        fence: Some(offer.fence),
        // A job may call a program that uses them.
        folders: (spec.handler.is_none() && (folders.are_needed || offer.job.is_some())).then_some(folders),
        run: offer.run.clone(),
        lost_after_ms: spec.lost_after().millis(),
        timeout_ms: spec.timeout.unwrap_or_default().millis(),
        working_dir: spec.working_dir.unwrap_or_default(),
        user: spec.user.unwrap_or_default(),
        job: offer.job.clone().unwrap_or_default(),
        env: spec.env.into_iter().chain(whereabouts.map(|(name, value)| (name.to_owned(), value.clone()))).collect(),
        work: Some(match (spec.handler, spec.script) {
            (Some(name), _) => Work::Handler(Handler { name, input }),
            (None, Some(script)) => Work::Script(with_unix_lines(&script)),
            (None, None) => Work::Command(Command { argv: spec.command }),
        }),
        ..Assignment::default()
    };
    if spec.secrets.is_empty() {
        return Ok(Ok((assignment, None)));
    }
    Ok(secrets.for_run(&worker.project, &spec.secrets).await?.and_then(|values| {
        let sealed = sealing::seal(&worker.sealing_key, &values.encode_to_vec(), &sealing::context(&assignment));
        assignment.sealed_secrets = sealed.map_err(|error| error.to_string())?.into();
        let entry = NewEntry {
            project: worker.project.clone(),
            actor: "control".into(),
            action: "deliver".into(),
            targets: spec.secrets.values().map(|name| format!("secret/{name}")).collect(),
            refused: false,
            detail: format!("to attempt {} of run/{} on machine/{}", offer.fence.attempt, offer.run, worker.site.name),
        };
        Ok((assignment, Some(entry)))
    }))
}

/// The batches of a delivery. A run that cannot start is failed, and a secret is audited before it is sent.
pub async fn prepare(
    context: &Context,
    engine: &dyn EngineInput,
    delivery: &Delivery,
    log_limit: u64,
) -> Result<Vec<DispatchResponse>> {
    let (db, signer) = (&context.db, context.keys.signer.get());
    let (mut assignments, mut entries) = (Vec::new(), Vec::new());
    for offer in &delivery.offers {
        match assignment(context, engine, &delivery.worker, offer).await? {
            Ok((assignment, entry)) => {
                assignments.push(Assignment { log_limit, ..assignment });
                entries.extend(entry);
            }
            Err(reason) => db.fail_offer(offer.fence, &reason).await?,
        }
    }
    if !entries.is_empty() {
        db.audit(&entries).await?;
    }

    let (mut rest, mut responses) = (assignments.into_iter().peekable(), Vec::new());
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
    Ok(responses)
}
