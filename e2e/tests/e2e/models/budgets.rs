//! A token's budget, and what is shown of each model.

use futures::future::join_all;
use nix::sys::signal::Signal;
use outrigger_e2e::{Pair, Reply, Stack, send, until};
use serde_json::{Value, json};

use super::{chat, parsed, request, server, usage_of};
use crate::{console::signed_in, gateway::provide, manifest};

/// Of each request to `server`.
const TOKENS: u64 = 8;

fn question() -> String {
    json!({"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "How much?"}]}).to_string()
}

fn is_spent(reply: &Reply) -> bool {
    reply.status == 429 && reply.text().contains("is spent")
}

async fn spent(stack: &Stack, name: &str) -> Value {
    let tokens = stack.cli(&["token", "list", "-o", "json"]).await.json();
    tokens["items"].as_array().unwrap().iter().find(|token| token["name"] == name).unwrap()["spent"].clone()
}

#[tokio::test]
async fn a_budget_counts_every_path_and_its_refusal_has_each_clients_shape() {
    let (stack, origin) = (Stack::start().await, server("s").await);
    provide(&stack, "llm", &origin.url, "models: [m]").await;
    let token = stack.token_with(&["--role", "caller", "--name", "app", "--budget", "32/30d"]).await;
    assert!(stack.cli(&["token", "list"]).await.ok().contains("0/32/30d"));
    let traded = stack.client_as(&token).exchange_token(outrigger_client::Role::Caller).await.unwrap().0;
    let post = async |token: &str, path| send(request(&stack, token, "POST", path), question()).await.unwrap();

    assert_eq!(post(&token, "/v1/tokenize").await.status, 200);
    let paths = ["/v1/chat/completions", "/v1/messages", "/p/llm/v1/chat/completions", "/p/llm/api/generate"];
    for (index, (path, token)) in paths.into_iter().zip([&token, &traded, &token, &traded]).enumerate() {
        assert_eq!(post(token, path).await.status, 200);
        until("it is counted", async || spent(&stack, "app").await == TOKENS * (index as u64 + 1)).await;
    }
    for path in paths {
        assert!(is_spent(&post(&token, path).await) && is_spent(&post(&traded, path).await), "{path}");
    }
    let (openai, anthropic) = (post(&token, paths[0]).await, parsed(&post(&token, paths[1]).await));
    let error = &parsed(&openai)["error"];
    assert_eq!(
        [&error["code"], &anthropic["type"], &anthropic["error"]["type"]],
        ["insufficient_quota", "error", "rate_limit_error"]
    );
    let renews: jiff::Timestamp = error["message"].as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    let waits = [
        renews.as_second() - jiff::Timestamp::now().as_second(),
        openai.headers["retry-after"].to_str().unwrap().parse().unwrap(),
    ];
    assert!(waits.iter().all(|seconds| (30 * 86_400 - 3600..=30 * 86_400 + 5).contains(seconds)), "{waits:?}");
    let connection =
        request(&stack, &token, "GET", "/p/llm/").header("connection", "upgrade").header("upgrade", "outrigger-tcp");
    assert_eq!(send(connection, "").await.unwrap().status, 403);

    for (index, path) in ["/v1/responses", "/p/llm/v1/responses"].into_iter().enumerate() {
        let name = format!("leaves-{index}");
        let token = stack.token_with(&["--role", "caller", "--name", &name, "--budget", "5000/d"]).await;
        let ask = |body: Value| send(request(&stack, &token, "POST", path), body.to_string());
        assert_eq!(ask(json!({"model": "m", "background": true})).await.unwrap().status, 400);
        // It holds all that is left, and its prompt counts although its caller leaves.
        tokio::select! {
            reply = ask(json!({"model": "m", "hang": true, "n": 5, "max_tokens": 1000, "input": "Why ".repeat(100)})) => panic!("{reply:?}"),
            () = async {
                until("it is in flight", async || stack.metric("node-edge", "gateway_slots_in_use").await == 1.0).await;
                assert!(ask(json!({"model": "m"})).await.unwrap().text().contains("requests in flight may use the rest"));
            } => {}
        }
        until("it is counted", async || spent(&stack, &name).await.as_u64() > Some(100)).await;
    }

    let unspent = stack.token_with(&["--role", "caller", "--budget", "5000/d"]).await;
    for (path, status) in [("/p/llm/v1/images/generations", 200), ("/p/llm/v1/images/../responses", 400)] {
        let reply = send(request(&stack, &unspent, "POST", path), r#"{"background": "opaque"}"#).await.unwrap();
        assert_eq!(reply.status, status, "{path}");
    }

    let brief = stack.token_with(&["--role", "caller", "--budget", "8/3s"]).await;
    until("it is spent", async || is_spent(&post(&brief, paths[0]).await)).await;
    until("it renews", async || post(&brief, paths[0]).await.status == 200).await;
    stack.cli(&["token", "create", "--role", "caller", "--budget", "5M"]).await.failed(2, "like 5000000/30d");
    stack.cli(&["token", "create", "--role", "editor", "--budget", "5/d"]).await.failed(1, "only a caller");
}

#[tokio::test]
async fn a_budget_holds_across_edges_and_their_restarts() {
    let (mut pair, origin) = (Pair::start(&[]).await, server("s").await);
    let (_agent, gateways) = (pair.stack.agent("gpu", &[]).await, pair.gateways());
    provide(&pair.stack, "llm", &origin.url, "models: [m]").await;
    let post = async |edge: usize, token: &str| {
        let request = http::Request::post(format!("{}/v1/chat/completions", gateways[edge]));
        send(request.header("x-api-key", token), question()).await.unwrap()
    };
    let free = pair.stack.fact("/gatewayToken");
    until("both serve it", async || post(0, &free).await.status == 200 && post(1, &free).await.status == 200).await;

    // However many come at once, an edge lets in no more than is left, and one request.
    let burst = pair.stack.token_with(&["--role", "caller", "--budget", "80/d"]).await;
    let replies = join_all((0..100).map(|_| post(0, &burst))).await;
    assert!(replies.iter().all(|reply| [200, 429].contains(&reply.status.as_u16())));
    assert!((1..=10).contains(&replies.iter().filter(|reply| reply.status == 200).count()));

    let token = pair.stack.token_with(&["--role", "caller", "--name", "app", "--budget", "80/d"]).await;
    for _ in 0..6 {
        assert_eq!(post(0, &token).await.status, 200);
    }
    pair.restart("node-edge", 0, Signal::SIGTERM).await;
    assert_eq!(spent(&pair.stack, "app").await, 6 * TOKENS);
    until("it is served", async || post(1, &free).await.status == 200).await;
    for _ in 0..4 {
        assert_eq!(post(1, &token).await.status, 200);
    }
    until("all is stored", async || spent(&pair.stack, "app").await == 80).await;
    assert!(is_spent(&post(1, &token).await) && is_spent(&post(0, &token).await));
    pair.restart("node-edge", 1, Signal::SIGKILL).await;
    assert!(is_spent(&post(1, &token).await));
}

#[tokio::test]
async fn metrics_and_the_console_give_tokens_errors_and_the_first_token_by_model() {
    let (stack, origin) = (Stack::start().await, server("s").await);
    provide(&stack, "llm", &origin.url, "models: ['<b>m']").await;
    stack.apply(&manifest("Model", "name: chat", "targets: [{model: '<b>m'}]")).await.ok();
    until("the edge has it", async || chat(&stack, json!({"model": "chat", "stream": true})).await.status == 200).await;
    assert_eq!(send(stack.request("POST", "/p/llm/completion"), "{}").await.unwrap().status, 200);
    assert_eq!(chat(&stack, json!({"model": "chat", "fail": true})).await.status, 500);

    let usage = usage_of(&stack, "<b>m", 3).await;
    assert_eq!([&usage["inputTokens"], &usage["outputTokens"], &usage["errors"]], [6, 10, 1]);
    for (name, value) in [
        ("requests_total", 3.0),
        ("input_tokens_total", 6.0),
        ("output_tokens_total", 10.0),
        ("errors_total", 1.0),
        ("first_token_seconds_count", 1.0),
    ] {
        assert_eq!(
            stack.metric("node-edge", &format!(r#"model_{name}{{project="default",model="<b>m"}}"#)).await,
            value
        );
    }

    let browser = signed_in(&stack).await;
    browser.open(&format!("{}/#/providers", stack.fact("/web"))).await;
    browser.shows("h2", "Usage by model").await;
    let cells = browser.texts("td").await;
    let has = |row: &[&str]| cells.windows(row.len()).position(|cells| cells == row).map(|at| at + row.len());
    assert!(has(&["chat", "<b>m"]).is_some(), "{cells:?}");
    assert!(has(&["<b>m", "3", "6", "10", "1"]).is_some_and(|next| cells[next].ends_with('s')), "{cells:?}");
    browser.had_no_errors().await;
}
