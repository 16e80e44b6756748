//! Cron rules, as crontab(5) reads them, in a time zone.

use std::iter::successors;

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{Timestamp, tz::TimeZone};

use crate::{names::quoted, unknown_name};

const MAX_BYTES: usize = 1024;
const NICKNAMES: [(&str, &str); 7] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];
/// Each field's name, its range, and the words that may stand for its numbers.
const FIELDS: [(&str, u32, u32, &str); 6] = [
    ("second", 0, 59, ""),
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of the month", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("day of the week", 0, 7, "sun mon tue wed thu fri sat"),
];

#[derive(Clone, Debug)]
pub struct Rule {
    cron: Cron,
    zone: TimeZone,
}

/// A zone of the IANA database, in any letter case.
pub fn zone(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name.trim())
        .ok()
        .filter(|zone| !zone.is_unknown())
        .ok_or_else(|| format!("{} is not a time zone; write it like Europe/Berlin or UTC", quoted(name)))
}

/// croner does not say which field is wrong, and takes more than cron does.
fn check_values(field: &str, (name, least, most, words): (&str, u32, u32, &str)) -> Result<(), String> {
    for part in field.split(',') {
        let range = part.split_once('/').map_or(part, |(range, _)| range);
        for value in range.split('-').filter(|_| range != "*") {
            let is_word = words.split_whitespace().any(|word| word.eq_ignore_ascii_case(value));
            let is_number =
                !value.starts_with('+') && value.parse().is_ok_and(|number| (least..=most).contains(&number));
            if !is_word && !is_number {
                let names = if words.is_empty() { String::new() } else { format!(", or one of {words}") };
                let value = if value.is_empty() { "\"\"" } else { value };
                return Err(format!("{name} {value} is not in {least}-{most}{names}"));
            }
        }
    }
    Ok(())
}

fn parse(text: &str) -> Result<Cron, String> {
    let mut text = text.trim();
    if text.len() > MAX_BYTES {
        return Err(format!("it is longer than the limit of {MAX_BYTES} bytes"));
    }
    if text.eq_ignore_ascii_case("@reboot") {
        return Err("@reboot has no due times; a job with firedBy: machine fires it at each boot".into());
    }
    if text.starts_with('@') {
        let found = NICKNAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        text = found.ok_or_else(|| unknown_name("rule", text, &NICKNAMES.map(|(name, _)| name)))?.1;
    }
    let mut fields: Vec<_> = text.split_whitespace().collect();
    match fields.len() {
        5 => fields.insert(0, "0"),
        6 => {}
        count => return Err(format!("a rule has 5 fields, or 6 with the seconds first, and this has {count}")),
    }
    fields.iter().zip(FIELDS).try_for_each(|(field, kind)| check_values(field, kind))?;
    // As in Debian's cron. Any other rule names times of the day, and each is due once however the clocks change.
    let follows_elapsed_time = fields[1].starts_with('*') || fields[2].starts_with('*');
    let parser = CronParser::builder()
        .year(Year::Disallowed)
        .sloppy_ranges(true)
        // For cron, even */2 leaves a day field unrestricted, and either day will do only if both are restricted.
        .dom_and_dow(fields[3].starts_with('*') || fields[5].starts_with('*'))
        .fixed_time_rule(if follows_elapsed_time { FixedTimeRule::NoWildcard } else { FixedTimeRule::All });
    parser.build().parse(&fields.join(" ")).map_err(|error| {
        let text = error.to_string();
        text.split_once(": ").map_or(&*text, |(_, cause)| cause).trim_end_matches('.').to_lowercase()
    })
}

