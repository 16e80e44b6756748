//! The limits on runs that wait: in one lane, of one token, and of one project. Without them, callers who are quicker than
//! the machines would fill the database, and their writes would take its time from the runs.

use std::{collections::HashMap, time::Duration};

use outrigger_db::{
    Db,
    apply::Item,
    quotas::{LANE_WEIGHT, PARENT_WEIGHT, run_weight},
};
use outrigger_proto::retry_later;
use tonic::Status;
use uuid::Uuid;

use crate::{config::Limits, store::Quota};

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Backlog {
    db: Db,
    lanes: Quota<Uuid>,
    /// Each has half of its project's room, so that one cannot shut out the others.
    starters: Quota<(String, String)>,
    projects: Quota<String>,
}

fn too_many(whose: &str, limit: u64) -> Status {
    let why = format!(
        "the queue is full: {whose} is at its limit of {limit} runs that wait, where a large run, a rollout, a workflow, and \
         each placement or concurrency key count as several"
    );
    retry_later(why, RETRY_AFTER)
}

impl Backlog {
    pub fn new(db: &Db, limits: &Limits) -> Self {
        Self {
            db: db.clone(),
            lanes: Quota::new(limits.queued_runs),
            starters: Quota::new(limits.project_queued_runs.div_ceil(2)),
            projects: Quota::new(limits.project_queued_runs),
        }
    }

    fn full_lane(&self) -> Status {
        let why = format!("the queue is full: its limit is {} runs that wait for the same machines", self.lanes.limit);
        retry_later(why, RETRY_AFTER)
    }

    /// Judges a call by its first run, so that under overload a refusal costs little.
    pub fn refuse_early(&self, lane: Uuid) -> Result<(), Status> {
        if self.lanes.is_known_full(&lane) { Err(self.full_lane()) } else { Ok(()) }
    }

    /// A call is taken whole while there is any room, or if it only repeats runs that are stored.
    pub async fn admit(&self, project: &str, starter: String, items: &[Item]) -> Result<(), Status> {
        let (mut lanes, mut all, mut weight) = (HashMap::<_, Vec<_>>::new(), Vec::new(), 0);
        for (item, run) in items.iter().filter_map(|item| Some((item, item.run?))) {
            all.push(item.name.as_str());
            weight += run_weight(&item.spec);
            match run.lane {
                Some(lane) => lanes.entry(lane).or_default().push(item.name.as_str()),
                None => weight += PARENT_WEIGHT,
            }
        }
        if all.is_empty() {
            return Ok(());
        }
        weight += LANE_WEIGHT * lanes.keys().filter(|lane| !self.lanes.has_seen(lane)).count() as u64;

        let db = &self.db;
        let own = db.weight_of_waiting(project, Some(&starter));
        let refusal = if !self.starters.take((project.to_owned(), starter.clone()), weight, own).await? {
            Some(too_many(&starter, self.starters.limit))
        } else if !self.projects.take(project.to_owned(), weight, db.weight_of_waiting(project, None)).await? {
            Some(too_many(&format!("project {project}"), self.projects.limit))
        } else {
            None
        };
        if let Some(refusal) = refusal {
            return if db.has_runs(project, &all).await? { Ok(()) } else { Err(refusal) };
        }
        for (lane, runs) in lanes {
            let has_room = self.lanes.take(lane, runs.len() as u64, db.queued_in(lane, self.lanes.limit)).await?;
            if !has_room && !db.has_runs(project, &runs).await? {
                return Err(self.full_lane());
            }
        }
        Ok(())
    }
}
