//! A request to a model goes around a node that fails. No other request is sent twice.

use std::sync::{
    Arc,
    atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed},
};

use axum::{Router, body::Body, response::IntoResponse};
use futures::{StreamExt, future::join_all, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use outrigger_client::Kind;
use outrigger_e2e::{Origin, Process, Stack, in_time, send, until};
use serde_json::{Value, json};

use super::{CONTENT, chat, machine_of, parsed, request, usage_of};
use crate::{
    gateway::{open, provide},
    manifest,
};

/// In place of a status: the reply breaks after its head, or after its first event.
const BREAKS_AT_ONCE: u16 = 1;
const BREAKS_LATER: u16 = 2;
/// Its first event is an error.
const STREAMS_ERROR: u16 = 3;

#[derive(Default)]
struct Gpu {
    /// It serves while this is 0.
    fault: AtomicU16,
    seen: AtomicUsize,
    breaks: tokio::sync::Notify,
}

impl Gpu {
    fn router(self: &Arc<Self>) -> Router {
        let gpu = self.clone();
        Router::new().fallback(async move |body: String| {
            gpu.seen.fetch_add(1, Relaxed);
            let broken = |first: Option<&'static str>| {
                let gpu = gpu.clone();
                let end = stream::once(async move {
                    if first.is_some() {
                        gpu.breaks.notified().await
                    } else {
                        tokio::task::yield_now().await
                    }
                    Err(std::io::Error::other("it is out of memory"))
                });
                let body = Body::from_stream(stream::iter(first.map(Ok)).chain(end));
                ([("content-type", "text/event-stream")], body).into_response()
            };
            match gpu.fault.load(Relaxed) {
                0 => body.into_response(),
                STREAMS_ERROR => {
                    ([("content-type", "text/event-stream")], "data: {\"error\":{\"message\":\"oom\"}}\n\n")
                        .into_response()
                }
                BREAKS_AT_ONCE => broken(None),
                BREAKS_LATER => broken(Some(CONTENT)),
                status => (StatusCode::from_u16(status).unwrap(), "the origin's own words").into_response(),
            }
        })
    }
}

/// The provider `llm`, with the model `m`, on the machines `gpu-0` and `gpu-1`.
struct Boxes {
    gpus: [Arc<Gpu>; 2],
    _running: (Origin, [Process; 2]),
    stack: Stack,
}

impl Boxes {
    async fn start() -> Self {
        let (stack, gpus) = (Stack::start_with(&["--no-agent"], &[]).await, <[Arc<Gpu>; 2]>::default());
        let socket = stack.scratch("llm.sock");
        let allow = ["--allow", &format!("unix://{socket}")];
        let agents = [stack.agent("gpu-0", &allow).await, stack.agent("gpu-1", &allow).await];
        let (second, behind) = (agents[1].pid(), gpus.clone());
        let origin = Origin::at_socket(&socket, move |caller| behind[usize::from(caller == second)].router());
        provide(&stack, "llm", &origin.url, "models: [m], placement: {anywhere: true}").await;
        until("both serve it", async || stack.get(Kind::Provider, "llm").await.status["nodes"] == 2).await;
        Self { gpus, _running: (origin, agents), stack }
    }

    fn take_seen(&self) -> [usize; 2] {
        [0, 1].map(|index| self.gpus[index].seen.swap(0, Relaxed))
    }

    async fn nodes_out(&self) -> f64 {
        self.stack.metric("node-edge", "gateway_nodes_out").await
    }
}

fn question(model: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": rand::random::<u64>().to_string()}]})
}

