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
    connected: Option<Instant>,
}

impl Backoff {
    /// Waits grow from about 50 ms, and never pass `longest`.
    pub fn up_to(longest: Duration) -> Self {
        // Jitter adds up to as much again.
        let schedule = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50).min(longest / 2))
            .with_max_delay(longest / 2);
        let schedule = schedule.with_jitter().without_max_times();
        Self { schedule, waits: schedule.build(), connected: None }
    }

    /// This try has got through. Only that can start the waits over: one that timed out has lasted long too.
    pub fn connected(&mut self) {
        self.connected.get_or_insert_with(Instant::now);
    }

    pub fn next_wait(&mut self) -> Duration {
        if self.connected.take().is_some_and(|since| since.elapsed() > STABLE) {
            self.waits = self.schedule.build();
        }
        self.waits.next().unwrap_or(STABLE)
    }

    /// Waits before the next try.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_wait()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connection_that_lasted_starts_the_waits_over() {
        let mut backoff = Backoff::up_to(Duration::from_secs(4));
        (0..10).for_each(|_| _ = backoff.next_wait());
        for (lasted, is_short) in [(None, false), (Some(1), false), (Some(6), true)] {
            backoff.connected = lasted.map(|seconds| Instant::now() - Duration::from_secs(seconds));
            assert_eq!(backoff.next_wait() < Duration::from_secs(1), is_short, "{lasted:?}");
        }
    }
}
