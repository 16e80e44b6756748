//! What the gateway answers with: an origin's body, or a refusal of its own.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use outrigger_runtime::CallPermit;
use outrigger_tunnel::{Broken, Receiver};
use tokio_util::task::AbortOnDropHandle;

pub enum Reply {
    /// When the caller leaves, dropping this ends the request at the origin.
    Tunnelled {
        body: Receiver,
        _upload: Option<AbortOnDropHandle<()>>,
        _permit: CallPermit,
    },
    Own(Full<Bytes>),
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        match self.get_mut() {
            Self::Tunnelled { body, .. } => Pin::new(body).poll_frame(context),
            Self::Own(body) => Pin::new(body).poll_frame(context).map_err(|never| match never {}),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Tunnelled { body, .. } => body.is_end_stream(),
            Self::Own(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Tunnelled { .. } => SizeHint::default(),
            Self::Own(body) => body.size_hint(),
        }
    }
}

pub struct Refusal {
    status: StatusCode,
    why: String,
    retry_after: Option<std::time::Duration>,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self { status, why: why.into(), retry_after: None }
    }

    pub fn too_many(why: &str, wait: std::time::Duration) -> Self {
        Self { retry_after: Some(wait), ..Self::new(StatusCode::TOO_MANY_REQUESTS, why) }
    }

    pub fn into_response(self) -> Response<Reply> {
        let mut response = Response::new(Reply::Own(Full::from(self.why + "\n")));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.extend(self.retry_after.map(|wait| (http::header::RETRY_AFTER, HeaderValue::from(wait.as_secs() + 1))));
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
