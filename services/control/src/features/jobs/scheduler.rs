//! The scheduler. Every replica runs it; of those that decide on one due time, the database takes the first.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use outrigger_db::{
    Db, Hint, Result,
    owned_runs::{Begin, Move, Moves, NewRun, Owner},
    schedules::{DueSchedule, Firing, Turn, TurnReason},
};
use outrigger_model::{
    Kind,
    kinds::{JobSpec, JobStatus, Phase, to_json},
    names::JOB_LABEL,
};
use outrigger_orders::due_times::{Action, Decision, PAST_DEADLINE, decide, jitter};
use outrigger_runtime::Pace;

use crate::features::{
    context::Context,
    placement::{Template, run_name, scheduled_note},
};

const POLL: Duration = Duration::from_secs(5);
const TURNS_POLL: Duration = Duration::from_secs(1);
/// When a schedule that cannot be followed is tried again.
const BROKEN_RETRY: Duration = Duration::from_secs(60);
/// A run with no `startDeadline` is marked as late if it has not started this long after it was due.
const LATE_AFTER: Duration = Duration::from_secs(5 * 60);
/// The most runs, and bytes of their specs, that one job adds in one round.
const RUNS_PER_ROUND: usize = 256;
const BYTES_PER_ROUND: usize = 256 * 1024;

pub fn start(context: &Context) {
    context.every("scheduler", POLL, &[Hint::Changed(Kind::Job)], |context| round(context.db));
    context.every("scheduled runs", TURNS_POLL, &[Hint::Turns], |context| take_turns(context.db));
}

/// Releases held runs whose job has no earlier one left, and deals with those whose time to start is up.
async fn take_turns(db: Db) -> Result<Pace> {
    let mut by_project = BTreeMap::<_, Vec<_>>::new();
    for Turn { project, job, run, why } in db.scheduled_turns().await? {
        let mut moves = Moves::of(Owner::job(&job));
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

async fn round(db: Db) -> Result<Pace> {
    let mut firings: BTreeMap<String, Vec<Firing>> = BTreeMap::new();
    for due in db.due_schedules().await? {
        let firing = firing(&due).unwrap_or_else(|error| {
            tracing::warn!(project = due.project, job = due.job.name, "a schedule cannot be followed: {error}");
            let mut status = JobStatus::default();
            status.reason = error.to_string();
            Firing { status: to_json(&status), ..put_off(&due) }
        });
        firings.entry(due.project).or_default().push(firing);
    }
    for (project, firings) in &firings {
        db.fire(project, firings).await?;
    }
    Ok(db.until_next_schedule().await?.map_or(Pace::Idle, Pace::Within))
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

fn firing(due: &DueSchedule) -> anyhow::Result<Firing> {
    let spec: JobSpec = due.job.parse_spec()?;
    let schedule = spec.schedule.clone().unwrap_or_default();
    let (rule, after, now) = (schedule.rule()?, Timestamp::try_from(due.after)?, Timestamp::try_from(due.now)?);
    let decisions: Vec<_> = decide(&schedule, &rule, (after, now), due.open_run.as_deref(), || jitter(&schedule))
        .take((BYTES_PER_ROUND / due.job.spec.len()).clamp(1, RUNS_PER_ROUND))
        .collect();

    let after = decisions.last().map_or(after, |last| last.at);
    let mut status = JobStatus::default();
    status.next_due_at = rule.next_after(after);
    let mut labels = due.job.labels.0.clone();
    labels.insert(JOB_LABEL.into(), due.job.name.clone());
    let run = spec.run();
    let template = Template { note: scheduled_note(&run, &due.job.name, &spec), ..Template::new(&due.project, &run) };
    let mut moves = Moves::of(Owner::job(&due.job.name));
    moves.forget_stopped();
    for decision in decisions {
        add_run(&mut moves, template.owned_run(run_name(&due.job.name, ""), labels.clone()), decision)?;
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

fn add_run(moves: &mut Moves, run: NewRun, Decision { at, due, deadline, action }: Decision) -> anyhow::Result<()> {
    if action == Action::Replace {
        moves.stop_all(format!("replaced by run {}", run.name));
    }
    let begin = match action {
        Action::Start => Begin::Queued,
        Action::Hold | Action::Replace => {
            Begin::Held { reason: Some("it waits for the job's earlier runs to end".into()) }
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
