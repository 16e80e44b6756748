//! The gRPC methods. Each converts its request, has it authorised, and calls a feature.

mod access;
mod alerts;
mod architectures;
mod authority;
mod blobs;
mod dispatch;
mod edge;
mod feed;
mod machines;
mod mirror;
mod overview;
mod releases;
mod resources;
mod runs;
mod secrets;
mod ssh;
mod standing;
mod system;

use std::sync::Arc;

use outrigger_identity::PeerRole::{NodeEdge, Watch, WorkerIngress};
use outrigger_proto::{
    internal::v1::{
        authority_service_server::AuthorityServiceServer, dispatch_service_server::DispatchServiceServer,
        edge_service_server::EdgeServiceServer, feed_service_server::FeedServiceServer,
    },
    v1::{
        Endpoints, access_service_server::AccessServiceServer, alert_service_server::AlertServiceServer,
        architecture_service_server::ArchitectureServiceServer, blob_service_server::BlobServiceServer,
        daemon_service_server::DaemonServiceServer, machine_service_server::MachineServiceServer,
        mirror_service_server::MirrorServiceServer, overview_service_server::OverviewServiceServer,
        release_service_server::ReleaseServiceServer, resource_service_server::ResourceServiceServer,
        run_service_server::RunServiceServer, secret_service_server::SecretServiceServer,
        ssh_service_server::SshServiceServer, standing_service_server::StandingServiceServer,
        system_service_server::SystemServiceServer,
    },
};
use outrigger_runtime::{
    Credentials,
    grpc::{
        Rule,
        Who::{AnyMachine, Bearer, Peers},
    },
};
use tonic::service::Routes;

use crate::{
    authz::Authenticator,
    features::{
        alerts::Sender,
        architectures::Architectures,
        artifacts::Artifacts,
        certificates::Certificates,
        context::Context,
        machines::Members,
        nodes::Nodes,
        people::People,
        placement::Placer,
        releases::Releases,
        resources::{MAX_REQUEST_BYTES, Resources},
        runs::Runs,
        system::Services,
    },
    store::blobs::MAX_CALL_BYTES,
};

/// Who may call each method. One that is not here cannot be called.
pub const RULES: &[Rule] = &[
    Rule::new("/outrigger.v1.ResourceService/Apply", Bearer),
    Rule::new("/outrigger.v1.ResourceService/Get", Bearer),
    Rule::new("/outrigger.v1.ResourceService/List", Bearer),
    Rule::new("/outrigger.v1.ResourceService/Delete", Bearer),
    Rule::new("/outrigger.v1.ResourceService/Withdraw", Bearer),
    Rule::new("/outrigger.v1.RunService/Submit", Bearer),
    Rule::new("/outrigger.v1.RunService/Cancel", Bearer),
    Rule::new("/outrigger.v1.RunService/Retry", Bearer),
    Rule::new("/outrigger.v1.RunService/Logs", Bearer),
    Rule::new("/outrigger.v1.RunService/Decide", Bearer),
    Rule::new("/outrigger.v1.RunService/ListOutputs", Bearer),
    Rule::new("/outrigger.v1.RunService/ListArtifacts", Bearer),
    Rule::new("/outrigger.v1.RunService/ReadArtifact", Bearer),
    Rule::new("/outrigger.v1.AlertService/TestAlertRule", Bearer),
    Rule::new("/outrigger.v1.AccessService/WhoAmI", Bearer),
    Rule::new("/outrigger.v1.AccessService/ExchangeToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/CreateToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/ListTokens", Bearer),
    Rule::new("/outrigger.v1.AccessService/RevokeToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/CanI", Bearer),
    Rule::new("/outrigger.v1.AccessService/BeginSignIn", Bearer),
    Rule::new("/outrigger.v1.AccessService/FinishSignIn", Bearer),
    Rule::new("/outrigger.v1.AccessService/ListPeople", Bearer),
    Rule::new("/outrigger.v1.AccessService/SignOut", Bearer),
    Rule::new("/outrigger.v1.AccessService/CreateJoinToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/ListJoinTokens", Bearer),
    Rule::new("/outrigger.v1.AccessService/RevokeJoinToken", Bearer),
    Rule::new("/outrigger.v1.AccessService/ConfirmRestore", Bearer),
    Rule::new("/outrigger.v1.MachineService/Join", Bearer),
    Rule::new("/outrigger.v1.MachineService/ConfirmStopped", Bearer),
    Rule::new("/outrigger.v1.MachineService/Renew", Bearer),
    Rule::new("/outrigger.v1.MachineService/Revoke", Bearer),
    Rule::new("/outrigger.v1.MachineService/Rename", Bearer),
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
    Rule::new("/outrigger.v1.BlobService/PutBlob", AnyMachine),
    Rule::new("/outrigger.v1.BlobService/GetBlob", AnyMachine),
    Rule::new("/outrigger.v1.BlobService/PutArtifact", AnyMachine),
    Rule::new("/outrigger.v1.BlobService/ListInputs", AnyMachine),
    Rule::new("/outrigger.v1.BlobService/GetInput", AnyMachine),
    Rule::new("/outrigger.v1.StandingService/FollowOrders", AnyMachine),
    Rule::new("/outrigger.v1.StandingService/ReportMachine", AnyMachine),
    Rule::new("/outrigger.v1.StandingService/RecordFired", AnyMachine),
    Rule::new("/outrigger.v1.StandingService/AppendDaemonLog", AnyMachine),
    Rule::new("/outrigger.v1.StandingService/GetProgram", AnyMachine),
    Rule::new("/outrigger.v1.SshService/GrantSsh", Bearer),
    Rule::new("/outrigger.v1.SshService/BeginSession", AnyMachine),
    Rule::new("/outrigger.v1.SshService/RecordSessions", AnyMachine),
    Rule::new("/outrigger.v1.DaemonService/ReadDaemonLog", Bearer),
    Rule::new("/outrigger.v1.MirrorService/Report", Bearer),
    Rule::new("/outrigger.v1.MirrorService/Write", Bearer),
    Rule::new("/outrigger.v1.MirrorService/ListDigests", Bearer),
    Rule::new("/outrigger.v1.MirrorService/ListKinds", Bearer),
    Rule::new("/outrigger.v1.MirrorService/CertifyNode", Bearer),
    Rule::new("/outrigger.v1.MirrorService/AdmitCaller", Bearer),
    Rule::new("/outrigger.v1.OverviewService/Fleet", Bearer),
    Rule::new("/outrigger.v1.OverviewService/RunHistory", Bearer),
    Rule::new("/outrigger.v1.OverviewService/JobResults", Bearer),
    Rule::new("/outrigger.v1.OverviewService/ProviderLoad", Bearer),
    Rule::new("/outrigger.v1.ReleaseService/UploadRelease", Bearer),
    Rule::new("/outrigger.v1.ReleaseService/AddRelease", Bearer),
    Rule::new("/outrigger.v1.ReleaseService/ListReleases", Bearer),
    Rule::new("/outrigger.v1.ReleaseService/DeleteRelease", Bearer),
    Rule::new("/outrigger.v1.SecretService/SetSecret", Bearer),
    Rule::new("/outrigger.v1.SystemService/Status", Bearer),
    Rule::new("/outrigger.v1.SystemService/Audit", Bearer),
    Rule::new("/outrigger.v1.SystemService/Usage", Bearer),
    Rule::new("/outrigger.internal.v1.DispatchService/Dispatch", Peers(&[WorkerIngress])),
    Rule::new("/outrigger.internal.v1.FeedService/FollowRows", Peers(&[Watch])),
    Rule::new("/outrigger.internal.v1.AuthorityService/CheckToken", Peers(&[NodeEdge, Watch])),
    Rule::new("/outrigger.internal.v1.AuthorityService/GetReach", Peers(&[NodeEdge, Watch])),
    Rule::new("/outrigger.internal.v1.AuthorityService/FollowRevocations", Peers(&[NodeEdge, Watch])),
    Rule::new("/outrigger.internal.v1.AuthorityService/RecordRefusals", Peers(&[NodeEdge, WorkerIngress])),
    Rule::new("/outrigger.internal.v1.AuthorityService/RedeemLink", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/Link", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/Record", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/GetSpending", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/FollowCertificates", Peers(&[NodeEdge])),
    Rule::new("/outrigger.internal.v1.EdgeService/GetChallenge", Peers(&[NodeEdge])),
];

