//! How long a machine has been unable to reach one service.

use std::time::{Duration, Instant};

use outrigger_identity::random;

/// After this, the service may have moved to another address. Jitter adds up to as much again.
const LONG: Duration = Duration::from_secs(30);

/// Begin a new one after each good connection.
#[derive(Default)]
pub struct Outage {
    long_at: Option<Instant>,
}

impl Outage {
    /// Notes a failure. True once in 30 to 60 seconds of them.
    pub(crate) fn has_lasted(&mut self, now: Instant) -> bool {
        let has_lasted = self.long_at.take_if(|long_at| now >= *long_at).is_some();
        self.long_at.get_or_insert_with(|| now + LONG + LONG * u32::from(random::<1>()[0]) / 255);
        has_lasted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_that_go_on_count_and_then_seldom() {
        let (mut outage, start) = (Outage::default(), Instant::now());
        let long = [0, 1, 29, 60, 61, 89, 120].map(|at| outage.has_lasted(start + Duration::from_secs(at)));
        assert_eq!(long, [false, false, false, true, false, false, true]);
    }
}
