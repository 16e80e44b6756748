//! Capacity, the queue, health, and which requests are tried again.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use axum::{
    Router,
    body::Body,
    routing::{get, post},
};
use futures::{future::join_all, stream};
use http::StatusCode;
use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Origin, Stack, pattern, send, until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
    sync::Barrier,
};

use crate::gateway::{endless, open, provide};

/// It is bound but does not listen, so it refuses connections.
pub fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

async fn gauge_is(stack: &Stack, name: &str, value: f64) {
    until(&format!("{name} is {value}"), async || stack.metric("node-edge", name).await == value).await;
}

#[tokio::test]
async fn ten_failures_hold_no_slot_and_two_requests_still_run_at_once() {
    let (stack, (socket, url)) = (Stack::start().await, closed_port());
    provide(&stack, "web", &url, "capacity: 2").await;
    let fail = async |count| {
        for reply in join_all((0..count).map(|_| send(stack.request("GET", "/p/web/"), ""))).await {
            assert_eq!(reply.unwrap().status, 502);
        }
    };
    fail(4).await;

    let listener = socket.listen(16).unwrap();
    let accept = async || {
        let mut stream = listener.accept().await.unwrap().0;
        assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
        stream
    };
    let answer = |status| format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
    let misbehave = async {
        for _ in 0..3 {
            accept().await.set_zero_linger().unwrap();
            accept().await.write_all(answer(502).as_bytes()).await.unwrap();
        }
    };
    tokio::join!(fail(6), misbehave);
    gauge_is(&stack, "gateway_slots_in_use", 0.0).await;

    let answer_both = async {
        for mut stream in [accept().await, accept().await] {
            stream.write_all(answer(200).as_bytes()).await.unwrap();
        }
    };
    let (replies, ()) =
        tokio::join!(join_all([(); 2].map(|()| send(stack.request("GET", "/p/web/"), ""))), answer_both);
    assert!(replies.into_iter().all(|reply| reply.unwrap().status == 200));
}

#[tokio::test]
async fn a_queue_is_bounded_in_length_and_time_and_a_reconnect_wakes_it() {
    let (stack, alive) = (Stack::start_with(&["--no-agent"], &[]).await, Arc::new(()));
    let mut agent = stack.agent("m", &[]).await;
    let origin =
        Origin::serve(Router::new().route("/endless", get(async move || endless(&alive))).fallback(get("served")))
            .await;
    provide(&stack, "brief", &origin.url, "capacity: 1, queue: {timeout: 200ms}").await;
    provide(&stack, "web", &origin.url, "capacity: 1, queue: {limit: 1, timeout: 80s}").await;
    // Its callers never read, and never leave.
    let _stalled =
        join_all(["brief", "web"].map(|name| open(stack.request("GET", &format!("/p/{name}/endless")), Body::empty())))
            .await;
    let late = send(stack.request("GET", "/p/brief/"), "").await.unwrap();
    assert_eq!((late.status.as_u16(), &*late.text()), (503, "provider brief had no free slot within 200ms\n"));

    let leaver = tokio::spawn(send(stack.request("POST", "/p/web/"), pattern(100_000)));
    gauge_is(&stack, "gateway_queued_requests", 1.0).await;
    leaver.abort();
    gauge_is(&stack, "gateway_queued_requests", 0.0).await;

    let waiter = tokio::spawn(send(stack.request("GET", "/p/web/"), ""));
    gauge_is(&stack, "gateway_queued_requests", 1.0).await;
    let full = send(stack.request("GET", "/p/web/"), "").await.unwrap();
    assert!(
        full.status == 429 && full.headers["retry-after"] == "1" && full.text().contains("its queue is full"),
        "{full:?}"
    );

    agent.stop(Signal::SIGKILL).await;
    until("a new request finds no node", async || {
        send(stack.request("GET", "/p/web/"), "").await.unwrap().status == 503
    })
    .await;
    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("m")]);
    assert_eq!(waiter.await.unwrap().unwrap().text(), "served");
}

