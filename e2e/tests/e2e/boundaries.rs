//! What each process cannot do, even with all that it holds. One test for each row of the table in docs/security.md.

use std::{pin::Pin, process::Command, sync::Arc, time::Duration};

use axum::{Router, routing::get};
use futures::{Stream, StreamExt};
use outrigger_client::{Kind, NewRun, Reason, Resource, Role, kinds::RunSpec};
use outrigger_e2e::{Impostor, Origin, Process, Stack, call, eventually, in_time, outrigger, send};
use outrigger_identity::{
    Peer,
    PeerRole::{self, Control, NodeEdge, Watch, WorkerIngress},
    authority::Authority,
    random_hex,
    sealing::{self, SealingKey},
    signing::{self, Signer},
};
use outrigger_proto::v1::{self, ingress_message::Message as Reply, worker_message::Message as Said, *};
use prost::Message;
use serde_json::json;
use tokio::sync::{Mutex, mpsc};
use tokio_postgres::error::SqlState;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming, service::Routes};

use crate::{
    gateway::provide,
    manifest,
    offline::{job, stands},
};

const SCHEMA_CHANGES: &[&str] = &[
    "CREATE TABLE outrigger.t ()",
    "CREATE TABLE public.t ()",
    "CREATE TEMP TABLE t ()",
    "CREATE SCHEMA s",
    "ALTER TABLE runs ADD c integer",
    "DROP TABLE feed",
    "CREATE OR REPLACE FUNCTION random_tag() RETURNS bigint LANGUAGE sql RETURN 1",
    "DELETE FROM migrations",
    "SELECT lo_create(0)",
    "SET ROLE outrigger_owner",
];

/// Checks that each statement is refused for want of a privilege, and for no other reason.
pub async fn denied(stack: &Stack, role: &str, statements: impl IntoIterator<Item = impl AsRef<str>>) {
    let (sql, _connection) = stack.sql(&format!("{role}/database.url")).await;
    for statement in statements {
        let error = sql.batch_execute(statement.as_ref()).await.expect_err(statement.as_ref());
        assert_eq!(error.code(), Some(&SqlState::INSUFFICIENT_PRIVILEGE), "{role}: {}: {error:?}", statement.as_ref());
    }
}

async fn writes_to_every_table(stack: &Stack) -> Vec<String> {
    let tables = stack
        .sql("database-owner.url")
        .await
        .0
        .query("SELECT tablename::text FROM pg_tables WHERE schemaname = 'outrigger'", &[])
        .await
        .unwrap();
    assert!(tables.len() > 10);
    let writes = |table: &str| {
        [format!("INSERT INTO {table} DEFAULT VALUES"), format!("DELETE FROM {table}"), format!("TRUNCATE {table}")]
    };
    tables.iter().flat_map(|row| writes(row.get(0))).collect()
}

#[tokio::test]
async fn control_cannot_change_the_schema_rewrite_the_audit_log_or_pass_for_another_service() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let rewrites = [
        "UPDATE audit SET actor = 'someone'",
        "DELETE FROM audit",
        "TRUNCATE audit",
        "INSERT INTO audit (at, project, actor, action) VALUES ('2000-01-01', '', '', '')",
    ];
    denied(&stack, "control", SCHEMA_CHANGES.iter().chain(&rewrites)).await;

    // It has the machines' CA, and so can write any role into a certificate.
    let ca = Authority::load(&stack.read("control/machines-ca.pem"), &stack.read("control/machines-ca.key")).unwrap();
    let peer = Peer { role: NodeEdge, uid: "00000000-0000-0000-0000-000000000001".parse().unwrap() };
    let forged = ca.issue(Some(peer), &["127.0.0.1".into()], Duration::from_secs(600)).unwrap();
    let filter = Some(v1::Filter { project: "default".into(), kind: "Provider".into(), ..Default::default() });
    let watch = async |own| {
        call(
            stack.dial(Watch, Some(own)),
            "/outrigger.v1.WatchService/Watch",
            None,
            &WatchRequest { filter: filter.clone(), since: String::new() }.encode_to_vec(),
        )
        .await
    };
    let [edge, control] = [NodeEdge, Control].map(|role| stack.service_keys(role));
    watch(&edge).await.unwrap();
    assert!(outrigger_dial::is_transport(&watch(&forged).await.unwrap_err()));
    assert_eq!(watch(&control).await.unwrap_err().code(), Code::Unauthenticated);

    // As a server, neither that certificate nor its own passes for the edge's.
    for (own, accepted) in [(&edge, true), (&forged, false), (&control, false)] {
        let mut impostor = Impostor::bind().await;
        impostor.serve(&stack, own, Routes::default());
        let config = Arc::new(outrigger_identity::tls::client(&stack.read("ca.pem"), NodeEdge, None).unwrap());
        let answer = call(
            outrigger_dial::channel(&impostor.address, outrigger_dial::Route::Direct, move || config.clone()).unwrap(),
            "/any/Method",
            None,
            &[],
        )
        .await
        .unwrap_err();
        assert_eq!(answer.code() == Code::Unimplemented, accepted, "{answer:?}");
    }
    for service in PeerRole::SERVICES {
        let files = std::fs::read_dir(stack.path(service.as_str()))
            .unwrap()
            .map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap());
        assert!(!files.collect::<String>().contains(stack.read("ca.key").trim()), "{service} has the services' CA");
    }
}

