//! Runs, schedules and logs.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, ensure};
use jiff::SignedDuration;
use outrigger_client::{
    EventType,
    kinds::{Attempt, Phase, RunStatus},
};

use super::one_at_a_time;
use crate::history::{Digest, History, Line, SERVER, Task, Victim};

/// A start that an agent sent before it was killed may be recorded this much later.
pub const IN_FLIGHT: SignedDuration = SignedDuration::from_secs(20);
/// A machine counts the time on from what control last told it, and so is a little behind.
pub const SLACK: SignedDuration = SignedDuration::from_secs(2);

/// Whether a run was due after the work had ended, and before its job was suspended.
fn is_past_its_schedule(history: &History, run: &str) -> bool {
    let end = history.fired_by.get(run).map(|firer| history.scheduled[firer].1);
    end.is_some() && history.status(run).is_some_and(|status| status.scheduled_at > end)
}

/// The runs that were acknowledged, and those of the schedules.
fn all(history: &History) -> impl Iterator<Item = (&String, Task)> {
    let scheduled = history.fired_by.iter().map(|(run, firer)| {
        // Suspending a job cancels what a machine has not started yet.
        (run, Task { is_cancelled: is_past_its_schedule(history, run) && firer != SERVER, ..Task::default() })
    });
    history.submitted.iter().map(|(run, task)| (run, *task)).chain(scheduled)
}

/// The death of an agent loses only what it had not started yet.
pub fn was_killed(history: &History, ledger: &[Line], run: &str, attempt: &Attempt) -> bool {
    let during = attempt.started_at - IN_FLIGHT..=attempt.finished_at.unwrap_or_default() + SLACK;
    let began = || ledger.iter().any(|line| line.run == run && line.attempt == attempt.number as usize);
    let mut kills = history.kills.iter().filter(|kill| kill.machine == attempt.machine && during.contains(&kill.at));
    kills.any(|kill| kill.victim == Victim::Supervisors || !began())
}

fn check_attempts(history: &History, run: &str, task: Task, status: &RunStatus) -> anyhow::Result<()> {
    for (attempt, number) in status.attempts.iter().zip(1..) {
        let is_last = number as usize == status.attempts.len();
        ensure!(attempt.number == number, "its attempts are not numbered in turn");
        match attempt.phase {
            Phase::Lost if task.is_repeatable => ensure!(!is_last || task.is_cancelled, "it was not repeated"),
            Phase::Lost => {
                ensure!(is_last, "it was repeated, though that is not safe");
                ensure!(was_killed(history, &history.ledger, run, attempt), "it was lost, though nothing killed it");
            }
            Phase::Failed => ensure!(number <= task.failures && !is_last, "it failed"),
            Phase::Succeeded => ensure!(number > task.failures && is_last, "it did not end with its success"),
            phase => ensure!(phase == Phase::Cancelled && task.is_cancelled && is_last, "it ended {phase}"),
        }
    }
    let is_explained = match status.phase {
        Phase::Cancelled => task.is_cancelled,
        Phase::Skipped => status.scheduled_at.is_some() && status.attempts.is_empty(),
        phase => status.attempts.last().is_some_and(|last| last.phase == phase),
    };
    ensure!(is_explained, "no attempt explains its end");
    Ok(())
}

