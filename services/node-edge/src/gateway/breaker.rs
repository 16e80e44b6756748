//! Takes a seat that keeps failing out of rotation, and lets one request try it again later. Each replica judges by itself.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::slots::SeatId;

/// In a row.
const FAILURES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const FORGET_AFTER: Duration = Duration::from_secs(600);

struct Record {
    failures: u32,
    /// Of the last failure that counted, or of the last try since.
    at: Instant,
    pause: Duration,
}

impl Record {
    fn is_out(&self, now: Instant) -> bool {
        now < self.at + self.pause
    }
}

/// By model, which is empty for requests that name none. One server may fail only some of its models.
#[derive(Default)]
pub struct Breaker(Mutex<HashMap<String, HashMap<SeatId, Record>>>);

impl Breaker {
    pub fn out(&self, providers: &[String], model: &str, now: Instant) -> HashSet<SeatId> {
        let all = self.0.lock();
        let out = all.get(model).into_iter().flatten().filter(|(_, record)| record.is_out(now));
        out.map(|(seat, _)| seat)
            .filter(|seat| providers.iter().any(|name| **name == *seat.provider))
            .cloned()
            .collect()
    }

    pub fn count_out(&self, now: Instant) -> usize {
        self.0.lock().values().flat_map(HashMap::values).filter(|record| record.is_out(now)).count()
    }

    /// If this is the request that tries the seat again, others keep away until it has ended.
    pub fn begin(&self, seat: &SeatId, model: &str, now: Instant) {
        let mut all = self.0.lock();
        if let Some(record) = all.get_mut(model).and_then(|seats| seats.get_mut(seat))
            && record.failures >= FAILURES
            && !record.is_out(now)
        {
            (record.at, record.pause) = (now, LONGEST_PAUSE.min(2 * record.pause));
        }
    }

    /// Says whether it was out.
    pub fn succeeded(&self, seat: &SeatId, model: &str) -> bool {
        let record = self.0.lock().get_mut(model).and_then(|seats| seats.remove(seat));
        record.is_some_and(|record| record.failures >= FAILURES)
    }

    /// Says whether this takes it out.
    pub fn failed(&self, seat: &SeatId, model: &str, now: Instant) -> bool {
        let mut all = self.0.lock();
        all.values_mut().for_each(|seats| seats.retain(|_, record| now < record.at + FORGET_AFTER));
        all.retain(|_, seats| !seats.is_empty());
        let fresh = Record { failures: 0, at: now, pause: Duration::ZERO };
        let record = all.entry(model.to_owned()).or_default().entry(seat.clone()).or_insert(fresh);
        record.failures = record.failures.saturating_add(1);
        if record.failures <= FAILURES {
            (record.at, record.pause) = (now, if record.failures == FAILURES { FIRST_PAUSE } else { Duration::ZERO });
        }
        record.failures == FAILURES
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(26), ..ProptestConfig::default() })]

        #[test]
        fn a_seat_is_out_only_after_three_failures_in_a_row_and_is_tried_within_30_seconds(
            requests in prop::collection::vec((0..12_u64, prop::bool::weighted(0.85)), 0..100),
        ) {
            let (breaker, seat) = (Breaker::default(), SeatId { machine: uuid::Uuid::nil(), provider: "p".into() });
            let (mut now, mut tried, mut in_a_row) = (Instant::now(), Instant::now(), 0);
            for (seconds, fails) in requests {
                now += Duration::from_secs(seconds);
                prop_assert!(breaker.out(&["p".into()], "other", now).is_empty());
                if breaker.out(&["p".into()], "m", now).contains(&seat) {
                    prop_assert!(in_a_row >= 3 && now < tried + LONGEST_PAUSE);
                    continue;
                }
                prop_assert!(in_a_row < 3 || now >= tried + FIRST_PAUSE);
                breaker.begin(&seat, "m", now);
                (tried, in_a_row) = (now, if fails { in_a_row + 1 } else { 0 });
                if fails { breaker.failed(&seat, "m", now) } else { breaker.succeeded(&seat, "m") };
            }
        }
    }
}