#[tokio::test]
async fn control_cannot_widen_what_a_machine_allows() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (allowed, other) = (
        Origin::serve(Router::new().fallback(get("in"))).await,
        Origin::serve(Router::new().fallback(get("out"))).await,
    );
    let _agent = stack.agent("narrow", &["--allow", &allowed.url[7..]]).await;
    provide(&stack, "allowed", &allowed.url, "").await;
    provide(&stack, "other", &other.url.replace("127.0.0.1", "localhost"), "").await;
    assert_eq!(send(stack.request("GET", "/p/allowed/"), "").await.unwrap().text(), "in");
    assert!(send(stack.request("GET", "/p/other/"), "").await.unwrap().text().contains("--allow does not cover"));
    stack.cli(&["run", "--user", "daemon", "--", "true"]).await.failed(126, "--run-as does not name that user");
}

#[tokio::test]
async fn the_ingress_cannot_create_place_or_recover_a_run_or_read_anything() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let reads = ["tokens", "join_tokens", "secrets", "resources", "runs", "feed", "machines", "audit", "daemon_logs"]
        .map(|table| format!("SELECT FROM {table}"));
    let calls = [
        "SELECT apply_resources('default', '{}', '{}', '{}', '{}', '{}', false)",
        "SELECT place_runs('{}', '{}', '{}', '{}', 1, 1)",
        "SELECT settle_leases('default', '{}')",
        "SELECT cancel_run('default', 1, '', '')",
        "SELECT write_feed('default', '{}')",
        "SELECT fire_schedules('default', 'Job', '{}')",
        "SELECT move_workflow('default', 1, 0, NULL)",
        "SELECT decide_step('default', 1, 'Succeeded', '', '', '', '{}', '')",
        "SELECT * FROM artifacts",
        "SELECT * FROM blob_parts",
        "SELECT * FROM step_results",
        "SELECT step_rollout('default', 1, 0, NULL)",
        "SELECT enqueue(1)",
        "SELECT record_fired('default', gen_random_uuid(), '{}')",
        "UPDATE leases SET expires_at = now()",
    ];
    denied(&stack, "worker-ingress", writes_to_every_table(&stack).await.into_iter().chain(reads)).await;
    denied(&stack, "worker-ingress", SCHEMA_CHANGES.iter().chain(&calls)).await;

    // What it may call does nothing for a run that holds no lease.
    let queued = stack.detach(&[], "true").await;
    let sql = "SELECT * FROM record_reports('default', ARRAY[(1, 1, 1, 0)::fence], '{}', '{}', ARRAY[((1, 1, 1, 0), 'Succeeded', 0, '', NULL)::ending])";
    let verdicts = stack.sql("worker-ingress/database.url").await.0.query_one(sql, &[]).await.unwrap();
    assert_eq!([0, 2].map(|column| verdicts.get::<_, Vec<Option<String>>>(column)), [[None], [None]]);
    assert_eq!(stack.get(Kind::Run, &queued).await.phase(), "Queued");
    let unfixed = "SELECT FROM pg_proc WHERE prosecdef AND pronamespace = 'outrigger'::regnamespace AND NOT coalesce('search_path=outrigger, pg_temp' = ANY(proconfig), false)";
    assert!(stack.sql("database-owner.url").await.0.query(unfixed, &[]).await.unwrap().is_empty());
}

type Outbound<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;
type Streams<In, Out> = (Streaming<In>, mpsc::UnboundedSender<Out>);

