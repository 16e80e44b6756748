//! One token or one project gets only its share of what all use.

use std::sync::Arc;

use axum::{Router, body::Body, routing::get};
use bytes::Bytes;
use futures::future::join_all;
use http_body_util::BodyExt;
use outrigger_client::{Client, Kind, NewRun, Reason, Resource, Role, kinds::RunSpec};
use outrigger_e2e::{Origin, eventually, in_time, send, until};
use outrigger_proto::v1::{ObjectChange, WriteRequest};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::Capped;
use crate::{
    architectures::{architecture, fails, file, settles},
    gateway::{endless, open, provide},
    manifest,
};

fn run(spec: Value) -> NewRun {
    NewRun::new(&serde_json::from_value::<RunSpec>(spec).unwrap())
}

/// Submits runs that each have a lane of their own. Gives how many were taken, and the refusal.
async fn fill_queue(client: &Client, prefix: &str) -> (usize, String) {
    for number in 0..100 {
        let key = format!("{prefix}-{number}");
        if let Err(refusal) =
            client.submit(run(json!({"command": ["true"], "concurrency": {"key": key}})).key(key)).await
        {
            assert_eq!(refusal.reason(), Some(Reason::TooManyRequests), "{refusal}");
            return (number, refusal.to_string());
        }
    }
    panic!("none was refused");
}

#[tokio::test]
async fn a_token_fills_only_half_of_its_projects_queue_and_a_project_only_its_own() {
    // A run in a lane of its own counts as 26.
    let stack = Capped::start(&["--no-agent"], &[("CONTROL__LIMITS__PROJECT_QUEUED_RUNS", "520")]).await;
    stack.apply(&manifest("Project", "name: other", "")).await.ok();
    let editor = async |project| stack.client_as(&stack.token(Role::Editor, project, "").await);
    let (first, second, third) = (editor("").await, editor("").await, editor("").await);

    let (taken, why) = fill_queue(&first, "a").await;
    assert!(taken == 10 && why.contains("token/") && why.contains("limit of 260 runs"), "{taken}: {why}");
    assert_eq!(fill_queue(&second, "b").await.0, 10);
    let (taken, why) = fill_queue(&third, "c").await;
    assert!(taken == 0 && why.contains("project default is at its limit of 520 runs"), "{taken}: {why}");
    assert_eq!(fill_queue(&editor("other").await, "d").await.0, 10);
    // A key that is sent again is no new run.
    assert_eq!(fill_queue(&first, "a").await.0, 10);

    let _agent = stack.agent("late", &[]).await;
    eventually("there is room again", async || first.submit(run(json!({"command": ["true"]}))).await.ok()).await;
}

