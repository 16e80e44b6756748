//! What a workflow does next. It does no I/O.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::SystemTime};

use outrigger_db::{owned_runs::Move, workflows::StepRun};
use outrigger_model::{
    Duration,
    kinds::{Graph, Phase, Progress, Step, StepPhase, StepStatus, When, WorkflowRun},
};

pub struct Situation<'a> {
    pub workflow: &'a WorkflowRun,
    pub graph: &'a Graph,
    /// Why it was cancelled.
    pub stop: Option<&'a str>,
    /// Its timeout, if that has passed.
    pub timed_out: Option<Duration>,
    pub now: SystemTime,
}

/// A step that is to get a run; or with `forEach`, runs for up to `room` items from `next`.
#[derive(Debug, PartialEq, Eq)]
pub struct Start {
    pub step: usize,
    pub next: usize,
    pub room: usize,
}

#[derive(Debug, Default)]
pub struct Decision {
    pub moves: Vec<(i64, Move)>,
    pub starts: Vec<Start>,
}

/// A first step that did not start by the schedule's `startDeadline`.
fn was_missed(status: &StepStatus) -> bool {
    status.phase == StepPhase::Skipped && !status.run.is_empty()
}

fn went_wrong(status: &StepStatus) -> bool {
    status.phase.went_wrong() || was_missed(status)
}

fn in_words(status: &StepStatus) -> String {
    let how = match status.phase {
        StepPhase::Cancelled => "was cancelled",
        StepPhase::TimedOut => "timed out",
        StepPhase::Lost => "was lost",
        StepPhase::Skipped => "was skipped",
        _ => "failed",
    };
    format!("step {} {how}", status.name)
}

fn with_reason(what: String, reason: &str) -> String {
    if reason.is_empty() { what } else { format!("{what}: {reason:.512}") }
}

/// The first thing that went wrong before a step.
pub fn failure_before(graph: &Graph, statuses: &[StepStatus], index: usize) -> Option<String> {
    let before = graph.order.iter().filter(|at| graph.ancestors[index].contains(at)).map(|at| &statuses[*at]);
    { before }.find(|status| went_wrong(status)).map(|first| with_reason(in_words(first), &first.reason))
}

