//! Times as users write them, to bound a search of the past.

use jiff::{Timestamp, ZonedDateTime, civil::DateTime};

use crate::{Duration, names::quoted};

/// Reads a duration ago, `today`, `yesterday`, a date or a time. One with no offset is in the zone of `now`.
pub fn parse(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = text.trim();
    let in_zone = |time: DateTime| Some(time.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    let found = match &*text.to_ascii_lowercase() {
        "today" => in_zone(now.date().into()),
        "yesterday" => now.date().yesterday().ok().and_then(|day| in_zone(day.into())),
        _ => (text.parse::<Timestamp>().ok())
            .or_else(|| in_zone(text.parse().ok()?))
            .or_else(|| now.timestamp().checked_sub(text.parse::<Duration>().ok()?.get()).ok()),
    };
    found.filter(|time| *time >= Timestamp::UNIX_EPOCH).ok_or_else(|| {
        format!("{} is not a time; write it like 2h, 7d, yesterday, 2026-03-31 or 2026-03-31T14:00", quoted(text))
    })
}

pub fn to_wire(time: Timestamp) -> outrigger_proto::time::Timestamp {
    outrigger_proto::time::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_time_with_no_offset_is_local_and_a_duration_is_ago() {
        let now = "2026-03-29T12:00+02:00[Europe/Berlin]".parse().unwrap();
        for (text, expected) in [
            ("90m", "2026-03-29T08:30:00Z"),
            ("2d", "2026-03-27T10:00:00Z"),
            ("Today", "2026-03-28T23:00:00Z"),
            ("yesterday", "2026-03-27T23:00:00Z"),
            ("2026-07-01", "2026-06-30T22:00:00Z"),
            ("2026-07-01 14:00", "2026-07-01T12:00:00Z"),
            ("2026-07-01T14:00:00-01:00", "2026-07-01T15:00:00Z"),
            ("2026-07-01T14:00Z", "2026-07-01T14:00:00Z"),
            ("-2h", ""),
            ("7", ""),
            ("2026-02-30", ""),
            ("0001-01-01", ""),
            ("tuesday", ""),
        ] {
            assert_eq!(super::parse(text, &now).map(|time| time.to_string()).unwrap_or_default(), expected, "{text}");
        }
    }
}