impl Rule {
    pub fn parse(text: &str, zone: TimeZone) -> Result<Self, String> {
        let checked = parse(text).map(|cron| Self { cron, zone }).and_then(|rule| {
            rule.next_after(Timestamp::now()).map(|_| rule).ok_or_else(|| "it is never due".to_owned())
        });
        checked.map_err(|why| format!("{}: {why}", quoted(text)))
    }

    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole = Timestamp::from_second(time.as_second()).ok()?;
        Some(self.cron.find_next_occurrence(&whole.to_zoned_datetime(self.zone.clone()), false).ok()?.timestamp())
    }

    /// The due times after `time`, in order.
    pub fn after(&self, time: Timestamp) -> impl Iterator<Item = Timestamp> {
        successors(self.next_after(time), |time| self.next_after(*time))
    }
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, civil::DateTime};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn due(rule: &str, name: &str, after: &str, count: usize) -> Vec<String> {
        let zone = zone(name).unwrap();
        let rule = Rule::parse(rule, zone.clone()).unwrap();
        let show = |time: Timestamp| time.to_zoned_datetime(zone.clone()).strftime("%m-%d %H:%M%:z").to_string();
        rule.after(after.parse().unwrap()).take(count).map(show).collect()
    }

    #[test]
    fn rules_are_read_as_cron_reads_them() {
        // 2026-03-01 is a Sunday.
        for (rule, expected) in [
            ("5-55/10 * * * *", ["03-01 00:05", "03-01 00:15", "03-01 00:25"]),
            ("40/15 1 * * *", ["03-01 01:40", "03-01 01:55", "03-02 01:40"]),
            ("47\t6 * * 7", ["03-01 06:47", "03-08 06:47", "03-15 06:47"]),
            ("0 9 * apr,Dec Sat-sun", ["04-04 09:00", "04-05 09:00", "04-11 09:00"]),
            ("0 0 4,15 * 5", ["03-04 00:00", "03-06 00:00", "03-13 00:00"]),
            ("0 0 */2 * 5", ["03-13 00:00", "03-27 00:00", "04-03 00:00"]),
            ("0 0 31 * *", ["03-31 00:00", "05-31 00:00", "07-31 00:00"]),
            ("0 30 2 * * *", ["03-01 02:30", "03-02 02:30", "03-03 02:30"]),
            (" @Weekly ", ["03-08 00:00", "03-15 00:00", "03-22 00:00"]),
        ] {
            assert_eq!(
                due(rule, "utc", "2026-03-01T00:00:00.5Z", 3),
                expected.map(|time| format!("{time}+00:00")),
                "{rule}"
            );
        }
    }

    #[test]
    fn a_fixed_time_fires_once_when_clocks_change_and_a_starred_minute_or_hour_follows_elapsed_time() {
        let (forward, back) = ("2026-03-29T00:00:00Z", "2026-10-24T23:45:00Z");
        for (rule, after, expected) in [
            ("30 2 * * *", forward, ["03-29 03:00+02:00", "03-30 02:30+02:00", "03-31 02:30+02:00"]),
            ("30 2 * * *", back, ["10-25 02:30+02:00", "10-26 02:30+01:00", "10-27 02:30+01:00"]),
            ("0,30 2,3 * * *", forward, ["03-29 03:00+02:00", "03-29 03:30+02:00", "03-30 02:00+02:00"]),
            ("30 * * * *", forward, ["03-29 01:30+01:00", "03-29 03:30+02:00", "03-29 04:30+02:00"]),
            ("*/30 0-5 * * *", "2026-10-25T00:15:00Z", ["10-25 02:30+02:00", "10-25 02:00+01:00", "10-25 02:30+01:00"]),
            ("0 0-23/2 * * *", back, ["10-25 02:00+02:00", "10-25 04:00+01:00", "10-25 06:00+01:00"]),
            ("30 */2 * * *", back, ["10-25 02:30+02:00", "10-25 02:30+01:00", "10-25 04:30+01:00"]),
        ] {
            assert_eq!(due(rule, "Europe/Berlin", after, 3), expected, "{rule} after {after}");
        }
    }

    #[test]
    fn what_cron_would_not_run_is_refused_with_its_cause() {
        for (rule, cause) in [
            ("0 25 * * *", "hour 25 is not in 0-23"),
            ("0 0 0 * *", "day of the month 0 is not in 1-31"),
            ("0 0 L * *", "day of the month L"),
            ("0 0 * * +1", "day of the week +1"),
            ("0 0 * mon *", "month mon is not in 1-12, or one of jan"),
            ("0 0 30 2 *", "it is never due"),
            ("*/0 * * * *", "step"),
            ("5-1 * * * *", "range"),
            ("1, * * * *", "minute \"\""),
            ("* * * *", "this has 4"),
            ("@reboot", "no due times"),
            ("@often", "unknown rule"),
        ] {
            let error = Rule::parse(rule, TimeZone::UTC).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(zone("Europe/Berlim").is_err() && zone("../../etc/passwd").is_err() && zone("Etc/Unknown").is_err());
    }

    const MINUTE: SignedDuration = SignedDuration::from_mins(1);

    /// The due times as a daemon would find them that looks at its clock each minute.
    fn by_the_clock(
        matches: impl Fn(DateTime) -> bool,
        fixed: bool,
        zone: &TimeZone,
        start: Timestamp,
    ) -> Vec<Timestamp> {
        let mut latest = zone.to_datetime(start);
        let is_due = |time: &Timestamp| {
            let (before, shown) = (latest, zone.to_datetime(*time));
            latest = latest.max(shown);
            let mut passed =
                successors(Some(before + MINUTE), |time| Some(*time + MINUTE)).take_while(|time| *time <= shown);
            if fixed { passed.any(&matches) } else { matches(shown) }
        };
        (1..=48 * 60).map(|minutes| start + MINUTE * minutes).filter(is_due).collect()
    }

    /// A field, with its values.
    fn field(most: i8) -> impl Strategy<Value = (String, Vec<i8>)> {
        let near = || prop_oneof![0..4_i8, 0..=most];
        prop_oneof![
            Just(("*".to_owned(), (0..=most).collect())),
            (1..20_usize).prop_map(move |step| (format!("*/{step}"), (0..=most).step_by(step).collect())),
            near().prop_map(|one| (one.to_string(), vec![one])),
            (near(), near()).prop_map(|(a, b)| (format!("{a},{b}"), vec![a, b])),
            (near(), near()).prop_map(|(a, b)| (format!("{}-{}", a.min(b), a.max(b)), (a.min(b)..=a.max(b)).collect())),
            (near(), 1..20_usize)
                .prop_map(move |(from, step)| (format!("{from}/{step}"), (from..=most).step_by(step).collect())),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn due_times_around_any_change_of_clocks_are_those_of_a_daemon(
            (minute, minutes) in field(59),
            (hour, hours) in field(23),
            name in prop::sample::select(&["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Antarctica/Troll"][..]),
            change in 0..4_usize,
            resume in 0..48 * 60,
        ) {
            let zone = zone(name).unwrap();
            let start = zone.following("2024-01-01T00:00:00Z".parse().unwrap()).nth(change).unwrap().timestamp() - MINUTE * 24 * 60;
            let matches = |time: DateTime| minutes.contains(&time.minute()) && hours.contains(&time.hour());
            let expected = by_the_clock(matches, !minute.starts_with('*') && !hour.starts_with('*'), &zone, start);
            let rule = Rule::parse(&format!("{minute} {hour} * * *"), zone).unwrap();
            prop_assert_eq!(&rule.after(start).take(expected.len()).collect::<Vec<_>>(), &expected);
            // It does not matter where a scheduler picks up.
            for resumed in [start + MINUTE * resume, start + MINUTE * (23 * 60 + resume % 180)] {
                if let Some(next) = expected.iter().find(|time| **time > resumed) {
                    prop_assert_eq!(rule.next_after(resumed), Some(*next));
                }
            }
        }
    }
}
