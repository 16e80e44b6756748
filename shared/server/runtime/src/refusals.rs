//! Refused calls, on their way to the audit log.

use std::{
    fmt::Display,
    num::NonZeroU32,
    sync::{Arc, OnceLock},
    time::Duration,
};

use outrigger_dial::Backoff;
use outrigger_model::DEFAULT_PROJECT;
use outrigger_proto::internal::v1::{RecordRefusalsRequest, Refusal, authority_service_client::AuthorityServiceClient};
use tokio::sync::mpsc;
use tonic::transport::Channel;

use crate::{CallPermit, Caller, Lifecycle, RateLimit};

/// While the audit log cannot be reached, this many wait. Later ones are only in the service's own log.
const MAX_WAITING: usize = 4096;
const BATCH: usize = 256;
/// So many of one actor's are audited in an hour. Without that, any token could fill the database, and the queue of the others.
const PER_ACTOR: NonZeroU32 = NonZeroU32::new(1000).expect("it is not zero");

/// Whom a call turned out to be from. The guard puts one in each request, and whatever checks its token fills it in.
#[derive(Clone, Default)]
pub struct Attribution(Arc<Known>);

#[derive(Default)]
struct Known {
    project_and_actor: OnceLock<(String, String)>,
    target: OnceLock<String>,
}

impl Attribution {
    pub fn set(&self, project: &str, actor: String) {
        let _ = self.0.project_and_actor.set((project.to_owned(), actor));
    }

    /// Says what the call is about, as in job/backup. It may be a caller's own text.
    pub fn concerns(&self, kind: &str, name: &str) {
        if !name.is_empty() {
            let _ = self.0.target.set(format!("{kind}/{name:.253}"));
        }
    }
}

type Queue = mpsc::Sender<(Refusal, Option<CallPermit>)>;

#[derive(Clone, Default)]
pub(crate) struct Refusals(Arc<OnceLock<(Queue, RateLimit)>>);

impl Lifecycle {
    /// Logs a refusal, and has it audited if this service can.
    pub fn refused(&self, caller: Caller, attribution: &Attribution, action: &str, why: &str) {
        let (project, actor) = attribution.0.project_and_actor.get().cloned().unwrap_or_else(|| {
            (DEFAULT_PROJECT.to_owned(), caller.peer.map_or_else(|| "unknown".to_owned(), |peer| peer.to_string()))
        });
        let detail = format!("{why} (from {})", caller.address.ip().to_canonical());
        tracing::info!(project, actor, action, detail, "refused");
        if let Some((queue, rate)) = self.refusals.0.get()
            && rate.spend(&actor).is_ok()
        {
            // With the permit, a stop waits until it is written.
            let permit = self.admission.admit().ok().filter(|_| self.role == outrigger_identity::PeerRole::Control);
            let target = attribution.0.target.get().cloned().unwrap_or_default();
            let _ = queue.try_send((Refusal { project, actor, action: action.to_owned(), detail, target }, permit));
        }
    }

    /// Has refusals written, in batches. A batch that fails is tried again.
    pub fn audit_refusals<F, E>(&self, write: impl Fn(Vec<Refusal>) -> F + Send + 'static)
    where
        F: Future<Output = Result<(), E>> + Send,
        E: Display + Send,
    {
        let (queue, mut waiting) = mpsc::channel(MAX_WAITING);
        let _ = self.refusals.0.set((queue, RateLimit::per_hour("refusals", PER_ACTOR)));
        self.tasks.spawn_loop("audit", async move {
            let mut batch = Vec::new();
            while waiting.recv_many(&mut batch, BATCH).await > 0 {
                let mut backoff = Backoff::up_to(Duration::from_secs(2));
                while let Err(error) = write(batch.iter().map(|(refusal, _)| refusal.clone()).collect()).await {
                    tracing::debug!(%error, "cannot audit refusals yet");
                    batch.iter_mut().for_each(|(_, permit)| *permit = None);
                    backoff.wait().await;
                }
                batch.clear();
            }
        });
    }

    /// For a service that cannot write the audit log itself.
    pub fn audit_refusals_at(&self, control: Channel) {
        self.audit_refusals(move |refusals| {
            let mut control = AuthorityServiceClient::new(control.clone());
            async move { control.record_refusals(RecordRefusalsRequest { refusals }).await.map(drop) }
        });
    }
}
