//! How much credit one direction of a request gets.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use crate::{INITIAL_WINDOW, Violation};

/// Enough for a short path. More would only make longer bursts, and small requests wait for those.
const NEAR_WINDOW: usize = 1024 * 1024;
const MAX_WINDOW: usize = 16 * 1024 * 1024;

pub struct Window {
    size: usize,
    /// What the other side may still send.
    allowance: usize,
    /// Read, but not yet given back as credit.
    consumed: usize,
    last_credit: Option<Instant>,
    /// When a credit left, and how much may still arrive that does not depend on it.
    timed: Option<(Instant, usize)>,
    /// The least that a credit has taken to come back as data.
    round_trip: Option<Duration>,
}

impl Default for Window {
    fn default() -> Self {
        let size = INITIAL_WINDOW;
        Self { size, allowance: size, consumed: 0, last_credit: None, timed: None, round_trip: None }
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
        if self.consumed < self.size / 2 {
            return None;
        }
        let mut credit = std::mem::take(&mut self.consumed);
        let keeps_up = self.size - self.allowance - credit <= self.size / 2;
        // If half a window passes in less than a round trip, the other side runs dry before this credit reaches it.
        let runs_dry = self.last_credit.replace(now).zip(self.round_trip).is_some_and(|(last, trip)| now - last < trip);
        if keeps_up
            && self.size < if runs_dry { MAX_WINDOW } else { NEAR_WINDOW }
            && budget.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(self.size)).is_ok()
        {
            credit += self.size;
            self.size *= 2;
        }
        self.timed.get_or_insert((now, self.allowance));
        self.allowance += credit;
        Some(credit as u32)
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
    const FRAME: usize = 16 * 1024;

    /// The window after 64 MiB over a path with this many bytes a second, to a reader that keeps up.
    fn after_a_download(rate: u32, round_trip: Duration, budget: usize) -> usize {
        let (mut window, left, mut now) = (Window::default(), AtomicUsize::new(budget), Instant::now());
        // For each frame that there is credit for, the earliest that it can arrive.
        let mut frames = VecDeque::from([now; INITIAL_WINDOW / FRAME]);
        for _ in 0..64 * MIB / FRAME {
            now = frames.pop_front().unwrap().max(now + Duration::from_secs(FRAME as u64) / rate);
            window.arrive(FRAME, now).unwrap();
            let credit = window.consume(FRAME, &left, now).unwrap_or_default();
            frames.extend(std::iter::repeat_n(now + round_trip, credit as usize / FRAME));
        }
        assert_eq!(window.growth() + left.into_inner(), budget);
        window.size
    }

    #[test]
    fn a_window_grows_as_far_as_its_path_needs_and_its_budget_allows() {
        let (near, far) = (Duration::from_micros(200), Duration::from_millis(50));
        assert_eq!(after_a_download(500_000_000, near, 32 * MIB), MIB);
        assert_eq!(after_a_download(500_000_000, far, 32 * MIB), 16 * MIB);
        assert_eq!(after_a_download(25_000_000, far, 32 * MIB), 4 * MIB);
        assert_eq!(after_a_download(500_000_000, far, 3 * MIB), 2 * MIB);
    }
}