/// Each acknowledged run reaches one final phase, which never changes, and is the one that its work earned.
pub fn phases(history: &History) -> anyhow::Result<()> {
    for (run, task) in all(history) {
        let changes = history.changes.get(run).with_context(|| format!("{run} was acknowledged, and is gone"))?;
        let check = || {
            let ((_, status), before) = changes.split_last().context("it has no change")?;
            ensure!(status.phase.is_final(), "it never ended");
            ensure!(!before.iter().any(|(_, status)| status.phase.is_final()), "it changed after its end");
            ensure!(history.listed.get(run).is_none_or(|listed| listed == status), "a list shows another end");
            let is_added = |index: usize| changes[index].0 == EventType::Added;
            ensure!(
                (0..changes.len()).all(|index| is_added(index) == (index == 0)),
                "it was not added once, and first"
            );
            let starts =
                changes.iter().filter(|(_, status)| status.phase == Phase::Running).map(|(_, it)| it.attempts.len());
            let mut starts: Vec<_> = starts.collect();
            starts.dedup();
            // A machine tells only how far a run has come.
            let is_told = history.fired_by.get(run).is_some_and(|firer| firer != SERVER);
            ensure!(is_told || starts.into_iter().eq(1..=status.attempts.len()), "the watch has a gap in its starts");
            check_attempts(history, run, task, status)
        };
        check().with_context(|| format!("{run}, {task:?}: {:?}", history.status(run)))?;
    }
    Ok(())
}

/// What the jobs wrote is what was recorded: no attempt ran twice, beside another, or off the record.
pub fn ledger(history: &History) -> anyhow::Result<()> {
    let mut by_run = HashMap::<_, Vec<_>>::new();
    history
        .ledger
        .iter()
        .filter(|line| line.applies.is_none())
        .for_each(|line| by_run.entry(&line.run).or_default().push(line));
    for (run, _) in all(history) {
        let lines = by_run.remove(run).unwrap_or_default();
        let attempts = history.status(run).map_or(&[][..], |status| &status.attempts);
        one_at_a_time(lines.iter().copied())?;
        ensure!(lines.iter().all(|line| line.attempt <= attempts.len()), "{run} ran off the record: {lines:?}");
        for attempt in attempts.iter().filter(|attempt| matches!(attempt.phase, Phase::Succeeded | Phase::Failed)) {
            let has_ended = lines.iter().any(|line| line.attempt == attempt.number as usize && line.word == "end");
            ensure!(has_ended, "{run} has a result for work that was not done: {attempt:?}");
        }
    }
    ensure!(by_run.is_empty(), "these ran, and nobody asked for them: {:?}", by_run.keys());
    let is_exclusive = |line: &&Line| history.submitted.get(&line.run).is_some_and(|task| task.is_exclusive);
    one_at_a_time(history.ledger.iter().filter(is_exclusive)).context("they share a concurrency key")
}

/// Each due time has one run, which may be a recorded skip.
pub fn schedule(history: &History) -> anyhow::Result<()> {
    for (firer, (from, to)) in &history.scheduled {
        let mut runs: BTreeMap<_, _> = (from.as_second() + 1..=to.as_second()).map(|due| (due, 0)).collect();
        let own = history.fired_by.iter().filter(|(_, by)| *by == firer);
        let dues = own.filter_map(|(run, _)| history.status(run)?.scheduled_at);
        dues.for_each(|due| *runs.entry(due.as_second()).or_default() += 1);
        runs.retain(|_, runs| *runs != 1);
        ensure!(runs.is_empty(), "these due times of {firer} do not have one run each: {runs:?}");
    }
    Ok(())
}

/// An attempt that came to its end has its whole output, and any other the start of it.
pub fn logs(history: &History) -> anyhow::Result<()> {
    let read: HashMap<_, _> =
        history.outputs.iter().map(|output| ((&output.run, output.attempt), output.bytes)).collect();
    for (run, task) in all(history) {
        if is_past_its_schedule(history, run) {
            continue;
        }
        let whole = task.output(run);
        for attempt in history.status(run).map_or(&[][..], |status| &status.attempts) {
            let bytes = read.get(&(run, attempt.number as usize)).copied().unwrap_or_else(|| Digest::of(&[]));
            let is_whole = matches!(attempt.phase, Phase::Succeeded | Phase::Failed);
            let due =
                Digest::of(&whole.as_bytes()[..if is_whole { whole.len() } else { bytes.length.min(whole.len()) }]);
            ensure!(bytes == due, "{run} has {} wrong bytes, where {} are due: {attempt:?}", bytes.length, due.length);
        }
    }
    Ok(())
}
