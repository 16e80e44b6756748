//! Two replicas of each service, under load.

use std::{
    cell::Cell,
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, body::Body, extract::Request, routing::post};
use futures::future::join_all;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use nix::sys::signal::Signal;
use outrigger_client::{Kind, NewRun, kinds::RunSpec};
use outrigger_e2e::{Origin, Pair, SERVICES, in_time, pattern, send, signal, until};
use serde_json::json;

use crate::gateway::provide;

/// What one node's origin has seen.
#[derive(Default)]
struct Seen {
    now: AtomicUsize,
    most: AtomicUsize,
    all: AtomicUsize,
    /// From then on it answers nothing.
    is_stuck: AtomicBool,
    held: Mutex<BTreeSet<String>>,
}

async fn counting(seen: Arc<Seen>) -> Origin {
    Origin::serve(Router::new().fallback(post(async move |body: String| {
        seen.most.fetch_max(seen.now.fetch_add(1, SeqCst) + 1, SeqCst);
        if seen.is_stuck.load(SeqCst) {
            seen.held.lock().unwrap().insert(body.clone());
            std::future::pending::<()>().await;
        }
        // Work, so that requests overlap.
        tokio::time::sleep(Duration::from_millis(10)).await;
        seen.all.fetch_add(1, SeqCst);
        seen.now.fetch_sub(1, SeqCst);
        body
    })))
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn capacity_holds_across_edges_and_what_a_killed_node_held_is_served_elsewhere_though_every_event_is_dropped() {
    let pair = Pair::start(&[("NODE_EDGE__EVENTS__BUFFER", "0")]).await;
    let (stack, seen, mut nodes) = (&pair.stack, [(); 3].map(|()| Arc::<Seen>::default()), Vec::new());
    for (index, (name, edge)) in [("a", 0), ("b", 0), ("c", 1)].into_iter().enumerate() {
        pair.balancers["node-edge"].pin(Some(edge));
        let (agent, origin) = (stack.agent(name, &[]).await, counting(seen[index].clone()).await);
        provide(
            stack,
            name,
            &origin.url,
            &format!("placement: {{machine: {name}}}, models: [m], capacity: 2, queue: {{timeout: 80s}}"),
        )
        .await;
        nodes.push((agent, origin));
    }
    assert_eq!(pair.edge_metric("node_sessions").await, [2.0, 1.0]);

    let (gateways, token) = (pair.gateways(), format!("Bearer {}", stack.fact("/gatewayToken")));
    let ask = async |edge: usize, path: &str, body: String| {
        send(http::Request::post(format!("{}{path}", gateways[edge])).header("authorization", &token), body)
            .await
            .unwrap()
    };
    for (edge, path) in [(0, "/p/c/"), (1, "/p/a/"), (1, "/p/b/")] {
        until("any edge serves any provider", async || ask(edge, path, "hello".into()).await.text() == "hello").await;
    }
    assert!(stack.cli(&["ping", "c"]).await.ok().starts_with("machine/c answered in "));

    let (is_over, sent) = (Cell::new(false), Cell::new(0));
    let load = join_all((0..16).map(async |caller| {
        while !is_over.get() {
            let body = json!({"model": "m", "n": sent.replace(sent.get() + 1)}).to_string();
            let reply = ask(caller % 2, "/v1/embeddings", body.clone()).await;
            assert_eq!(reply.text(), body);
        }
    }));
    let fault = async {
        until("each node has served many", async || seen.iter().all(|seen| seen.all.load(SeqCst) > 100)).await;
        seen[2].is_stuck.store(true, SeqCst);
        until("one node holds all that it may", async || seen[2].held.lock().unwrap().len() == 2).await;
        signal(nodes[2].0.pid(), Signal::SIGKILL);
        let then = sent.get();
        until("the others go on", async || sent.get() > then + 200).await;
        is_over.set(true);
    };
    tokio::join!(load, fault);

    assert_eq!(seen.each_ref().map(|seen| seen.most.load(SeqCst)), [2; 3]);
    for metric in ["gateway_slots_in_use", "gateway_queued_requests"] {
        until("nothing is held", async || pair.edge_metric(metric).await == [0.0; 2]).await;
    }
    assert_eq!(pair.edge_metric("edge_records_dropped_total").await, [2.0, 2.0]);
    assert!(stack.get(Kind::Machine, "a").await.status["node"]["events"].is_null());
}

#[tokio::test(flavor = "multi_thread")]
async fn restarting_each_replica_in_turn_loses_no_run_and_fails_no_request() {
    let mut pair = Pair::start(&[("NODE_EDGE__GATEWAY__LINGER", "3s")]).await;
    let _agent = pair.stack.agent("only", &[]).await;
    let echo = async |request: Request| {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        tokio::time::sleep(Duration::from_millis(50)).await;
        body
    };
    let origin = Origin::serve(Router::new().fallback(post(echo))).await;
    provide(&pair.stack, "echo", &origin.url, "capacity: 4").await;
    let (url, token) = (
        format!("http://{}/p/echo/", pair.balancers["gateway"].address),
        format!("Bearer {}", pair.stack.fact("/gatewayToken")),
    );
    for gateway in pair.gateways() {
        let request = || http::Request::post(format!("{gateway}/p/echo/")).header("authorization", &token);
        until("both edges know the provider", async || send(request(), "").await.unwrap().status == 200).await;
    }

    let (is_over, requests, runs) = (Cell::new(false), Cell::new(0), Cell::new(0));
    let (client, ledger, body) = (pair.client.clone(), pair.stack.write("ledger", ""), pattern(100_000));
    let callers = join_all((0..6).map(async |_| {
        // It keeps its connection, and repeats no request that it has begun to send. It keeps no spare: one that
        // lies idle through the linger gets no `Connection: close`, so a request on it can cross the edge's close.
        let http = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(1).build_http();
        while !is_over.get() {
            let request =
                http::Request::post(&url).header("authorization", &token).body(Body::from(body.clone())).unwrap();
            let (head, reply) = in_time("a reply", http.request(request)).await.unwrap().into_parts();
            let reply = reply.collect().await.unwrap().to_bytes();
            assert!(reply == body, "{}: {}", head.status, String::from_utf8_lossy(&reply[..reply.len().min(300)]));
            requests.set(requests.get() + 1);
        }
    }));
    let submitter = async {
        while !is_over.get() {
            let script = format!("sleep 0.3; echo {} >> {ledger}", runs.get());
            let run = NewRun::new(&RunSpec::command(["sh", "-c", &script])).key(runs.get().to_string());
            client.submit(run).await.unwrap();
            runs.set(runs.get() + 1);
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let upgrade = async {
        for (service, replica) in SERVICES.into_iter().flat_map(|service| [(service, 0), (service, 1)]) {
            pair.restart(service, replica, Signal::SIGTERM).await;
            let then = (requests.get(), runs.get());
            until("work goes on", async || requests.get() > then.0 + 20 && runs.get() > then.1).await;
        }
        is_over.set(true);
    };
    tokio::join!(callers, submitter, upgrade);

    until("every run has succeeded", async || {
        pair.stack.runs("").await.iter().all(|(run, _)| run.phase() == "Succeeded")
    })
    .await;
    let mut done: Vec<usize> =
        std::fs::read_to_string(&ledger).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    done.sort();
    assert_eq!(done, (0..runs.get()).collect::<Vec<_>>());
    assert!(pair.stack.cli(&["describe", "machine", "only"]).await.ok().contains("reason: Moved"));
    let counted = async || pair.stack.client.usage("provider", None).await.unwrap()[0].requests;
    until("the edges that stopped have told their usage", async || counted().await == requests.get() + 2).await;
}
