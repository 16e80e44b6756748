//! Jobs, and their schedules.

mod decide;
mod scheduler;

use outrigger_db::{Db, Stored, apply::NewStatus, hooks::Hook, owned_runs::Owner, resources::Filter};
use outrigger_model::{
    Invalid, Metadata,
    kinds::{JobSpec, to_json},
};
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    placement::Unplaced,
    resources::{Behaviour, Confinement, Creation, Draft, Request},
};

const DELETED: &str = "its job was deleted";

#[tonic::async_trait]
impl Behaviour for JobSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.placement.cluster)
    }

    fn secrets(&self) -> Vec<&str> {
        self.secrets.values().map(String::as_str).collect()
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        // This is all that its due times depend on. When it changes, they are counted from then.
        let timing = self
            .schedule
            .as_ref()
            .filter(|schedule| !schedule.suspend)
            .map(|schedule| to_json(&(&schedule.cron, &schedule.time_zone)));
        if timing.is_none() {
            draft.item.new_status = Some(NewStatus { status: draft.item.first_status.clone(), seen: None });
        }
        draft.item.hook = Some(Hook::new("on_job_applied").with_argument(timing));
        draft.unplaced = Unplaced::of(&self.run());
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        let db = &request.context.db;
        // The hook cancels those that are left, but in one write.
        db.cancel_waiting_runs(request.project, &Owner::job(&found.name), DELETED).await?;
        let deleted =
            request.delete(&found, Some(Hook::new("on_job_deleted").with_argument(DELETED.to_owned()))).await?;
        db.runs_moved(request.project, []);
        Ok(deleted)
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        scheduler::start(context);
        Ok(())
    }
}
