//! What the gateway answers with: an origin's body, or a refusal of its own.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use outrigger_runtime::{CallPermit, Tasks};
use outrigger_tunnel::{Broken, Receiver};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::{meter::Meter, upload::Upload};
use crate::{
    queue::Slot,
    records::{Account, Records},
};

/// How long an origin whose model has finished has to report its usage, once the caller has left.
const USAGE_PATIENCE: Duration = Duration::from_secs(5);

pub enum Reply {
    Tunnelled(Leaving),
    Own(Full<Bytes>),
}

/// Clients leave as soon as they see `finish_reason`, and the usage comes after that. So this reads on for a moment.
pub struct Leaving {
    /// Absent only while this is dropped.
    reply: Option<Box<Tunnelled>>,
    /// Only for one that is metered.
    tasks: Option<Tasks>,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        let awaits_usage = |reply: &Tunnelled| reply.tally.meter.as_ref().is_some_and(Meter::awaits_usage);
        let Some((mut reply, tasks)) = self.reply.take().filter(|reply| awaits_usage(reply)).zip(self.tasks.take())
        else {
            return;
        };
        tasks.spawn(async move {
            let read = std::future::poll_fn(|context| {
                while awaits_usage(&reply) {
                    match reply.poll_frame(context) {
                        Poll::Ready(Some(Ok(_))) => {}
                        Poll::Pending if awaits_usage(&reply) => return Poll::Pending,
                        _ => break,
                    }
                }
                Poll::Ready(())
            });
            let _ = tokio::time::timeout(USAGE_PATIENCE, read).await;
        });
    }
}

/// When the caller leaves, dropping this ends the request at the origin, and then settles its slot.
pub struct Tunnelled {
    /// What has been read of the body already.
    pub start: Bytes,
    pub body: Receiver,
    /// Ends when the caller's token does.
    pub revoked: Option<BoxFuture<'static, ()>>,
    pub _upload: Option<AbortOnDropHandle<Option<Upload>>>,
    pub _slot: Slot,
    pub tally: Tally,
    /// They wait here while what the meter held back goes first.
    pub trailers: Option<HeaderMap>,
    pub _permit: CallPermit,
}

/// Counts a request when it is dropped, if an origin may have seen it.
pub struct Tally {
    pub records: Arc<Records>,
    pub account: Account,
    pub is_seen: bool,
    pub meter: Option<Meter>,
    pub began: Instant,
    /// Until the head of its reply, if that has come.
    pub latency: Option<Duration>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        if self.is_seen {
            let tokens = self.meter.as_ref().map(Meter::tokens).unwrap_or_default();
            let latency = self.latency.unwrap_or_else(|| self.began.elapsed());
            self.records.used(std::mem::take(&mut self.account), tokens, latency);
        }
    }
}

impl Tunnelled {
    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        if self.revoked.as_mut().is_some_and(|revoked| revoked.poll_unpin(context).is_ready()) {
            self.revoked = Some(std::future::ready(()).boxed());
            return Poll::Ready(Some(Err(Broken::new("the token was revoked"))));
        }
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        let Some(meter) = &mut self.tally.meter else { return Pin::new(&mut self.body).poll_frame(context) };
        while let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(context)) {
            match frame?.into_data().map(|data| meter.pass(data)) {
                Ok(data) if data.is_empty() => {}
                Ok(data) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Err(last) => self.trailers = last.into_trailers().ok(),
            }
        }
        let rest = Some(meter.rest()).filter(|rest| !rest.is_empty());
        Poll::Ready(rest.map(Frame::data).or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }
}

impl Reply {
    pub fn tunnelled(reply: Tunnelled, tasks: &Tasks) -> Self {
        let tasks = reply.tally.meter.as_ref().map(|_| tasks.clone());
        Self::Tunnelled(Leaving { reply: Some(Box::new(reply)), tasks })
    }

    pub fn own(body: impl Into<Bytes>) -> Self {
        Self::Own(Full::new(body.into()))
    }

    pub fn json(value: &serde_json::Value) -> Response<Self> {
        let mut response = Response::new(Self::own(format!("{value}\n")));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        match self.get_mut() {
            Self::Tunnelled(Leaving { reply, .. }) => {
                reply.as_mut().map_or(Poll::Ready(None), |reply| reply.poll_frame(context))
            }
            Self::Own(body) => Pin::new(body).poll_frame(context).map_err(|never| match never {}),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Tunnelled(Leaving { reply, .. }) => reply
                .as_ref()
                .is_none_or(|reply| reply.body.is_end_stream() && reply.start.is_empty() && reply.trailers.is_none()),
            Self::Own(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Tunnelled(_) => SizeHint::default(),
            Self::Own(body) => body.size_hint(),
        }
    }
}

pub struct Refusal {
    status: StatusCode,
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

    pub fn into_response(self, is_openai: bool) -> Response<Reply> {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let mut response = if is_openai {
            Reply::json(&json!({"error": {"message": self.why, "type": kind, "param": null, "code": self.code}}))
        } else {
            Response::new(Reply::own(self.why + "\n"))
        };
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/plain; charset=utf-8"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.extend(self.retry_after.map(|wait| (RETRY_AFTER, HeaderValue::from(wait.as_secs() + 1))));
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
