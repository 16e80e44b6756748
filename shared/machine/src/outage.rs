//! How long a machine has been unable to reach a service.

use std::time::{Duration, Instant};

/// After this, the service may have moved to another address.
const LONG: Duration = Duration::from_secs(30);
/// More than a try and the wait before it can take. Failures that are further apart belong to different outages.
const GAP: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Outage {
    /// When it began or was last found long, and its last failure.
    span: Option<(Instant, Instant)>,
}

impl Outage {
    /// Notes a failure. True once for each 30 seconds of them.
    pub fn has_lasted(&mut self, now: Instant) -> bool {
        let began = self.span.filter(|(_, last)| now - *last < GAP).map_or(now, |(began, _)| began);
        let has_lasted = now - began >= LONG;
        self.span = Some((if has_lasted { now } else { began }, now));
        has_lasted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_that_go_on_count_and_then_seldom() {
        let (mut outage, start) = (Outage::default(), Instant::now());
        let seconds = [0, 1, 29, 30, 31, 59, 64, 3600, 3605, 3640];
        let long: Vec<_> =
            seconds.into_iter().filter(|at| outage.has_lasted(start + Duration::from_secs(*at))).collect();
        assert_eq!(long, [30, 64, 3640]);
    }
}
