//! The scheduler. Every replica runs it; of those that decide on one due time, the database takes the first.

mod decide;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use outrigger_db::{
    Db, Hint, Result,
    schedules::{DueSchedule, Firing, Occurrence},
};
use outrigger_identity::random;
use outrigger_model::{
    kinds::{JobSpec, JobStatus, to_json},
    names::JOB_LABEL,
};
use outrigger_runtime::{Lifecycle, Pace};

use self::decide::{Action, Decision, decide};
use crate::{resources::admit::Template, runs::naming};

const POLL: Duration = Duration::from_secs(5);
const TURNS_POLL: Duration = Duration::from_secs(1);
/// When a schedule that cannot be followed is tried again.
const BROKEN_RETRY: Duration = Duration::from_secs(60);
/// The most runs, and bytes of their specs, that one job adds in one round.
const RUNS_PER_ROUND: usize = 256;
const BYTES_PER_ROUND: usize = 256 * 1024;

pub fn start(lifecycle: &Lifecycle, db: &Db) {
    let (Lifecycle { tasks, admission, .. }, own) = (lifecycle, db.clone());
    tasks
        .every("scheduler", admission.clone(), POLL, Some(db.hints().receiver(Hint::Jobs)), move || round(own.clone()));
    let (turns, db) = (db.hints().receiver(Hint::Turns), db.clone());
    tasks.every("scheduled runs", admission.clone(), TURNS_POLL, Some(turns), move || {
        let db = db.clone();
        async move { db.advance_scheduled().await.map(Pace::again_if) }
    });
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
        template: None,
        occurrences: Vec::new(),
    }
}

fn firing(due: &DueSchedule) -> anyhow::Result<Firing> {
    let spec: JobSpec = serde_json::from_str(&due.job.spec)?;
    let schedule = spec.schedule.clone().unwrap_or_default();
    let (rule, after, now) = (schedule.rule()?, Timestamp::try_from(due.after)?, Timestamp::try_from(due.now)?);
    let jitter = || Duration::from_millis(u64::from_le_bytes(random()) % (schedule.jitter.millis() + 1));
    let decisions: Vec<_> = decide(&schedule, &rule, (after, now), due.open_run.as_deref(), jitter)
        .take((BYTES_PER_ROUND / due.job.spec.len()).clamp(1, RUNS_PER_ROUND))
        .collect();

    let after = decisions.last().map_or(after, |last| last.at);
    let mut status = JobStatus::default();
    status.next_due_at = rule.next_after(after);
    let mut labels = due.job.labels.0.clone();
    labels.insert(JOB_LABEL.into(), due.job.name.clone());
    let put_off = put_off(due);
    Ok(Firing {
        after: after.try_into()?,
        due: status.next_due_at.map_or(Ok(put_off.due), TryInto::try_into)?,
        status: to_json(&status),
        template: Some(Template::new(&due.project, &spec.run()).own_run(String::new(), labels)),
        occurrences: decisions
            .into_iter()
            .map(|decision| occurrence(&due.job.name, decision))
            .collect::<anyhow::Result<_>>()?,
        ..put_off
    })
}

fn occurrence(job: &str, Decision { at, due, deadline, action }: Decision) -> anyhow::Result<Occurrence> {
    let waiting = || Some("it waits for the job's earlier runs to end".to_owned());
    let (action, reason) = match action {
        Action::Start => ("start", None),
        Action::Hold => ("hold", waiting()),
        Action::Replace => ("replace", waiting()),
        Action::Skip(why) => ("skip", Some(why)),
    };
    Ok(Occurrence {
        name: naming::name(job, ""),
        at: at.try_into()?,
        due: due.try_into()?,
        deadline: deadline.map(TryInto::try_into).transpose()?,
        action: action.into(),
        reason,
    })
}
