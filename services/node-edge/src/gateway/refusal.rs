//! The gateway's own errors, each in the shape that its caller reads.

use std::time::Duration;

use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT, WARNING, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
    request::Parts,
};
use outrigger_model::kubernetes;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::{reply::Reply, route::Route};

pub const SPENT: &str = "insufficient_quota";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// For a program, which may send a token as a password if it is asked to.
    Text,
    /// A browser would ask its user for that password, and keep it.
    ForBrowser,
    OpenAi,
    Anthropic,
    Grpc,
    /// Of a failed discovery kubectl prints only the status code, and any warning.
    Kubernetes {
        is_discovery: bool,
    },
}

impl Shape {
    pub fn of(parts: &Parts, route: Option<&Route>) -> Self {
        let is_model_route = route == Some(&Route::Models);
        let begins =
            |name, start: &str| parts.headers.get(name).is_some_and(|it| it.as_bytes().starts_with(start.as_bytes()));
        let path = parts.uri.path();
        if matches!(route, Some(Route::Kubernetes(_))) {
            Self::Kubernetes { is_discovery: ["/api", "/version"].iter().any(|end| path.ends_with(end)) }
        } else if parts.headers.contains_key("anthropic-version")
            || (is_model_route && path.starts_with("/v1/messages"))
        {
            Self::Anthropic
        } else if is_model_route {
            Self::OpenAi
        } else if begins(CONTENT_TYPE, "application/grpc") && parts.version == http::Version::HTTP_2 {
            Self::Grpc
        } else if begins(USER_AGENT, "Mozilla/") {
            Self::ForBrowser
        } else {
            Self::Text
        }
    }
}

pub struct Refusal {
    pub status: StatusCode,
    why: String,
    /// For OpenAI's clients.
    code: Option<&'static str>,
    retry_after: Option<Duration>,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self { status, why: why.into(), code: None, retry_after: None }
    }

    pub fn unavailable(why: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, why)
    }

    pub fn too_many(why: impl Into<String>, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..Self::new(StatusCode::TOO_MANY_REQUESTS, why) }
    }

    pub fn is_unauthenticated(&self) -> bool {
        self.status == StatusCode::UNAUTHORIZED
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    fn to_grpc(&self) -> Response<Reply> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        let code = match self.status.as_u16() {
            401 => tonic::Code::Unauthenticated,
            403 => tonic::Code::PermissionDenied,
            404 => tonic::Code::NotFound,
            429 => tonic::Code::ResourceExhausted,
            500.. => tonic::Code::Unavailable,
            _ => tonic::Code::InvalidArgument,
        };
        let mut response = Response::new(Reply::own(""));
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert("grpc-status", (code as i32).into());
        let message = utf8_percent_encode(&self.why, ESCAPED).to_string().parse::<HeaderValue>();
        message.into_iter().for_each(|message| _ = headers.insert("grpc-message", message));
        response
    }

    pub fn into_response(self, shape: Shape) -> Response<Reply> {
        let kind = match (self.status.as_u16(), shape) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, Shape::Anthropic) => "not_found_error",
            (413, Shape::Anthropic) => "request_too_large",
            (429, Shape::OpenAi) if self.code == Some(SPENT) => SPENT,
            (429, _) => "rate_limit_error",
            (500.., Shape::Anthropic) => "api_error",
            (500.., _) => "server_error",
            _ => "invalid_request_error",
        };
        let mut response = match shape {
            Shape::OpenAi => {
                Reply::json(&json!({"error": {"message": self.why, "type": kind, "param": null, "code": self.code}}))
            }
            Shape::Anthropic => Reply::json(&json!({"type": "error", "error": {"type": kind, "message": self.why}})),
            Shape::Kubernetes { is_discovery } => {
                let mut response = Reply::json(&kubernetes::status(self.status.as_u16(), &self.why));
                let warning = kubernetes::warning(&self.why).parse::<HeaderValue>().ok().filter(|_| is_discovery);
                response.headers_mut().extend(warning.map(|warning| (WARNING, warning)));
                response
            }
            Shape::Grpc => return self.to_grpc(),
            Shape::Text | Shape::ForBrowser => Response::new(Reply::own(self.why + "\n")),
        };
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/plain; charset=utf-8"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.extend(self.retry_after.map(|wait| (RETRY_AFTER, HeaderValue::from(wait.as_secs() + 1))));
        // Both makers' clients heed this.
        if self.code == Some(SPENT) {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            if shape == Shape::Text {
                headers.append(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Outrigger\""));
            }
        }
        response
    }
}
