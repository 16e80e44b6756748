//! What jobs and workflows share: a schedule, and the runs that are started from them.

mod scheduler;

use outrigger_db::{Db, Stored, apply::NewStatus, hooks::Hook, owned_runs::Owner};
use outrigger_model::{
    Labels, Spec,
    kinds::{Schedule, to_json},
};
pub use scheduler::start;
use tonic::Status;

use crate::features::{
    placement::Template,
    resources::{Draft, Request},
};

/// What each due time gives.
pub struct DueRun {
    pub template: Template,
    pub labels: Labels,
    /// Why it cannot start. It is then recorded as skipped.
    pub obstacle: Option<String>,
}

#[tonic::async_trait]
pub trait Scheduled: Spec + Send + Sync + 'static {
    /// Of its two loops.
    const LOOPS: [&str; 2];

    fn schedule(&self) -> Option<&Schedule>;

    async fn due_run(&self, db: &Db, project: &str, stored: &Stored) -> outrigger_db::Result<DueRun>;
}

/// Has the schedule stored with its resource.
pub fn admit(schedule: Option<&Schedule>, draft: &mut Draft) {
    // This is all that its due times depend on. When it changes, they are counted from then.
    let timing =
        schedule.filter(|schedule| !schedule.suspend).map(|schedule| to_json(&(&schedule.cron, &schedule.time_zone)));
    if timing.is_none() {
        draft.item.new_status = Some(NewStatus { status: draft.item.first_status.clone(), seen: None });
    }
    draft.item.hook = Some(Hook::new("on_scheduled_applied").with_argument(timing));
}

/// Deletes one with its schedule, and cancels its runs that wait.
pub async fn delete<S: Scheduled>(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
    let (db, why) = (&request.context.db, format!("its {} was deleted", S::KIND.singular()));
    // The hook cancels those that are left, but in one write.
    db.cancel_waiting_runs(request.project, &Owner::named(S::KIND, &found.name), &why).await?;
    let deleted = request.delete(&found, Some(Hook::new("on_scheduled_deleted").with_argument(why))).await?;
    db.runs_moved(request.project, []);
    Ok(deleted)
}
