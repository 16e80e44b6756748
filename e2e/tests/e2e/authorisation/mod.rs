//! Every method and every route, against every wrong credential. One that has no case here fails the test.

mod helpdesk;
mod routes;

use std::collections::BTreeSet;

use outrigger_client::{Kind, Resource, Role};
use outrigger_e2e::{Stack, call};
use outrigger_identity::{
    PeerRole::{self, Control, Machine, NodeEdge, Operator, Watch, WorkerIngress},
    authority::{KeyedCertificate, certificate_request, generate_key},
    join::JoinToken,
};
use outrigger_proto::{DESCRIPTORS, v1::*};
use prost::Message;
use tonic::Code::{self, PermissionDenied, Unauthenticated};

use self::routes::{Route, routes};

enum Needs {
    /// A token with one of these roles, of the project that the request names.
    Token(&'static [Role], Vec<u8>),
    /// The same, but the request names no project, so no token can be of a wrong one.
    OwnToken(&'static [Role], Vec<u8>),
    Certificate(&'static [PeerRole]),
    /// What is in the request: one that has it, and ones that have something else in its place.
    Proof(Vec<u8>, Vec<Vec<u8>>),
    /// Nothing, but it tells only control more than its state.
    Nothing,
    /// Nothing: it is a step of signing in, which `people` tests. With no identity provider it gives this code.
    SignIn(Code),
}

const READERS: &[Role] = &[Role::Viewer, Role::Approver, Role::Editor, Role::Owner, Role::Operator];
const WRITERS: &[Role] = &[Role::Editor, Role::Owner];
const OWNERS: &[Role] = &[Role::Owner];

/// A request of the default project.
macro_rules! of_default {
    ($type:ident $(, $field:ident: $value:expr)*) => {{
        #[allow(clippy::needless_update)]
        $type { project: "default".into(), $($field: $value.into(),)* ..Default::default() }.encode_to_vec()
    }};
}

async fn cases(stack: &Stack, other_owner: &str) -> Vec<(&'static str, PeerRole, Needs)> {
    let reference =
        Some(Reference { project: "default".into(), kind: "Job".into(), name: "job".into(), ..Reference::default() });
    let filter = Some(Filter { project: "default".into(), kind: "Job".into(), ..Filter::default() });
    let job =
        outrigger_proto::v1::Resource::from(&Resource::new(Kind::Job, "job", serde_json::json!({"command": ["true"]})));
    stack.client.apply(&[Resource::new(Kind::Job, "job", serde_json::json!({"command": ["true"]}))]).await.unwrap();
    let request = |key: &str| certificate_request(key).unwrap().into();
    let join = |secret: &str| {
        let certificate_request = request(&generate_key().unwrap());
        JoinRequest {
            secret: secret.into(),
            name: "new".into(),
            certificate_request,
            sealing_key: vec![9; 32].into(),
            ..JoinRequest::default()
        }
        .encode_to_vec()
    };
    let uid = Stack::machine_record(stack.path("agent"))["uid"].as_str().unwrap().to_owned();
    let renew = |key: &str| {
        RenewRequest { machine_uid: uid.clone(), certificate_request: request(key), dry_run: false }.encode_to_vec()
    };
    let secret = JoinToken::decode(&stack.join_token("berlin").await).unwrap().secret;

    // Each request about an architecture begins with this.
    let architecture = || {
        ReconcileRequest { architecture: Some(Reference { project: "default".into(), ..Reference::default() }) }
            .encode_to_vec()
    };

    use Needs::{Certificate, Nothing, OwnToken, Proof, SignIn, Token};
    vec![
        ("v1.ResourceService/Apply", Control, Token(WRITERS, of_default!(ApplyRequest, resources: [job]))),
        (
            "v1.ResourceService/Get",
            Control,
            Token(READERS, GetRequest { reference: reference.clone() }.encode_to_vec()),
        ),
        (
            "v1.ResourceService/List",
            Control,
            Token(READERS, ListRequest { filter: filter.clone(), ..Default::default() }.encode_to_vec()),
        ),
        (
            "v1.ResourceService/Withdraw",
            Control,
            Token(WRITERS, WithdrawRequest { reference: reference.clone(), set: String::new() }.encode_to_vec()),
        ),
        ("v1.ResourceService/Delete", Control, Token(WRITERS, DeleteRequest { reference }.encode_to_vec())),
        ("v1.RunService/Submit", Control, Token(WRITERS, of_default!(SubmitRequest))),
        ("v1.RunService/Cancel", Control, Token(WRITERS, of_default!(CancelRequest))),
        ("v1.RunService/Retry", Control, Token(WRITERS, of_default!(RetryRequest))),
        ("v1.AlertService/TestAlertRule", Control, Token(WRITERS, of_default!(TestAlertRuleRequest))),
        ("v1.RunService/Logs", Control, Token(READERS, of_default!(LogsRequest))),
        ("v1.RunService/Decide", Control, Token(&[Role::Approver, Role::Owner], of_default!(DecideRequest))),
        ("v1.RunService/ListOutputs", Control, Token(READERS, of_default!(ListOutputsRequest))),
        ("v1.RunService/ListArtifacts", Control, Token(READERS, of_default!(ListArtifactsRequest))),
        ("v1.RunService/ReadArtifact", Control, Token(WRITERS, of_default!(ReadArtifactRequest))),
        ("v1.SecretService/SetSecret", Control, Token(WRITERS, of_default!(SetSecretRequest))),
        ("v1.AccessService/WhoAmI", Control, OwnToken(&Role::ALL, Vec::new())),
        (
            "v1.AccessService/ExchangeToken",
            Control,
            OwnToken(
                &[Role::Editor, Role::Owner, Role::Caller],
                ExchangeTokenRequest { role: "caller".into(), target: String::new() }.encode_to_vec(),
            ),
        ),
        ("v1.AccessService/CreateToken", Control, Token(OWNERS, of_default!(CreateTokenRequest, role: "owner"))),
        ("v1.AccessService/ListTokens", Control, Token(OWNERS, of_default!(ListTokensRequest))),
        ("v1.AccessService/RevokeToken", Control, Token(OWNERS, of_default!(RevokeTokenRequest))),
        ("v1.AccessService/CanI", Control, OwnToken(&Role::ALL, of_default!(CanIRequest, verb: "get", on: "jobs"))),
        ("v1.AccessService/BeginSignIn", Control, SignIn(Code::FailedPrecondition)),
        ("v1.AccessService/FinishSignIn", Control, SignIn(Code::NotFound)),
        ("v1.AccessService/ListPeople", Control, Token(OWNERS, of_default!(ListPeopleRequest))),
        ("v1.AccessService/SignOut", Control, Token(OWNERS, of_default!(SignOutRequest))),
        (
            "v1.AccessService/CreateJoinToken",
            Control,
            Token(OWNERS, of_default!(CreateJoinTokenRequest, cluster: "berlin")),
        ),
        ("v1.AccessService/ListJoinTokens", Control, Token(OWNERS, of_default!(ListJoinTokensRequest))),
        ("v1.AccessService/RevokeJoinToken", Control, Token(OWNERS, of_default!(RevokeJoinTokenRequest))),
        (
            "v1.MachineService/Join",
            Control,
            Proof(join(&secret), vec![join(""), join(&stack.fact("/token")), join(other_owner)]),
        ),
        (
            "v1.MachineService/Renew",
            Control,
            Proof(renew(&stack.read("agent/machine.key")), vec![Vec::new(), renew(&generate_key().unwrap())]),
        ),
        (
            // It begins as a RenewRequest does.
            "v1.MachineService/ConfirmStopped",
            Control,
            Proof(renew(&stack.read("agent/machine.key")), vec![Vec::new(), renew(&generate_key().unwrap())]),
        ),
        ("v1.AccessService/ConfirmRestore", Control, Token(OWNERS, of_default!(ConfirmRestoreRequest))),
        ("v1.ReleaseService/UploadRelease", Control, OwnToken(OWNERS, Vec::new())),
        ("v1.ReleaseService/AddRelease", Control, OwnToken(OWNERS, Vec::new())),
        ("v1.ReleaseService/ListReleases", Control, OwnToken(READERS, Vec::new())),
        ("v1.ReleaseService/DeleteRelease", Control, OwnToken(OWNERS, Vec::new())),
        ("internal.v1.EdgeService/FollowCertificates", Control, Certificate(&[NodeEdge])),
        ("internal.v1.EdgeService/GetChallenge", Control, Certificate(&[NodeEdge])),
        ("v1.MachineService/Revoke", Control, Token(OWNERS, of_default!(RevokeRequest))),
        ("v1.MachineService/Rename", Control, Token(OWNERS, of_default!(RenameRequest))),
        ("v1.DaemonService/ReadDaemonLog", Control, Token(READERS, of_default!(ReadDaemonLogRequest))),
        ("v1.StandingService/FollowOrders", Control, Certificate(&[Machine])),
        ("v1.StandingService/ReportMachine", Control, Certificate(&[Machine])),
        ("v1.StandingService/RecordFired", Control, Certificate(&[Machine])),
        ("v1.StandingService/AppendDaemonLog", Control, Certificate(&[Machine])),
        ("v1.StandingService/GetProgram", Control, Certificate(&[Machine])),
        ("v1.SshService/GrantSsh", Control, Token(WRITERS, of_default!(GrantSshRequest))),
        ("v1.SshService/BeginSession", Control, Certificate(&[Machine])),
        ("v1.SshService/RecordSessions", Control, Certificate(&[Machine])),
        ("v1.MachineService/PingNode", Control, Token(READERS, of_default!(PingNodeRequest))),
        ("v1.MachineService/Refresh", Control, Token(WRITERS, of_default!(RefreshRequest))),
        ("v1.SystemService/Usage", Control, Token(&READERS[..4], of_default!(UsageRequest))),
        (
            "v1.ArchitectureService/Reconcile",
            Control,
            Token(&[Role::Editor, Role::Owner, Role::Operator], architecture()),
        ),
        ("v1.ArchitectureService/Approve", Control, Token(&[Role::Approver, Role::Owner], architecture())),
        ("v1.ArchitectureService/Reject", Control, Token(&[Role::Approver, Role::Owner], architecture())),
        ("v1.ArchitectureService/ExportReceipts", Control, Token(READERS, architecture())),
        ("v1.ArchitectureService/ReceiptKeys", Control, OwnToken(READERS, Vec::new())),
        ("v1.ArchitectureService/ListStates", Control, Token(READERS, architecture())),
        ("v1.ArchitectureService/PullState", Control, Token(OWNERS, architecture())),
        ("v1.ArchitectureService/UploadState", Control, Token(WRITERS, architecture())),
        ("v1.ArchitectureService/PushState", Control, Token(WRITERS, architecture())),
        ("v1.BlobService/PutBlob", Control, Certificate(&[Machine])),
        ("v1.BlobService/GetBlob", Control, Certificate(&[Machine])),
        ("v1.BlobService/PutArtifact", Control, Certificate(&[Machine])),
        ("v1.BlobService/ListInputs", Control, Certificate(&[Machine])),
        ("v1.BlobService/GetInput", Control, Certificate(&[Machine])),
        ("v1.MirrorService/Report", Control, OwnToken(&[Role::Operator], Vec::new())),
        ("v1.MirrorService/Write", Control, OwnToken(&[Role::Operator], Vec::new())),
        ("v1.MirrorService/ListDigests", Control, OwnToken(&[Role::Operator], Vec::new())),
        ("v1.MirrorService/ListKinds", Control, OwnToken(&[Role::Operator], Vec::new())),
        ("v1.MirrorService/CertifyNode", Control, OwnToken(&[Role::Operator], Vec::new())),
        ("v1.MirrorService/AdmitCaller", Control, OwnToken(&[Role::Operator], Vec::new())),
        ("v1.SystemService/Status", Control, OwnToken(READERS, Vec::new())),
        ("v1.SystemService/Audit", Control, Token(OWNERS, of_default!(AuditRequest))),
        ("v1.OverviewService/Fleet", Control, Token(READERS, of_default!(FleetRequest))),
        ("v1.OverviewService/RunHistory", Control, Token(READERS, of_default!(RunHistoryRequest))),
        ("v1.OverviewService/JobResults", Control, Token(READERS, of_default!(JobResultsRequest))),
        ("v1.OverviewService/ProviderLoad", Control, Token(&READERS[..4], of_default!(ProviderLoadRequest))),
        ("v1.ProbeService/Probe", WorkerIngress, Nothing),
        (
            "v1.WatchService/Watch",
            Watch,
            Token(&[Role::Viewer], WatchRequest { filter, since: String::new() }.encode_to_vec()),
        ),
        ("v1.WorkerService/Enrol", WorkerIngress, Certificate(&[Machine])),
        ("v1.WorkerService/Session", WorkerIngress, Certificate(&[Machine])),
        ("v1.NodeService/Session", NodeEdge, Certificate(&[Machine, Operator])),
        ("v1.NodeService/Tunnel", NodeEdge, Certificate(&[Machine, Operator])),
        ("internal.v1.DispatchService/Dispatch", Control, Certificate(&[WorkerIngress])),
        ("internal.v1.AuthorityService/CheckToken", Control, Certificate(&[NodeEdge, Watch])),
        ("internal.v1.AuthorityService/GetReach", Control, Certificate(&[NodeEdge, Watch])),
        ("internal.v1.FeedService/FollowRows", Control, Certificate(&[Watch])),
        ("internal.v1.FleetService/Exchange", Watch, Certificate(&[NodeEdge])),
        ("internal.v1.AuthorityService/FollowRevocations", Control, Certificate(&[NodeEdge, Watch])),
        ("internal.v1.AuthorityService/RecordRefusals", Control, Certificate(&[NodeEdge, WorkerIngress])),
        ("internal.v1.AuthorityService/RedeemLink", Control, Certificate(&[NodeEdge])),
        ("internal.v1.EdgeService/Link", Control, Certificate(&[NodeEdge])),
        ("internal.v1.EdgeService/Record", Control, Certificate(&[NodeEdge])),
        ("internal.v1.EdgeService/GetSpending", Control, Certificate(&[NodeEdge])),
        ("internal.v1.ReplicaService/CheckPort", NodeEdge, Certificate(&[Control])),
        ("internal.v1.ReplicaService/Follow", NodeEdge, Certificate(&[NodeEdge])),
        ("internal.v1.ReplicaService/Reserve", NodeEdge, Certificate(&[NodeEdge])),
        ("internal.v1.ReplicaService/Relay", NodeEdge, Certificate(&[NodeEdge])),
        ("internal.v1.ReplicaService/Load", NodeEdge, Certificate(&[NodeEdge, Control])),
        ("internal.v1.ReplicaService/Ask", NodeEdge, Certificate(&[NodeEdge, Control])),
    ]
}

fn methods() -> BTreeSet<String> {
    let files = prost_types::FileDescriptorSet::decode(DESCRIPTORS).unwrap().file;
    let services = files.iter().flat_map(|file| file.service.iter().map(move |service| (file.package(), service)));
    services
        .flat_map(|(package, service)| {
            service.method.iter().map(move |method| format!("/{package}.{}/{}", service.name(), method.name()))
        })
        .collect()
}

/// Those of the node of an operator that carries kubectl.
async fn operator_keys(stack: &Stack) -> KeyedCertificate {
    stack.client.apply(&[Resource::new(Kind::Cluster, "paris", serde_json::json!({}))]).await.unwrap();
    let (token, key) = (stack.token(Role::Operator, "", "paris").await, generate_key().unwrap());
    let report = ReportRequest { kubectl_groups: vec!["developers".into()], ..Default::default() }.encode_to_vec();
    call(stack.dial(Control, None), "/outrigger.v1.MirrorService/Report", Some(&token), &report).await.unwrap();
    let request = CertifyNodeRequest { certificate_request: certificate_request(&key).unwrap().into() }.encode_to_vec();
    let answer =
        call(stack.dial(Control, None), "/outrigger.v1.MirrorService/CertifyNode", Some(&token), &request).await;
    let certificate = CertifyNodeResponse::decode(answer.unwrap()).unwrap().membership.unwrap().certificate;
    KeyedCertificate { certificate, key }
}

#[tokio::test]
async fn every_method_refuses_no_credential_a_wrong_role_a_wrong_project_and_a_wrong_certificate() {
    let stack = Stack::start().await;
    stack.client.apply(&[Resource::new(Kind::Project, "other", serde_json::Value::Null)]).await.unwrap();
    let (mut tokens, mut foreign) = (Vec::new(), Vec::new());
    // The least roles first, so that none finds that an earlier one has deleted what it asks for.
    for role in [Role::Caller, Role::Viewer, Role::Approver, Role::Operator, Role::Editor, Role::Owner] {
        let cluster = if role == Role::Operator { "berlin" } else { "" };
        tokens.push((role, stack.token(role, "", cluster).await));
        foreign.push((role, stack.token(role, "other", cluster).await));
    }
    let mut certificates = PeerRole::SERVICES.map(|role| (role, stack.service_keys(role))).to_vec();
    certificates.push((Machine, Stack::machine_keys(stack.path("agent"))));
    certificates.push((Operator, operator_keys(&stack).await));
    let credential = stack.read("agent/worker.credential");

    let cases = cases(&stack, &foreign[5].1).await;
    assert_eq!(cases.iter().map(|(path, ..)| format!("/outrigger.{path}")).collect::<BTreeSet<_>>(), methods());
    let (routes, _agent) = (routes(&stack, &cases).await, stack.agent("other", &[]).await);
    for (path, service, needs) in cases {
        let path = format!("/outrigger.{path}");
        let attempt = async |own, token, request: &[u8]| call(stack.dial(service, own), &path, token, request).await;
        let code = async |own, token, request: &[u8]| {
            attempt(own, token, request).await.map_or_else(|status| status.code(), |_| Code::Ok)
        };
        let passes = |code| matches!(code, Code::Ok | Code::NotFound | Code::InvalidArgument);
        match &needs {
            Needs::Token(roles, request) | Needs::OwnToken(roles, request) => {
                assert_eq!(code(None, None, request).await, Unauthenticated, "{path} with no credential");
                for (role, own) in &certificates {
                    assert!(
                        matches!(code(Some(own), None, request).await, Unauthenticated | PermissionDenied),
                        "{path} with a certificate of {role}"
                    );
                }
                for (role, token) in
                    foreign.iter().filter(|(role, _)| roles.contains(role) && matches!(needs, Needs::Token(..)))
                {
                    assert_eq!(
                        code(None, Some(token), request).await,
                        PermissionDenied,
                        "{path} as {role} of another project"
                    );
                }
                for (role, token) in &tokens {
                    let code = code(None, Some(token), request).await;
                    // An operator does not see the job, which is in no cluster, and so cannot be told that it is another's.
                    let refused = matches!(code, PermissionDenied | Unauthenticated)
                        || (*role == Role::Operator
                            && (path.ends_with("Delete") || path.ends_with("Withdraw"))
                            && code == Code::NotFound);
                    assert!(if roles.contains(role) { passes(code) } else { refused }, "{path} as {role}: {code:?}");
                }
            }
            Needs::Certificate(roles) => {
                for token in [None, Some(&*tokens[5].1), Some(&foreign[5].1), Some(credential.trim())] {
                    assert_eq!(code(None, token, &[]).await, Unauthenticated, "{path} with no certificate");
                }
                for (role, own) in &certificates {
                    let code = code(Some(own), Some(credential.trim()), &[]).await;
                    assert!(
                        if roles.contains(role) { passes(code) } else { code == PermissionDenied },
                        "{path} with a certificate of {role}: {code:?}"
                    );
                }
            }
            Needs::Proof(good, wrong) => {
                for request in wrong {
                    for own in certificates.iter().map(|(_, own)| Some(own)).chain([None]) {
                        assert_eq!(code(own, Some(&tokens[5].1), request).await, Unauthenticated, "{path}");
                    }
                }
                // Only a machine that was revoked has anything to confirm.
                let expected = if path.ends_with("ConfirmStopped") { Code::FailedPrecondition } else { Code::Ok };
                assert_eq!(code(None, None, good).await, expected, "{path}");
            }
            Needs::SignIn(expected) => assert_eq!(code(None, Some(&tokens[5].1), &[]).await, *expected, "{path}"),
            Needs::Nothing => {
                for (role, own) in certificates.iter().map(|(role, own)| (Some(*role), Some(own))).chain([(None, None)])
                {
                    let status = ProbeResponse::decode(attempt(own, Some(&tokens[5].1), &[]).await.unwrap())
                        .unwrap()
                        .status
                        .unwrap();
                    assert_eq!(
                        !status.evidence.is_empty(),
                        role == Some(Control),
                        "{path} with a certificate of {role:?}"
                    );
                }
            }
        }
    }

    for (index, Route { route, body, roles, .. }) in routes.into_iter().enumerate() {
        // Control would otherwise throttle this address for its failures.
        if index % 80 == 0 {
            stack.restart("control", nix::sys::signal::Signal::SIGTERM).await;
        }
        // A patch reads first, so there must be something to read.
        if let Some(path) = route.strip_prefix("PATCH ") {
            let made = stack.rest(&format!("PUT {path}"), body.clone()).await;
            assert!(made.status.is_success() || path.ends_with("projects/x"), "{path}: {}", made.text());
        }
        let status = async |token: &str| {
            let request = stack.rest_as(token, &route).header("content-type", "application/json");
            outrigger_e2e::status_of(request, body.to_string()).await.as_u16()
        };
        for nothing in ["", "nonsense", credential.trim()] {
            assert_eq!(status(nothing).await, 401, "{route} with no token");
        }
        for (role, token) in foreign.iter().filter(|_| route.contains("/projects/default") && !route.contains("/can-i"))
        {
            assert_eq!(status(token).await, 403, "{route} as {role} of another project");
        }
        for (role, token) in &tokens {
            let status = status(token).await;
            let is_right = match (roles.contains(role), role) {
                // What lies outside an operator's cluster is hidden from it.
                (_, Role::Operator) if status == 404 => true,
                (true, _) => matches!(status, 200..300 | 404 | 409 | 422),
                (false, _) => status == 403,
            };
            assert!(is_right, "{route} as {role}: {status}");
        }
    }
}
