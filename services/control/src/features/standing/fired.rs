//! Makes Runs of what a machine has fired. The spec and the labels are those of a version that control gave it, never its own.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use outrigger_db::{
    Json, fired_runs,
    standing::{Standing, Version},
};
use outrigger_model::{
    kinds::{Attempt, JobSpec, Phase, to_json},
    names::{FIRED_BY_LABEL, JOB_LABEL},
};
use outrigger_orders::run_names;
use outrigger_proto::{
    Reason,
    v1::{
        End, FiredAttempt, FiredRun, LogChunk, Stream,
        end::{Outcome, Stdout},
    },
};
use tonic::Status;
use uuid::Uuid;

use super::{posting::Posting, standing_of, tidy};
use crate::features::{context::Context, placement::scheduled_note};

const MAX_RUNS: usize = 256;
/// As many as an agent lets one job have.
const OPEN_PER_JOB: usize = 64;
/// For the runs of jobs that a machine no longer has, and those that it has forgotten.
const SPARE_OPEN: usize = 1024;
/// The limit may have been lowered since the machine had its orders. This also leaves room for its marks.
const SPARE_LOG_BYTES: u64 = 64 * 1024 * 1024;

fn time(ms: i64) -> Result<Timestamp, String> {
    Timestamp::from_millisecond(ms).ok().filter(|_| ms > 0).ok_or_else(|| "one of its times is none".into())
}

fn stored(time: Timestamp) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(time.as_millisecond() as u64)
}

pub fn phase_of(end: &End) -> Phase {
    match end.outcome() {
        Outcome::Succeeded => Phase::Succeeded,
        Outcome::Failed => Phase::Failed,
        Outcome::Cancelled => Phase::Cancelled,
        Outcome::TimedOut => Phase::TimedOut,
        Outcome::Lost | Outcome::Unspecified => Phase::Lost,
    }
}

fn attempt(number: usize, machine: &str, fired: &FiredAttempt) -> Result<Attempt, String> {
    let mut attempt = Attempt::default();
    (attempt.number, attempt.machine, attempt.started_at) = (number as u32, machine.into(), time(fired.started_ms)?);
    attempt.phase = fired.end.as_ref().map_or(Phase::Running, phase_of);
    if let Some(end) = &fired.end {
        (attempt.reason, attempt.exit_code) = (end.reason.clone(), end.exit_code);
        attempt.finished_at = Some(time(fired.finished_ms)?);
        tidy(&mut attempt.reason);
    }
    Ok(attempt)
}

pub fn check_output(output: &[LogChunk], attempts: usize, limit: u64) -> Result<(), String> {
    let is_sound = |chunk: &LogChunk| {
        (1..=attempts).contains(&(chunk.attempt as usize))
            && matches!(chunk.stream(), Stream::Stdout | Stream::Stderr)
            && !chunk.data.is_empty()
            && chunk.offset <= limit.saturating_add(SPARE_LOG_BYTES)
    };
    let follows = |pair: &[LogChunk]| {
        (pair[0].attempt, pair[0].offset + pair[0].data.len() as u64) <= (pair[1].attempt, pair[1].offset)
    };
    if output.iter().all(is_sound) && output.windows(2).all(follows) {
        Ok(())
    } else {
        Err("its output is out of order".into())
    }
}

