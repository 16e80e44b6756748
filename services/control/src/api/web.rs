//! Control's HTTP listener: the console, the REST API, and what a machine or a user needs before its first gRPC call.

use axum::{
    Json, Router,
    http::{HeaderName, HeaderValue, header::CONTENT_TYPE},
    middleware::map_response,
    response::Response,
    routing::get,
};
use outrigger_runtime::Credentials;
use serde_json::json;

use crate::rest;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! console {
    ($($name:literal)*) => { [$((concat!("/console/", $name), include_str!(concat!("../../console/", $name))),)*] };
}

/// Each file of the console, by its path.
const CONSOLE: &[(&str, &str)] = &console!(
    "icon.svg" "style.css" "app.js" "api.js" "dom.js" "format.js" "parts.js" "dialogs.js" "editor.js" "charts.js" "graph.js"
    "log-lines.js" "log-view.js" "pages/overview.js" "pages/runs.js" "pages/run.js" "pages/jobs.js" "pages/machines.js" "pages/providers.js"
    "pages/architectures.js" "pages/access.js"
);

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

pub fn router(credentials: Credentials, control: &str, api: rest::Api) -> Router {
    let discovery = Json(json!({"control": control}));
    let mut router = rest::router(api)
        .route("/ca.pem", get(async move || ([(CONTENT_TYPE, "application/x-pem-file")], credentials.services_ca())))
        .route("/.well-known/outrigger.json", get(async move || discovery));
    for &(path, text) in CONSOLE.iter().chain(&[("/", include_str!("../../console/index.html"))]) {
        router = router.route(path, get(async move || ([(CONTENT_TYPE, media_type(path))], text)));
    }
    router.fallback(rest::no_route).method_not_allowed_fallback(rest::method_not_allowed).layer(map_response(harden))
}
