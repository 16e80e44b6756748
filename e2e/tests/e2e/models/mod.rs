//! The model routes, the limits of callers' tokens, and usage.

mod budgets;
mod clients;
mod failover;
mod routing;

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::IntoResponse,
    routing::{get, post},
};
use http_body_util::BodyExt;
use nix::sys::signal::Signal;
use outrigger_client::{Kind, Role};
use outrigger_e2e::{Origin, Reply, Stack, send, until};
use serde_json::{Value, json};

use crate::{gateway::provide, manifest};

const PROMPT: &str = "a-private-prompt";
const CONTENT: &str = "data: {\"choices\":[{\"text\":\"a-private-reply\"}]}\n\n";
const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":3,\"completion_tokens\":5}}\n\n";
const DONE: &str = "data: [DONE]\n\n";

/// It reports 3 tokens in and 5 out, as OpenAI's API does.
async fn server(name: &'static str) -> Origin {
    let complete = async move |request: Request| {
        let (head, body) = request.into_parts();
        let body: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
        assert!(!format!("{:?}", head.headers).contains("api-key") && !head.headers.contains_key("cookie"));
        if body["hang"] == true {
            return std::future::pending().await;
        } else if body["fail"] == true {
            return http::StatusCode::INTERNAL_SERVER_ERROR.into_response();
        } else if body["stream"] == true {
            let usage = if body["stream_options"]["include_usage"] == true { USAGE } else { "" };
            return ([("content-type", "text/event-stream")], [CONTENT, usage, DONE].concat()).into_response();
        }
        let key = head.headers.get("authorization").map(|key| key.to_str().unwrap());
        json!({"server": name, "path": head.uri.path(), "key": key, "usage": {"input_tokens": 3, "output_tokens": 5}})
            .to_string()
            .into_response()
    };
    Origin::serve(
        Router::new().route("/v1/models", get(json!({"data": [{"id": name}]}).to_string())).fallback(post(complete)),
    )
    .await
}

fn request(stack: &Stack, token: &str, method: &str, path: &str) -> http::request::Builder {
    http::Request::builder()
        .method(method)
        .uri(stack.fact("/gateway") + path)
        .header("authorization", format!("Bearer {}", token.trim()))
}

async fn chat(stack: &Stack, body: Value) -> Reply {
    send(stack.request("POST", "/v1/chat/completions"), body.to_string()).await.unwrap()
}

fn machine_of(reply: &Reply) -> &str {
    reply.headers["outrigger-machine"].to_str().unwrap()
}

/// The row of `usage --by model`, once it has so many requests.
async fn usage_of(stack: &Stack, model: &str, requests: u32) -> Value {
    outrigger_e2e::eventually("the requests are counted", async || {
        let usage = stack.cli(&["usage", "--by", "model", "-o", "json"]).await.json();
        usage["items"].as_array()?.iter().find(|row| row["model"] == model && row["requests"] == requests).cloned()
    })
    .await
}

fn parsed(reply: &Reply) -> Value {
    serde_json::from_slice(&reply.body).unwrap_or_else(|_| panic!("{reply:?}"))
}

#[tokio::test]
async fn requests_find_their_model_and_usage_is_counted_but_no_prompt_is_kept() {
    let stack = Stack::start_with(&[], &[("NODE_EDGE__LOG__LEVEL", "debug"), ("CONTROL__LOG__LEVEL", "debug")]).await;
    let (found, named) = (server("org/found").await, server("unlisted").await);
    stack.set_secret("key", "the-origins-key").await;
    provide(&stack, "found", &format!("{}/v1", found.url), "models: auto").await;
    provide(&stack, "named", &named.url, "models: [a, b], upstreamTokenSecretRef: key").await;
    let token = stack.cli(&["token", "create", "--role", "caller", "--name", "app"]).await.ok();
    let ask = async |path: &str, body: Value| {
        let request = request(&stack, &token, "POST", path).header("api-key", token.trim()).header("cookie", "a=b");
        send(request, body.to_string()).await.unwrap()
    };
    let get = async |path: &str| parsed(&send(request(&stack, &token, "GET", path), "").await.unwrap());

    let ids: Vec<_> =
        get("/v1/models").await["data"].as_array().unwrap().iter().map(|model| model["id"].clone()).collect();
    assert_eq!(ids, ["a", "b", "org/found"]);
    assert_eq!(stack.get(Kind::Provider, "found").await.status["models"], json!(["org/found"]));
    assert_eq!(get("/v1/models/org%2Ffound").await["owned_by"], "found");
    for path in ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"] {
        for (model, server, key) in
            [("org/found", "org/found", None), ("b", "unlisted", Some("Bearer the-origins-key"))]
        {
            let reply = parsed(&ask(path, json!({"model": model, "input": PROMPT})).await);
            assert_eq!((&reply["server"], &reply["path"], &reply["key"]), (&json!(server), &json!(path), &json!(key)));
        }
    }
    for (asks, expected) in [(false, [CONTENT, DONE].concat()), (true, [CONTENT, USAGE, DONE].concat())] {
        let body = json!({"model": "a", "prompt": PROMPT, "stream": true, "stream_options": {"include_usage": asks}});
        assert_eq!(ask("/v1/chat/completions", body).await.text(), expected);
    }

    let usage = async |by| stack.cli(&["usage", "--by", by, "-o", "json"]).await.json()["items"].clone();
    until("all is counted", async || usage("token").await[0]["requests"] == 10).await;
    assert_eq!(usage("token").await[0]["name"], "app");
    let total = |model, requests: u32| json!({"model": model, "requests": requests, "inputTokens": 3 * requests, "outputTokens": 5 * requests, "errors": 0});
    let mut by_model = usage("model").await;
    for row in by_model.as_array_mut().unwrap() {
        assert!(row.as_object_mut().unwrap().remove("latencyMs").unwrap().as_f64().unwrap() > 0.0);
        assert_eq!(row.as_object_mut().unwrap().remove("firstTokenMs").is_some(), row["model"] == "a");
    }
    assert_eq!(by_model, json!([total("b", 4), total("org/found", 4), total("a", 2)]));
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rlE", "a-private-(prompt|reply)|the-origins-key"]).arg(stack.path(""));
    assert_eq!(String::from_utf8_lossy(&grep.output().unwrap().stdout), "");

    // A new value reaches the node by itself.
    stack.set_secret("key", "another").await;
    until("it has the new key", async || {
        parsed(&ask("/v1/embeddings", json!({"model": "a"})).await)["key"] == "Bearer another"
    })
    .await;
}

