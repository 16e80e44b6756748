//! What the gateway adds to a chat request, beside LiteLLM.

use anyhow::ensure;
use axum::{Json, Router, response::IntoResponse, routing::post};
use outrigger_e2e::{Origin, Process, Stack};
use serde_json::{Value, json};

use crate::{
    conversations::{Caller, MODEL, peer, say},
    free_port,
    paced::{Arrivals, millis},
    report::{Report, percentile},
};

const ANSWER: &str = "Paris";
const REQUESTS: usize = 100;
/// Few enough that LiteLLM has finished with one before the next comes.
const A_SECOND: u32 = 20;

/// It answers at once, and streams 20 pieces.
async fn answer(Json(request): Json<Value>) -> impl IntoResponse {
    let usage = json!({"prompt_tokens": 200, "completion_tokens": 20, "total_tokens": 220});
    let reply = |object, choices: Value, usage: &Value| json!({"id": "chat-1", "object": object, "created": 1, "model": MODEL, "choices": choices, "usage": usage});
    if request["stream"] != true {
        let choice = json!([{"index": 0, "message": say("assistant", ANSWER), "finish_reason": "stop"}]);
        return ([("content-type", "application/json")], reply("chat.completion", choice, &usage).to_string());
    }
    let event = |choices, usage| format!("data: {}\n\n", reply("chat.completion.chunk", choices, usage));
    let events = [
        event(json!([{"index": 0, "delta": {"content": ANSWER}}]), &Value::Null).repeat(20),
        event(json!([{"index": 0, "delta": {}, "finish_reason": "stop"}]), &Value::Null),
        event(json!([]), &usage),
        "data: [DONE]\n\n".into(),
    ];
    ([("content-type", "text/event-stream")], events.concat())
}

async fn p50(caller: &Caller, stream: bool) -> anyhow::Result<f64> {
    let (mut arrivals, mut times) = (Arrivals::a_second(A_SECOND), Vec::new());
    let request = json!({"model": MODEL, "messages": [say("user", &"word ".repeat(200))], "stream": stream});
    for _ in 0..REQUESTS {
        arrivals.next().await;
        let began = std::time::Instant::now();
        let reply = caller.ask(&request).await?;
        times.push(millis(began.elapsed()));
        let answers = String::from_utf8_lossy(&reply).matches(ANSWER).count();
        ensure!(answers == if stream { 20 } else { 1 }, "a reply is not whole: {reply:?}");
    }
    Ok(percentile(&times, 50))
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (stack, origin) =
        (Stack::start().await, Origin::serve(Router::new().route("/v1/chat/completions", post(answer))).await);
    let (port, key) = (free_port()?, format!("sk-{}", rand::random::<u128>()));
    let upstream =
        json!({"model": format!("openai/{MODEL}"), "api_base": format!("{}/v1", origin.url), "api_key": "none"});
    let config = json!({
        "model_list": [{"model_name": MODEL, "litellm_params": upstream}],
        "general_settings": {"master_key": key},
        "litellm_settings": {"telemetry": false},
    });
    let (mut litellm, flags) = (peer("litellm"), format!("--host 127.0.0.1 --port {port} --telemetry False --config"));
    let _litellm = Process::start(litellm.args(flags.split(' ')).arg(stack.write("litellm.yaml", config.to_string())));
    let (direct, theirs) =
        (Caller::new(&origin.url, ""), Caller::new(&format!("http://127.0.0.1:{port}"), &key).once_served().await);
    let ours = Caller::through(&stack, std::slice::from_ref(&origin.url), &["--budget", "1000000000/d"]).await?;
    for _ in 0..rounds {
        for (work, stream) in [("Added to a chat request, p50", false), ("Added to a streamed one, p50", true)] {
            let own = p50(&direct, stream).await?;
            let added = [p50(&theirs, stream).await? - own, p50(&ours, stream).await? - own];
            report.of(work, "ms").beside("LiteLLM", added).at_most(0.1);
        }
    }
    Ok(())
}