impl Situation<'_> {
    /// How a step ends that may not go on. A cancel spares `when: always`, and a timeout spares `when: failure` too.
    fn halt(&self, step: &Step) -> Option<(StepPhase, String)> {
        match (self.stop, self.timed_out, step.when) {
            (_, _, When::Always) => None,
            (Some(why), ..) => Some((StepPhase::Cancelled, format!("its workflow was {why}"))),
            (_, Some(timeout), When::Success) => {
                Some((StepPhase::TimedOut, format!("its workflow ran for longer than {timeout}")))
            }
            _ => None,
        }
    }

    /// Why a step whose needs have all ended is not to run.
    fn skip(&self, index: usize, statuses: &[StepStatus]) -> Option<String> {
        let wrong_before =
            |index: usize| self.graph.ancestors[index].iter().map(|at| &statuses[*at]).find(|it| went_wrong(it));
        match self.workflow.steps[index].when {
            When::Always => None,
            When::Failure if self.stop.is_some() => Some("its workflow was cancelled".into()),
            When::Failure => wrong_before(index).is_none().then(|| "no step before it failed".into()),
            // That a step which always runs has succeeded says nothing of those before it.
            _ => self.graph.needs[index]
                .iter()
                .find_map(|&need| match statuses[need].phase {
                    StepPhase::Succeeded if self.workflow.steps[need].when == When::Always => wrong_before(need),
                    StepPhase::Succeeded => None,
                    StepPhase::Skipped => wrong_before(need).or(Some(&statuses[need])),
                    _ => Some(&statuses[need]),
                })
                .map(in_words),
        }
    }

    /// What the one run of a step comes to for the step.
    fn outcome(&self, step: &Step, run: &StepRun) -> (StepPhase, String) {
        let phase = match run.phase {
            Phase::Queued if step.approval.is_some() => StepPhase::Waiting,
            // It waits for another attempt.
            Phase::Queued if run.has_started => StepPhase::Running,
            Phase::Skipped if run.deadline.is_none_or(|deadline| deadline > self.now) => StepPhase::Failed,
            Phase::Cancelled if let Some(halt) = self.halt(step) => return halt,
            phase => phase.into(),
        };
        (phase, if phase.is_final() { run.reason.clone() } else { String::new() })
    }

    fn note(&self, run: &StepRun, status: &mut StepStatus) {
        let Some(items) = &mut status.items else {
            (status.phase, status.reason) = self.outcome(&self.workflow.steps[run.step], run);
            return;
        };
        *match run.phase {
            Phase::Queued | Phase::Running => return,
            Phase::Succeeded => &mut items.succeeded,
            Phase::Cancelled => &mut items.cancelled,
            _ => &mut items.failed,
        } += 1;
        if run.phase != Phase::Succeeded && status.reason.is_empty() {
            status.reason =
                with_reason(format!("item {} ended {}", run.item.unwrap_or_default(), run.phase), &run.reason);
        }
    }

    /// Ends a `forEach` that has no more to do, or gives the items that may start.
    fn fan_out(&self, index: usize, status: &mut StepStatus, mut items: Progress, open: usize) -> Option<Start> {
        let (step, next) = (&self.workflow.steps[index], items.ended() as usize + open);
        let (halt, left) = (self.halt(step), items.total as usize - next);
        if open == 0 && (left == 0 || halt.is_some()) {
            items.skipped += left as u32;
            let Progress { total, succeeded, failed, .. } = items;
            status.items = Some(items);
            (status.phase, status.reason) = match halt {
                _ if succeeded == total => (StepPhase::Succeeded, String::new()),
                Some(halt) if failed + succeeded < total => halt,
                _ => {
                    (StepPhase::Failed, format!("{} of {total} did not succeed; {}", total - succeeded, status.reason))
                }
            };
            return None;
        }
        let room = step.max_parallel().saturating_sub(open).min(left);
        (room > 0 && halt.is_none()).then_some(Start { step: index, next, room })
    }

    /// Notes in `statuses` what the runs have come to, and ends the steps that are not to run. `runs` must be all that it has.
    pub fn decide(&self, statuses: &mut [StepStatus], runs: &[StepRun]) -> Decision {
        let (mut decision, mut open) = (Decision::default(), vec![0; statuses.len()]);
        for run in runs {
            let step = &self.workflow.steps[run.step];
            self.note(run, &mut statuses[run.step]);
            open[run.step] += usize::from(!run.phase.is_final());
            let next = match (self.halt(step), step.approval.as_ref().and_then(|approval| approval.timeout)) {
                _ if run.phase.is_final() => Move::Forget,
                (Some((_, why)), _) if !run.stopping => Move::Stop(why),
                (_, Some(timeout)) if run.deadline.is_some_and(|deadline| deadline <= self.now) => {
                    Move::End(Phase::TimedOut, format!("nobody answered within {timeout}"))
                }
                _ => continue,
            };
            decision.moves.push((run.run, next));
        }
        for &index in &self.graph.order {
            match statuses[index] {
                StepStatus { phase: StepPhase::Running, items: Some(items), .. } => {
                    decision.starts.extend(self.fan_out(index, &mut statuses[index], items, open[index]));
                }
                StepStatus { phase: StepPhase::Pending, .. }
                    if self.graph.needs[index].iter().all(|need| statuses[*need].phase.is_final()) =>
                {
                    let step = &self.workflow.steps[index];
                    match self.skip(index, statuses).map(|why| (StepPhase::Skipped, why)).or_else(|| self.halt(step)) {
                        Some(end) => (statuses[index].phase, statuses[index].reason) = end,
                        None => decision.starts.push(Start { step: index, next: 0, room: step.max_parallel() }),
                    }
                }
                _ => {}
            }
        }
        decision
    }

    /// How the workflow ends, if all its steps have. A step that handles a failure does not undo it.
    pub fn end(&self, statuses: &[StepStatus]) -> Option<(Phase, Option<String>)> {
        if !statuses.iter().all(|status| status.phase.is_final()) {
            return None;
        }
        let in_order = || self.graph.order.iter().map(|index| (&self.workflow.steps[*index], &statuses[*index]));
        let has_run = in_order().any(|(step, status)| step.when == When::Success && status.phase != StepPhase::Skipped);
        let is_cut_short = in_order().any(|(step, status)| self.halt(step).is_some_and(|halt| halt.1 == status.reason));
        let first = in_order().map(|(_, status)| status).find(|status| went_wrong(status));
        Some(match (self.stop, self.timed_out.filter(|_| is_cut_short), first) {
            (Some(why), ..) => (Phase::Cancelled, Some(why.into())),
            (_, Some(timeout), _) => {
                (Phase::TimedOut, Some(format!("it ran for longer than its timeout of {timeout}")))
            }
            (.., Some(first)) if !has_run && was_missed(first) => (Phase::Skipped, Some(first.reason.clone())),
            (.., Some(first)) => (Phase::Failed, Some(with_reason(in_words(first), &first.reason))),
            _ => (Phase::Succeeded, None),
        })
    }
}

