//! A node's session: who holds it, what it is told, and what ends it.

use std::{process::Command, sync::Arc, time::Duration};

use axum::{Router, body::Body, routing::get};
use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Origin, Process, Stack, eventually, in_time, send, signal, until};
use outrigger_identity::{PeerRole::NodeEdge, authority::KeyedCertificate, tls};
use outrigger_proto::v1::{
    edge_message::Message as Told, frame::Kind as Step, node_message::Message as Said,
    node_service_client::NodeServiceClient, *,
};
use prost::Message;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc::{UnboundedSender, unbounded_channel},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::{
    gateway::{endless, open, provide},
    manifest,
};

/// A node that the test speaks for.
struct Puppet {
    session: bytes::Bytes,
    said: UnboundedSender<NodeMessage>,
    told: Streaming<EdgeMessage>,
    sent: UnboundedSender<Frame>,
    frames: Streaming<Frame>,
}

impl Puppet {
    /// Takes the place of an agent that has stopped. It is not ready yet.
    async fn register(stack: &Stack, name: &str, generation: u64) -> Self {
        let mut client = NodeServiceClient::new(stack.dial(NodeEdge, Some(&Stack::machine_keys(stack.scratch(name)))));
        let ((said, messages), (sent, frames)) = (unbounded_channel(), unbounded_channel());
        let register = Register { generation: (1 << 60) + generation, ..Register::default() };
        said.send(NodeMessage { message: Some(Said::Register(register)) }).unwrap();
        let mut told = client.session(UnboundedReceiverStream::new(messages)).await.unwrap().into_inner();
        let Some(Told::Registered(Registered { session, .. })) = told.message().await.unwrap().unwrap().message else {
            panic!("not registered")
        };
        sent.send(Frame {
            kind: Some(Step::Attach(Attach { session: session.clone(), ..Attach::default() })),
            ..Frame::default()
        })
        .unwrap();
        let mut frames = client.tunnel(UnboundedReceiverStream::new(frames)).await.unwrap().into_inner();
        frames.message().await.unwrap();
        Self { session, said, told, sent, frames }
    }

    fn say(&self, message: Said) {
        self.said.send(NodeMessage { message: Some(message) }).unwrap();
    }

    async fn serve(&self, stack: &Stack, provider: &str) {
        self.say(Said::Ready(Ready {
            providers: vec![ProviderState { provider: provider.into(), ..ProviderState::default() }],
        }));
        stack.reaches(Kind::Provider, provider, "Ready").await;
    }

    fn send(&self, request: u64, sequence: u64, step: Step) {
        self.sent.send(Frame { request, sequence, kind: Some(step) }).unwrap();
    }

    async fn next_request(&mut self) -> u64 {
        in_time("a request", self.frames.message()).await.unwrap().unwrap().request
    }
}

/// The reason of each of a machine's latest events, or its type if it has none.
async fn events_are(stack: &Stack, machine: &str, expected: &[&str]) -> Vec<Value> {
    let found = async || {
        let events = stack.get(Kind::Machine, machine).await.status["node"]["events"].as_array()?.clone();
        let words: Vec<_> =
            events.iter().map(|event| event["reason"].as_str().or(event["type"].as_str()).unwrap()).collect();
        words.ends_with(expected).then_some(events)
    };
    eventually(&format!("its events are {expected:?}"), found).await
}

#[tokio::test]
async fn a_second_session_is_refused_while_the_first_answers_and_replaces_one_that_is_silent() {
    let stack = Stack::start_with(&["--no-agent"], &[("NODE_EDGE__HEARTBEAT__WAIT", "1h")]).await;
    let (mut first, origin) = (stack.agent("m", &[]).await, Origin::serve(Router::new().fallback(get("served"))).await);
    provide(&stack, "web", &origin.url, "").await;
    events_are(&stack, "m", &["Connected"]).await;
    let before = stack.get(Kind::Machine, "m").await.status["node"].clone();

    Process::start(Command::new("cp").args(["-a", &stack.scratch("m"), &stack.scratch("copy")])).finish().await.ok();
    let mut second = stack.spawn(&["agent", "--dir", &stack.scratch("copy"), "--roles", "node"]);
    second.printed("machine m has a session that answers").await;
    assert_eq!(send(stack.request("GET", "/p/web/"), "").await.unwrap().text(), "served");
    assert_eq!(stack.get(Kind::Machine, "m").await.status["node"], before);

    // Its connections stay open.
    signal(first.pid(), Signal::SIGSTOP);
    second.printed("the node is connected").await;
    let events = events_are(&stack, "m", &["Connected", "Replaced", "Connected"]).await;
    assert!(events.len() == 3 && events.iter().all(|event| event["machine"] == "m"), "{events:?}");
    assert!(stack.cli(&["describe", "machine", "m"]).await.ok().contains("it did not answer a probe"));
    first.stop(Signal::SIGKILL).await;
    assert_eq!(send(stack.request("GET", "/p/web/"), "").await.unwrap().text(), "served");
    assert_eq!(stack.get(Kind::Machine, "m").await.status["node"]["state"], "Online");
}

