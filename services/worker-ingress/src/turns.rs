//! The limit on calls in progress. Whoever is over it waits, and so its stream slows.

use outrigger_runtime::{Counted, Metrics};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Semaphore;

pub struct Turns {
    free: Semaphore,
    waiting: Gauge,
}

impl Turns {
    pub fn new(metrics: &Metrics, limit: usize) -> Self {
        let waiting = metrics.gauge("ingress_calls_waiting", "Workers' calls that wait for a turn");
        Self { free: Semaphore::new(limit), waiting }
    }

    /// The call is in progress until the result is dropped.
    pub async fn acquire(&self) -> impl Sized {
        let _waiting = Counted::on(&self.waiting);
        self.free.acquire().await
    }
}
