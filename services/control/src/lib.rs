//! The control service: the API, the identity of machines, and the admitting, placing and recovering of runs.
//! This crate is not public.

mod api;
mod authz;
mod config;
mod features;
mod keys;
mod store;

use api::{
    grpc::{authority, system},
    rest, web,
};
use authz::subject as auth;
use features::{
    activation, alerts, architectures, census, jobs as schedules, mirror, nodes, placement, recovery, resources,
    retention, rollouts, runs,
};
use store::{blobs, secrets, sweep};

use std::sync::Arc;

use outrigger_db::{Batcher, Db, Role, writes::Apply};
use outrigger_identity::PeerRole::{self, Machine, NodeEdge, Watch, WorkerIngress};
use outrigger_proto::{
    internal::v1::{
        authority_service_server::AuthorityServiceServer, dispatch_service_server::DispatchServiceServer,
        edge_service_server::EdgeServiceServer,
    },
    v1::{
        Endpoints, access_service_server::AccessServiceServer, alert_service_server::AlertServiceServer,
        architecture_service_server::ArchitectureServiceServer, blob_service_server::BlobServiceServer,
        machine_service_server::MachineServiceServer, mirror_service_server::MirrorServiceServer,
        overview_service_server::OverviewServiceServer, resource_service_server::ResourceServiceServer,
        run_service_server::RunServiceServer, secret_service_server::SecretServiceServer,
        system_service_server::SystemServiceServer,
    },
};
use outrigger_runtime::{
    Arguments, Credentials, Lifecycle, Listener,
    grpc::{
        self, Rule,
        Who::{Bearer, Peers},
    },
};
use tonic::service::Routes;

use crate::{
    activation::{Activation, Journal},
    auth::Authenticator,
    keys::Keys,
    placement::Placer,
    recovery::Recovery,
    secrets::Secrets,
    system::Services,
};
pub use crate::{config::Config, rest::document as openapi};

/// The most that one call may hold.
const MAX_REQUEST_BYTES: usize = 16 * 1024 * 1024;

const RULES: &[Rule] = &[
    Rule::new("/outrigger.v1.ResourceService/Apply", Bearer),
    Rule::new("/outrigger.v1.ResourceService/Get", Bearer),
    Rule::new("/outrigger.v1.ResourceService/List", Bearer),
    Rule::new("/outrigger.v1.ResourceService/Delete", Bearer),
    Rule::new("/outrigger.v1.RunService/Submit", Bearer),
    Rule::new("/outrigger.v1.RunService/Cancel", Bearer),
    Rule::new("/outrigger.v1.RunService/Retry", Bearer),
    Rule::new("/outrigger.v1.RunService/Logs", Bearer),
    Rule::new("/outrigger.v1.AlertService/TestAlertRule", Bearer),
    Rule::new("/outrigger.v1.AccessService/WhoAmI", Bearer),
    Rule::new("/outrigger.v1.AccessService/ExchangeToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/CreateToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/ListTokens", Bearer),
    Rule::new("/outrigger.v1.AccessService/RevokeToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/CreateJoinToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/ListJoinTokens", Bearer),
    Rule::new("/outrigger.v1.AccessService/RevokeJoinToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/ConfirmRestore", Bearer),
    Rule::new("/outrigger.v1.MachineService/Join", Bearer),
    Rule::new("/outrigger.v1.MachineService/ConfirmStopped", Bearer),
    Rule::new("/outrigger.v1.MachineService/Renew", Bearer),
    Rule::new("/outrigger.v1.MachineService/Revoke", Bearer),
    Rule::new("/outrigger.v1.MachineService/PingNode", Bearer),
    Rule::new("/outrigger.v1.MachineService/Refresh", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/Reconcile", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/Approve", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/Reject", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/ExportReceipts", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/ReceiptKeys", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/ListStates", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/PullState", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/UploadState", Bearer),
    Rule::new("/outrigger.v1.ArchitectureService/PushState", Bearer),
    Rule::new("/outrigger.v1.BlobService/PutBlob", Peers(&[Machine])),
    Rule::new("/outrigger.v1.BlobService/GetBlob", Peers(&[Machine])),
    Rule::new("/outrigger.v1.MirrorService/Report", Bearer),
    Rule::new("/outrigger.v1.MirrorService/Write", Bearer),
    Rule::new("/outrigger.v1.MirrorService/ListDigests", Bearer),
    Rule::new("/outrigger.v1.MirrorService/ListKinds", Bearer),
    Rule::new("/outrigger.v1.OverviewService/Fleet", Bearer),
    Rule::new("/outrigger.v1.OverviewService/RunHistory", Bearer),
    Rule::new("/outrigger.v1.OverviewService/JobResults", Bearer),
    Rule::new("/outrigger.v1.OverviewService/ProviderLoad", Bearer),
    Rule::new("/outrigger.v1.SecretService/SetSecret", Bearer),
    Rule::new("/outrigger.v1.SystemService/Status", Bearer),
    Rule::new("/outrigger.v1.SystemService/Audit", Bearer),
    Rule::new("/outrigger.v1.SystemService/Usage", Bearer),
    Rule::new("/outrigger.internal.v1.DispatchService/Dispatch", Peers(&[WorkerIngress])),
    Rule::new("/outrigger.internal.v1.AuthorityService/CheckToken", Peers(&[NodeEdge, Watch])),
    Rule::new("/outrigger.internal.v1.AuthorityService/FollowRevocations", Peers(&[NodeEdge, Watch])),
    Rule::new("/outrigger.internal.v1.AuthorityService/RecordRefusals", Peers(&[NodeEdge, WorkerIngress])),
    Rule::new("/outrigger.internal.v1.AuthorityService/RedeemLink", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/Link", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/Record", Peers(&[NodeEdge])),
];

