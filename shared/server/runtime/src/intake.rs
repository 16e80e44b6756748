//! Reads the one message of a call that anyone may make, so that a stranger can make the service hold little.
//!
//! A small message that comes promptly is read first and authenticated by its handler. Any other must show a good
//! token before more of it is read. Each machine has a share of its own, so that it can hold up only itself.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use futures::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full};
use outrigger_identity::Peer;
use outrigger_proto::{BLOB_PART_BYTES, Reason, retry_later};
use parking_lot::Mutex;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};
use tonic::{Status, body::Body};

/// A flag and the message's length.
const PREFIX_BYTES: usize = 5;
const SMALL_BYTES: usize = 64 * 1024;
/// About what a call costs that has sent nothing yet.
const CALL_BYTES: usize = 4 * 1024;
/// For the small calls that show a token, and as much for those that show none.
const ALL_STRANGERS_BYTES: usize = 32 * 1024 * 1024;
const ALL_AUTHENTICATED_BYTES: usize = 128 * 1024 * 1024;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);
const AUTHENTICATED_TIMEOUT: Duration = Duration::from_secs(60);
/// An item of two bytes takes a hundred once it is decoded.
const MAX_ITEMS: usize = 100_000;
/// About the most that an item takes, with the spare room of its list.
const ITEM_BYTES: usize = 256;
const MACHINE_MESSAGE_BYTES: usize = 2 * (BLOB_PART_BYTES + 4096);
/// An agent has 16 parts of blobs under way at most, so these two leave as much again for its other calls.
const MACHINE_BYTES: usize = 32 * 1024 * 1024;
const MACHINE_TURNS: usize = 32;
/// As long as an agent waits, since its link may be slow.
const MACHINE_TIMEOUT: Duration = Duration::from_secs(600);

/// Checks the token among a call's headers.
pub type TokenCheck = Box<dyn Fn(&HeaderMap) -> BoxFuture<'static, Result<(), Status>> + Send + Sync>;

struct LargeMessages {
    check: TokenCheck,
    max_message_bytes: usize,
}

pub struct Intake {
    large: Option<LargeMessages>,
    /// Apart from `bearers`, so that users' load holds up no join and no health check.
    tokenless: Semaphore,
    bearers: Semaphore,
    authenticated: Semaphore,
    machines: Mutex<HashMap<Peer, Arc<Share>>>,
}

/// What the calls of one machine may take.
struct Share {
    bytes: Semaphore,
    turns: Arc<Semaphore>,
}

/// A part of a reply. Its call's turn lasts until the connection has sent it, so replies that nobody reads cannot pile up.
struct Unsent {
    data: Bytes,
    _turn: Arc<(OwnedSemaphorePermit, Arc<Share>)>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// A message as it comes, and its share of a budget.
struct Reading<'a> {
    body: Body,
    bytes: BytesMut,
    held: Option<SemaphorePermit<'a>>,
}

enum Halt {
    TooLarge,
    TooSlow,
    NoRoom,
    Broken(Status),
}

impl<'a> Reading<'a> {
    fn declared(&self) -> Option<usize> {
        self.bytes.get(1..PREFIX_BYTES).map(|mut length| length.get_u32() as usize)
    }

    async fn finish(&mut self, budget: &'a Semaphore, limit: usize, timeout: Duration) -> Result<(), Halt> {
        let (deadline, mut counted) = (Instant::now() + timeout, 0);
        self.held = None;
        loop {
            if self.declared().is_some_and(|length| length > limit) || self.bytes.len() > PREFIX_BYTES + limit {
                return Err(Halt::TooLarge);
            }
            let more = CALL_BYTES + self.bytes.len() - counted;
            let permit = budget.try_acquire_many(more as u32).map_err(|_| Halt::NoRoom)?;
            match &mut self.held {
                Some(held) => held.merge(permit),
                none => *none = Some(permit),
            }
            counted += more;
            match timeout_at(deadline, self.body.frame()).await.map_err(|_| Halt::TooSlow)? {
                Some(frame) => {
                    self.bytes.extend_from_slice(frame.map_err(Halt::Broken)?.data_ref().map_or(&[], |data| data))
                }
                None => {
                    // tonic would decode a second message too, whose items nobody has counted.
                    let end = PREFIX_BYTES + self.declared().unwrap_or_default();
                    self.bytes.truncate(end);
                    return Ok(());
                }
            }
        }
    }