/// Hands each stream that it is offered to the test.
struct Puppet<In, Out>(mpsc::UnboundedSender<Streams<In, Out>>);

impl<In, Out: Send + 'static> Puppet<In, Out> {
    fn accept(&self, request: Request<Streaming<In>>) -> Result<Response<Outbound<Out>>, Status> {
        let (outbox, replies) = mpsc::unbounded_channel();
        self.0.send((request.into_inner(), outbox)).map_err(|_| Status::unavailable("the test is over"))?;
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(replies).map(Ok))))
    }
}

#[tonic::async_trait]
impl worker_service_server::WorkerService for Puppet<WorkerMessage, IngressMessage> {
    async fn enrol(&self, _: Request<EnrolRequest>) -> Result<Response<EnrolResponse>, Status> {
        Ok(Response::new(EnrolResponse {}))
    }

    type SessionStream = Outbound<IngressMessage>;

    async fn session(
        &self,
        request: Request<Streaming<WorkerMessage>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        self.accept(request)
    }
}

#[tonic::async_trait]
impl node_service_server::NodeService for Puppet<NodeMessage, EdgeMessage> {
    type SessionStream = Outbound<EdgeMessage>;
    type TunnelStream = Outbound<Frame>;

    async fn session(&self, request: Request<Streaming<NodeMessage>>) -> Result<Response<Self::SessionStream>, Status> {
        self.accept(request)
    }

    async fn tunnel(&self, _: Request<Streaming<Frame>>) -> Result<Response<Self::TunnelStream>, Status> {
        Err(Status::unavailable("the config was taken"))
    }
}

async fn lone_agent(stack: &Stack, role: &str) -> (Process, String) {
    let mut agent = stack.spawn(&[
        "agent",
        "--dir",
        &stack.scratch("agent"),
        "--name",
        "m",
        "--roles",
        role,
        "--join",
        &stack.join_token("berlin").await,
    ]);
    agent.printed("the agent is starting").await;
    (agent, Stack::machine_record(stack.scratch("agent"))["uid"].as_str().unwrap().to_owned())
}

#[tokio::test]
async fn an_ingress_that_forges_or_replays_an_assignment_gets_nothing_run() {
    let mut impostor = Impostor::bind().await;
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__ADVERTISE__WORKER_INGRESS", &impostor.address)]).await;
    let (accepted, sessions) = mpsc::unbounded_channel();
    impostor.serve(
        &stack,
        &stack.service_keys(WorkerIngress),
        Routes::new(worker_service_server::WorkerServiceServer::new(Puppet(accepted))),
    );
    let ((mut agent, uid), sessions, ledger) =
        (lone_agent(&stack, "worker").await, Mutex::new(sessions), stack.write("ledger", ""));
    let [control, own] =
        ["control/signing.key", "worker-ingress/worker.pepper"].map(|ring| Signer::parse(&stack.read(ring)).unwrap());

    let batch = |word: &str, challenge: &bytes::Bytes| {
        let fence = Some(Fence { run: 1, attempt: 1, token: word.len() as i64 });
        let assignment = Assignment {
            fence,
            work: Some(assignment::Work::Script(format!("echo {word} >> {ledger}"))),
            lost_after_ms: 60_000,
            ..Default::default()
        };
        Batch {
            id: random_hex::<8>().into(),
            machine_uid: uid.clone(),
            challenge: challenge.clone(),
            assignments: vec![assignment],
        }
    };
    // Opens a session, offers what `make` gives for its challenge (again after each end), and accepts every report.
    let offer = async |make: &dyn Fn(&bytes::Bytes) -> Signed| {
        let (mut inbound, outbox) = in_time("a session", sessions.lock().await.recv()).await.unwrap();
        let send = |message| _ = outbox.send(IngressMessage { message: Some(message) });
        let accept = |count| vec![Verdict { kind: verdict::Kind::Accepted.into(), reason: String::new() }; count];
        let mut offered: Option<Offer> = None;
        send(Reply::Welcome(Welcome { message_limit: 65_536 }));
        while let Ok(Some(said)) = in_time("the worker to hang up", inbound.message()).await {
            match said.message {
                Some(Said::Demand(demand)) if offered.is_none() => {
                    let Signed { payload, signature } = make(&demand.challenge);
                    send(Reply::Offer(offered.insert(Offer { part: payload, signature }).clone()));
                }
                Some(Said::Report(report)) => {
                    send(Reply::Receipt(Receipt {
                        starts: accept(report.starts.len()),
                        renewals: accept(report.renewals.len()),
                        ends: accept(report.ends.len()),
                    }));
                    report.ends.iter().for_each(|_| send(Reply::Offer(offered.clone().unwrap())));
                }
                _ => {}
            }
        }
    };

    offer(&|challenge| own.sign(&batch("forged", challenge))).await;
    agent.printed("control did not sign it").await;
    offer(&|challenge| Signed {
        payload: batch("altered", challenge).encode_to_vec().into(),
        ..control.sign(&batch("real", challenge))
    })
    .await;
    // The rest are signed as control would have, for an ingress that kept them.
    offer(&|challenge| control.sign(&Batch { machine_uid: "another".into(), ..batch("misdirected", challenge) })).await;
    agent.printed("it is for another machine").await;
    offer(&|_| control.sign(&batch("stale", &vec![0; 16].into()))).await;
    agent.printed("it is stale").await;
    offer(&|challenge| control.sign(&batch("once", challenge))).await;
    agent.printed("it was seen before").await;
    assert_eq!(std::fs::read_to_string(&ledger).unwrap(), "once\n");
}

