//! The limit on calls in progress. Whoever is over it waits, and so its stream slows.

use outrigger_runtime::Metrics;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Semaphore;

pub struct Turns {
    free: Semaphore,
    waiting: Gauge,
}

/// Counts for as long as it lives, so that a wait that is given up is not left on the gauge.
struct Waiting<'a>(&'a Gauge);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Turns {
    pub fn new(metrics: &Metrics, limit: usize) -> Self {
        let waiting =
            metrics.register("ingress_calls_waiting", "Workers' calls that wait for a turn", Gauge::default());
        Self { free: Semaphore::new(limit), waiting }
    }

    /// The call is in progress until the result is dropped.
    pub async fn acquire(&self) -> impl Sized {
        self.waiting.inc();
        let _waiting = Waiting(&self.waiting);
        self.free.acquire().await
    }
}