fn row(
    standing: &Standing,
    version: &Version,
    mut fired: FiredRun,
    log_limit: u64,
) -> Result<fired_runs::FiredRun, String> {
    let machine = &standing.machine;
    let job: JobSpec = serde_json::from_str(&version.spec).map_err(|_| "its job's spec cannot be read")?;
    let mut spec = job.run();
    // As in a rollout's child, so that a retry runs where it ran.
    spec.rollout = None;
    spec.placement.labels.clear();
    spec.placement.machine = Some(machine.name.clone());
    let mut labels = version.labels.0.clone();
    labels.extend([(JOB_LABEL.into(), version.name.clone()), (FIRED_BY_LABEL.into(), machine.name.clone())]);

    let phase = if fired.phase.is_empty() { Phase::Running } else { fired.phase.parse()? };
    if phase == Phase::Queued || fired.attempts.len() > spec.retry.attempts as usize {
        return Err("its job allows no such run".into());
    }
    check_output(&fired.output, fired.attempts.len(), log_limit)?;
    let attempts = (1..).zip(&fired.attempts).map(|(number, fired)| attempt(number, &machine.name, fired));
    let mut earlier = attempts.collect::<Result<Vec<_>, _>>()?;
    // An attempt is the current one if it is in the run's own phase. Between two, and after a cancel there, none is.
    let current = earlier.pop_if(|last| last.phase == phase);
    tidy(&mut fired.reason);
    let stdout = fired.attempts.last().and_then(|last| last.end.as_ref()).filter(|_| phase.is_final()).map(End::stdout);
    Ok(fired_runs::FiredRun {
        name: run_names::fired(&version.name, &machine.uid.to_string(), fired.due_ms),
        labels: Json(labels),
        scope: spec.placement.cluster.clone().unwrap_or_default(),
        spec: to_json(&spec),
        scheduled_at: stored(time(fired.due_ms)?),
        phase: phase.as_str(),
        reason: Some(fired.reason).filter(|reason| !reason.is_empty()),
        exit_code: current.as_ref().and_then(|attempt| attempt.exit_code),
        finished_at: phase.is_final().then(|| time(fired.finished_ms)).transpose()?.map(stored),
        attempt: fired.attempts.len() as i32,
        started_at: current.map(|attempt| stored(attempt.started_at)),
        earlier: Some(earlier.iter().map(to_json).collect::<Vec<_>>().join(",")).filter(|earlier| !earlier.is_empty()),
        stdout: stdout.and_then(|stdout| match stdout {
            Stdout::Unspecified => None,
            Stdout::Whole => Some("Whole"),
            Stdout::Masked => Some("Masked"),
            Stdout::Cut => Some("Cut"),
        }),
        attempts: fired.output.iter().map(|chunk| chunk.attempt as i32).collect(),
        ends: fired.output.iter().map(|chunk| chunk.offset as i64 + chunk.data.len() as i64).collect(),
        streams: fired.output.iter().map(|chunk| chunk.stream).collect(),
        note: scheduled_note(&spec, &version.name, &job),
        times: fired.output.iter().map(|chunk| chunk.written_ms).collect(),
        chunks: fired.output.into_iter().map(|chunk| chunk.data.into()).collect(),
    })
}

/// Gives, for each run, why it is refused; or nothing.
pub async fn record_fired(context: &Context, machine: Uuid, runs: Vec<FiredRun>) -> Result<Vec<String>, Status> {
    if runs.len() > MAX_RUNS {
        return Err(Reason::Invalid.status(format!("one call may record {MAX_RUNS} runs at most")));
    }
    let standing = standing_of(&context.db, machine).await?;
    let posting = Posting::of(&standing)?;
    let was_given = |version: &&str| {
        posting.earlier.contains_key(*version) || posting.jobs.values().any(|job| job.version == *version)
    };
    let given: Vec<_> = runs.iter().map(|run| &*run.version).filter(was_given).collect();
    let versions = context.db.versions(&standing.project, &given).await?;

    let (mut rows, mut refusals) = (Vec::new(), Vec::new());
    for run in runs {
        let version = versions.get(&run.version).ok_or_else(|| "this machine was not given that job".to_owned());
        let made = version.and_then(|version| row(&standing, version, run, context.config.limits.log_bytes));
        refusals.push(made.map(|row| rows.push(row)).err().unwrap_or_default());
    }
    if !rows.is_empty() {
        context.db.record_fired(&standing.project, machine, &rows).await?;
    }
    // An agent never sends again what was refused, so the oldest make way instead.
    if rows.iter().any(|row| row.finished_at.is_none()) {
        let most = SPARE_OPEN + OPEN_PER_JOB * posting.jobs.len();
        let why =
            format!("machine {} has more than its limit of {most} runs that have not ended", standing.machine.name);
        context.db.abandon_oldest_fired(&standing.project, machine, most, &why).await?;
    }
    Ok(refusals)
}
