//! Reads the one message of a call that anyone may make, so that a stranger can make the service hold little.
//!
//! A small message that comes promptly is read first and authenticated by its handler. Any other must show a good
//! token before more of it is read.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures::future::BoxFuture;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use outrigger_proto::{Reason, retry_later};
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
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
                None => return Ok(()),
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
        Self { large: None, tokenless, bearers, authenticated: Semaphore::new(ALL_AUTHENTICATED_BYTES) }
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
                return Err(Reason::Invalid.status(format!("the call has more than {MAX_ITEMS} items")));
            }
        }
        Ok((Request::from_parts(head, Body::new(Full::new(reading.bytes.freeze()))), reading.held))
    }
}