#[tokio::test]
async fn neither_a_silent_request_nor_a_stalled_caller_costs_a_node_its_session() {
    let (stack, alive) = (Stack::start().await, Arc::new(()));
    // This is the silence, and it is more than twice the wait.
    let slow = async || tokio::time::sleep(Duration::from_secs(7)).await;
    let origin =
        Origin::serve(Router::new().route("/endless", get(async move || endless(&alive))).fallback(get(slow))).await;
    stack.apply(&manifest("Machine", "name: local", "node: {heartbeat: {interval: 100ms, wait: 3s}}")).await.ok();
    provide(&stack, "web", &origin.url, "").await;
    let _stalled = open(stack.request("GET", "/p/web/endless"), Body::empty()).await;
    assert_eq!(send(stack.request("GET", "/p/web/"), "").await.unwrap().status, 200);
    assert_eq!(events_are(&stack, "local", &["Connected"]).await.len(), 1);

    signal(stack.pid("agent"), Signal::SIGSTOP);
    assert_eq!(events_are(&stack, "local", &["Silent"]).await[1]["error"], "it was silent for 3s");
    signal(stack.pid("agent"), Signal::SIGCONT);
}

#[tokio::test]
async fn refresh_shows_each_of_its_results_and_one_slow_node_delays_no_other() {
    let stack = Stack::start_with(&["--no-agent"], &[("NODE_EDGE__COMMANDS__TIMEOUT", "5s")]).await;
    let mut agents = Vec::new();
    for name in ["a-slow", "applied", "barred", "early", "off", "window"] {
        agents.push(stack.agent(name, &["--allow", "127.0.0.1:1"]).await);
    }
    stack
        .apply(&manifest("Provider", "name: web", "url: 'http://127.0.0.1:2', placement: {machine: barred}"))
        .await
        .ok();
    stack.apply(&manifest("Machine", "name: window", "node: {connectionWindow: 1048576}")).await.ok();
    for stopped in &mut agents[3..5] {
        stopped.stop(Signal::SIGTERM).await.ok();
    }
    stack.reaches(Kind::Machine, "off", "Offline").await;
    let mut early = Puppet::register(&stack, "early", 1).await;
    signal(agents[0].pid(), Signal::SIGSTOP);

    let refreshed = stack.cli(&["refresh"]).await;
    let mut lines: Vec<_> = std::str::from_utf8(&refreshed.stdout).unwrap().lines().collect();
    assert_eq!(
        (refreshed.code, lines.pop()),
        (Some(1), Some("machine/a-slow failed: its node did not answer within 5s"))
    );
    lines.sort();
    let expected = [
        "machine/applied applied",
        "machine/barred failed: providers.web: the agent's --allow does not cover 127.0.0.1:2",
        "machine/early skipped: its node is not ready",
        "machine/off skipped: its node is not connected",
        "machine/window restart required: connectionWindow",
    ];
    assert_eq!(lines, expected);
    stack.cli(&["ping", "off"]).await.failed(1, "machine off: its node is not connected");
    assert!(stack.cli(&["ping", "applied", "-o", "json"]).await.json()["roundTripMs"].as_f64().unwrap() > 0.0);

    agents[5].stop(Signal::SIGTERM).await.ok();
    let _restarted = stack.spawn(&["agent", "--dir", &stack.scratch("window")]);
    let result = async || stack.cli(&["refresh", "window", "-o", "json"]).await.json()["items"][0]["result"].clone();
    until("the window is in use", async || result().await == "Applied").await;

    // What changes while a node is not ready comes when it is, and nothing came before.
    stack
        .apply(&manifest("Provider", "name: own", "url: 'http://127.0.0.1:1', placement: {machine: early}"))
        .await
        .ok();
    early.say(Said::Heartbeat(Heartbeat {}));
    assert!(matches!(early.told.message().await.unwrap().unwrap().message, Some(Told::Heartbeat(_))));
    early.say(Said::Ready(Ready::default()));
    let Some(Told::Config(push)) = in_time("a push", early.told.message()).await.unwrap().unwrap().message else {
        panic!("no push")
    };
    assert_eq!((push.request_id, json!(push.changed_paths)), (1, json!(["providers.own"])));
}

