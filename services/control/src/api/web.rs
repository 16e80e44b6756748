//! Control's HTTP listener: the console, the REST API, and what a machine or a user needs before its first gRPC call.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    http::{HeaderName, HeaderValue, StatusCode, Uri, header::CONTENT_TYPE},
    middleware::{map_request_with_state, map_response},
    response::{IntoResponse, Response},
    routing::get,
};
use outrigger_proto::v1::Endpoints;
use outrigger_runtime::Credentials;
use serde_json::json;

use super::rest::{self, Problem};
use crate::features::{people::People, releases::Releases};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(rust_embed::Embed)]
#[folder = "console"]
struct Console;

fn media_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    }
}

/// On every reply, so that no log or name can ever be taken for a page.
async fn harden(mut response: Response) -> Response {
    let headers = [
        ("content-security-policy", POLICY),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cache-control", "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value))));
    response
}

/// A browser reuses a connection for every name in its certificate, and a user's own may name the providers too. A 421
/// has it connect anew, which lets a router choose. `below` is the web's own name, with a dot before it.
async fn refuse_misdirected(State(below): State<Arc<str>>, request: Request) -> Result<Request, StatusCode> {
    match request.uri().host() {
        Some(host) if host.ends_with(&*below) => Err(StatusCode::MISDIRECTED_REQUEST),
        _ => Ok(request),
    }
}

pub fn router(
    credentials: Credentials,
    endpoints: &Endpoints,
    api: rest::Api,
    releases: Arc<Releases>,
    people: Arc<People>,
) -> Router {
    let discovery = Json(json!({"control": endpoints.control, "signIn": people.sign_in_url()}));
    let below = format!(".{}", endpoints.web.parse::<Uri>().unwrap_or_default().host().unwrap_or_default());
    let program = async move |Path(digest): Path<String>| match releases.program(&digest).await {
        Ok(program) => program.into_response(),
        Err(status) => Problem::from(status).into_response(),
    };
    let schema = axum::body::Bytes::from(outrigger_manifest::schema().to_string());
    let mut router = rest::router(api)
        .merge(super::sign_in::router(people))
        .route("/agent/{digest}", get(program))
        .route("/ca.pem", get(async move || ([(CONTENT_TYPE, "application/x-pem-file")], credentials.services_ca())))
        .route("/schema.json", get(async move || ([(CONTENT_TYPE, "application/json")], schema)))
        .route("/.well-known/outrigger.json", get(async move || discovery));
    for (name, file) in Console::iter().filter_map(|name| Console::get(&name).map(|file| (name, file))) {
        let path = if name == "index.html" { "/".into() } else { format!("/console/{name}") };
        router = router.route(&path, get(async move || ([(CONTENT_TYPE, media_type(&name))], file.data)));
    }
    router
        .fallback(rest::no_route)
        .method_not_allowed_fallback(rest::method_not_allowed)
        .layer(map_request_with_state(below.into(), refuse_misdirected))
        .layer(map_response(harden))
}