#[tokio::test]
async fn each_refusal_has_openais_shape() {
    let (stack, origin) = (crate::limits::Capped::start(&["--no-agent"], &[]).await, server("found").await);
    let mut agent = stack.agent("m", &[]).await;
    provide(&stack, "found", &origin.url, "models: auto").await;
    provide(&stack, "named", &origin.url, "models: [a]").await;
    stack.apply(&manifest("Project", "name: other", "")).await.ok();
    let create =
        async |flags: &[&str]| stack.cli(&[&["token", "create", "--role", "caller"], flags].concat()).await.ok();
    let (any, only_a, slow) = (create(&[]).await, create(&["--model", "a"]).await, create(&["--rate", "2/h"]).await);
    let foreign = stack.token(Role::Caller, "other", "").await;
    let refused = async |token: &str, line: &str, body: Body, status: u16, saying: &str| {
        let (method, path) = line.split_once(' ').unwrap();
        let reply = send(request(&stack, token, method, path), body).await.unwrap();
        let error = &parsed(&reply)["error"];
        assert!(
            reply.status == status && error["message"].as_str().unwrap().contains(saying) && error["type"].is_string(),
            "{reply:?}"
        );
        reply
    };
    let (chat, model) = ("POST /v1/chat/completions", |name: &str| Body::from(json!({"model": name}).to_string()));
    let passes =
        async |token: &str| send(request(&stack, token, "POST", &chat[5..]), model("a")).await.unwrap().status == 200;

    refused("wrong", chat, model("a"), 401, "authentication failed").await;
    refused(&any, chat, model("none"), 404, "no model \"none\"").await;
    refused(&foreign, chat, model("a"), 404, "no model \"a\"").await;
    refused(&any, chat, "{\"model\":".into(), 400, "cannot be read as JSON").await;
    refused(&stack.token(Role::Caller, "", "paris").await, chat, model("a"), 404, "no model").await;
    refused(&any, chat, "{}".into(), 400, "needs a model").await;
    refused(&any, "GET /v1/embeddings", Body::empty(), 405, "takes POST").await;
    refused(&any, "POST /v1/images", Body::empty(), 404, "/v1/embeddings").await;
    let sized = |bytes: usize| format!("{{\"model\":\"a\"}}{}", " ".repeat(bytes - 13));
    assert_eq!(send(request(&stack, &any, "POST", "/v1/embeddings"), sized(32 << 20)).await.unwrap().status, 200);
    let stalled = || Body::from_stream(futures::stream::pending::<std::io::Result<String>>());
    let announced = request(&stack, &any, "POST", "/v1/embeddings").header("content-length", (32 << 20) + 1);
    assert_eq!(send(announced, stalled()).await.unwrap().status, 413);
    let unannounced = futures::StreamExt::chain(
        futures::stream::iter([Ok(sized((32 << 20) + 1).into())]),
        stalled().into_data_stream(),
    );
    refused(&any, chat, Body::from_stream(unannounced), 413, "32 MiB").await;

    assert!(passes(&only_a).await);
    refused(&only_a, chat, model("found"), 404, "no model \"found\"").await;
    assert_eq!(
        parsed(&send(request(&stack, &only_a, "GET", "/v1/models"), "").await.unwrap())["data"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(
        send(request(&stack, &only_a, "POST", "/p/found/v1/embeddings"), model("found")).await.unwrap().status,
        403
    );

    // A token that it was traded for has no rate of its own to spend.
    let traded = stack.client_as(&slow).exchange_token(Role::Caller).await.unwrap().0;
    assert!(passes(&slow).await && passes(&traded).await);
    let wait = refused(&traded, chat, model("a"), 429, "rate is 2 in 1h").await.headers["retry-after"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!((1700..=1800).contains::<u32>(&wait));
    stack.cli(&["token", "create", "--role", "caller", "--rate", "fast"]).await.failed(2, "like 60/m");

    agent.stop(Signal::SIGTERM).await.ok();
    stack.reaches(Kind::Provider, "found", "Pending").await;
    refused(&any, chat, model("found"), 503, "model found has no node").await;
}
