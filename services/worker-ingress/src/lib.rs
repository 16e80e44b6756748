//! The ingress for workers: it holds their sessions, passes on control's offers, and records what they report.
//! This crate is not public.

mod auth;
mod config;
mod dispatch;
mod observed;
mod registry;
mod session;
mod turns;

use std::sync::Arc;

use outrigger_db::{Batcher, DatabaseReadiness, Db, Role, reports::Reports, sessions::SessionChange};
use outrigger_identity::{PeerRole, token::Peppers};
use outrigger_proto::v1::{
    EnrolRequest, EnrolResponse, IngressMessage, WorkerMessage,
    worker_service_server::{WorkerService, WorkerServiceServer},
};
use outrigger_runtime::{
    Arguments, Credentials, Evidence, Lifecycle, Listener, Readiness, Reloading, Unavailable,
    grpc::{self, Rule, Who::Peers},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, service::Routes};

pub use crate::config::Config;
use crate::{auth::Authenticator, observed::Observed, registry::Registry, turns::Turns};

const MAX_REPLY_BYTES: usize = 256 * 1024;

const RULES: &[Rule] = &[
    Rule::new("/outrigger.v1.WorkerService/Enrol", Peers(&[PeerRole::Machine])),
    Rule::new("/outrigger.v1.WorkerService/Session", Peers(&[PeerRole::Machine])),
];

struct Shared {
    lifecycle: Lifecycle,
    db: Db,
    auth: Authenticator,
    registry: Arc<Registry>,
    sessions: Batcher<SessionChange>,
    reports: Batcher<Reports>,
    calls: Arc<Turns>,
    message_limit: usize,
    observed: Observed,
}

struct Ingress(Arc<Shared>);

pub fn main(arguments: Arguments) -> anyhow::Result<()> {
    let config = Config::load(arguments.config.as_deref())?;
    outrigger_runtime::run_main(
        PeerRole::WorkerIngress,
        &config.log,
        &config.stop,
        &config.connections,
        async |lifecycle| start(&config, lifecycle).await,
    )
}

pub async fn start(config: &Config, lifecycle: &Lifecycle) -> anyhow::Result<()> {
    let credentials = Credentials::load(lifecycle, &config.tls)?;
    let peppers =
        Reloading::load(lifecycle, "worker_pepper", [&config.keys.worker_pepper_file], |[ring]| Peppers::parse(ring))?;
    let control = credentials.dial(PeerRole::Control, &config.control.address)?;
    let db = Db::open(lifecycle, Role::Ingress, &config.database)?;
    lifecycle.open_probes(config.admin.listen).await?;

    let calls = Arc::new(Turns::new(&lifecycle.metrics, config.limits.calls_in_progress));
    let registry = Registry::start(lifecycle, &db, calls.clone());
    lifecycle.audit_refusals_at(control.clone());
    lifecycle.tasks.spawn_loop("dispatch", dispatch::run(control, registry.clone()));
    let ingress = Ingress(Arc::new(Shared {
        lifecycle: lifecycle.clone(),
        auth: Authenticator::new(&db, peppers),
        registry: registry.clone(),
        sessions: Batcher::new(&db),
        reports: Batcher::new(&db),
        calls,
        message_limit: config.limits.message_bytes,
        observed: Observed::new(&lifecycle.metrics),
        db: db.clone(),
    }));
    let service = WorkerServiceServer::new(ingress)
        .max_decoding_message_size(config.limits.message_bytes)
        .max_encoding_message_size(MAX_REPLY_BYTES);
    let listener = Listener::bind(lifecycle, "grpc", config.grpc.listen)?;
    grpc::serve(lifecycle, listener, &credentials, Routes::new(service), RULES, grpc::Intake::small()).await?;

    lifecycle.admit_when(Afresh { gate: DatabaseReadiness::new(&db), registry });
    Ok(())
}

/// The replica starts afresh each time that it has the database again.
struct Afresh {
    gate: DatabaseReadiness,
    registry: Arc<Registry>,
}

impl Readiness for Afresh {
    async fn gather(&mut self) -> Result<Evidence, Unavailable> {
        self.gate.gather().await.inspect(|_| self.registry.start_afresh())
    }

    async fn lost(&mut self) -> Unavailable {
        self.gate.lost().await
    }
}

#[tonic::async_trait]
impl WorkerService for Ingress {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<EnrolResponse>, Status> {
        let _call = self.0.calls.acquire().await;
        self.0.auth.enrol(grpc::peer(&request)?.uid, &request.get_ref().credential).await?;
        Ok(Response::new(EnrolResponse {}))
    }

    type SessionStream = ReceiverStream<Result<IngressMessage, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<WorkerMessage>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        // A stop waits for this, so that the session is closed in the database before the pool is.
        let permit = self.0.lifecycle.admission.admit().map_err(|cause| cause.status())?;
        let (machine, credential) = (grpc::peer(&request)?.uid, grpc::bearer(&request)?.to_owned());
        let worker = {
            let _call = self.0.calls.acquire().await;
            self.0.auth.authenticate(machine, credential.into()).await?
        };
        let (outbox, replies) = mpsc::channel(8);
        let shared = self.0.clone();
        self.0.lifecycle.tasks.spawn(async move {
            session::serve(&shared, worker, request.into_inner(), outbox).await;
            drop(permit);
        });
        Ok(Response::new(ReceiverStream::new(replies)))
    }
}
