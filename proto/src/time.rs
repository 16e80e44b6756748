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

/// Output that is written within this of a chunk's first byte may join that chunk, and so shares its time.
const CHUNK_SPAN_MS: u64 = 100;

/// For the `written_ms` of output that is written now.
pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

pub fn is_same_chunk(began_ms: i64, written_ms: i64) -> bool {
    began_ms.abs_diff(written_ms) < CHUNK_SPAN_MS
}
