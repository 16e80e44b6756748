//! Reaching a service through the tunnel.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::AppendHeaders,
    routing::{any, get, post},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Origin, Stack, in_time, pattern, send, sha256_hex, signal, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::manifest;

pub async fn provide(stack: &Stack, name: &str, url: &str, more: &str) {
    stack.apply(&manifest("Provider", &format!("name: {name}"), &format!("url: '{url}', {more}"))).await.ok();
    stack.reaches(Kind::Provider, name, "Ready").await;
}

/// A reply whose body has not been read.
pub async fn open(request: http::request::Builder, body: Body) -> hyper::body::Incoming {
    let response = in_time(
        "a reply's head",
        Client::builder(TokioExecutor::new()).build_http().request(request.body(body).unwrap()),
    )
    .await
    .unwrap();
    assert_eq!(response.status(), 200);
    response.into_body()
}

/// A body that never ends, and holds a clone of `alive` for as long as it is being sent.
pub fn endless(alive: &Arc<()>) -> Body {
    let (alive, block) = (alive.clone(), pattern(64 * 1024));
    Body::from_stream(stream::repeat_with(move || Ok::<_, Infallible>((&alive, block.clone()).1)))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_megabytes_go_down_and_up_intact() {
    let (stack, file) = (Stack::start().await, pattern(100_000_000));
    let (digest, served) = (sha256_hex(&file), file.clone());
    let upload = async |request: Request| sha256_hex(&request.into_body().collect().await.unwrap().to_bytes());
    let origin = Origin::serve(Router::new().route("/file", get(async || served)).route("/upload", post(upload))).await;
    provide(&stack, "files", &origin.url, "").await;

    assert_eq!(sha256_hex(&send(stack.request("GET", "/p/files/file"), "").await.unwrap().body), digest);
    assert_eq!(send(stack.request("POST", "/p/files/upload"), file).await.unwrap().text(), digest);
}

#[tokio::test]
async fn both_directions_stream_at_once() {
    let stack = Stack::start().await;
    let origin = Origin::serve(Router::new().route("/echo", post(async |request: Request| request.into_body()))).await;
    provide(&stack, "echo", &origin.url, "").await;

    let (words, upload) = tokio::sync::mpsc::channel::<Result<Bytes, Infallible>>(1);
    let mut echoed = open(
        stack.request("POST", "/p/echo/echo"),
        Body::from_stream(tokio_stream::wrappers::ReceiverStream::new(upload)),
    )
    .await
    .into_data_stream();
    for word in ["one", "two"] {
        words.send(Ok(word.into())).await.unwrap();
        assert_eq!(in_time("the echo", echoed.next()).await.unwrap().unwrap(), word);
    }
    drop(words);
    assert!(in_time("the end", echoed.next()).await.is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_caller_holds_up_no_other_and_a_break_is_never_a_clean_end() {
    let (stack, alive) = (Stack::start().await, Arc::new(()));
    let weak = Arc::downgrade(&alive);
    let origin = Origin::serve(
        Router::new()
            .route("/endless", get(async move || endless(&weak.upgrade().unwrap())))
            .route("/small", get("small")),
    )
    .await;
    provide(&stack, "web", &origin.url, "").await;

    let stalled = open(stack.request("GET", "/p/web/endless"), Body::empty()).await;
    for _ in 0..50 {
        assert_eq!(send(stack.request("GET", "/p/web/small"), "").await.unwrap().text(), "small");
    }
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(stalled);
    until("the origin's request has ended", async || Arc::strong_count(&alive) == 1).await;

    let cut = open(stack.request("GET", "/p/web/endless"), Body::empty()).await;
    signal(stack.pid("agent"), Signal::SIGKILL);
    assert!(in_time("the break", cut.collect()).await.is_err());
    until("the node is back", async || send(stack.request("GET", "/p/web/small"), "").await.unwrap().status == 200)
        .await;
    stack.restart("node-edge", Signal::SIGKILL).await;
    until("the node is back", async || send(stack.request("GET", "/p/web/small"), "").await.unwrap().status == 200)
        .await;
}

#[tokio::test]
async fn a_request_passes_as_a_proxy_should_pass_it() {
    let stack = Stack::start().await;
    let describe = async |request: Request| format!("{} {} {:?}", request.method(), request.uri(), request.headers());
    let cookies = async || AppendHeaders(["a=1", "c=3", "b=2"].map(|cookie| ("set-cookie", cookie)));
    let router = Router::new()
        .route("/cookies", get(cookies))
        .route("/204", get(StatusCode::NO_CONTENT))
        .route("/304", get(StatusCode::NOT_MODIFIED));
    let origin = Origin::serve(
        router
            .route("/text", get("intact"))
            .route("/old", get(axum::response::Redirect::to("/text")))
            .fallback(any(describe)),
    )
    .await;
    provide(&stack, "web", &origin.url, "").await;

    let seen = send(
        stack
            .request("PUT", "/p/web/a%2Fb?x=%20")
            .header("connection", "x-hop")
            .header("x-hop", "1")
            .header("x-end", "2"),
        "",
    )
    .await
    .unwrap();
    assert_eq!(seen.headers["content-security-policy"], "sandbox");
    let seen = seen.text();
    assert!(
        seen.starts_with("PUT /a%2Fb?x=%20 ") && seen.contains("x-end") && seen.contains(&origin.url[7..]),
        "{seen}"
    );
    assert!(!seen.contains("x-hop") && !seen.contains("authorization"), "{seen}");
    let own = http::Request::get(stack.fact("/gateway") + "/p/web/")
        .header("outrigger-authorization", format!("Bearer {}", stack.fact("/gatewayToken")));
    let seen = send(own.header("authorization", "Basic origin"), "").await.unwrap().text();
    assert!(seen.contains("Basic origin") && !seen.contains("otg_"), "{seen}");
    let reply = send(stack.request("GET", "/p/web/cookies"), "").await.unwrap();
    assert_eq!(reply.headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["a=1", "c=3", "b=2"]);

    assert_eq!(send(stack.request("GET", "/p/web/old"), "").await.unwrap().headers["location"], "/p/web/text");

    let upgrade = stack.request("GET", "/p/web/x").header("connection", "upgrade").header("upgrade", "websocket");
    let seen = send(upgrade, "a body").await.unwrap().text();
    assert!(seen.contains("\"content-length\": \"6\"") && !seen.contains("websocket"), "{seen}");

    let mut connection = tokio::net::TcpStream::connect(&stack.fact("/gateway")[7..]).await.unwrap();
    for (line, last) in [
        ("HEAD /p/web/text", ""),
        ("GET /p/web/204", ""),
        ("GET /p/web/304", ""),
        ("GET /p/web/text", "connection: close\r\n"),
    ] {
        let request = format!(
            "{line} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {}\r\n{last}\r\n",
            stack.fact("/gatewayToken")
        );
        connection.write_all(request.as_bytes()).await.unwrap();
    }
    let mut replies = String::new();
    in_time("four replies", connection.read_to_string(&mut replies)).await.unwrap();
    let starts: Vec<_> = replies.split("\r\n\r\n").map(|part| part.get(..12).unwrap_or(part)).collect();
    assert_eq!(starts, ["HTTP/1.1 200", "HTTP/1.1 204", "HTTP/1.1 304", "HTTP/1.1 200", "intact"], "{replies}");
    assert!(!replies.contains("chunked"), "{replies}");
}

#[tokio::test]
async fn each_refusal_has_its_status_and_says_why() {
    let stack = Stack::start().await;
    let origin = Origin::serve(Router::new().fallback(get("hello"))).await;
    let _narrow = stack.agent("narrow", &["--allow", "127.0.0.1:1"]).await;
    let (_socket, closed) = crate::slots::closed_port();
    stack
        .apply(&manifest(
            "Provider",
            "name: nowhere",
            &format!("url: '{}', placement: {{labels: {{gpu: true}}}}", origin.url),
        ))
        .await
        .ok();
    provide(&stack, "down", &closed, "placement: {machine: local}").await;
    provide(&stack, "barred", &origin.url.replace("127.0.0.1", "localhost"), "placement: {machine: narrow}").await;
    provide(&stack, "open", &origin.url, "placement: {machine: local}, public: true").await;

    let bare = |path: &str| http::Request::get(stack.fact("/gateway") + path);
    for (request, status, saying) in [
        (bare("/p/open/"), 200, "hello"),
        (bare("/p/down/"), 401, "as Authorization: Bearer TOKEN"),
        (
            bare("/p/down/").header("authorization", format!("Bearer {}", stack.fact("/token"))),
            401,
            "a token with the role caller",
        ),
        (stack.request("GET", "/p/unknown/"), 404, "no provider \"unknown\""),
        (stack.request("GET", "/p/nowhere/"), 503, "provider nowhere has no node: no node has gpu=true"),
        (stack.request("GET", "/p/down/"), 502, "Connection refused"),
        (stack.request("GET", "/p/barred/"), 502, "the agent's --allow does not cover"),
    ] {
        let reply = send(request, "").await.unwrap();
        assert!(reply.status == status && reply.text().contains(saying), "expected {status} {saying}, got {reply:?}");
    }
    stack.cli(&["forward", "open", "--stdio"]).await.ok();
    stack.cli(&["delete", "provider", "open"]).await.ok();
    until("it is gone", async || send(stack.request("GET", "/p/open/"), "").await.unwrap().status == 404).await;
}

#[tokio::test]
async fn a_node_that_falls_silent_loses_its_session_and_comes_back() {
    let stack =
        Stack::start_with(&[], &[("NODE_EDGE__HEARTBEAT__INTERVAL", "100ms"), ("NODE_EDGE__HEARTBEAT__WAIT", "3s")])
            .await;
    let origin = Origin::serve(Router::new()).await;
    provide(&stack, "web", &origin.url, "").await;
    signal(stack.pid("agent"), Signal::SIGSTOP);
    stack.reaches(Kind::Provider, "web", "Pending").await;
    assert_eq!(stack.get(Kind::Machine, "local").await.status["node"]["reason"], "it was silent for 3s");
    signal(stack.pid("agent"), Signal::SIGCONT);
    stack.reaches(Kind::Provider, "web", "Ready").await;
}

/// How many connections a process has to an address.
fn connections(pid: u32, address: &str) -> usize {
    let listed = std::process::Command::new("ss").args(["-Htnp", "dst", address]).output().unwrap().stdout;
    String::from_utf8(listed).unwrap().matches(&format!("pid={pid},")).count()
}

#[tokio::test]
async fn a_node_has_one_connection_until_its_first_request() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (agent, edge) = (stack.agent("late", &[]).await, stack.fact("/processes/node-edge/grpc"));
    let origin = Origin::serve(Router::new().route("/", get(async || "here"))).await;
    provide(&stack, "site", &origin.url, "").await;
    assert_eq!(connections(agent.pid(), &edge), 1);

    assert_eq!(send(stack.request("GET", "/p/site/"), "").await.unwrap().text(), "here");
    until("it has three", async || connections(agent.pid(), &edge) == 3).await;
}