    fn has_too_many_items(&self) -> bool {
        let mut rest = self.bytes.get(PREFIX_BYTES..).unwrap_or_default();
        let mut fields = std::iter::from_fn(|| {
            let (tag, wire_type) = decode_key(&mut rest).ok()?;
            skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()
        });
        fields.nth(MAX_ITEMS).is_some()
    }

    /// The strings and messages at the top and one level below. Any deeper, a file's bytes could pass for a message.
    fn nested_items(&self) -> usize {
        let top = items(self.bytes.get(PREFIX_BYTES..).unwrap_or_default());
        top.map(|item| 1 + items(item).count()).sum()
    }
}

/// The fields of a message that have a length, up to its first fault.
fn items(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let (tag, wire_type) = decode_key(&mut rest).ok()?;
            if wire_type == WireType::LengthDelimited {
                let length = decode_varint(&mut rest).ok()?;
                let (item, after) = rest.split_at_checked(length as usize)?;
                rest = after;
                return Some(item);
            }
            skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()?;
        }
    })
}

fn too_many_items() -> Status {
    Reason::Invalid.status(format!("the call has more than {MAX_ITEMS} items"))
}

impl Halt {
    fn status(self, limit: usize, timeout: Duration) -> Status {
        match self {
            Self::TooLarge if limit > SMALL_BYTES => {
                Reason::Invalid.status(format!("the call is larger than the limit of {} MiB", limit >> 20))
            }
            Self::TooLarge => Reason::Invalid.status("the call is larger than the limit of 64 KiB"),
            Self::TooSlow => retry_later(format!("the call's message did not come within {timeout:?}"), Duration::ZERO),
            Self::NoRoom => retry_later("too many calls are in progress", Duration::from_secs(1)),
            Self::Broken(status) => status,
        }
    }
}

impl Intake {
    /// For a service that takes only small messages.
    pub fn small() -> Self {
        let [tokenless, bearers] = [ALL_STRANGERS_BYTES; 2].map(Semaphore::new);
        let authenticated = Semaphore::new(ALL_AUTHENTICATED_BYTES);
        Self { large: None, tokenless, bearers, authenticated, machines: Mutex::default() }
    }

    /// For a service that takes larger messages from callers whose token passes `check`.
    pub fn up_to(max_message_bytes: usize, check: TokenCheck) -> Self {
        Self { large: Some(LargeMessages { check, max_message_bytes }), ..Self::small() }
    }

    /// Gives the call with its whole message, and what it is to hold until it is answered.
    pub(crate) async fn read(&self, request: Request<Body>) -> Result<(Request<Body>, impl Sized), Status> {
        let (head, body) = request.into_parts();
        let mut reading = Reading { body, bytes: BytesMut::new(), held: None };
        let has_token = head.headers.contains_key(http::header::AUTHORIZATION);
        let budget = if has_token { &self.bearers } else { &self.tokenless };
        if let Err(halt) = reading.finish(budget, SMALL_BYTES, STRANGER_TIMEOUT).await {
            let Some(LargeMessages { check, max_message_bytes: limit }) =
                self.large.as_ref().filter(|_| has_token && !matches!(halt, Halt::Broken(_)))
            else {
                return Err(halt.status(SMALL_BYTES, STRANGER_TIMEOUT));
            };
            check(&head.headers).await?;
            let finished = reading.finish(&self.authenticated, *limit, AUTHENTICATED_TIMEOUT).await;
            finished.map_err(|halt| halt.status(*limit, AUTHENTICATED_TIMEOUT))?;
            if reading.has_too_many_items() {
                return Err(too_many_items());
            }
        }
        Ok((Request::from_parts(head, Body::new(Full::new(reading.bytes.freeze()))), reading.held))
    }

