//! Ages, as kubectl writes them.

use jiff::Timestamp;
use serde_json::Value;

pub const UNKNOWN: &str = "<unknown>";
pub const INVALID: &str = "<invalid>";

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;

/// Each unit's seconds and letter, and the spans below which it is written with the next smaller unit, and alone.
const UNITS: [(i64, char, i64, i64); 5] = [
    (1, 's', 0, 2 * MINUTE),
    (MINUTE, 'm', 10 * MINUTE, 3 * HOUR),
    (HOUR, 'h', 8 * HOUR, 2 * DAY),
    (DAY, 'd', 8 * DAY, 2 * YEAR),
    (YEAR, 'y', 8 * YEAR, i64::MAX),
];

pub fn parse(time: &Value) -> Option<Timestamp> {
    time.as_str()?.parse().ok()
}

pub fn age(time: Option<Timestamp>, now: Timestamp) -> String {
    time.map_or_else(|| UNKNOWN.into(), |time| span(now.duration_since(time).as_secs()))
}

fn span(seconds: i64) -> String {
    // Two clocks may differ by a second.
    if seconds < -1 {
        return INVALID.into();
    }
    let seconds = seconds.max(0);
    let at = UNITS.iter().position(|unit| seconds < unit.3).unwrap_or(UNITS.len() - 1);
    let (size, letter, precise_below, _) = UNITS[at];
    let (small_size, small_letter, ..) = UNITS[at.saturating_sub(1)];
    match seconds % size / small_size {
        rest @ 1.. if seconds < precise_below => format!("{}{letter}{rest}{small_letter}", seconds / size),
        _ => format!("{}{letter}", seconds / size),
    }
}