#[tokio::test]
async fn a_node_that_breaks_the_protocol_is_disconnected_and_harms_no_other() {
    let (stack, alive) = (Stack::start().await, Arc::new(()));
    stack.agent("rogue", &[]).await.stop(Signal::SIGTERM).await.ok();
    stack.reaches(Kind::Machine, "rogue", "Offline").await;
    let origin = Origin::serve(Router::new().fallback(get(async move || endless(&alive)))).await;
    provide(&stack, "honest", &origin.url, "placement: {machine: local}").await;
    let mut bystander = open(stack.request("GET", "/p/honest/"), Body::empty()).await;
    stack
        .apply(&manifest("Provider", "name: own", "url: 'http://127.0.0.1:1', placement: {machine: rogue}"))
        .await
        .ok();
    let head = |end| Step::ResponseHead(ResponseHead { status: 200, headers: Vec::new(), end });

    let mut rogue = Puppet::register(&stack, "rogue", 1).await;
    rogue.serve(&stack, "own").await;
    for _ in 0..2 {
        let reply = tokio::spawn(send(stack.request("GET", "/p/own/"), ""));
        let request = rogue.next_request().await;
        rogue.send(request, 0, head(true));
        assert_eq!(reply.await.unwrap().unwrap().status, 200);
        rogue.send(request, 1, Step::Cancel("this one is only late".into()));
    }
    rogue.send(3, 0, head(true));
    assert!(
        events_are(&stack, "rogue", &["Violation"]).await.pop().unwrap()["error"].to_string().contains("never given")
    );

    stack.reaches(Kind::Provider, "own", "Pending").await;
    let mut rogue = Puppet::register(&stack, "rogue", 2).await;
    rogue.serve(&stack, "own").await;
    let reply = tokio::spawn(send(stack.request("GET", "/p/own/"), ""));
    let request = rogue.next_request().await;
    // With no head yet, nothing has been read, and so no credit given.
    [1, 2].into_iter().for_each(|sequence| rogue.send(request, sequence, Step::Data(vec![0; 40_000].into())));
    assert_eq!(reply.await.unwrap().unwrap().status, 502);
    let events = events_are(&stack, "rogue", &["Violation", "Connected", "Violation"]).await;
    assert_eq!(events.last().unwrap()["error"], "it sent more than its credit");

    for _ in 0..1000 {
        http_body_util::BodyExt::frame(&mut bystander).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_python_node_carries_requests() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let origin = Origin::serve(Router::new().fallback(async |body: Body| body)).await;
    let mut python = Command::new(std::env::var_os("WORKER_PYTHON").expect("scripts/test sets WORKER_PYTHON"));
    python.args([
        "-B",
        concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/python-node/main.py"),
        &stack.scratch("py"),
        "py",
    ]);
    let mut node = Process::start(python.env_clear().env("OUTRIGGER_JOIN", stack.join_token("local").await));
    node.printed("connected").await;
    provide(&stack, "echo", &origin.url, "").await;

    let body = outrigger_e2e::pattern(1_000_000);
    assert!(send(stack.request("POST", "/p/echo/"), body.clone()).await.unwrap().body == body);
    stack.cli(&["ping", "py"]).await.ok();
    assert_eq!(stack.cli(&["refresh"]).await.ok(), "machine/py applied\n");
}

/// Opens a tunnel of bare TLS as the protocol's page says, and gives the edge's answer if there is one.
async fn attach_bare(
    stack: &Stack,
    own: Option<KeyedCertificate>,
    session: &bytes::Bytes,
) -> (impl AsyncRead + AsyncWrite + Unpin + use<>, Option<Step>) {
    let mut config = tls::client(&stack.read("ca.pem"), NodeEdge, own.as_ref()).unwrap();
    config.alpn_protocols = vec![b"outrigger-tunnel/1".into()];
    let address = stack.fact("/processes/node-edge/grpc").parse().unwrap();
    let mut stream =
        outrigger_dial::connect(&address, outrigger_dial::Route::Direct.into(), config.into()).await.unwrap();
    let attach = Step::Attach(Attach { session: session.clone(), ..Attach::default() });
    let attach = Frame { kind: Some(attach), ..Frame::default() }.encode_to_vec();
    let answer = async {
        stream.write_all(&[&(attach.len() as u32).to_be_bytes()[..], &attach].concat()).await.ok()?;
        let mut frame = vec![0; stream.read_u32().await.ok()? as usize];
        stream.read_exact(&mut frame).await.ok()?;
        Frame::decode(&frame[..]).unwrap().kind
    };
    let answer = in_time("the edge's answer", answer).await;
    (stream, answer)
}

#[tokio::test]
async fn a_tunnel_of_bare_tls_takes_only_the_sessions_own_machine_and_only_good_frames() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for name in ["own", "other"] {
        stack.agent(name, &[]).await.stop(Signal::SIGTERM).await;
    }
    let keys = |name| Some(Stack::machine_keys(stack.scratch(name)));
    let bad: [(&[u8], _); 2] = [(&[0, 8, 0, 1], "more than 512 KiB"), (&[0, 0, 0, 1, 0xff], "cannot be read")];
    for (generation, (bytes, saying)) in (1..).zip(bad) {
        let puppet = Puppet::register(&stack, "own", generation).await;
        assert_eq!(attach_bare(&stack, None, &puppet.session).await.1, None);
        for stranger in [keys("other"), Some(stack.service_keys(NodeEdge))] {
            assert!(matches!(attach_bare(&stack, stranger, &puppet.session).await.1, Some(Step::Refusal(_))));
        }
        let (mut stream, answer) = attach_bare(&stack, keys("own"), &puppet.session).await;
        assert!(matches!(answer, Some(Step::Attach(_))), "{answer:?}");
        stream.write_all(bytes).await.unwrap();
        let is_told = async || {
            events_are(&stack, "own", &["Violation"]).await.pop().unwrap()["error"].to_string().contains(saying)
        };
        until("the session has ended for that", is_told).await;
    }
}
