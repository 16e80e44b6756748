//! Input past the limits of `docs/limits.md`, to processes whose memory is capped.

mod held_data;
mod machines;
mod shares;
mod sizes;

use std::{convert::Infallible, ops::Deref, process::Command};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use outrigger_client::{Client, Kind, NewRun, Reason, Resource, kinds::RunSpec};
use outrigger_e2e::{Origin, Process, SERVICES, Stack, call, eventually, in_time, outrigger, send};
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{
    Fence, Hello, NodeMessage, Register, WorkerMessage, node_message, node_service_client::NodeServiceClient,
    worker_message, worker_service_client::WorkerServiceClient,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Status, transport::Channel};
use tower::ServiceExt;

use crate::manifest;

const CAP: &str = "--data=536870912";
/// Otherwise the allocator maps a GiB at its start, which the cap would count.
const SMALL_ARENAS: (&str, &str) = ("MIMALLOC_ARENA_RESERVE", "32MiB");
/// It counts each thread's stack too, so it would otherwise depend on the number of cores.
const FEW_THREADS: (&str, &str) = ("TOKIO_WORKER_THREADS", "2");
const APPLY: &str = "/outrigger.v1.ResourceService/Apply";

/// A stack whose services die if they take more than 512 MiB. `dev` replaces any that does, so the end of the test
/// checks that they are still the same.
pub struct Capped {
    stack: Stack,
    pids: [u32; 4],
}

impl Capped {
    pub async fn start(flags: &[&str], settings: &[(&str, &str)]) -> Self {
        let stack = Stack::start_with(flags, &[settings, &[SMALL_ARENAS, FEW_THREADS]].concat()).await;
        let pids = SERVICES.map(|service| stack.pid(service));
        for pid in pids {
            Process::start(Command::new("prlimit").args([CAP, &format!("--pid={pid}")])).finish().await.ok();
        }
        Self { stack, pids }
    }
}

impl Deref for Capped {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl Drop for Capped {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.pids.into_iter().all(outrigger_e2e::is_alive), "a service died");
    }
}

fn object(spec: &str) -> String {
    manifest("Object", "name: a", spec)
}

fn embedded(hcl: &str) -> String {
    manifest("Architecture", "name: a", &format!("source: {{inline: {}}}", json!(hcl)))
}