#[tokio::test]
async fn only_a_request_that_no_origin_has_seen_is_tried_on_another_node() {
    let (stack, seen, pair) = (Stack::start().await, Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(2)));
    let counter = seen.clone();
    let router = Router::new()
        .route("/echo", post(async |body: Body| body))
        .route("/meet", get(async move || _ = pair.wait().await))
        .fallback(async move || -> () {
            counter.fetch_add(1, SeqCst);
            std::panic::resume_unwind(Box::new("it drops the connection"))
        });
    let origin = Origin::serve(router).await;
    let _agents = [stack.agent("barred", &["--allow", "127.0.0.1:1"]).await, stack.agent("other", &[]).await];
    provide(&stack, "web", &origin.url.replace("127.0.0.1", "localhost"), "capacity: 1, placement: {anywhere: true}")
        .await;
    until("all three serve it", async || stack.get(Kind::Provider, "web").await.status["nodes"] == 3).await;

    // Equals take turns, so some of these go to the node that may not dial.
    let body = pattern(900_000);
    for _ in 0..6 {
        let pieces: Vec<std::io::Result<_>> = body.chunks(30_000).map(|piece| Ok(piece.to_vec())).collect();
        let reply = send(stack.request("POST", "/p/web/echo"), Body::from_stream(stream::iter(pieces))).await.unwrap();
        assert!(reply.body == body, "{}", reply.status);
    }
    assert!(
        join_all([(); 2].map(|()| send(stack.request("GET", "/p/web/meet"), "")))
            .await
            .iter()
            .flatten()
            .all(|reply| reply.status == 200)
    );
    for count in 1..=4 {
        assert_eq!(
            (send(stack.request("POST", "/p/web/drop"), "").await.unwrap().status.as_u16(), seen.load(SeqCst)),
            (502, count)
        );
    }
}

#[tokio::test]
async fn an_unhealthy_origin_gets_no_request_until_it_is_well_again() {
    let (stack, is_well) = (Stack::start().await, Arc::new(AtomicBool::new(true)));
    let state = is_well.clone();
    let health = async move || if state.load(SeqCst) { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    let origin = Origin::serve(Router::new().route("/health", get(health)).fallback(get("served"))).await;
    provide(&stack, "web", &origin.url, "health: {path: /health, interval: 100ms}").await;

    is_well.store(false, SeqCst);
    let provider = stack.reaches(Kind::Provider, "web", "Pending").await;
    let refusal = send(stack.request("GET", "/p/web/"), "").await.unwrap();
    assert!(
        refusal.status == 503
            && [refusal.text(), provider.status["reason"].to_string()]
                .iter()
                .all(|why| why.contains("GET /health gave 500"))
    );
    is_well.store(true, SeqCst);
    stack.reaches(Kind::Provider, "web", "Ready").await;
    assert_eq!(send(stack.request("GET", "/p/web/"), "").await.unwrap().text(), "served");
}

#[tokio::test]
async fn a_request_that_is_given_up_at_its_origin_counts_and_one_whose_token_is_revoked_in_the_queue_never_starts() {
    let (stack, origin) = (Stack::start().await, tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    provide(&stack, "web", &format!("http://{}", origin.local_addr().unwrap()), "capacity: 1, queue: {timeout: 80s}")
        .await;
    let (first, _held) = (tokio::spawn(send(stack.request("GET", "/p/web/"), "")), origin.accept().await.unwrap());
    let (token, secret) =
        stack.client.create_token(outrigger_client::NewToken::new(outrigger_client::Role::Caller)).await.unwrap();
    let ask = |path: &str| {
        send(http::Request::get(stack.fact("/gateway") + path).header("authorization", format!("Bearer {secret}")), "")
    };
    let second = tokio::spawn(ask("/p/web/"));
    gauge_is(&stack, "gateway_queued_requests", 1.0).await;
    stack.client.revoke_token(&token.id).await.unwrap();
    until("the edge knows", async || ask("/p/none/").await.unwrap().status == 401).await;
    first.abort();
    assert_eq!(second.await.unwrap().unwrap().status, 401);
    until("one is counted", async || {
        stack.client.usage("provider", None).await.unwrap().iter().any(|total| total.requests == 1)
    })
    .await;
}
