//! One request, as the two halves that its owner holds. When both are dropped early, the other side is told.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame as BodyFrame};
use http_body_util::BodyExt;
use outrigger_proto::v1::{BodyEnd, Frame, Header, Refusal, RequestHead, ResponseHead, frame::Kind};
use parking_lot::Mutex;

use crate::{
    INITIAL_WINDOW, Link, MAX_DATA, Violation, headers,
    inbound::{Inbound, is_end},
    outlets::Outlet,
};

/// A body moves to a bulk tunnel once it has passed this.
const BULK_AFTER: usize = 256 * 1024;
/// What a frame is taken to cost beyond its data, while it waits for its tunnel.
const FRAME_COST: usize = 256;

/// Why a request did not reach its end.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Broken {
    reason: Arc<str>,
    pub seen: Seen,
}

/// Whether an origin has seen a request that broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Perhaps,
    /// No, and its node cannot bring it there.
    Never,
    /// No, but its node may take it in a moment.
    NotYet,
}

impl Broken {
    pub fn new(reason: &str) -> Self {
        let plain = reason.chars().take(500).map(|letter| if letter.is_control() { ' ' } else { letter });
        Self { reason: plain.collect::<String>().into(), seen: Seen::Perhaps }
    }

    pub fn seen(self, seen: Seen) -> Self {
        Self { seen, ..self }
    }
}

#[derive(Default)]
pub(crate) struct Exchange(Mutex<State>);

#[derive(Default)]
struct State {
    inbound: Inbound,
    broken: Option<Broken>,
    /// All the credit that the other side has given, and all that we have used.
    granted: usize,
    sent: usize,
    next_sequence: u64,
    sent_end: bool,
    sent_cancel: bool,
    reader: Option<Waker>,
    /// The sender, waiting for credit; and whoever waits for a break.
    writer: Option<Waker>,
    observer: Option<Waker>,
}

impl State {
    fn wake_all(&mut self) {
        [self.reader.take(), self.writer.take(), self.observer.take()].into_iter().flatten().for_each(Waker::wake);
    }
}

impl Exchange {
    pub fn receive(&self, sequence: u64, kind: Kind) -> Result<(), Violation> {
        let mut state = self.0.lock();
        if let Kind::Credit(bytes) = kind {
            state.granted = state.granted.saturating_add(bytes as usize);
            state.writer.take().into_iter().for_each(Waker::wake);
            return Ok(());
        }
        state.inbound.push(sequence, kind)?;
        match state.inbound.cancelled.clone() {
            Some(broken) => {
                state.broken.get_or_insert(broken);
                state.wake_all();
            }
            None => state.reader.take().into_iter().for_each(Waker::wake),
        }
        Ok(())
    }

    pub fn break_off(&self, broken: &Broken) {
        let mut state = self.0.lock();
        state.broken.get_or_insert_with(|| broken.clone());
        state.wake_all();
    }
}

struct Handle {
    link: Arc<Link>,
    id: u64,
    exchange: Arc<Exchange>,
    /// The tunnel that its head takes.
    home: Arc<Outlet>,
}

pub(crate) fn halves(link: Arc<Link>, id: u64, exchange: Arc<Exchange>, home: Arc<Outlet>) -> (Sender, Receiver) {
    let handle = Arc::new(Handle { link, id, exchange, home });
    (Sender { handle: handle.clone(), is_bulk: false }, Receiver { handle, done: false })
}

impl Handle {
    fn cancel(&self, state: &mut State, why: &Broken) {
        if state.broken.is_none() && !std::mem::replace(&mut state.sent_cancel, true) {
            let kind = match (why.seen, why.to_string()) {
                (seen @ (Seen::Never | Seen::NotYet), reason) if state.next_sequence == 0 => {
                    Kind::Refusal(Refusal { reason, busy: seen == Seen::NotYet })
                }
                (_, reason) => Kind::Cancel(reason),
            };
            let frame = Frame { request: self.id, sequence: state.next_sequence, kind: Some(kind) };
            let _ = self.home.frames.send((frame, None));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.link.forget(self.id);
        let mut state = self.exchange.0.lock();
        self.link.budget.fetch_add(state.inbound.window.growth(), Ordering::Relaxed);
        if !(state.sent_end && state.inbound.ended) {
            self.cancel(&mut state, &Broken::new("the request was given up"));
        }
    }
}

/// The direction that this side writes.
pub struct Sender {
    handle: Arc<Handle>,
    /// Its body has become large, and is counted as such by the link.
    is_bulk: bool,
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.handle.link.bodies.fetch_sub(self.is_bulk.into(), Ordering::Relaxed);
    }
}

impl Sender {
    async fn send(&mut self, kind: Kind, bytes: usize) -> Result<(), Broken> {
        let bulk = self.is_bulk.then(|| self.handle.link.outlets.lock().for_bulk()).flatten();
        let outlet = bulk.as_ref().unwrap_or(&self.handle.home);
        let room = outlet.room.clone().acquire_many_owned((bytes.min(4 * MAX_DATA) + FRAME_COST) as u32).await;
        let mut state = self.handle.exchange.0.lock();
        if let Some(broken) = &state.broken {
            return Err(broken.clone());
        }
        state.sent_end |= is_end(&kind);
        let frame = Frame { request: self.handle.id, sequence: state.next_sequence, kind: Some(kind) };
        state.next_sequence += 1;
        let sent = room.ok().and_then(|room| outlet.frames.send((frame, Some(room))).ok());
        sent.ok_or_else(|| Broken::new("the tunnel closed"))
    }