/// All that the methods call.
pub struct Api {
    pub context: Context,
    pub auth: Arc<Authenticator>,
    pub credentials: Credentials,
    pub endpoints: Endpoints,
    pub alerts: Arc<Sender>,
    pub architectures: Architectures,
    pub artifacts: Artifacts,
    pub certificates: Arc<Certificates>,
    pub members: Members,
    pub nodes: Nodes,
    pub people: Arc<People>,
    pub placer: Arc<Placer>,
    pub releases: Arc<Releases>,
    pub resources: Arc<Resources>,
    pub runs: Runs,
    pub services: Services,
}

pub fn routes(api: Api) -> Routes {
    let api = Arc::new(api);
    Routes::new(ResourceServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(RunServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(AccessServiceServer::from_arc(api.clone()))
        .add_service(MachineServiceServer::from_arc(api.clone()))
        .add_service(MirrorServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(ArchitectureServiceServer::from_arc(api.clone()))
        .add_service(BlobServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_CALL_BYTES))
        .add_service(StandingServiceServer::from_arc(api.clone()).max_decoding_message_size(2 * MAX_CALL_BYTES))
        .add_service(SshServiceServer::from_arc(api.clone()).max_decoding_message_size(2 * MAX_CALL_BYTES))
        .add_service(DaemonServiceServer::from_arc(api.clone()))
        .add_service(AlertServiceServer::from_arc(api.clone()))
        .add_service(OverviewServiceServer::from_arc(api.clone()))
        .add_service(ReleaseServiceServer::from_arc(api.clone()))
        .add_service(SecretServiceServer::from_arc(api.clone()))
        .add_service(SystemServiceServer::from_arc(api.clone()))
        .add_service(DispatchServiceServer::from_arc(api.clone()))
        .add_service(FeedServiceServer::from_arc(api.clone()))
        .add_service(AuthorityServiceServer::from_arc(api.clone()))
        .add_service(EdgeServiceServer::from_arc(api))
}

/// So that a search of the audit log for a resource finds this call, if it is refused.
fn concerns<T>(request: &tonic::Request<T>, kind: &str, name: &str) {
    if let Ok(kind) = kind.parse::<outrigger_model::Kind>() {
        outrigger_runtime::grpc::attribution(request).concerns(&kind.singular(), name);
    }
}
