//! A checked spec, from which any number of runs can be made.

use std::{sync::Arc, time::Duration};

use outrigger_db::{Json, apply::Note, owned_runs::NewRun};
use outrigger_model::{
    Labels,
    kinds::{RunSpec, to_json},
};
use uuid::Uuid;

use super::{Need, Unplaced, wording};

/// A scheduled run with no `startDeadline` is marked as late if it has not started this long after it was due.
pub const LATE_AFTER: Duration = Duration::from_secs(5 * 60);

pub struct Template {
    pub project: String,
    pub spec: String,
    /// The cluster that its runs are confined to, or empty.
    pub scope: String,
    /// Absent if it needs no worker.
    pub need: Option<Arc<Need>>,
    pub lost_after_ms: i64,
    pub unplaced: Option<Unplaced>,
    /// As far as the spec alone says.
    pub note: Note,
}

impl Template {
    pub fn new(project: &str, spec: &RunSpec) -> Self {
        Self {
            project: project.to_owned(),
            spec: to_json(spec),
            scope: spec.placement.cluster.clone().unwrap_or_default(),
            need: (!spec.is_machineless()).then(|| Arc::new(Need::of(project, spec))),
            lost_after_ms: spec.lost_after().millis() as i64,
            unplaced: Unplaced::of(spec),
            note: wording::note(spec),
        }
    }

    pub fn is_workflow(&self) -> bool {
        self.note.steps.is_some()
    }

    pub fn is_rollout(&self) -> bool {
        self.need.is_none() && !self.is_workflow()
    }

    pub fn lane(&self) -> Option<Uuid> {
        self.need.as_ref().map(|need| need.lane)
    }

    /// A run for an owner to add.
    pub fn owned_run(&self, name: String, labels: Labels) -> NewRun {
        NewRun {
            name,
            labels: Json(labels),
            spec: self.spec.clone(),
            scope: self.scope.clone(),
            lane: self.lane(),
            lost_after_ms: self.lost_after_ms,
            note: self.note.clone(),
            ..NewRun::default()
        }
    }
}