#[tokio::test]
async fn the_edge_cannot_touch_runs_or_secrets_or_give_a_node_a_config_of_its_own() {
    let mut impostor = Impostor::bind().await;
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__ADVERTISE__NODE_EDGE", &impostor.address)]).await;
    let edge = stack.service_keys(NodeEdge);
    for kind in Kind::ALL {
        let request = WatchRequest {
            filter: Some(v1::Filter { project: "default".into(), kind: kind.to_string(), ..Default::default() }),
            since: String::new(),
        };
        let answer =
            call(stack.dial(Watch, Some(&edge)), "/outrigger.v1.WatchService/Watch", None, &request.encode_to_vec())
                .await;
        assert_eq!(
            answer.err().map(|status| status.code()),
            (!matches!(kind, Kind::Provider | Kind::Model | Kind::Machine | Kind::Cluster))
                .then_some(Code::PermissionDenied),
            "{kind}"
        );
    }
    // The tokens that callers show it are no better, and it cannot learn that a greater one is good.
    let caller = stack.client_as(&stack.fact("/gatewayToken"));
    assert_eq!(
        caller.submit(NewRun::new(&RunSpec::command(["true"]))).await.unwrap_err().reason(),
        Some(Reason::Forbidden)
    );
    assert_eq!(caller.exchange_token(Role::Viewer).await.unwrap_err().reason(), Some(Reason::Forbidden));
    let check = outrigger_proto::internal::v1::CheckTokenRequest { secret: stack.fact("/token") }.encode_to_vec();
    assert_eq!(
        call(stack.dial(Control, Some(&edge)), "/outrigger.internal.v1.AuthorityService/CheckToken", None, &check)
            .await
            .unwrap_err()
            .code(),
        Code::NotFound
    );
    let tree = Process::start(Command::new(env!("CARGO")).args([
        "tree",
        "--offline",
        "-e",
        "normal",
        "-p",
        "outrigger-node-edge",
    ]))
    .finish()
    .await
    .ok();
    assert!(tree.contains("tonic") && !tree.contains("postgres") && !stack.path("node-edge/database.url").exists());

    let (accepted, mut sessions) = mpsc::unbounded_channel();
    impostor.serve(&stack, &edge, Routes::new(node_service_server::NodeServiceServer::new(Puppet(accepted))));
    let (mut agent, machine_uid) = lone_agent(&stack, "node").await;
    let config = NodeConfig {
        machine_uid,
        issued_at: i64::MAX,
        origins: vec![v1::Origin { provider: "mine".into(), url: "http://127.0.0.1:1".into(), ..Default::default() }],
        ..Default::default()
    };
    let (_inbound, outbox) = in_time("a session", sessions.recv()).await.unwrap();
    let registered =
        Registered { config: Some(Signer::parse(&random_hex::<32>()).unwrap().sign(&config)), ..Default::default() };
    outbox.send(EdgeMessage { message: Some(edge_message::Message::Registered(registered)) }).unwrap();
    agent.printed("refused a config: control did not sign it").await;
}