#[tokio::test]
async fn no_request_fails_while_one_of_two_boxes_does_and_it_comes_back_by_itself() {
    let boxes = &Boxes::start().await;
    let (stack, broken) = (&boxes.stack, &boxes.gpus[1]);
    broken.fault.store(500, Relaxed);
    for _ in 0..15 {
        for reply in join_all((0..4).map(|_| chat(stack, question("m")))).await {
            assert_eq!((reply.status.as_u16(), machine_of(&reply)), (200, "gpu-0"), "{reply:?}");
        }
    }
    let [good, bad] = boxes.take_seen();
    assert!(good == 60 && (3..30).contains(&bad), "{good} and {bad}");
    assert_eq!(usage_of(stack, "m", 60).await["errors"], 0);

    for fault in [500, 429, STREAMS_ERROR, BREAKS_AT_ONCE] {
        broken.fault.store(fault, Relaxed);
        boxes.take_seen();
        until("it is tried again, and stays out", async || {
            assert_eq!(machine_of(&chat(stack, question("m")).await), "gpu-0");
            broken.seen.load(Relaxed) > 0 && boxes.nodes_out().await == 1.0
        })
        .await;
        broken.fault.store(0, Relaxed);
        let recovered = std::time::Instant::now();
        until("it is back", async || machine_of(&chat(stack, question("m")).await) == "gpu-1").await;
        eprintln!("after {fault}, the node was back in {:?}", recovered.elapsed());
        assert_eq!(boxes.nodes_out().await, 0.0);
    }
}

#[tokio::test]
async fn the_last_node_is_always_tried_and_a_callers_own_mistake_is_not_sent_on() {
    let boxes = Boxes::start().await;
    let (stack, fail) = (&boxes.stack, |fault| boxes.gpus.iter().for_each(|gpu| gpu.fault.store(fault, Relaxed)));
    for (fault, tries) in [(500, 2), (429, 2), (400, 1)] {
        fail(fault);
        for _ in 0..5 {
            let reply = chat(stack, question("m")).await;
            assert_eq!((reply.status.as_u16(), &*reply.text()), (fault, "the origin's own words"));
        }
        assert_eq!(boxes.take_seen().iter().sum::<usize>(), 5 * tries);
    }
    assert_eq!(usage_of(stack, "m", 15).await["errors"], 10);

    // Once a caller has some of a reply, another node could only begin anew.
    fail(BREAKS_LATER);
    let mut reply = open(stack.request("POST", "/v1/chat/completions"), question("m").to_string().into()).await;
    assert_eq!(in_time("an event", reply.frame()).await.unwrap().unwrap().into_data().unwrap(), CONTENT);
    boxes.gpus.iter().for_each(|gpu| gpu.breaks.notify_one());
    assert!(in_time("the break", reply.collect()).await.is_err());
    assert_eq!(boxes.take_seen().iter().sum::<usize>(), 1);

    fail(0);
    boxes.gpus[1].fault.store(500, Relaxed);
    until("one is out", async || chat(stack, question("m")).await.status == 200 && boxes.nodes_out().await == 1.0)
        .await;
    [500, 0].into_iter().zip(&boxes.gpus).for_each(|(fault, gpu)| gpu.fault.store(fault, Relaxed));
    let reply = chat(stack, question("m")).await;
    assert_eq!((reply.status.as_u16(), machine_of(&reply)), (200, "gpu-1"));
}

#[tokio::test]
async fn a_node_that_breaks_each_reply_after_its_start_is_taken_out_though_it_has_the_prompt() {
    let boxes = Boxes::start().await;
    for path in ["/v1/chat/completions", "/p/llm/chat"] {
        let (same, gpu) = (json!({"model": "m", "prompt": "Again. ".repeat(500)}), &boxes.gpus[1]);
        let [mut broken, mut whole] = [0; 2];
        [503, 0].into_iter().zip(&boxes.gpus).for_each(|(fault, gpu)| gpu.fault.store(fault, Relaxed));
        assert_eq!(machine_of(&chat(&boxes.stack, same.clone()).await), "gpu-1");
        [0, BREAKS_LATER].into_iter().zip(&boxes.gpus).for_each(|(fault, gpu)| gpu.fault.store(fault, Relaxed));
        for _ in 0..30 {
            let mut reply = open(boxes.stack.request("POST", path), same.to_string().into()).await;
            if in_time("its start", reply.frame()).await.unwrap().unwrap().into_data().unwrap() == CONTENT {
                gpu.breaks.notify_one();
            }
            *(if in_time("its end", reply.collect()).await.is_ok() { &mut whole } else { &mut broken }) += 1;
        }
        assert!(broken >= 3 && whole >= 20, "{path}: {broken} and {whole}");
    }
}

