//! `/livez`, `/readyz` and `/metrics`.

use axum::{Json, Router, extract::State, response::IntoResponse, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use serde_json::json;

use crate::Lifecycle;

pub fn router(lifecycle: Lifecycle) -> Router {
    Router::new()
        .route("/livez", get(livez))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .with_state(lifecycle)
}

async fn livez(State(lifecycle): State<Lifecycle>) -> impl IntoResponse {
    match lifecycle.tasks.failure() {
        None => (StatusCode::OK, Json(json!({"alive": true}))),
        Some(failure) => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"alive": false, "message": failure}))),
    }
}

async fn readyz(State(lifecycle): State<Lifecycle>) -> impl IntoResponse {
    let service = lifecycle.role.as_str();
    match lifecycle.evidence() {
        Ok(evidence) => (StatusCode::OK, Json(json!({"service": service, "ready": true, "evidence": evidence}))),
        Err(cause) => {
            let body = json!({"service": service, "ready": false, "reason": cause.reason.as_str(), "message": cause.message, "detail": cause.detail});
            (StatusCode::SERVICE_UNAVAILABLE, Json(body))
        }
    }
}

async fn metrics(State(lifecycle): State<Lifecycle>) -> impl IntoResponse {
    let text = lifecycle.metrics.render(&lifecycle.admission).await;
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
