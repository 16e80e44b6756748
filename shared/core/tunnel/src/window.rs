//! How much credit one direction of a request gets.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use crate::{INITIAL_WINDOW, Violation};

/// Enough for a short path. More would only make longer bursts, and small requests wait for those.
const NEAR_WINDOW: usize = 1024 * 1024;
const MAX_WINDOW: usize = 16 * 1024 * 1024;

/// No window passes `NEAR_WINDOW` on the last of a budget, so that a few long downloads do not starve all other bodies.
const RESERVE: usize = 8 * 1024 * 1024;

pub struct Window {
    size: usize,
    /// What the other side may still send.
    allowance: usize,
    /// Read, but not yet given back as credit.
    consumed: usize,
    /// When the reader began on this window's worth, and how much of it is left.
    lap: Option<(Instant, usize)>,
    /// When a credit left, and how much may still arrive that does not depend on it.
    timed: Option<(Instant, usize)>,
    /// The least that a credit has taken to come back as data.
    round_trip: Option<Duration>,
}

impl Default for Window {
    fn default() -> Self {
        let size = INITIAL_WINDOW;
        Self { size, allowance: size, consumed: 0, lap: None, timed: None, round_trip: None }
    }
}

impl Window {
    pub fn arrive(&mut self, bytes: usize, now: Instant) -> Result<(), Violation> {
        self.allowance = self.allowance.checked_sub(bytes).ok_or(Violation("more than its credit"))?;
        if let Some((sent, before)) = self.timed {
            self.timed = before.checked_sub(bytes).map(|before| (sent, before));
            if self.timed.is_none() {
                self.round_trip = Some(self.round_trip.unwrap_or(Duration::MAX).min(now - sent));
            }
        }
        Ok(())
    }

    /// Any credit to send now that these are read. Growth comes out of a `budget` that a session's requests share.
    pub fn consume(&mut self, bytes: usize, budget: &AtomicUsize, now: Instant) -> Option<u32> {
        self.consumed += bytes;
        // What is held back here is missing from the path, and a sender that has run dry sends nothing to release it.
        if self.consumed < self.size / 4 {
            return None;
        }
        let mut credit = std::mem::take(&mut self.consumed);
        let is_too_small = self.is_too_small(credit, now);
        let reserve = if self.size < NEAR_WINDOW { 0 } else { RESERVE };
        let take = |left: usize| left.checked_sub(self.size).filter(|left| *left >= reserve);
        if is_too_small && budget.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok() {
            credit += self.size;
            self.size *= 2;
            self.lap = None;
        }
        self.timed.get_or_insert((now, self.allowance));
        self.allowance += credit;
        Some(credit as u32)
    }

    /// The round trip holds a body back if a whole window passes in two of them. A part of a window would tell nothing,
    /// since data comes in bursts.
    fn is_too_small(&mut self, credit: usize, now: Instant) -> bool {
        let (began, left) = self.lap.unwrap_or((now, self.size + credit));
        self.lap = Some(if left > credit { (began, left - credit) } else { (now, self.size) });
        let is_held_back = left <= credit && self.round_trip.is_some_and(|trip| now - began < 2 * trip);
        self.size < if is_held_back { MAX_WINDOW } else { NEAR_WINDOW }
    }

    /// What it has taken from the budget.
    pub fn growth(&self) -> usize {
        self.size - INITIAL_WINDOW
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MIB: usize = 1024 * 1024;
    const BODY: usize = 512 * MIB;

    /// The last window and the bytes a second of a download in frames of one size, to a reader that keeps up.
    fn download(frame: usize, rate: u32, round_trip: Duration, budget: usize) -> (usize, f64) {
        let (mut window, left, began) = (Window::default(), AtomicUsize::new(budget), Instant::now());
        // Each credit that is not used up, with the earliest that its data can arrive.
        let (mut credits, mut now, mut read) = (VecDeque::from([(began, INITIAL_WINDOW)]), began, 0);
        while read < BODY {
            let (earliest, credit) = credits.front_mut().unwrap();
            let bytes = frame.min(*credit);
            now = now.max(*earliest) + Duration::from_secs(bytes as u64) / rate;
            (*credit, read) = (*credit - bytes, read + bytes);
            credits.pop_front_if(|(_, credit)| *credit == 0);
            window.arrive(bytes, now).unwrap();
            credits.extend(window.consume(bytes, &left, now).map(|credit| (now + round_trip, credit as usize)));
        }
        assert_eq!(window.growth() + left.into_inner(), budget);
        (window.size, read as f64 / (now - began).as_secs_f64())
    }

    #[test]
    fn a_window_grows_as_far_as_its_path_needs_and_its_budget_allows() {
        let (near, far) = (Duration::from_micros(200), Duration::from_millis(50));
        // Frames that do not divide a window leave a rest that earns no credit.
        for frame in [16 * 1024, 20_011, 65_521] {
            for (rate, round_trip, budget, size, least) in [
                (500_000_000, near, 32 * MIB, MIB, 490e6),
                (500_000_000, far, 32 * MIB, 16 * MIB, 180e6),
                (25_000_000, far, 32 * MIB, 4 * MIB, 24e6),
                (500_000_000, far, 11 * MIB, 2 * MIB, 28e6),
                (500_000_000, far, 3 * MIB, MIB, 14e6),
            ] {
                let found = download(frame, rate, round_trip, budget);
                assert!(found.0 == size && found.1 >= least, "{frame} {rate} {round_trip:?} {budget}: {found:?}");
            }
        }
    }
}