#[tokio::test]
async fn a_request_that_names_its_provider_is_never_sent_twice_but_avoids_a_node_that_keeps_failing() {
    let boxes = Boxes::start().await;
    boxes.gpus[1].fault.store(500, Relaxed);
    let mut failed = 0;
    for _ in 0..60 {
        failed += usize::from(send(boxes.stack.request("POST", "/p/llm/pay"), "10").await.unwrap().status == 500);
    }
    assert_eq!(boxes.take_seen(), [60 - failed, failed]);
    assert!((3..15).contains(&failed), "{failed}");
}

#[tokio::test]
async fn a_drained_machine_gets_no_more_requests_and_finishes_those_that_it_has() {
    let boxes = Boxes::start().await;
    let stack = &boxes.stack;
    let machines = async || {
        let replies = join_all((0..30).map(|_| chat(stack, question("m")))).await;
        replies.iter().map(|reply| machine_of(reply).to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    stack.cli(&["drain", "gpu-0"]).await.ok();
    assert_eq!(machines().await.len(), 2);
    stack.cli(&["drain", "gpu-0", "--providers"]).await.ok();
    assert_eq!(Vec::from_iter(machines().await), ["gpu-1"]);

    boxes.gpus[1].fault.store(BREAKS_LATER, Relaxed);
    let reply = open(stack.request("POST", "/v1/chat/completions"), question("m").to_string().into()).await;
    stack.cli(&["drain", "gpu-0", "--undo"]).await.ok();
    let mut drain = stack.spawn(&["drain", "gpu-1", "--providers", "--wait"]);
    drain.printed("still on machine gpu-1: 1").await;
    assert_eq!(Vec::from_iter(machines().await), ["gpu-0"]);
    assert!(drain.ended().is_none());
    drop(reply);
    drain.finish().await.ok();
}

#[tokio::test]
async fn a_model_goes_through_its_targets_in_order() {
    let (stack, gpus) = (Stack::start().await, <[Arc<Gpu>; 2]>::default());
    let origins = [Origin::serve(gpus[0].router()).await, Origin::serve(gpus[1].router()).await];
    provide(&stack, "big", &origins[0].url, "models: [big]").await;
    provide(&stack, "small", &origins[1].url, "models: ['small:latest']").await;
    let model = |name: &str, targets: &[&str]| {
        let targets: Vec<_> = targets.iter().map(|model| json!({"model": model})).collect();
        manifest("Model", &format!("name: {name}"), &format!("targets: {}", json!(targets)))
    };
    stack.apply(&(model("chat", &["absent", "big", "lesser"]) + &model("lesser", &["small"]))).await.ok();
    let token = stack.token_with(&["--role", "caller", "--model", "chat"]).await;
    let ask = async |model| {
        send(request(&stack, &token, "POST", "/v1/chat/completions"), question(model).to_string()).await.unwrap()
    };
    until("the edge has both", async || chat(&stack, question("lesser")).await.status == 200).await;
    until("the edge has both", async || ask("chat").await.status == 200).await;

    assert_eq!(parsed(&ask("chat").await)["model"], "big");
    gpus[0].fault.store(503, Relaxed);
    assert_eq!(parsed(&ask("chat").await)["model"], "small:latest");
    assert_eq!(ask("big").await.status, 404);
    let listed = parsed(&send(request(&stack, &token, "GET", "/v1/models"), "").await.unwrap());
    assert_eq!((listed["data"].as_array().unwrap().len(), &listed["data"][0]["id"]), (1, &json!("chat")));
    let status = stack.reaches(Kind::Model, "chat", "Ready").await.status;
    assert_eq!([&status["serving"], &status["reason"]], ["big", "no node serves absent"]);
    stack.apply(&model("typo", &["bgi"])).await.ok();
    until("it says why", async || stack.cli(&["get", "models"]).await.ok().contains("no node serves bgi")).await;
    until("so does the edge", async || chat(&stack, question("typo")).await.text().contains("any target")).await;

    stack.apply(&model("own", &["big", "own"])).await.failed(1, "it names itself");
    stack.apply(&model("lesser", &["chat"])).await.failed(1, "circle: lesser -> chat -> lesser");
    stack.apply(&(model("a", &["b"]) + &model("b", &["a"]))).await.failed(1, "circle: a -> b -> a");
    stack.apply(&model("none", &[])).await.failed(1, "spec.targets");
    stack.cli(&["delete", "model", "chat"]).await.ok();
    until("it is gone", async || ask("chat").await.status == 404).await;
}
