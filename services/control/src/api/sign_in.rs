//! The pages by which a browser signs in. `features::people` decides; this reads requests and writes HTML.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Path, RawQuery, State},
    http::{
        HeaderMap, StatusCode,
        header::{COOKIE, SET_COOKIE},
    },
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use outrigger_proto::Reason;
use outrigger_runtime::{Attribution, Caller};
use serde::{Deserialize, de::DeserializeOwned};
use tonic::{Code, Status};

use crate::features::people::{Arrival, CALLBACK, People, Purpose, TTL};

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// `content` is HTML.
fn page(title: &str, content: &str) -> Html<String> {
    Html(format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><title>{title} · Outrigger</title>
<link rel="icon" href="/console/icon.svg"><link rel="stylesheet" href="/console/style.css">
<main class="sign-in"><form class="card"><h1>{title}</h1>{content}</form></main></html>"#
    ))
}

struct Refusal(Status);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::NotFound | Code::FailedPrecondition => StatusCode::NOT_FOUND,
            Code::PermissionDenied | Code::Unauthenticated => StatusCode::FORBIDDEN,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        let content = format!(
            r#"<div class="problem" role="alert">{}</div><a href="/">To the console</a>"#,
            escape(self.0.message())
        );
        (status, page("You are not signed in", &content)).into_response()
    }
}

fn parse<Q: DeserializeOwned>(RawQuery(query): RawQuery) -> Result<Q, Status> {
    serde_urlencoded::from_str(&query.unwrap_or_default())
        .map_err(|_| Reason::Invalid.status("the address cannot be read"))
}

/// Each sign-in has a cookie of its own, since several tabs may begin at once. With the prefix, no provider's host can set one.
fn cookie_name(people: &People, state: &str) -> String {
    let is_secure = people.sign_in_url().is_some_and(|url| url.starts_with("https:"));
    let own: String = state.chars().filter(char::is_ascii_hexdigit).take(12).collect();
    format!("{}outrigger_sign_in_{own}", if is_secure { "__Host-" } else { "" })
}

/// An empty value clears it.
fn set_cookie(people: &People, state: &str, value: &str) -> [(http::HeaderName, String); 1] {
    let (name, seconds) = (cookie_name(people, state), if value.is_empty() { 0 } else { TTL.as_secs() });
    let secure = if name.starts_with("__Host-") { "; Secure" } else { "" };
    [(SET_COOKIE, format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"))]
}

/// Counts a failure against its caller, and gives what to answer.
fn failed(people: &People, caller: Caller, credential: &str, attribution: &Attribution, status: Status) -> Refusal {
    let lifecycle = &people.context.lifecycle;
    if let Some(wait) = lifecycle.throttle.failed(caller, credential.as_bytes()) {
        return Refusal(outrigger_proto::retry_later("too many failed authentications", wait));
    }
    lifecycle.refused(caller, attribution, "sign-in", status.message());
    Refusal(status)
}

async fn admit(people: &People, caller: Caller, credential: &str) -> Result<(), Status> {
    let admitted = people.context.lifecycle.throttle.admit(caller, credential.as_bytes()).await;
    admitted.map_err(|wait| outrigger_proto::retry_later("too many failed authentications", wait))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    #[serde(default)]
    project: String,
    provider: Option<String>,
    host: Option<String>,
    next: Option<String>,
}

async fn start(State(people): State<Arc<People>>, query: RawQuery) -> Result<Response, Refusal> {
    let Start { project, provider, host, next } = parse(query)?;
    let purpose = match provider {
        Some(name) => Purpose::Provider { name, host, next: next.unwrap_or("/".into()) },
        None => Purpose::Console { next: next.unwrap_or("#/".into()) },
    };
    let (url, state, cookie) = people.begin(purpose, project).await?;
    Ok((set_cookie(&people, &state, &cookie), Redirect::to(url.as_str())).into_response())
}

/// A provider may sign a person in without asking, so this must not lead on by itself. Another site cannot read the link.
async fn device(
    State(people): State<Arc<People>>,
    Extension(caller): Extension<Caller>,
    Path(code): Path<String>,
) -> Result<Response, Refusal> {
    let user_code = code.to_ascii_uppercase();
    admit(&people, caller, &user_code).await?;
    let terminal = people
        .terminal(&user_code)
        .await
        .map_err(|status| failed(&people, caller, &user_code, &Attribution::default(), status))?;
    let (url, state, cookie) =
        people.begin(Purpose::Terminal { user_code: user_code.clone() }, terminal.project).await?;
    let content = format!(
        r#"<p>A terminal at {} asks to act as you, with all your rights. It shows this code:</p><p class="figure"><strong>{user_code}</strong></p>
<p>Go on only if you have just run <code>outrigger login</code> yourself. If someone sent you this link, close the page.</p>
<a class="button" href="{}">Continue</a>"#,
        escape(&terminal.address),
        escape(url.as_str())
    );
    Ok((set_cookie(&people, &state, &cookie), page("Sign in a terminal", &content)).into_response())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Callback {
    state: String,
    code: Option<String>,
    error: String,
}

async fn callback(
    State(people): State<Arc<People>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    query: RawQuery,
) -> Result<Response, Refusal> {
    let Callback { state, code, error } = parse(query)?;
    admit(&people, caller, &state).await?;
    let prefix = cookie_name(&people, &state) + "=";
    let cookies = headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    let mut own = cookies.filter_map(|cookie| str::from_utf8(cookie).ok()?.trim().strip_prefix(&prefix));
    let attribution = Attribution::default();
    let arrival = match own.find_map(|cookie| people.resume(&state, cookie)) {
        Some(pending) => people.finish(pending, code.as_deref().ok_or(&error), &attribution).await,
        None if !error.is_empty() => Err(Reason::Forbidden.status("the identity provider did not sign you in")),
        None => Err(Reason::Forbidden
            .status("this browser did not begin this sign-in, or did so more than 10 minutes ago; begin again")),
    };
    let response = match arrival {
        // Not in an address, which a browser's history would keep.
        Ok(Arrival::Console { token, next }) => {
            let script = r#"<script type="module" src="/console/signed-in.js"></script>"#;
            page(
                "Signing in",
                &format!(r#"<p data-token="{}" data-next="{}"></p>{script}"#, token.expose(), escape(&next)),
            )
            .into_response()
        }
        Ok(Arrival::Provider(url)) => Redirect::to(url.as_str()).into_response(),
        Ok(Arrival::Terminal { email, project }) => {
            let text = format!("<p>It acts as {} in project {project}. You can close this page.</p>", escape(&email));
            page("The terminal is signed in", &text).into_response()
        }
        Err(status) => failed(&people, caller, &state, &attribution, status).into_response(),
    };
    Ok((set_cookie(&people, &state, ""), response).into_response())
}

pub fn router(people: Arc<People>) -> Router {
    Router::new()
        .route("/auth/start", get(start))
        .route("/auth/device/{code}", get(device))
        .route(CALLBACK, get(callback))
        .with_state(people)
}
