//! Waits between tries at a connection.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// A connection that lasted this long was a good one, and the next wait is short again.
const STABLE: Duration = Duration::from_secs(5);

/// Waits that double, with jitter, so that machines which lost a service together do not return together.
#[derive(Debug)]
pub struct Backoff {
    schedule: ExponentialBuilder,
    waits: ExponentialBackoff,
    tried: Instant,
}

impl Backoff {
    /// Waits grow from about 50 ms, and never pass `longest`.
    pub fn up_to(longest: Duration) -> Self {
        // Jitter adds up to as much again.
        let schedule = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50).min(longest / 2))
            .with_max_delay(longest / 2);
        let schedule = schedule.with_jitter().without_max_times();
        Self { schedule, waits: schedule.build(), tried: Instant::now() }
    }

    /// Waits before the next try. A try that took long, as a good connection does, starts the waits over.
    pub async fn wait(&mut self) {
        if self.tried.elapsed() > STABLE {
            self.waits = self.schedule.build();
        }
        tokio::time::sleep(self.waits.next().unwrap_or(STABLE)).await;
        self.tried = Instant::now();
    }
}
