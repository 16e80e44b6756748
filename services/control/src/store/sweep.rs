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

/// Shorter reads are no strain, and longer rests would be felt.
const STRAIN: std::ops::Range<Duration> = Duration::from_millis(100)..Duration::from_millis(1500);

/// Paces a read that gives few rows, but passes every dead one. While another transaction holds an old snapshot, those
/// grow without end. One slow read counts for nothing, since it may have waited out an outage.
#[derive(Default)]
pub struct Strain {
    last: Duration,
}

impl Strain {
    pub fn rest(&mut self, took: Duration) -> Duration {
        let took = took.min(std::mem::replace(&mut self.last, took));
        if took < STRAIN.start { Duration::ZERO } else { 9 * took.min(STRAIN.end) }
    }
}

/// A read that is due at an interval and when it is asked for, but never before it has rested.
pub struct Sweep {
    interval: Duration,
    pub due: Instant,
    /// The last time.
    pub took: Duration,
    rested: Instant,
    strain: Strain,
}

impl Sweep {
    pub fn every(interval: Duration) -> Self {
        Self { interval, due: Instant::now(), took: Duration::ZERO, rested: Instant::now(), strain: Strain::default() }
    }

    pub fn ask(&mut self) {
        self.due = self.rested;
    }

    pub fn done(&mut self, began: Instant, ended: Instant, rows: usize) {
        self.took = ended - began;
        self.rested = ended + rest(self.took, rows).max(self.strain.rest(self.took));
        self.due = self.rested.max(began + self.interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_stays_slow_rests_however_few_rows_it_gives() {
        let mut strain = Strain::default();
        let rests =
            [5, 60_000, 5, 400, 500, 60_000, 60_000].map(|took| strain.rest(Duration::from_millis(took)).as_millis());
        assert_eq!(rests, [0, 0, 0, 0, 3600, 4500, 13_500]);
    }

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
