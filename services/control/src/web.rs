//! Control's HTTP listener.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use outrigger_runtime::Credentials;

pub fn router(credentials: Credentials) -> Router {
    Router::new()
        .route("/ca.pem", get(async move || ([(CONTENT_TYPE, "application/x-pem-file")], credentials.services_ca())))
}
