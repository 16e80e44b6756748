//! What the gateway answers with: an origin's body, or a refusal of its own.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use outrigger_runtime::{CallPermit, StreamPermit, Tasks};
use outrigger_tunnel::{Broken, Receiver};
use tokio_util::task::AbortOnDropHandle;

use super::{meter::Meter, stall::Watched, tally::Tally, upload::Upload};
use crate::queue::Slot;

/// How long an origin whose model has finished has to report its usage, once the caller has left.
const USAGE_PATIENCE: Duration = Duration::from_secs(5);

pub enum Reply {
    Tunnelled(Leaving),
    Watched(Watched),
    Streamed(BoxStream<'static, Result<Bytes, Broken>>),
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
    /// Absent for a failure that was kept while other nodes were tried.
    pub _slot: Option<Slot>,
    pub tally: Tally,
    /// They wait here while what the meter held back goes first.
    pub trailers: Option<HeaderMap>,
    pub _permit: CallPermit,
    pub _share: Option<StreamPermit>,
}

impl Tunnelled {
    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        if self.revoked.as_mut().is_some_and(|revoked| revoked.poll_unpin(context).is_ready()) {
            self.revoked = Some(std::future::ready(()).boxed());
            return Poll::Ready(Some(Err(Broken::new("the token was revoked"))));
        }
        if self.tally.meter.is_none() && self.start.is_empty() {
            let polled = Pin::new(&mut self.body).poll_frame(context);
            self.tally.has_failed |= matches!(polled, Poll::Ready(Some(Err(_))));
            return polled;
        }
        loop {
            let frame = match std::mem::take(&mut self.start) {
                start if start.is_empty() => ready!(Pin::new(&mut self.body).poll_frame(context)),
                start => Some(Ok(Frame::data(start))),
            };
            let Some(frame) = frame else { break };
            match frame.inspect_err(|_| self.tally.has_failed = true)?.into_data().map(|data| self.tally.pass(data)) {
                Ok(data) if data.is_empty() => {}
                Ok(data) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Err(last) => self.trailers = last.into_trailers().ok(),
            }
        }
        let rest = self.tally.meter.as_mut().map(Meter::rest).filter(|rest| !rest.is_empty());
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
            Self::Watched(reply) => reply.poll_frame(context),
            Self::Streamed(body) => body.poll_next_unpin(context).map_ok(Frame::data),
            Self::Own(body) => Pin::new(body).poll_frame(context).map_err(|never| match never {}),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Tunnelled(Leaving { reply, .. }) => reply
                .as_ref()
                .is_none_or(|reply| reply.body.is_end_stream() && reply.start.is_empty() && reply.trailers.is_none()),
            Self::Watched(reply) => reply.is_end_stream(),
            Self::Streamed(_) => false,
            Self::Own(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Tunnelled(_) | Self::Watched(_) | Self::Streamed(_) => SizeHint::default(),
            Self::Own(body) => body.size_hint(),
        }
    }
}
