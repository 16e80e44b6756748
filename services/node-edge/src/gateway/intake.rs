//! Reading a request to a model whole, within the memory that its token and the replica have for that.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::refusal::Refusal;

const MAX_BODY: usize = 32 * 1024 * 1024;
/// What a replica holds of all bodies together, and of one token's.
const ALL_BODIES: usize = 512 * 1024 * 1024;
const ONE_TOKENS: usize = ALL_BODIES / 4;
const IDLE: Duration = Duration::from_secs(30);

/// For the bodies that are read before they are sent on, in bytes.
pub struct Memory {
    all: Arc<Semaphore>,
    by_token: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// A body's part of both budgets.
pub type Held = [OwnedSemaphorePermit; 2];

impl Default for Memory {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(ALL_BODIES)), by_token: Mutex::default() }
    }
}

impl Memory {
    fn share(&self, token: &str) -> Arc<Semaphore> {
        let mut shares = self.by_token.lock();
        shares.get(token).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(ONE_TOKENS));
            shares.retain(|_, share| share.strong_count() > 0);
            shares.insert(token.to_owned(), Arc::downgrade(&share));
            share
        })
    }
}

/// Memory is taken as bytes arrive, so that a caller cannot hold any with a mere `Content-Length`.
pub async fn read(mut body: Incoming, memory: &Memory, token: &str) -> Result<(Bytes, Held), Refusal> {
    let budgets = [memory.share(token), memory.all.clone()];
    let take = |bytes: usize| match budgets.clone().map(|budget| budget.try_acquire_many_owned(bytes as u32)) {
        [Ok(own), Ok(all)] => Ok([own, all]),
        _ => Err(Refusal::too_many("the gateway holds too many large requests", Duration::ZERO)),
    };
    let (mut whole, mut taken, began) = (BytesMut::new(), take(0)?, std::time::Instant::now());
    loop {
        if whole.len() as u64 + body.size_hint().lower().min(u32::MAX.into()) > MAX_BODY as u64 {
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than the limit of 32 MiB"));
        }
        if began.elapsed() > 10 * IDLE {
            return Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body did not come within 5 minutes"));
        }
        let frame = tokio::time::timeout(IDLE, body.frame()).await;
        let Some(frame) =
            frame.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "no more of the body came for 30s"))?
        else {
            return Ok((whole.freeze(), taken));
        };
        let frame =
            frame.map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        taken.iter_mut().zip(take(data.len())?).for_each(|(held, more)| held.merge(more));
        whole.extend_from_slice(&data);
    }
}