#[tokio::test]
async fn manifests_past_a_limit_are_refused_by_the_api_and_the_cli() {
    let stack = &Capped::start(&["--no-agent"], &[]).await;
    let nested = |open: &str, close: &str| open.repeat(50_000) + "1" + &close.repeat(50_000);
    let laughs: String =
        (1..12).map(|level| format!(", k{level}: &k{level} [{}]", format!("*k{},", level - 1).repeat(9))).collect();
    let labels: Vec<_> = (0..65).map(|number| format!("l{number}: x")).collect();
    let cases = [
        (object(&format!("k0: &k0 ha{laughs}")), "too large or too complex"),
        (object(&format!("a: &a {}, b: [{}]", "x".repeat(1 << 20), "*a,".repeat(5000))), "too large or too complex"),
        (object(&format!("a: {}", nested("[", "]"))), "recursion limit"),
        (object(&format!("a: {}1{}", "[".repeat(60), "]".repeat(60))), "limit of 60 levels"),
        (format!("{}a", "- ".repeat(50_000)), "too large or too complex"),
        (object(&format!("a: {}", "x".repeat(1600 * 1024))), "limit of 1536 KiB"),
        (object(&format!("? {} : [{}]", "k".repeat(1500 * 1024), "0,".repeat(50_000))), "limit of 1536 KiB"),
        ("#".repeat(17 << 20), "limit of 16 MiB"),
        (manifest("Object", &format!("name: a, labels: {{{}}}", labels.join(", ")), ""), "limit of 64"),
        (manifest("Job", "name: a", &format!("script: {}", "x".repeat(257 * 1024))), "limit of 256 KiB"),
        (manifest("Job", "name: a", &format!("command: [{}]", "x".repeat(128 * 1024))), "128 KiB"),
        (manifest("Job", "name: a", "command: [a], retry: {attempts: 101}"), "from 1 to 100"),
        (
            manifest("Job", "name: a", &format!("command: [a], schedule: {{cron: '{}1 * * * *'}}", "1,".repeat(600))),
            "limit of 1024",
        ),
        (manifest("Provider", "name: a", &format!("url: 'http://a/{}'", "x".repeat(2048))), "limit of 2048"),
        (manifest("Gate", "name: a", "schema: {items: {$ref: '#'}}"), "may not refer to itself"),
        (embedded(&format!("locals {{ a = {} }}", nested("[", "]"))), "nesting depth"),
        (embedded(&format!("locals {{ a = {} }}", "\"${".repeat(500) + "1" + &"}\"".repeat(500))), "nesting depth"),
        (embedded(&format!("locals {{ a = {} }}", nested("!", ""))), "nesting depth"),
        (embedded(&format!("locals {{ a = {} }}", nested("1+", ""))), "operators in a chain"),
    ];
    for (index, (text, saying)) in cases.into_iter().enumerate() {
        let mut cli = Command::new("prlimit");
        cli.arg(CAP).arg(outrigger().get_program()).args(["apply", "-f", &stack.write("case.yaml", &text)]);
        cli.env_clear().envs([SMALL_ARENAS, FEW_THREADS]).env("OUTRIGGER_CONFIG", stack.path("cli.toml"));
        let ended = Process::start(&mut cli).finish().await;
        assert!(
            ended.code == Some(1) && ended.stderr.contains(saying),
            "case {index}: {:?} {:.300}",
            ended.code,
            ended.stderr
        );
        // A body that is too large is refused by its length, while it is still being sent.
        if text.len() < 16 << 20 {
            let reply = send(stack.rest_as(&stack.fact("/token"), "POST apply"), text).await.unwrap();
            assert!(
                reply.status.is_client_error() && reply.text().contains(saying),
                "case {index}: {:.300}",
                reply.text()
            );
        }
    }
    let deep = send(stack.rest_as(&stack.fact("/token"), "POST runs"), nested("{\"a\":", "}")).await.unwrap();
    assert!(deep.problem(400, "MALFORMED")["detail"].to_string().contains("recursion limit"));
    // The deepest spec that is taken can be printed in a page, and applied again.
    let deepest = (0..60).fold(json!(1), |inner, _| json!({"a": inner}));
    let route = "PUT clusters/local/namespaces/default/objects/deep";
    assert_eq!(stack.rest(route, json!({"spec": deepest})).await.json(201)["spec"], deepest);
    stack.apply(&stack.cli(&["get", "objects", "-o", "yaml"]).await.ok()).await.ok();
    let shared = manifest("Job", "name: a", &format!("command: [&word echo, {}]", "*word,".repeat(500)));
    stack.apply(&shared).await.ok();
    stack.client.who_am_i().await.unwrap();
}

#[tokio::test]
async fn calls_past_a_limit_are_refused_and_a_strangers_before_they_are_read() {
    let stack = &Capped::start(&["--no-agent"], &[]).await;
    let token = stack.fact("/token");
    // Each two bytes are one resource.
    let resources = |count: usize| [0x12, 0].repeat(count);
    for (service, path, token, message, saying) in [
        (PeerRole::Control, APPLY, Some(&*token), resources(8_400_000), "limit of 16 MiB"),
        (PeerRole::Control, APPLY, Some(&token), resources(8_000_000), "more than 100000 items"),
        (PeerRole::Control, APPLY, Some(&token), resources(10_001), "limit of 10000"),
        (PeerRole::Control, APPLY, Some("wrong"), resources(8_000_000), "authentication failed"),
        (PeerRole::Control, "/outrigger.v1.MachineService/Join", None, resources(40_000), "limit of 64 KiB"),
        (PeerRole::Watch, "/outrigger.v1.WatchService/Watch", Some(&token), resources(40_000), "limit of 64 KiB"),
        (PeerRole::NodeEdge, "/grpc.health.v1.Health/Check", None, resources(40_000), "limit of 64 KiB"),
    ] {
        let refusal = call(stack.dial(service, None), path, token, &message).await.unwrap_err();
        assert!(refusal.message().contains(saying), "{path}: {refusal}");
    }

    // Reflection repeats a question in its answer.
    for (host_bytes, is_answered) in [(128, true), (8192, false)] {
        let question = [&[0x0a, 0x80, (host_bytes >> 7) as u8][..], &vec![b'x'; host_bytes], &[0x3a, 0]].concat();
        let path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
        let answer = call(stack.dial(PeerRole::WorkerIngress, None), path, None, &question).await;
        assert_eq!(answer.is_ok_and(|answer| answer.len() > host_bytes), is_answered);
    }

    let refused = |result: outrigger_client::Result<_>, saying: &str| {
        let error = result.expect_err(saying);
        assert!(error.reason() == Some(Reason::Invalid) && error.to_string().contains(saying), "{error}");
    };
    stack.client.apply(&[Resource::new(Kind::Job, "large", json!({"script": "x".repeat(250_000)}))]).await.unwrap();
    refused(
        stack.client.submit_all(vec![NewRun::of_job("large", &json!({})); 10_000]).await.map(drop),
        "limit of 16 MiB",
    );
    let growing = format!("[{}0]", "1e15,".repeat(300_000));
    assert!(Kind::Object.canonical_spec(&growing).unwrap_err().message.contains("limit of 1536 KiB"));
    let link = |from: usize| json!({"from": {"name": format!("a{from}")}, "to": {"name": format!("a{}", (from + 1) % 10_000)}});
    let ring: Vec<_> =
        (0..10_000).map(|from| Resource::new(Kind::Dependency, format!("d{from}"), link(from))).collect();
    refused(stack.client.dry_run(&ring).await.map(drop), "a cycle");
    stack.client.dry_run(&ring[1..]).await.unwrap();
    stack.client.who_am_i().await.unwrap();
}