#[tokio::test]
async fn the_edge_cannot_open_a_providers_token_or_widen_what_a_node_allows() {
    use outrigger_proto::internal::v1::{
        LinkRequest, NodeState, edge_service_client::EdgeServiceClient, link_response,
        replica_service_client::ReplicaServiceClient,
    };

    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (allowed, other) = (Origin::serve(Router::new()).await, Origin::serve(Router::new()).await);
    let _agent = stack.agent("narrow", &["--allow", &allowed.url[7..]]).await;
    stack.set_secret("key", "value of key").await;
    provide(&stack, "web", &allowed.url, "upstreamTokenSecretRef: key").await;
    let (edge, uid) = (stack.service_keys(NodeEdge), stack.get(Kind::Machine, "narrow").await.metadata.uid);

    // It can have any machine's config, in which a token is sealed to that machine.
    let node =
        NodeState { project: "default".into(), machine_uid: uid.clone(), connected: true, ..NodeState::default() };
    let claim = futures::stream::iter([LinkRequest { nodes: vec![node] }]).chain(futures::stream::pending());
    let mut link = EdgeServiceClient::new(stack.dial(Control, Some(&edge))).link(claim).await.unwrap().into_inner();
    let signed = eventually("a config", async || match link.message().await.unwrap().unwrap().message {
        Some(link_response::Message::Config(config)) => config.config,
        _ => None,
    })
    .await;
    assert!(!String::from_utf8_lossy(&signed.payload).contains("value of"));
    let key = SealingKey::parse(&std::fs::read_to_string(stack.scratch("narrow/sealing.key")).unwrap()).unwrap();
    let sealed = &NodeConfig::decode(signed.payload).unwrap().origins[0].sealed_token;
    assert_eq!(key.open(sealed, "provider/web").unwrap()[..], b"value of key"[..]);

    // As a replica it can put any head on a node's tunnel, but the node still has its say.
    let port = |origin: &Origin| origin.url.rsplit(':').next().unwrap().parse().unwrap();
    for (provider, port, target, expected) in [
        ("", port(&allowed), "/", "status: 101"),
        ("", port(&other), "/", "--allow does not cover"),
        ("made-up", 0, "/", "does not serve it"),
        ("web", 0, &*format!("@{}/", &other.url[7..]), "status: 400"),
    ] {
        let upgrade = if port == 0 { "" } else { "tcp" }.to_owned();
        let head = RequestHead {
            provider: format!("{uid}/{provider}"),
            method: "GET".into(),
            target: target.into(),
            port,
            upgrade,
            ..RequestHead::default()
        };
        let frames =
            futures::stream::iter([Frame { request: 1, sequence: 0, kind: Some(frame::Kind::RequestHead(head)) }]);
        let relay = ReplicaServiceClient::new(stack.dial(NodeEdge, Some(&edge)))
            .relay(frames.chain(futures::stream::pending()))
            .await;
        let answer = format!("{:?}", in_time("an answer", relay.unwrap().into_inner().message()).await);
        assert!(answer.contains(expected), "{answer}");
    }
}

#[tokio::test]
async fn watch_cannot_write_or_read_a_secret_or_a_credential() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let reads = ["secrets", "tokens", "join_tokens", "machines", "leases"].map(|table| format!("SELECT FROM {table}"));
    let calls = [
        "SELECT write_feed('default', '{}')",
        "SELECT worker_credential(gen_random_uuid())",
        "UPDATE projects SET revision = 0",
    ];
    denied(&stack, "watch", writes_to_every_table(&stack).await.into_iter().chain(reads)).await;
    denied(&stack, "watch", SCHEMA_CHANGES.iter().chain(&calls)).await;

    // The token that it is shown can neither write nor be made to last.
    let viewer = stack.client_as(&stack.client.exchange_token(Role::Viewer).await.unwrap().0);
    assert_eq!(
        viewer.apply(&[Resource::new(Kind::Object, "a", json!(1))]).await.unwrap_err().reason(),
        Some(Reason::Forbidden)
    );
    assert_eq!(viewer.exchange_token(Role::Viewer).await.unwrap_err().reason(), Some(Reason::Refused));
}

