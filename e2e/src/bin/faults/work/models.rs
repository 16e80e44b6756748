//! Streamed chat completions, through the gateway to a model that every machine's origin serves.

use std::convert::Infallible;

use axum::{Json, body::Body, routing::post};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use outrigger_client::{Kind, NewToken, Resource, Role};
use outrigger_e2e::send;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{CALLERS_PATIENCE, POLL, Work, at_gateway, insist, tunnels::ORIGIN};
use crate::history::Completion;

const MODEL: &str = "parrot";
const PATH: &str = "/v1/chat/completions";
const KIND: &str = "the model";

/// The events come one by one, so that a fault can fall between them.
pub fn server() -> axum::Router {
    let complete = async |Json(request): Json<Value>| {
        let prompt = request["messages"][0]["content"].as_str().unwrap_or_default();
        let events = stream::iter(Completion::events(prompt)).then(|event| async move {
            sleep(POLL / 2).await;
            Ok::<_, Infallible>(event)
        });
        ([("content-type", "text/event-stream")], Body::from_stream(events))
    };
    axum::Router::new().route(PATH, post(complete))
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    work.expect(KIND);
    let client = work.world.client()?;
    let spec = json!({"url": ORIGIN, "placement": {"anywhere": true}, "models": [MODEL]});
    insist(async || client.apply(&[Resource::new(Kind::Provider, MODEL, spec.clone())]).await).await?;
    let (_, token) = insist(async || client.create_token(NewToken::new(Role::Caller)).await).await?;
    for id in (0_u64..).take_while(|_| !work.is_over.get()) {
        let (prompt, began) = (format!("prompt {id}"), Timestamp::now());
        let body = json!({"model": MODEL, "stream": true, "messages": [{"role": "user", "content": prompt}]});
        let request = at_gateway("POST", PATH, &token).header("content-type", "application/json");
        let reply = match timeout(CALLERS_PATIENCE, send(request, body.to_string())).await {
            Ok(Ok(reply)) if reply.status == 200 => {
                work.flowed(KIND, began);
                Some(reply.text())
            }
            failed => {
                work.log_failure(KIND, &format!("{failed:?}"))?;
                None
            }
        };
        work.history.borrow_mut().completions.push(Completion { prompt, reply });
        sleep(work.pace.pause(2 * POLL)).await;
    }
    Ok(())
}
