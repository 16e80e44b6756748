//! Errors, as RFC 9457 has them.

use axum::{
    Json,
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use outrigger_dial::{explain, is_transient};
use outrigger_model::Invalid;
use outrigger_proto::{Reason, field_violations};
use schemars::JsonSchema;
use serde::Serialize;
use tonic::Status;

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// The most faults that one reply names.
const MAX_FAULTS: usize = 20;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Problem {
    title: &'static str,
    status: u16,
    /// For programs, such as NOT_FOUND. It keeps its meaning in every release.
    pub code: &'static str,
    /// For people.
    detail: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Fault>,
    /// In seconds.
    #[serde(skip)]
    retry_after: u64,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Fault {
    /// A path in the body, such as `spec.command[0]`.
    pub field: String,
    pub message: String,
    /// For `apply`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self { title, status: status.as_u16(), code, detail: detail.into(), errors: Vec::new(), retry_after: 1 }
    }

    /// It cannot even be read.
    pub fn malformed(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "MALFORMED", detail)
    }

    /// Says where in a file of manifests its faults are.
    pub fn at_lines(self, errors: Vec<outrigger_manifest::Error>) -> Self {
        let Some(first) = errors.first() else { return self };
        let detail = format!("line {}: {}", first.line, first.message);
        let fault = |outrigger_manifest::Error { line, field, message, .. }| {
            let field = field.unwrap_or_default();
            let message = message.strip_prefix(&format!("{field}: ")).unwrap_or(&message).to_owned();
            Fault { field, message, line: Some(line) }
        };
        Self { detail, errors: errors.into_iter().take(MAX_FAULTS).map(fault).collect(), ..self }
    }

    /// For a request that held one resource, and so needs no index.
    pub fn of_one(mut self) -> Self {
        for text in self.errors.iter_mut().map(|fault| &mut fault.field).chain([&mut self.detail]) {
            *text = text.trim_start_matches("resources[0].").to_owned();
        }
        self
    }
}

fn status_of(reason: Reason) -> StatusCode {
    use Reason::*;
    match reason {
        Invalid | IdempotencyKeyReused => StatusCode::UNPROCESSABLE_ENTITY,
        SelectorInvalid | CursorInvalid => StatusCode::BAD_REQUEST,
        CursorExpired | CursorForeign => StatusCode::GONE,
        NotFound => StatusCode::NOT_FOUND,
        Ambiguous | AlreadyExists | Conflict | Refused | Superseded | NodeUnreachable => StatusCode::CONFLICT,
        Unauthenticated | Revoked | Held => StatusCode::UNAUTHORIZED,
        Forbidden => StatusCode::FORBIDDEN,
        TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
        Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

impl From<Status> for Problem {
    fn from(status: Status) -> Self {
        let reason = Reason::of(&status).unwrap_or(match status.code() {
            _ if is_transient(&status) => Reason::ServiceUnavailable,
            // The message is past the method's limit.
            tonic::Code::OutOfRange => Reason::Invalid,
            _ => Reason::Internal,
        });
        let errors = field_violations(&status).into_iter().map(|(field, message)| Fault { field, message, line: None });
        let retry_after = outrigger_proto::retry_after(&status).map_or(1, |after| after.as_secs());
        Self {
            errors: errors.collect(),
            retry_after,
            ..Self::new(status_of(reason), reason.as_str(), explain(&status))
        }
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Status::from(invalid).into()
    }
}

/// Of what was stored.
impl From<serde_json::Error> for Problem {
    fn from(error: serde_json::Error) -> Self {
        tracing::error!(line = error.line(), column = error.column(), "a stored resource cannot be read");
        Reason::Internal.status("a stored resource cannot be read").into()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let (status, retry_after) = (StatusCode::from_u16(self.status).unwrap_or_default(), self.retry_after);
        let mut response = (status, [(CONTENT_TYPE, "application/problem+json")], Json(self)).into_response();
        response.headers_mut().extend(match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((RETRY_AFTER, HeaderValue::from(retry_after)))
            }
            _ => None,
        });
        response
    }
}

pub async fn no_route() -> Problem {
    Reason::NotFound.status("there is no such route; /api/v1/openapi.json has them all").into()
}

pub async fn method_not_allowed() -> Problem {
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "the header Allow has this route's methods")
}
