//! The scheduler. Every replica runs it; of those that decide on one due time, the database takes the first.
//! A "job" here may be a workflow, whose status has the same fields for its schedule.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use outrigger_db::{
    Db, Hint, Result,
    owned_runs::{Begin, Move, Moves, NewRun, Owner},
    schedules::{DueSchedule, Firing, Turn, TurnReason},
};
use outrigger_model::{
    Kind,
    kinds::{JobStatus, Phase, to_json},
};
use outrigger_orders::due_times::{Action, Decision, PAST_DEADLINE, decide, jitter};
use outrigger_runtime::Pace;

use super::{DueRun, Scheduled};
use crate::features::{
    context::Context,
    placement::{LATE_AFTER, run_name},
};

const POLL: Duration = Duration::from_secs(5);
const TURNS_POLL: Duration = Duration::from_secs(1);
/// When a schedule that cannot be followed is tried again.
const BROKEN_RETRY: Duration = Duration::from_secs(60);
/// The most runs, and bytes of their specs, that one job adds in one round.
const RUNS_PER_ROUND: usize = 256;
const BYTES_PER_ROUND: usize = 256 * 1024;

pub fn start<S: Scheduled>(context: &Context) {
    let [scheduler, turns] = S::LOOPS;
    context.every(scheduler, POLL, &[Hint::Changed(S::KIND)], |context| round::<S>(context.db));
    context.every(turns, TURNS_POLL, &[Hint::Turns], |context| take_turns(context.db, S::KIND));
}

/// Releases held runs whose job has no earlier one left, and deals with those whose time to start is up.
async fn take_turns(db: Db, kind: Kind) -> Result<Pace> {
    let mut by_project = BTreeMap::<_, Vec<_>>::new();
    for Turn { project, job, run, why } in db.scheduled_turns(kind).await? {
        let mut moves = Moves::of(Owner::named(kind, &job));
        match why {
            TurnReason::Next => {
                moves.forget_stopped();
                moves.push(run, Move::Release);
            }
            TurnReason::TimeIsUp { has_deadline: true } => {
                moves.push(run, Move::End(Phase::Skipped, PAST_DEADLINE.into()))
            }
            TurnReason::TimeIsUp { has_deadline: false } => moves.push(run, Move::MarkLate),
        }
        by_project.entry(project).or_default().extend(moves.into_rows());
    }
    for (project, moves) in &by_project {
        db.move_runs(project, moves).await?;
    }
    Ok(Pace::again_if(!by_project.is_empty()))
}

async fn round<S: Scheduled>(db: Db) -> Result<Pace> {
    let mut firings: BTreeMap<String, Vec<Firing>> = BTreeMap::new();
    for due in db.due_schedules(S::KIND).await? {
        let run = match due.job.parse_spec::<S>() {
            Ok(spec) => Ok((spec.due_run(&db, &due.project, &due.job).await?, spec)),
            Err(error) => Err(error.into()),
        };
        let firing = run.and_then(|(run, spec)| firing(&due, &spec, run)).unwrap_or_else(|error| {
            tracing::warn!(project = due.project, job = due.job.name, "a schedule cannot be followed: {error}");
            let mut status = JobStatus::default();
            status.reason = error.to_string();
            Firing { status: to_json(&status), ..put_off(&due) }
        });
        firings.entry(due.project).or_default().push(firing);
    }
    for (project, firings) in &firings {
        db.fire(project, S::KIND, firings).await?;
    }
    Ok(db.until_next_schedule(S::KIND).await?.map_or(Pace::Idle, Pace::Within))
}

fn put_off(due: &DueSchedule) -> Firing {
    Firing {
        job: due.job.name.clone(),
        version: due.version,
        after: due.after,
        due: due.now + BROKEN_RETRY,
        status: String::new(),
        moves: Vec::new(),
    }
}

fn firing<S: Scheduled>(
    due: &DueSchedule,
    spec: &S,
    DueRun { template, labels, obstacle }: DueRun,
) -> anyhow::Result<Firing> {
    let schedule = spec.schedule().cloned().unwrap_or_default();
    let (rule, after, now) = (schedule.rule()?, Timestamp::try_from(due.after)?, Timestamp::try_from(due.now)?);
    let decisions: Vec<_> = decide(&schedule, &rule, (after, now), due.open_run.as_deref(), || jitter(&schedule))
        .take((BYTES_PER_ROUND / template.spec.len()).clamp(1, RUNS_PER_ROUND))
        .collect();

    let after = decisions.last().map_or(after, |last| last.at);
    let mut status = JobStatus::default();
    status.next_due_at = rule.next_after(after);
    let mut moves = Moves::of(Owner::named(S::KIND, &due.job.name));
    moves.forget_stopped();
    for decision in decisions {
        let decision = Decision { action: obstacle.clone().map_or(decision.action, Action::Skip), ..decision };
        add_run(&mut moves, S::KIND, template.owned_run(run_name(&due.job.name, ""), labels.clone()), decision)?;
    }
    let put_off = put_off(due);
    Ok(Firing {
        after: after.try_into()?,
        due: status.next_due_at.map_or(Ok(put_off.due), TryInto::try_into)?,
        status: to_json(&status),
        moves: moves.into_rows(),
        ..put_off
    })
}

fn add_run(
    moves: &mut Moves,
    kind: Kind,
    run: NewRun,
    Decision { at, due, deadline, action }: Decision,
) -> anyhow::Result<()> {
    if action == Action::Replace {
        moves.stop_all(format!("replaced by run {}", run.name));
    }
    let begin = match action {
        Action::Start => Begin::Queued,
        Action::Hold | Action::Replace => {
            Begin::Held { reason: Some(format!("it waits for the {}'s earlier runs to end", kind.singular())) }
        }
        Action::Skip(reason) => Begin::Skipped { reason },
    };
    let run = NewRun {
        scheduled_at: Some(at.try_into()?),
        due: Some(due.try_into()?),
        deadline: deadline.map(TryInto::try_into).transpose()?,
        check_at: Some(deadline.unwrap_or(due + LATE_AFTER).try_into()?),
        ..run
    };
    moves.add(run, begin);
    Ok(())
}
