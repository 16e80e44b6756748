//! The limit on calls in progress. Whoever is over it waits, and so its stream slows.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use outrigger_runtime::{Counted, Metrics};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Semaphore;

pub struct Turns {
    free: Semaphore,
    waiting: Gauge,
    tickets: AtomicU64,
    /// When each call came that waits or is in progress, by its ticket.
    open: Mutex<BTreeMap<u64, Instant>>,
}

struct Ticket<'a>(&'a Turns, u64);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.open.lock().remove(&self.1);
    }
}

impl Turns {
    pub fn new(metrics: &Metrics, limit: usize) -> Self {
        let waiting = metrics.gauge("ingress_calls_waiting", "Workers' calls that wait for a turn");
        Self { free: Semaphore::new(limit), waiting, tickets: AtomicU64::new(0), open: Mutex::default() }
    }

    /// The call is in progress until the result is dropped.
    pub async fn acquire(&self) -> impl Sized {
        let ticket = Ticket(self, self.tickets.fetch_add(1, Ordering::Relaxed));
        self.open.lock().insert(ticket.1, Instant::now());
        let _waiting = Counted::on(&self.waiting);
        (self.free.acquire().await, ticket)
    }

    /// How long ago a report may have come that is not recorded yet. It can wait out its session's call, and then its own.
    pub fn lag(&self) -> Duration {
        self.open.lock().first_key_value().map_or(Duration::ZERO, |(_, came)| 2 * came.elapsed())
    }
}
