//! The limit on connections, which those who send nothing cannot use up.
//!
//! A connection is a newcomer until it has shown a certificate or made a request. When there is no room, the oldest
//! newcomer makes way for the next.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio_util::sync::CancellationToken;

const MAX_NEWCOMERS: usize = 4096;
/// No newcomer makes way sooner, or a fleet that reconnects would cut its own handshakes short.
const FAIR_CHANCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct ConnectionLimiter {
    limit: usize,
    open: Gauge,
    lets_settle: bool,
    newcomers: Arc<Mutex<Newcomers>>,
}

#[derive(Default)]
struct Newcomers {
    next: u64,
    by_age: BTreeMap<u64, (Instant, CancellationToken)>,
}

/// One connection's.
pub struct Place {
    limiter: ConnectionLimiter,
    number: u64,
    /// It is to make way.
    pub evicted: CancellationToken,
}

impl ConnectionLimiter {
    pub fn new(limit: usize, open: Gauge) -> Self {
        Self { limit, open, lets_settle: true, newcomers: Arc::default() }
    }

    /// One in which all stay newcomers, so that there is always a place for the next.
    pub fn for_passers_by(limit: usize) -> Self {
        Self { lets_settle: false, ..Self::new(limit, Gauge::default()) }
    }

    /// Gives nothing if the limit is reached, and no connection is a newcomer.
    pub async fn enter(&self) -> Option<Place> {
        loop {
            {
                let mut newcomers = self.newcomers.lock();
                let has_room = (self.open.get() as usize) < self.limit && newcomers.by_age.len() < MAX_NEWCOMERS;
                if has_room || newcomers.evict_oldest()? {
                    let (number, evicted) = (newcomers.next, CancellationToken::new());
                    newcomers.next += 1;
                    newcomers.by_age.insert(number, (Instant::now(), evicted.clone()));
                    self.open.inc();
                    return Some(Place { limiter: self.clone(), number, evicted });
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

impl Newcomers {
    /// Says whether it has had its chance, if there is one.
    fn evict_oldest(&mut self) -> Option<bool> {
        let oldest = self.by_age.first_entry()?;
        let is_due = oldest.get().0.elapsed() >= FAIR_CHANCE;
        if is_due {
            oldest.remove().1.cancel();
        }
        Some(is_due)
    }
}

impl Place {
    /// It is a newcomer no more.
    pub fn settle(&self) {
        if self.limiter.lets_settle {
            self.limiter.newcomers.lock().by_age.remove(&self.number);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.limiter.newcomers.lock().by_age.remove(&self.number);
        self.limiter.open.dec();
    }
}