    pub(crate) async fn request(&mut self, head: RequestHead) -> Result<(), Broken> {
        let bytes = head.target.len() + size(&head.headers);
        self.send(Kind::RequestHead(head), bytes).await
    }

    pub async fn respond(&mut self, head: ResponseHead) -> Result<(), Broken> {
        let bytes = size(&head.headers);
        self.send(Kind::ResponseHead(head), bytes).await
    }

    /// Sends data, as credit allows.
    pub async fn write(&mut self, mut data: Bytes) -> Result<(), Broken> {
        while !data.is_empty() {
            let (bytes, is_bulk) = poll_fn(|context| {
                let mut state = self.handle.exchange.0.lock();
                let bytes = (state.granted.saturating_add(INITIAL_WINDOW) - state.sent).min(data.len()).min(MAX_DATA);
                if let Some(broken) = &state.broken {
                    return Poll::Ready(Err(broken.clone()));
                }
                if bytes == 0 {
                    state.writer = Some(context.waker().clone());
                    return Poll::Pending;
                }
                state.sent += bytes;
                // It has had credit by then, so the other side knows the request on any tunnel.
                Poll::Ready(Ok((bytes, state.sent > BULK_AFTER)))
            })
            .await?;
            if is_bulk && !std::mem::replace(&mut self.is_bulk, true) {
                self.handle.link.bodies.fetch_add(1, Ordering::Relaxed);
            }
            self.send(Kind::Data(data.split_to(bytes)), bytes).await?;
        }
        Ok(())
    }

    pub async fn finish(&mut self, trailers: &HeaderMap) -> Result<(), Broken> {
        let trailers = headers::to_wire(trailers);
        let bytes = size(&trailers);
        self.send(Kind::End(BodyEnd { trailers }), bytes).await
    }

    /// Sends a whole body. If that fails, the request is cancelled, and never looks complete.
    pub async fn pipe<B: Body<Data = Bytes, Error: std::fmt::Display>>(&mut self, body: B) -> Result<(), Broken> {
        let mut body = pin!(body);
        loop {
            let frame =
                match body.frame().await.map(|frame| frame.map_err(|error| format!("the body broke off: {error}"))) {
                    None => return self.finish(&HeaderMap::new()).await,
                    Some(Ok(frame)) => frame,
                    Some(Err(reason)) => return Err(self.cancel(Broken::new(&reason))),
                };
            match frame.into_data() {
                Ok(data) => self.write(data).await?,
                Err(frame) => return self.finish(&frame.into_trailers().unwrap_or_default()).await,
            }
            // The end then leaves in the same write.
            if body.is_end_stream() {
                return self.finish(&HeaderMap::new()).await;
            }
        }
    }

    /// Breaks the request off on both sides. The other learns whether an origin has seen it.
    pub fn cancel(&mut self, broken: Broken) -> Broken {
        self.handle.cancel(&mut self.handle.exchange.0.lock(), &broken);
        self.handle.exchange.break_off(&broken);
        broken
    }

    /// Waits until the request is broken off. It keeps nothing open.
    pub fn broken(&self) -> impl Future<Output = ()> + use<> {
        let exchange = self.handle.exchange.clone();
        poll_fn(move |context| {
            let mut state = exchange.0.lock();
            state.observer = Some(context.waker().clone());
            if state.broken.is_some() { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}

fn size(headers: &[Header]) -> usize {
    headers.iter().map(|header| header.name.len() + header.value.len()).sum()
}

/// The direction that this side reads. After its head, it is a body.
pub struct Receiver {
    handle: Arc<Handle>,
    done: bool,
}

impl Receiver {
    /// Accounts for a head that the link has taken already.
    pub(crate) fn begin(&mut self, end: bool) {
        let mut state = self.handle.exchange.0.lock();
        if state.inbound.push(0, Kind::RequestHead(RequestHead { end, ..RequestHead::default() })).is_ok() {
            state.inbound.pop(&self.handle.link.budget);
        }
        self.done = end;
    }

    /// What arrived whole before a break is still read.
    fn poll_next(&mut self, context: &Context<'_>) -> Poll<Result<Kind, Broken>> {
        let Handle { link, id, exchange, home } = &*self.handle;
        let mut state = exchange.0.lock();
        let Some((kind, credit)) = state.inbound.pop(&link.budget) else {
            state.reader = Some(context.waker().clone());
            return state.broken.clone().map_or(Poll::Pending, |broken| Poll::Ready(Err(broken)));
        };
        if let Some(bytes) = credit {
            home.signal(*id, Some(Kind::Credit(bytes)));
        }
        self.done = is_end(&kind);
        Poll::Ready(Ok(kind))
    }

    pub async fn response(&mut self) -> Result<ResponseHead, Broken> {
        match poll_fn(|context| self.poll_next(context)).await? {
            Kind::ResponseHead(head) => Ok(head),
            _ => Err(Broken::new("the reply has no head")),
        }
    }
}

impl Body for Receiver {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<BodyFrame<Bytes>, Broken>>> {
        if self.done {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.poll_next(context))? {
            Kind::Data(data) => Some(Ok(BodyFrame::data(data))),
            Kind::End(end) if end.trailers.is_empty() => None,
            Kind::End(end) => Some(headers::from_wire(end.trailers).map(BodyFrame::trailers)),
            _ => Some(Err(Broken::new("a head came in place of a body"))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.done
    }
}