#[tokio::test]
async fn an_agent_cannot_act_for_another_machine_or_read_its_secrets() {
    let stack = Stack::start().await;
    stack.agent("thief", &[]).await.stop(nix::sys::signal::Signal::SIGTERM).await.ok();
    let (keys, credential) = (
        Stack::machine_keys(stack.scratch("thief")),
        std::fs::read_to_string(stack.scratch("thief/worker.credential")).unwrap(),
    );
    let refused = async |path, token: &str, request: Vec<u8>| {
        call(stack.dial(WorkerIngress, Some(&keys)), path, Some(token.trim()), &request).await.unwrap_err().code()
    };
    assert_eq!(
        refused("/outrigger.v1.WorkerService/Session", &stack.read("agent/worker.credential"), Vec::new()).await,
        Code::Unauthenticated
    );
    assert_eq!(
        refused(
            "/outrigger.v1.WorkerService/Enrol",
            "",
            EnrolRequest { credential: random_hex::<32>() }.encode_to_vec()
        )
        .await,
        Code::Unauthenticated
    );

    for name in ["theirs", "mine"] {
        stack.client.set_secret(name, format!("value of {name}").as_bytes()).await.unwrap();
    }
    let victim = stack.detach(&["--machine", "local", "--secret", "S=theirs"], "sleep 600").await;
    stack.reaches(Kind::Run, &victim, "Running").await;
    let lease =
        stack.sql("database-owner.url").await.0.query_one("SELECT run, attempt, token FROM leases", &[]).await.unwrap();
    let fence = Fence { run: lease.get(0), attempt: lease.get(1), token: lease.get(2) };

    // Even knowing the lease's token, it can neither claim the attempt nor report for it.
    let said = [
        Said::Hello(Hello { slots: 9, commands: true, held: vec![fence], ..Default::default() }),
        Said::Report(Report {
            starts: vec![fence],
            renewals: vec![fence],
            output: vec![Output { fence: Some(fence), offset: 0, stream: 1, data: "planted".into(), written_ms: 0 }],
            ends: vec![End { fence: Some(fence), outcome: end::Outcome::Succeeded.into(), ..Default::default() }],
        }),
        Said::Demand(Demand { limit: 9, challenge: vec![1; 16].into() }),
    ];
    let mut request = Request::new(
        futures::stream::iter(said.map(|message| WorkerMessage { message: Some(message) }))
            .chain(futures::stream::pending()),
    );
    request.metadata_mut().insert("authorization", format!("Bearer {}", credential.trim()).parse().unwrap());
    let mut inbound = worker_service_client::WorkerServiceClient::new(stack.dial(WorkerIngress, Some(&keys)))
        .session(request)
        .await
        .unwrap()
        .into_inner();
    let mut next = async || in_time("a reply", inbound.message()).await.unwrap().unwrap().message;
    let receipt =
        eventually(
            "a receipt",
            async || if let Some(Reply::Receipt(receipt)) = next().await { Some(receipt) } else { None },
        )
        .await;
    assert_eq!(
        [&receipt.starts, &receipt.renewals, &receipt.ends].map(|verdicts| verdicts[0].kind()),
        [verdict::Kind::Ended; 3]
    );
    assert_eq!(
        (stack.get(Kind::Run, &victim).await.phase(), &*stack.cli(&["logs", &victim]).await.ok()),
        ("Running", "")
    );

    // What it is offered, which is also all that the ingress sees, holds only its own attempt's secret, sealed to it.
    stack.detach(&["--machine", "thief", "--secret", "S=mine"], "true").await;
    let Some(Reply::Offer(Offer { part, signature })) = next().await else { panic!("no offer") };
    assert!(!String::from_utf8_lossy(&part).contains("value of"));
    let keys = Signer::parse(&stack.read("control/signing.key")).unwrap().public_keys();
    let [assignment] = &signing::verify::<Batch>(&Signed { payload: part, signature }, &keys).unwrap().assignments[..]
    else {
        panic!("not one")
    };
    let open =
        |key: String| SealingKey::parse(&key).unwrap().open(&assignment.sealed_secrets, &sealing::context(assignment));
    let opened =
        Secrets::decode(&open(std::fs::read_to_string(stack.scratch("thief/sealing.key")).unwrap()).unwrap()[..])
            .unwrap();
    assert_eq!(Vec::from_iter(opened.values), [("S".to_owned(), "value of mine".into())]);
    assert!(open(stack.read("agent/sealing.key")).is_err());
}

