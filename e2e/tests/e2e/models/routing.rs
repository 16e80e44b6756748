//! What brings a request back to the node that had its conversation.

use std::collections::BTreeMap;

use axum::{
    Router,
    extract::Path,
    routing::{get, post},
};
use http::StatusCode;
use nix::sys::signal::Signal;
use outrigger_e2e::{Origin, Stack, send, until};
use serde_json::{Value, json};

use super::{chat, parsed, server};
use crate::gateway::provide;

#[tokio::test]
async fn a_conversation_stays_on_its_node_and_new_ones_spread() {
    let (stack, mut origins) = (Stack::start().await, Vec::new());
    for name in ["a", "b", "c"] {
        let origin = server(name).await;
        provide(&stack, name, &origin.url, "models: [m]").await;
        origins.push(origin);
    }
    let (say, mut begun) = (|role, text: String| json!({"role": role, "content": text}), BTreeMap::new());
    for number in 0..45 {
        let mut messages = vec![say("system", "Be brief. ".repeat(300)), say("user", format!("{number} ").repeat(400))];
        let first = parsed(&chat(&stack, json!({"model": "m", "messages": messages})).await)["server"].clone();
        for turn in 0..3 {
            messages.extend([say("assistant", "Yes. ".repeat(40)), say("user", format!("And {turn}?"))]);
            assert_eq!(parsed(&chat(&stack, json!({"messages": messages, "model": "m"})).await)["server"], first);
        }
        *begun.entry(first.to_string()).or_insert(0) += 1;
    }
    assert!(begun.len() == 3 && begun.values().all(|count| *count <= 22), "{begun:?}");
}

/// It has only the responses whose ids end in its name.
async fn store(name: &'static str) -> Origin {
    let found = move |id: &str| match id.ends_with(name) {
        true => (StatusCode::OK, json!({"id": id, "server": name}).to_string()),
        false => (StatusCode::NOT_FOUND, json!({"error": {"message": "no such response"}}).to_string()),
    };
    let create = async move |body: String| {
        let (body, id) =
            (serde_json::from_str::<Value>(&body).unwrap(), format!("resp_{}{name}", rand::random::<u32>()));
        found(body["previous_response_id"].as_str().filter(|earlier| !earlier.ends_with(name)).unwrap_or(&id))
    };
    let stored = async move |Path(id): Path<String>| found(&id);
    Origin::serve(
        Router::new().route("/v1/responses", post(create)).route("/v1/responses/{id}", get(stored).delete(stored)),
    )
    .await
}

#[tokio::test]
async fn a_stored_response_is_found_again_also_by_an_edge_that_never_saw_it() {
    let (stack, names, mut origins) = (Stack::start().await, ["a", "b", "c", "d", "e"], Vec::new());
    for name in names {
        let origin = store(name).await;
        provide(&stack, name, &origin.url, "models: [m]").await;
        origins.push(origin);
    }
    let create = async |earlier: &Value| {
        let body = json!({"model": "m", "input": rand::random::<u64>().to_string(), "previous_response_id": earlier});
        send(stack.request("POST", "/v1/responses"), body.to_string()).await.unwrap()
    };
    let stored =
        async |method, id: &str| send(stack.request(method, &format!("/v1/responses/{id}")), "").await.unwrap();
    let mut responses = Vec::new();
    for _ in 0..10 {
        responses.push(parsed(&create(&Value::Null).await));
    }
    for is_restarted in [false, true] {
        if is_restarted {
            stack.restart("node-edge", Signal::SIGKILL).await;
            for name in names {
                until("it is back", async || stored("GET", &format!("resp_{name}")).await.status == 200).await;
            }
        }
        for response in &responses {
            assert_eq!(parsed(&create(&response["id"]).await)["server"], response["server"]);
            for method in ["GET", "DELETE"] {
                assert_eq!(&parsed(&stored(method, response["id"].as_str().unwrap()).await), response);
            }
        }
    }
    assert_eq!(stored("GET", "resp_0").await.status, 404);
    assert_eq!(create(&json!("resp_0")).await.status, 404);
}
