//! Conversions between the standard library's times and protobuf's.

use std::time::{Duration, SystemTime};

pub use prost_types::Timestamp;

/// The time that a field holds. An absent or impossible one reads as `None`.
pub fn from_wire(time: Option<Timestamp>) -> Option<SystemTime> {
    time?.try_into().ok()
}

/// A duration as the whole milliseconds that the protocols carry.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
