//! What becomes of each time that has come due.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_model::{
    cron::Rule,
    kinds::{FiredBy, Missed, Overlap, Schedule},
};

/// With no `startDeadline`, a time that is found later than this was missed.
const ON_TIME: Duration = Duration::from_secs(60);

pub const PAST_DEADLINE: &str = "it had not started by its startDeadline";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Start,
    /// Until the job's earlier runs have ended.
    Hold,
    /// Cancel those, and hold.
    Replace,
    Skip(String),
}

#[derive(Debug)]
pub struct Decision {
    pub at: Timestamp,
    /// With its jitter.
    pub due: Timestamp,
    pub deadline: Option<Timestamp>,
    pub action: Action,
}

/// A random part of a schedule's `jitter`.
pub fn jitter(schedule: &Schedule) -> Duration {
    Duration::from_millis(u64::from_le_bytes(outrigger_identity::random()) % (schedule.jitter.millis() + 1))
}

/// One decision for each time after `after` and up to `now`, in order. `open_run` is one of the job's that has not ended.
pub fn decide<'a>(
    schedule: &'a Schedule,
    rule: &'a Rule,
    (after, now): (Timestamp, Timestamp),
    open_run: Option<&str>,
    mut jitter: impl FnMut() -> Duration + 'a,
) -> impl Iterator<Item = Decision> + 'a {
    let absence = match schedule.fired_by {
        FiredBy::Machine => "the machine was off, had not got the job yet, or was past offlineFor",
        _ => "control was away",
    };
    let mut busy = open_run.map(|name| format!("run {name} had not ended"));
    let (mut times, mut catching_up) = (rule.after(after).take_while(move |time| *time <= now).peekable(), false);
    std::iter::from_fn(move || {
        let at = times.next()?;
        let due = at + jitter();
        let deadline = schedule.start_deadline.map(|deadline| due + deadline.get());
        let (is_latest, is_late) = (times.peek().is_none(), deadline.unwrap_or(due + ON_TIME) < now);
        catching_up |= schedule.missed == Missed::All && (is_late || !is_latest);
        let missed = |why: &str| Action::Skip(format!("{absence} when it was due, and {why}"));
        let action = match (schedule.missed, &busy, schedule.overlap) {
            _ if is_late && deadline.is_some() => missed("until after its startDeadline"),
            (Missed::Skip, ..) if is_late || !is_latest => missed("the job skips such times"),
            (Missed::Once, ..) if !is_latest => missed("only the latest such time runs"),
            (_, None, _) | (.., Overlap::Allow) => Action::Start,
            // Otherwise `missed: all` would skip or replace all but one of them.
            _ if catching_up => Action::Hold,
            (_, Some(why), Overlap::Skip) => Action::Skip(why.clone()),
            (.., Overlap::Replace) => Action::Replace,
            _ => Action::Hold,
        };
        if !matches!(action, Action::Skip(_)) {
            busy.get_or_insert_default();
        }
        Some(Decision { at, due, deadline, action })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// For an hourly job, when control looks some minutes past an hour that it last dealt with.
    fn actions(mut schedule: Value, minutes: u64, open_run: Option<&str>) -> String {
        schedule["cron"] = "@hourly".into();
        let (schedule, after): (Schedule, _) = (from_value(schedule).unwrap(), Timestamp::UNIX_EPOCH);
        let (rule, now) = (schedule.rule().unwrap(), after + Duration::from_secs(60 * minutes));
        let decisions = decide(&schedule, &rule, (after, now), open_run, || schedule.jitter.get());
        let names = decisions.map(|decision| format!("{:?}", decision.action));
        names.map(|name| name.split('(').next().unwrap().to_lowercase()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_due_time_is_run_or_skipped_as_the_job_says() {
        let open = Some("r");
        for (schedule, minutes, open_run, expected) in [
            (json!({}), 59, None, ""),
            (json!({}), 60, None, "start"),
            (json!({}), 60, open, "skip"),
            (json!({"overlap": "allow"}), 60, open, "start"),
            (json!({"overlap": "queue"}), 60, open, "hold"),
            (json!({"overlap": "replace"}), 60, open, "replace"),
            (json!({"overlap": "replace"}), 60, None, "start"),
            (json!({}), 210, None, "skip skip start"),
            (json!({"startDeadline": "15m"}), 210, None, "skip skip skip"),
            (json!({"startDeadline": "15m", "jitter": "20m"}), 210, None, "skip skip start"),
            (json!({"missed": "skip"}), 210, None, "skip skip skip"),
            (json!({"missed": "skip"}), 180, None, "skip skip start"),
            (json!({"missed": "skip", "startDeadline": "15m"}), 70, None, "start"),
            (json!({"missed": "all"}), 180, None, "start hold hold"),
            (json!({"missed": "all"}), 60, open, "skip"),
            (json!({"missed": "all", "overlap": "allow", "startDeadline": "2h"}), 210, None, "skip start start"),
        ] {
            assert_eq!(actions(schedule.clone(), minutes, open_run), expected, "{schedule} after {minutes} minutes");
        }
    }
}
