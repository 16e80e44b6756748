//! Paces the reads whose cost grows with the fleet. Hints ask for them without end while a large fleet is busy, and they
//! would take the database's time from the work itself.

use std::time::Duration;

use tokio::time::Instant;

/// How long to rest after such a read, so that it takes a tenth of the time.
///
/// The rest is also bounded by the rows that were read: a small read needs none, and one that only waited out an outage
/// must not prolong it.
pub fn rest(took: Duration, rows: usize) -> Duration {
    (9 * took).min(Duration::from_millis(rows as u64 / 100 * 50))
}

/// A read that is due at an interval and when it is asked for, but never before it has rested.
pub struct Sweep {
    interval: Duration,
    pub due: Instant,
    rested: Instant,
}

impl Sweep {
    pub fn every(interval: Duration) -> Self {
        Self { interval, due: Instant::now(), rested: Instant::now() }
    }

    pub fn ask(&mut self) {
        self.due = self.rested;
    }

    pub fn done(&mut self, began: Instant, ended: Instant, rows: usize) {
        self.rested = ended + rest(ended - began, rows);
        self.due = self.rested.max(began + self.interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_read_rests_and_an_outage_does_not_lengthen_that() {
        // The read's time and rows; then the time until the next, unasked and asked for.
        for (took, rows, unasked, asked) in
            [(100, 99, 900, 0), (20, 10_000, 980, 180), (400, 10_000, 3600, 3600), (60_000, 200, 100, 100)]
        {
            let (mut sweep, began) = (Sweep::every(Duration::from_secs(1)), Instant::now());
            let ended = began + Duration::from_millis(took);
            sweep.done(began, ended, rows);
            assert_eq!((sweep.due - ended).as_millis(), unasked);
            sweep.ask();
            assert_eq!((sweep.due - ended).as_millis(), asked);
        }
    }
}