#[tokio::test]
async fn an_operator_cannot_write_for_another_cluster() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    stack.apply(&manifest("Object", "name: theirs, cluster: paris", "")).await.ok();
    let token = stack.token(Role::Operator, "", "berlin").await;
    let operator = async |arguments: &[&str]| {
        Process::start(stack.command(arguments).env("OUTRIGGER_TOKEN", &token)).finish().await
    };
    let apply = async |manifest: String| operator(&["apply", "-f", &stack.write("operator.yaml", manifest)]).await;
    apply(manifest("Object", "name: mine, cluster: berlin", "")).await.ok();
    apply(manifest("Object", "name: theirs, cluster: paris", "n: 1")).await.failed(1, "only what is in cluster berlin");
    apply(manifest("Job", "name: job", "script: a, placement: {cluster: berlin}"))
        .await
        .failed(1, "role operator may not");
    operator(&["delete", "object", "theirs", "--cluster", "paris"]).await.failed(1, "there is no object");
    assert_eq!(operator(&["get", "objects", "-o", "json"]).await.json()["items"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn the_role_of_migrate_cannot_serve_traffic() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for service in [Control, WorkerIngress, Watch] {
        let prefix = format!("OUTRIGGER_{}__", service.as_str().to_uppercase().replace('-', "_"));
        let mut command = outrigger();
        command.args(["serve", service.as_str(), "--config"]).arg(stack.path(&format!("{service}/config.toml")));
        command.env(format!("{prefix}DATABASE__URL"), stack.read("database-owner.url").trim());
        command.envs(
            [
                format!("{prefix}GRPC__LISTEN"),
                format!("{prefix}ADMIN__LISTEN"),
                "OUTRIGGER_CONTROL__WEB__LISTEN".into(),
            ]
            .map(|name| (name, "127.0.0.1:0")),
        );
        let mut process = Process::start(&mut command);
        process.printed("not admitting: the service must connect as role outrigger_").await;
        assert!(!process.stop(nix::sys::signal::Signal::SIGTERM).await.stderr.contains("admitting requests"));
    }
}

#[tokio::test]
async fn an_agent_cannot_record_a_job_that_it_was_not_given_or_rewrite_what_it_has_recorded() {
    let stack = Stack::start().await;
    let _thief = stack.agent("thief", &[]).await;
    let mut versions = Vec::new();
    for name in ["local", "thief"] {
        stack.apply(&job(name, name, &format!("echo {name}"), "cron: '@yearly'", "")).await.ok();
        stands(&stack, name, "Current").await;
        versions.push(stack.get(Kind::Job, name).await.status["machines"][0]["version"].as_str().unwrap().to_owned());
    }
    let theirs = manifest("Daemon", "name: theirs", "script: echo real; sleep 600, placement: {machine: local}");
    stack.apply(&theirs).await.ok();
    let keys = Stack::machine_keys(stack.scratch("thief"));
    let mut control = standing_service_client::StandingServiceClient::new(stack.dial(Control, Some(&keys)));

    let signed = control.follow_orders(FollowOrdersRequest {}).await.unwrap().get_mut().message().await.unwrap();
    let orders = Orders::decode(signed.unwrap().orders.unwrap().payload).unwrap();
    assert!(orders.jobs.iter().map(|job| &job.name).eq(["thief"]) && orders.daemons.is_empty());

    let fired = |version: &String, phase: &str| FiredRun {
        version: version.clone(),
        due_ms: 1000,
        phase: phase.into(),
        finished_ms: 2000,
        ..FiredRun::default()
    };
    let runs = vec![fired(&versions[0], "Skipped"), fired(&versions[1], "Skipped"), fired(&versions[1], "Cancelled")];
    let refusals = control.record_fired(RecordFiredRequest { runs }).await.unwrap().into_inner().refusals;
    assert_eq!(refusals, ["this machine was not given that job", "", ""]);
    let [(run, status)] = &stack.runs("").await[..] else { panic!("not one run") };
    assert_eq!((&*run.metadata.labels["outrigger.dev/job"], status.phase.as_str()), ("thief", "Skipped"));

    let chunks = vec![DaemonChunk { start: i64::MAX / 2, offset: 0, stream: 1, data: "planted".into(), written_ms: 0 }];
    let daemon_uid = stack.get(Kind::Daemon, "theirs").await.metadata.uid;
    let _ = control.append_daemon_log(AppendDaemonLogRequest { daemon_uid, chunks }).await;
    let log = async |machine| stack.cli(&["logs", "daemon/theirs", "--machine", machine]).await.stdout;
    outrigger_e2e::until("its own has come", async || log("local").await == b"real\n").await;
    assert_eq!(log("thief").await, b"");
}