fn has_run(status: &StepStatus) -> bool {
    !status.run.is_empty() || status.items.is_some()
}

/// The steps whose work some step of an earlier run may have taken back.
pub fn undone(workflow: &WorkflowRun, earlier: &[StepStatus]) -> BTreeSet<String> {
    workflow
        .steps
        .iter()
        .zip(earlier)
        .filter(|(_, status)| has_run(status))
        .flat_map(|(step, _)| step.undoes.iter().flatten().cloned())
        .collect()
}

/// Why a retry that begins with the statuses `next` is not safe: a step with `when: always` has run, and does not say whether
/// it took back work that the retry would build on. To do that work twice may be as wrong as to go on without it.
pub fn doubt(workflow: &WorkflowRun, graph: &Graph, earlier: &[StepStatus], next: &[StepStatus]) -> Option<String> {
    // Of a `forEach` or a rollout that failed, the items and machines that succeeded are kept.
    let keeps_work = |index: usize| {
        let step = &workflow.steps[index];
        let job = step.job.as_ref().and_then(|name| workflow.jobs.get(name));
        let has_parts = step.for_each.is_some() || job.map_or(&step.rollout, |job| &job.spec.rollout).is_some();
        let stands = !workflow.undone.contains(&step.name) && graph.needs[index].iter().all(|need| next[*need].kept);
        stands && step.approval.is_none() && has_run(&earlier[index]) && (next[index].kept || has_parts)
    };
    workflow.steps.iter().enumerate().find_map(|(index, step)| {
        if step.when != When::Always || step.undoes.is_some() || !has_run(&earlier[index]) {
            return None;
        }
        let again = graph.ancestors[index].iter().filter(|at| !next[**at].kept);
        let kept = again.flat_map(|at| &graph.ancestors[*at]).find(|at| keeps_work(**at))?;
        Some(format!("step {} has run, and may have taken back the work of step {}", step.name, earlier[*kept].name))
    })
}

/// The first statuses of a run that tries an earlier one again. A step is kept if it ended well, and all before it are kept.
pub fn kept_by_retry(workflow: &WorkflowRun, graph: &Graph, earlier: &[StepStatus]) -> Vec<StepStatus> {
    let mut statuses: Vec<_> = earlier.iter().map(|status| StepStatus::pending(&status.name)).collect();
    for &index in &graph.order {
        let (step, status) = (&workflow.steps[index], &earlier[index]);
        let was_not_due = status.phase == StepPhase::Skipped && !step.needs.is_empty();
        if !workflow.undone.contains(&step.name)
            && (status.phase == StepPhase::Succeeded || was_not_due)
            && graph.needs[index].iter().all(|need| statuses[*need].kept)
        {
            statuses[index] = status.clone();
            statuses[index].kept = true;
        }
    }
    statuses
}