/// Announces a message, sends most of it, and then nothing.
async fn stall(channel: Channel) -> Status {
    let start = Bytes::from([&[0][..], &60_000_u32.to_be_bytes(), &[0; 50_000]].concat());
    let body = stream::iter([Ok::<_, Infallible>(Frame::data(start))]).chain(stream::pending());
    let request = http::Request::post(APPLY).header("content-type", "application/grpc");
    let reply = channel.oneshot(request.body(tonic::body::Body::new(StreamBody::new(body))).unwrap()).await;
    reply.map_or_else(
        |error| Status::from_error(error.into()),
        |reply| Status::from_header_map(reply.headers()).unwrap(),
    )
}

/// Sends some bytes, one a second, and waits until the server ends the connection.
async fn dawdle(mut connection: TcpStream, bytes: &[u8]) {
    let (mut from, mut to) = connection.split();
    let send = async {
        for byte in bytes {
            let _ = to.write_all(&[*byte]).await;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        std::future::pending().await
    };
    let mut reply = Vec::new();
    tokio::select! {
        () = send => {}
        _ = in_time("the server to end a slow connection", from.read_to_end(&mut reply)) => {}
    }
}

#[tokio::test]
async fn connections_that_send_nothing_or_send_slowly_are_ended_and_keep_nobody_out() {
    let stack = &Capped::start(&["--no-agent"], &[("CONTROL__CONNECTIONS__LIMIT", "40")]).await;
    let channel = stack.dial(PeerRole::Control, None);
    let mut addresses = SERVICES.map(|service| stack.fact(&format!("/processes/{service}/grpc"))).to_vec();
    addresses
        .extend(["/web", "/gateway", "/processes/control/admin"].map(|url| stack.fact(url).replace("http://", "")));
    let head = [&b"GET / HTTP/1.1\r\nx: "[..], &[b'x'; 200]].concat();
    let handshake = [&[0x16, 3, 1, 2, 0, 1, 0, 1, 0xfc][..], &[3; 200]].concat();

    let stalled = tokio::spawn(join_all((0..1000).map(|_| stall(channel.clone()))));
    call(channel, "/grpc.health.v1.Health/Check", None, &[]).await.ok();
    let mut slow = Vec::new();
    for (index, address) in addresses.iter().enumerate() {
        let bytes = if index < SERVICES.len() { &handshake } else { &head };
        slow.extend([
            dawdle(TcpStream::connect(address).await.unwrap(), bytes),
            dawdle(TcpStream::connect(address).await.unwrap(), &[]),
        ]);
    }
    for _ in 0..60 {
        slow.push(dawdle(TcpStream::connect(&addresses[0]).await.unwrap(), &[]));
    }
    let served = async {
        Client::new(stack.client.config().clone()).unwrap().who_am_i().await.unwrap();
        assert!(stack.metric("control", "connections").await <= 41.0);
    };
    tokio::join!(join_all(slow), served);

    let refusals = in_time("the stalled calls", stalled).await.unwrap();
    let count = |saying: &str| refusals.iter().filter(|status| status.message().contains(saying)).count();
    let (late, over) = (count("did not come within 10s"), count("too many calls are in progress"));
    assert!(late > 0 && over > 0, "{late} and {over}, of such as {:?}", refusals.last());
    stack.client.who_am_i().await.unwrap();
}

#[tokio::test]
async fn a_machine_that_says_too_much_loses_its_session_and_a_long_head_is_refused() {
    let stack = &Capped::start(&["--no-agent"], &[]).await;
    stack.agent("loud", &[]).await.stop(nix::sys::signal::Signal::SIGTERM).await.ok();
    let keys = Stack::machine_keys(stack.scratch("loud"));
    let credential = std::fs::read_to_string(stack.scratch("loud/worker.credential")).unwrap();

    // Each Hello says that another follows, and they never end.
    let more = Hello { more: true, ..Hello::default() };
    for (hello, saying) in [
        (Hello { version: "x".repeat(65_537), ..more.clone() }, "65536 bytes"),
        (Hello { slots: 4097, ..more.clone() }, "4096 slots"),
        (Hello { handlers: vec!["a".into(); 100], ..more.clone() }, "256 handlers"),
        (Hello { held: vec![Fence::default(); 1000], ..more }, "16384 held attempts"),
    ] {
        let message = WorkerMessage { message: Some(worker_message::Message::Hello(hello)) };
        let mut request = tonic::Request::new(stream::repeat(message));
        request.metadata_mut().insert("authorization", format!("Bearer {}", credential.trim()).parse().unwrap());
        let mut client = WorkerServiceClient::new(stack.dial(PeerRole::WorkerIngress, Some(&keys)));
        let session = async { client.session(request).await?.into_inner().try_collect::<Vec<_>>().await };
        let refusal = in_time("a worker's session to end", session).await.unwrap_err();
        assert!(refusal.message().contains(saying), "{refusal}");
    }

    let register = Register { version: "x".repeat(512 << 10), ..Register::default() };
    let said = stream::iter([NodeMessage { message: Some(node_message::Message::Register(register)) }]);
    let mut client = NodeServiceClient::new(stack.dial(PeerRole::NodeEdge, Some(&keys)));
    let session = async { client.session(said).await?.into_inner().try_collect::<Vec<_>>().await };
    let refusal = in_time("a node's session to end", session).await.unwrap_err();
    assert!(refusal.message().contains("524288 bytes"), "{refusal}");

    let crowded = (0..100).fold(stack.request("GET", "/p/any/"), |head, number| head.header(format!("h{number}"), "x"));
    assert_eq!(send(crowded, "").await.unwrap().status, 431);
    stack.client.who_am_i().await.unwrap();
}

#[tokio::test]
async fn a_node_serves_the_first_1024_of_its_providers() {
    let (stack, origin) =
        (Capped::start(&[], &[]).await, Origin::serve(axum::Router::new().fallback(async || ())).await);
    let provider = |number| Resource::new(Kind::Provider, format!("p{number:04}"), json!({"url": origin.url}));
    stack.client.apply(&(0..=1024).map(provider).collect::<Vec<_>>()).await.unwrap();
    stack.reaches(Kind::Provider, "p1023", "Ready").await;
    assert_eq!(send(stack.request("GET", "/p/p1023/"), "").await.unwrap().status, 200);
    assert_eq!(stack.get(Kind::Provider, "p1024").await.phase(), "Pending");
    stack.cli(&["delete", "provider", "p0000"]).await.ok();
    stack.reaches(Kind::Provider, "p1024", "Ready").await;
}

#[tokio::test]
async fn idle_connections_keep_no_probe_out() {
    let stack = Capped::start(&["--no-agent"], &[]).await;
    let (admin, mut idle) = (stack.fact("/processes/control/admin"), Vec::new());
    for _ in 0..70 {
        let mut connection = TcpStream::connect(admin.replace("http://", "")).await.unwrap();
        connection.write_all(b"GET /livez HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
        let mut status = [0; 12];
        in_time("a probe", connection.read_exact(&mut status)).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        idle.push(connection);
    }
}

#[tokio::test]
async fn manifests_that_come_at_once_share_a_budget() {
    let stack = Capped::start(&["--no-agent"], &[]).await;
    // With no length ahead, each counts as the largest.
    let endless = || {
        let body = axum::body::Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
        Box::pin(send(stack.rest_as(&stack.fact("/token"), "POST apply"), body))
    };
    let (first, _, others) = in_time("a refusal", futures::future::select_all((0..9).map(|_| endless()))).await;
    assert!(first.unwrap().problem(429, "TOO_MANY_REQUESTS")["detail"].to_string().contains("too many manifests"));
    drop(others);
}

#[tokio::test]
async fn a_full_queue_refuses_with_a_time_to_retry_and_holds_up_no_other_runs() {
    let stack = Capped::start(&[], &[("CONTROL__LIMITS__QUEUED_RUNS", "20")]).await;
    let spec = json!({"command": ["true"], "placement": {"machine": "late"}});
    let run = NewRun::new(&serde_json::from_value::<RunSpec>(spec.clone()).unwrap());
    for number in 0..20 {
        stack.client.submit(run.clone().key(number.to_string())).await.unwrap();
    }
    let refusal = stack.client.submit(run.clone()).await.unwrap_err();
    assert_eq!(
        (refusal.reason(), refusal.retry_after().map(|after| after.as_secs())),
        (Some(Reason::TooManyRequests), Some(1))
    );
    let reply = stack.rest("POST runs", json!({"spec": spec})).await;
    assert!(
        reply.problem(429, "TOO_MANY_REQUESTS")["detail"].to_string().contains("20 runs")
            && reply.headers["retry-after"] == "1"
    );
    stack.cli(&["run", "--", "true"]).await.ok();
    // Whoever lost the answer to a call is told that it was taken.
    assert!(!stack.client.submit(run.clone().key("7")).await.unwrap().created);
    let half_new = stack.client.submit_all(vec![run.clone().key("7"), run.clone().key("new")]).await;
    assert_eq!(half_new.unwrap_err().reason(), Some(Reason::TooManyRequests));

    let _agent = stack.agent("late", &[]).await;
    let accepted = eventually("there is room again", async || stack.client.submit(run.clone()).await.ok()).await;
    stack.reaches(Kind::Run, &accepted.name, "Succeeded").await;
    assert_eq!(stack.runs("").await.len(), 22);
}

#[tokio::test]
async fn writes_that_pile_up_behind_the_database_are_refused_and_the_rest_are_stored() {
    let stack = Capped::start(&["--no-agent"], &[]).await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.batch_execute("BEGIN; SELECT FROM projects FOR UPDATE").await.unwrap();
    let write = async |call: usize| {
        let objects: Vec<_> =
            (0..10_000).map(|n| Resource::new(Kind::Object, format!("o{call}-{n}"), json!(1))).collect();
        stack.client.apply(&objects).await
    };
    // One is at the database, and four wait for it.
    let mut calls: stream::FuturesUnordered<_> = (0..6).map(write).collect();
    let refusal = in_time("a refusal", calls.next()).await.unwrap().unwrap_err();
    assert!(refusal.retry_after().is_some(), "{refusal}");
    sql.batch_execute("COMMIT").await.unwrap();
    let taken = calls.filter(|answer| std::future::ready(answer.is_ok())).count().await;
    let stored: i64 = sql.query_one("SELECT count(*) FROM resources WHERE kind = 'Object'", &[]).await.unwrap().get(0);
    assert!(taken >= 4 && stored as usize == 10_000 * taken, "{stored} of {taken} calls");
}

#[tokio::test]
async fn output_that_overlaps_is_stored_once() {
    let stack = Stack::start().await;
    let run = stack.detach(&[], "sleep 600").await;
    stack.reaches(Kind::Run, &run, "Running").await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    for offsets in ["0, 4", "2, 8", "0, 0"] {
        let chunks = format!(
            "SELECT ROW(ROW(session, run, attempt, token), start, 1, substr('abcdefghijkl'::bytea, start + 1, 4), 0)::output
             FROM leases, generate_series({offsets}) start"
        );
        sql.batch_execute(&format!("SELECT record_reports('default', '{{}}', '{{}}', ARRAY({chunks}), '{{}}')"))
            .await
            .unwrap();
    }
    let stored =
        sql.query_one("SELECT to_jsonb(sum(octet_length(data))) FROM logs", &[]).await.unwrap().get::<_, Value>(0);
    assert_eq!((stored, stack.cli(&["logs", &run]).await.ok()), (json!(12), "abcdefghijkl".into()));
}