#[tokio::test]
async fn a_kind_that_is_full_takes_only_what_adds_nothing_and_holds_up_no_other() {
    let limits = [("CONTROL__LIMITS__RESOURCES", "4"), ("CONTROL__LIMITS__OBJECTS", "6")];
    let stack = Capped::start(&["--no-agent"], &limits).await;
    let job = async |name: &str, bytes: usize| {
        stack.client.apply(&[Resource::new(Kind::Job, name, json!({"script": "#".repeat(bytes)}))]).await
    };
    job("large", 2100).await.unwrap();
    job("small", 1).await.unwrap();
    for (name, bytes) in [("third", 1), ("small", 1100)] {
        let refusal = job(name, bytes).await.unwrap_err();
        assert_eq!(refusal.reason(), Some(Reason::Refused));
        assert!(refusal.to_string().contains("project default is at its limit of 4 jobs"), "{refusal}");
    }
    job("small", 2).await.unwrap();
    job("large", 1).await.unwrap();
    eventually("there is room again", async || job("third", 1).await.ok()).await;

    for name in ["a", "b", "c", "d", "a"] {
        stack.set_secret(name, "value").await;
    }
    assert!(stack.client.set_secret("e", b"value").await.unwrap_err().to_string().contains("4 secrets"));
    let objects: Vec<_> = (0..7).map(|number| Resource::new(Kind::Object, format!("o{number}"), json!(1))).collect();
    stack.client.apply(&objects[..6]).await.unwrap();
    assert!(stack.client.apply(&objects[6..]).await.unwrap_err().to_string().contains("limits.objects"));

    let write = async |operator: &Client, names: &[&str], exists: bool| {
        let json = if exists { r#"{"metadata": {}}"# } else { "" };
        let change = |name: &&str| ObjectChange { namespace: String::new(), name: (*name).into(), json: json.into() };
        operator
            .write_mirror(WriteRequest { kind: "nodes".into(), changes: names.iter().map(change).collect(), fence: 0 })
            .await
    };
    let operator = async |cluster| stack.client_as(&stack.token(Role::Operator, "", cluster).await);
    let (berlin, paris) = (operator("berlin").await, operator("paris").await);
    write(&berlin, &["a", "b", "c", "d", "e", "f"], true).await.unwrap();
    let refusal = write(&berlin, &["g"], true).await.unwrap_err().to_string();
    assert!(refusal.contains("the mirror of cluster berlin is at its limit of 6 objects"), "{refusal}");
    write(&paris, &["g"], true).await.unwrap();
    write(&berlin, &["a"], false).await.unwrap();
}

#[tokio::test]
async fn a_token_that_changes_nothing_adds_only_so_much_to_the_audit_log() {
    let stack = Capped::start(&["--no-agent"], &[("CONTROL__LIMITS__AUDITED_READS", "3")]).await;
    let viewer = async || stack.client_as(&stack.token(Role::Viewer, "", "").await);
    let (noisy, quiet) = (viewer().await, viewer().await);
    for _ in 0..3 {
        noisy.exchange_token(Role::Viewer).await.unwrap();
    }
    let refusal = noisy.exchange_token(Role::Viewer).await.unwrap_err();
    assert!(refusal.retry_after().is_some() && refusal.to_string().contains("limit of 3 calls"), "{refusal}");
    quiet.exchange_token(Role::Viewer).await.unwrap();

    for _ in 0..13 {
        assert!(join_all((0..100).map(|_| noisy.set_secret("a", b"a"))).await.iter().all(Result::is_err));
    }
    quiet.set_secret("a", b"a").await.unwrap_err();
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let counts = eventually("the last refusal is audited", async || {
        let rows = sql.query("SELECT count(*) FROM audit WHERE refused GROUP BY actor ORDER BY 1", &[]).await.unwrap();
        <[i64; 2]>::try_from(rows.iter().map(|row| row.get(0)).collect::<Vec<_>>()).ok()
    })
    .await;
    assert!(matches!(counts, [1, 1000..1200]), "{counts:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_has_only_so_many_requests_and_loses_the_slot_of_one_that_it_lets_stand() {
    let limits = [("NODE_EDGE__GATEWAY__REQUESTS_PER_TOKEN", "2"), ("NODE_EDGE__GATEWAY__STALL_TIMEOUT", "1s")];
    let (stack, alive) = (Capped::start(&[], &limits).await, Arc::new(()));
    let (sending, (begin, mut begun)) = (alive.clone(), tokio::sync::mpsc::unbounded_channel());
    let slow = async || {
        // The origin's own pause is no stall.
        Body::from_stream(futures::stream::once(async {
            tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
            Ok::<_, std::convert::Infallible>("late")
        }))
    };
    let upload = async move |request: axum::extract::Request| {
        begin.send(()).unwrap();
        request.into_body().collect().await.map_or(Bytes::new(), |body| body.to_bytes())
    };
    let routes = Router::new().route("/endless", get(async move || endless(&sending))).route("/slow", get(slow));
    let origin = Origin::serve(routes.route("/", get("served").post(upload))).await;
    provide(&stack, "roomy", &origin.url, "").await;
    provide(&stack, "scarce", &origin.url, "capacity: 1, queue: {timeout: 5m}").await;
    let other = stack.token(Role::Caller, "", "").await;
    let as_other = async |path: &str| {
        let request =
            http::Request::get(stack.fact("/gateway") + path).header("authorization", format!("Bearer {other}"));
        send(request, "").await.unwrap().text()
    };

    let mut unread = open(stack.request("GET", "/p/roomy/endless"), Body::empty()).await;
    let second = open(stack.request("GET", "/p/roomy/endless"), Body::empty()).await;
    let refusal = send(stack.request("GET", "/p/roomy/"), "").await.unwrap();
    assert!(refusal.status == 429 && refusal.text().contains("limit of 2 requests"), "{}", refusal.text());
    assert_eq!(as_other("/p/roomy/").await, "served");
    drop(second);
    until("it has room again", async || send(stack.request("GET", "/p/roomy/"), "").await.unwrap().status == 200).await;

    let stalled = open(stack.request("GET", "/p/scarce/endless"), Body::empty()).await;
    assert_eq!(as_other("/p/scarce/slow").await, "late");
    assert!(in_time("its end", stalled.collect()).await.is_err());

    let mut silent = TcpStream::connect(stack.fact("/gateway").trim_start_matches("http://")).await.unwrap();
    let head = format!(
        "POST /p/scarce/ HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {other}\r\ncontent-length: 9\r\n\r\nhalf"
    );
    silent.write_all(head.as_bytes()).await.unwrap();
    in_time("the origin has it", begun.recv()).await;
    assert_eq!(as_other("/p/scarce/").await, "served");
    let mut answer = [0; 12];
    in_time("an answer", silent.read_exact(&mut answer)).await.unwrap();
    assert_eq!(&answer, b"HTTP/1.1 502");

    // With no capacity it keeps nothing from anybody, so it may stand for any time.
    let mut read = 0;
    while read < 64 << 20 {
        read += unread.frame().await.unwrap().unwrap().into_data().unwrap().len();
    }
}

#[tokio::test]
async fn an_embedded_plan_that_would_take_all_of_its_machines_memory_fails_and_says_so() {
    let stack = Capped::start(&[], &[]).await;
    let doubled: String = (1..40).map(|at| format!(" l{at} = \"${{local.l{0}}}${{local.l{0}}}\"\n", at - 1)).collect();
    let path = stack.scratch("made");
    let hcl = format!("locals {{\n l0 = \"x\"\n{doubled}}}\n{}", file("f", &path, "${local.l39}"));
    stack.apply(&architecture("it", &hcl, "")).await.ok();
    fails(&stack, "it", "limit of 1024 MiB of memory").await;
    stack.apply(&architecture("it", &file("f", &path, "x"), "")).await.ok();
    settles(&stack, "it", "Applied").await;
}
