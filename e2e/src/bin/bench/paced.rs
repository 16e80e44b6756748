//! Arrivals at a fixed rate.

use std::time::{Duration, Instant};

/// Gives the times at which work arrives, whether or not the work before it is done.
pub struct Arrivals {
    next: Instant,
    gap: Duration,
}

impl Arrivals {
    pub fn a_second(rate: u32) -> Self {
        Self { next: Instant::now(), gap: Duration::from_secs(1) / rate }
    }

    fn advance(&mut self) -> (Instant, Option<Duration>) {
        self.next += self.gap;
        (self.next, self.next.checked_duration_since(Instant::now()))
    }

    /// Work that was held up counts from when it was due, so a stall shows in all that it delayed. A timer that
    /// oversleeps does not count.
    pub async fn next(&mut self) -> Instant {
        let (due, Some(wait)) = self.advance() else { return self.next };
        tokio::time::sleep(wait).await;
        due.max(Instant::now())
    }

    /// The same, for a thread.
    pub fn next_blocking(&mut self) -> Instant {
        let (due, Some(wait)) = self.advance() else { return self.next };
        std::thread::sleep(wait);
        due.max(Instant::now())
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
