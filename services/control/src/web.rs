//! Control's HTTP listener: what a machine or a user needs before its first gRPC call.

use axum::{Json, Router, http::header::CONTENT_TYPE, routing::get};
use outrigger_runtime::Credentials;
use serde_json::json;

pub fn router(credentials: Credentials, control: &str) -> Router {
    let discovery = Json(json!({"control": control}));
    Router::new()
        .route("/ca.pem", get(async move || ([(CONTENT_TYPE, "application/x-pem-file")], credentials.services_ca())))
        .route("/.well-known/outrigger.json", get(async move || discovery))
}