    fn share_of(&self, machine: Peer) -> Arc<Share> {
        let mut machines = self.machines.lock();
        if machines.len() == machines.capacity() {
            machines.retain(|_, share| Arc::strong_count(share) > 1);
        }
        let new = || Share { bytes: Semaphore::new(MACHINE_BYTES), turns: Arc::new(Semaphore::new(MACHINE_TURNS)) };
        machines.entry(machine).or_insert_with(|| Arc::new(new())).clone()
    }

    /// Has a machine's call answered in its turn. It is read before it waits, since its connection would buffer far more.
    pub(crate) async fn in_turn<F: Future<Output = Response<Body>>>(
        &self,
        machine: Peer,
        request: Request<Body>,
        answer: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>, Status> {
        let (share, (head, body)) = (self.share_of(machine), request.into_parts());
        let refusal = |halt: Halt| match halt {
            Halt::NoRoom => retry_later(
                format!("this machine's calls in progress are at their limit of {} MiB", MACHINE_BYTES >> 20),
                Duration::from_secs(1),
            ),
            halt => halt.status(MACHINE_MESSAGE_BYTES, MACHINE_TIMEOUT),
        };
        let mut reading = Reading { body, bytes: BytesMut::new(), held: None };
        reading.finish(&share.bytes, MACHINE_MESSAGE_BYTES, MACHINE_TIMEOUT).await.map_err(refusal)?;
        let count = reading.nested_items();
        if count > MAX_ITEMS {
            return Err(too_many_items());
        }
        let _decoded = share.bytes.try_acquire_many((count * ITEM_BYTES) as u32).map_err(|_| refusal(Halt::NoRoom))?;
        let permit = share.turns.clone().acquire_owned().await.map_err(|_| refusal(Halt::NoRoom))?;
        let turn = Arc::new((permit, share.clone()));
        let response = answer(Request::from_parts(head, Body::new(Full::new(reading.bytes.freeze())))).await;
        let keep_turn =
            move |frame: Frame<Bytes>| frame.map_data(|data| Bytes::from_owner(Unsent { data, _turn: turn.clone() }));
        Ok(response.map(|body| Body::new(body.map_frame(keep_turn))))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// Gives the message as its handler gets it.
    async fn echo(intake: &Intake, machine: &str, sent: &'static [u8]) -> Bytes {
        let request = Request::new(Body::new(Full::new(Bytes::from_static(sent))));
        let answer = |request: Request<Body>| std::future::ready(Response::new(request.into_body()));
        let mut reply = intake.in_turn(Peer::of_operator(machine), request, answer).await.unwrap().into_body();
        reply.frame().await.unwrap().unwrap().into_data().unwrap()
    }

    #[tokio::test]
    async fn a_machine_that_reads_no_replies_holds_up_only_itself() {
        let (intake, mut unsent) = (Intake::small(), Vec::new());
        for _ in 0..MACHINE_TURNS {
            unsent.push(echo(&intake, "deaf", &[0; PREFIX_BYTES]).await);
        }
        assert!(echo(&intake, "deaf", &[0; PREFIX_BYTES]).now_or_never().is_none());
        echo(&intake, "other", &[0; PREFIX_BYTES]).await;
        unsent.pop();
        echo(&intake, "deaf", &[0; PREFIX_BYTES]).await;
    }

    #[tokio::test]
    async fn a_second_message_is_never_decoded() {
        assert_eq!(echo(&Intake::small(), "a", &[0; 2 * PREFIX_BYTES]).await.len(), PREFIX_BYTES);
    }
}