/// What the handlers of calls share.
struct Control {
    lifecycle: Lifecycle,
    db: Db,
    keys: Keys,
    credentials: Credentials,
    auth: Arc<Authenticator>,
    writer: Batcher<Apply>,
    placer: Arc<Placer>,
    backlog: runs::Backlog,
    followers: runs::Followers,
    secrets: Secrets,
    /// A push has a whole state in memory, so they take turns.
    pushing: tokio::sync::Mutex<()>,
    alerts: Arc<alerts::Sender>,
    nodes: nodes::Nodes,
    services: Services,
    endpoints: Endpoints,
    certificate_ttl: std::time::Duration,
    /// For a cluster whose operator is silent.
    offline_after: std::time::Duration,
}

pub fn main(arguments: Arguments) -> anyhow::Result<()> {
    let config = Config::load(arguments.config.as_deref())?;
    outrigger_runtime::run_main(PeerRole::Control, &config.log, &config.stop, &config.connections, async |lifecycle| {
        start(&config, lifecycle).await
    })
}

pub async fn start(config: &Config, lifecycle: &Lifecycle) -> anyhow::Result<()> {
    let credentials = Credentials::load(lifecycle, &config.tls)?;
    let keys = Keys::load(lifecycle, config)?;
    let web_tls = outrigger_runtime::web_tls(lifecycle, "web", &config.web)?;
    let endpoints = config.advertise.endpoints()?;
    let services = Services::new(&credentials, config)?;
    let db = Db::open(lifecycle, Role::Control, &config.database)?;
    let journal = Journal::open(lifecycle, &db);
    census::register(&lifecycle.metrics, &db);
    lifecycle.open_probes(config.admin.listen).await?;

    let secrets = Secrets::start(lifecycle, &db, keys.vault.clone());
    let alerts = alerts::Sender::new(&config.alerts, &secrets)?;
    let (own_address, watch) = (endpoints.control.clone(), services.watch());

    let auth = Arc::new(Authenticator::new(&db, keys.peppers.clone()));
    let control = Arc::new(Control {
        lifecycle: lifecycle.clone(),
        followers: runs::Followers::new(&db, auth.clone(), config.limits.streams_per_token),
        auth,
        writer: Batcher::new(&db),
        placer: Placer::start(lifecycle, &db, &keys, &secrets, config),
        backlog: runs::Backlog::new(&db, config.limits.queued_runs),
        alerts: alerts.clone(),
        nodes: nodes::Nodes { db: db.clone(), keys: keys.clone(), secrets: secrets.clone(), edge: services.edge() },
        secrets: secrets.clone(),
        pushing: Default::default(),
        db: db.clone(),
        keys: keys.clone(),
        credentials: credentials.clone(),
        services,
        endpoints,
        certificate_ttl: config.machines.certificate_ttl.get(),
        offline_after: config.clusters.offline_after.get(),
    });
    let intake = grpc::Intake::up_to(MAX_REQUEST_BYTES, control.auth.clone().vouch());
    let routes =
        Routes::new(ResourceServiceServer::from_arc(control.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(RunServiceServer::from_arc(control.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(AccessServiceServer::from_arc(control.clone()))
            .add_service(MachineServiceServer::from_arc(control.clone()))
            .add_service(MirrorServiceServer::from_arc(control.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(ArchitectureServiceServer::from_arc(control.clone()))
            .add_service(BlobServiceServer::from_arc(control.clone()).max_decoding_message_size(blobs::MAX_CALL_BYTES))
            .add_service(AlertServiceServer::from_arc(control.clone()))
            .add_service(OverviewServiceServer::from_arc(control.clone()))
            .add_service(SecretServiceServer::from_arc(control.clone()))
            .add_service(SystemServiceServer::from_arc(control.clone()))
            .add_service(DispatchServiceServer::from_arc(control.clone()))
            .add_service(AuthorityServiceServer::from_arc(control.clone()))
            .add_service(EdgeServiceServer::from_arc(control));
    let listener = Listener::bind("grpc.listen", config.grpc.listen).await?;
    let door = grpc::serve(lifecycle, listener, &credentials, routes, RULES, intake).await?;
    let web = web::router(credentials, &own_address, rest::Api { door, watch, admission: lifecycle.admission.clone() });
    Listener::bind("web.listen", config.web.listen).await?.with_tls(web_tls).serve_router(lifecycle, web);

    retention::start(lifecycle, &db, &config.retention);
    retention::keep_logs_within(lifecycle, &db, config.limits.project_log_bytes);
    placement::choice::start(lifecycle, &db);
    let recovery = Recovery::start(lifecycle, &db, &config.recovery);
    schedules::start(lifecycle, &db);
    architectures::Reconciler { db: db.clone(), keys: keys.clone(), secrets, recovery: recovery.clone() }
        .start(lifecycle);
    mirror::start(lifecycle, &db, recovery.clone(), config.clusters.offline_after.get());
    rollouts::start(lifecycle, &db, recovery.clone());
    alerts::start(lifecycle, &db, alerts, recovery.clone(), config.alerts.offline_after.get());
    lifecycle.audit_refusals(move |refusals| authority::audit(db.clone(), refusals, None));
    lifecycle.admit_when(Activation::new(journal, recovery, keys));
    Ok(())
}
