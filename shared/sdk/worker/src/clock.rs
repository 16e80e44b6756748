//! The clock that leases are counted on.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The time since boot. Unlike tokio's timers it counts a suspend, and unlike the wall clock it never jumps.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME").into()
}
