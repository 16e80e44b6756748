//! Workflows, their steps, and what passes between those.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, bail, ensure};
use outrigger_client::kinds::{Attempt, Phase, StepPhase};

use super::{
    one_at_a_time,
    runs::{IN_FLIGHT, SLACK, was_killed},
};
use crate::history::{History, ITEMS, Line, StepRun, Workflow};

/// Each step, with all that it needs, directly or through others.
const NEEDS: [(&str, &[&str]); 5] = [
    ("make", &[]),
    ("each", &["make"]),
    ("ask", &["make"]),
    ("verify", &["make", "each", "ask"]),
    ("tidy", &["make", "each", "ask", "verify"]),
];

/// The lines of each run, with their places in the ledger.
struct Ledger<'a>(HashMap<&'a str, Vec<(usize, &'a Line)>>);

impl<'a> Ledger<'a> {
    fn new(history: &'a History) -> Self {
        let mut by_run = HashMap::<_, Vec<_>>::new();
        for (place, line) in history.steps.iter().enumerate() {
            by_run.entry(line.run.as_str()).or_default().push((place, line));
        }
        Self(by_run)
    }

    fn of(&self, run: &str) -> &[(usize, &'a Line)] {
        self.0.get(run).map(Vec::as_slice).unwrap_or_default()
    }

    /// What the last attempt of a run noted as `NAME=VALUE`.
    fn value(&self, run: &StepRun, name: &str) -> Option<&'a str> {
        let mut lines = self.of(&run.name).iter().filter(|(_, line)| line.attempt == run.status.attempts.len());
        lines.find_map(|&(_, line)| line.word.strip_prefix(name)?.strip_prefix('='))
    }
}

fn each(history: &History, check: impl Fn(&Workflow) -> anyhow::Result<()>) -> anyhow::Result<()> {
    history.workflows.iter().try_for_each(|own| check(own).with_context(|| format!("{own:?}")))
}

fn runs_of<'a>(own: &'a Workflow, step: &'a str) -> impl Iterator<Item = &'a StepRun> {
    own.steps.iter().filter(move |run| run.step == step)
}

fn successes<'a>(own: &'a Workflow, step: &'a str) -> impl Iterator<Item = &'a StepRun> {
    runs_of(own, step).filter(|run| run.status.phase == Phase::Succeeded)
}

/// Whether it succeeded, for each item if it has those.
fn is_done(own: &Workflow, step: &str) -> bool {
    successes(own, step).count() == if step == "each" { ITEMS.len() } else { 1 }
}

fn met_full_disk(history: &History, attempt: &Attempt) -> bool {
    let (from, to) = (attempt.started_at - IN_FLIGHT, attempt.finished_at.unwrap_or_default() + SLACK);
    history.full_disks.iter().any(|full| full.machine == attempt.machine && full.from <= to && from <= full.to)
}

/// Each acknowledged workflow ends with all its steps, and only a fault or a cancel keeps it from success.
pub fn ends(history: &History) -> anyhow::Result<()> {
    each(history, |own| {
        let Workflow { status, steps, .. } = own;
        ensure!(status.phase.is_final(), "it never ended");
        let are_over = steps.iter().all(|run| run.status.phase.is_final());
        ensure!(are_over && status.steps.iter().all(|step| step.phase.is_final()), "it ended before a step did");
        for run in steps.iter().map(|run| &run.name).chain([&own.run]) {
            let mut before_last = history.changes.get(run).into_iter().flatten().rev().skip(1);
            ensure!(!before_last.any(|(_, status)| status.phase.is_final()), "{run} changed after its end");
        }
        // A run that fails with no attempt was refused, as for a missing output, and no fault excuses that.
        let has_failed = |run: &StepRun| run.status.attempts.last().is_some_and(|last| last.phase.is_failure());
        let is_struck = steps.iter().any(has_failed);
        for StepRun { name, status, .. } in steps {
            for attempt in &status.attempts {
                let is_explained = match attempt.phase {
                    Phase::Succeeded => true,
                    Phase::Lost => was_killed(history, &history.steps, name, attempt),
                    Phase::Failed => met_full_disk(history, attempt),
                    phase => phase == Phase::Cancelled && (own.is_cancelled || is_struck),
                };
                ensure!(is_explained, "no fault explains why {name} ended {}", attempt.phase);
            }
        }
        for step in status.steps.iter().filter(|step| step.phase.went_wrong() && step.phase != StepPhase::Cancelled) {
            ensure!(runs_of(own, &step.name).any(has_failed), "no attempt explains why {} failed", step.name);
        }
        match status.phase {
            Phase::Succeeded => ensure!(NEEDS.iter().all(|(step, _)| is_done(own, step)), "it left a step out"),
            Phase::Cancelled => ensure!(own.is_cancelled, "nobody cancelled it"),
            phase => ensure!(phase.is_failure() && is_struck, "no step explains its end"),
        }
        let has_begun = steps.iter().any(|run| !run.status.attempts.is_empty());
        let is_tidied = runs_of(own, "tidy").any(|run| !run.status.attempts.is_empty());
        ensure!(is_tidied || !has_begun, "the step that is always to run did not");
        Ok(())
    })
}

/// No step or item runs twice, off the record, or before those that it needs have ended.
pub fn steps(history: &History) -> anyhow::Result<()> {
    let ledger = Ledger::new(history);
    let known = history.workflows.iter().flat_map(|own| own.steps.iter().map(|run| &run.name).chain([&own.run]));
    let known: BTreeSet<_> = known.collect();
    if let Some(line) = history.steps.iter().find(|line| !known.contains(&line.run)) {
        bail!("{} ran, and nobody asked for it", line.run);
    }
    each(history, |own| {
        let mut parts = BTreeSet::new();
        for StepRun { name, step, part, status } in &own.steps {
            ensure!(parts.insert((step, part)), "{step} {part} has two runs");
            let lines = ledger.of(name);
            one_at_a_time(lines.iter().map(|(_, line)| *line))?;
            ensure!(lines.iter().all(|(_, line)| line.attempt <= status.attempts.len()), "{name} ran off the record");
            let mut earlier = status.attempts.iter().rev().skip(1);
            ensure!(earlier.all(|attempt| attempt.phase == Phase::Failed), "{name} was repeated without a failure");
            let has_ended = lines.iter().any(|(_, line)| line.attempt == status.attempts.len() && line.word == "end");
            let has_result = status.phase == Phase::Succeeded && step != "ask";
            ensure!(has_ended || !has_result, "{name} has a result for work that was not done");

            let Some(&(began, _)) = lines.first() else { continue };
            let (_, needs) = NEEDS.into_iter().find(|(known, _)| *known == step.as_str()).context("an unknown step")?;
            for need in needs {
                let mut written = runs_of(own, need).flat_map(|run| ledger.of(&run.name));
                ensure!(written.all(|(place, _)| *place < began), "{name} began before {need} had ended");
                ensure!(step == "tidy" || is_done(own, need), "{name} began, though {need} did not succeed");
            }
            let is_approved = ledger.of(&own.run).iter().any(|(place, _)| *place < began);
            ensure!(step != "verify" || is_approved, "{name} began before it was approved");
        }
        Ok(())
    })
}

/// A step gets the outputs and the bytes that the one before it made, and so does whoever reads its artifact.
pub fn values(history: &History) -> anyhow::Result<()> {
    let ledger = Ledger::new(history);
    each(history, |own| {
        let Some(make) = successes(own, "make").next() else { return Ok(()) };
        let made = Some(ledger.value(make, "made").context("it made nothing")?);
        ensure!(own.artifact.as_deref() == made, "its stored artifact is not what was made");
        for run in successes(own, "each") {
            let item = ITEMS.get(run.part.parse::<usize>()?).context("an item too many")?;
            ensure!(ledger.value(run, "given") == Some(*item), "{} got the wrong item", run.name);
        }
        for run in successes(own, "verify") {
            ensure!(ledger.value(run, "given") == made, "{} got the wrong output", run.name);
            ensure!(ledger.value(run, "read") == made, "{} got the wrong bytes", run.name);
        }
        Ok(())
    })
}
