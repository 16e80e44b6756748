//! The Daemon kind, and reading its logs. `standing` decides what each machine runs.

use outrigger_db::{Db, Stored, apply::NewStatus, hooks::Hook, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{DaemonSpec, DaemonStatus},
};
use outrigger_proto::v1::{DaemonChunk, ReadDaemonLogRequest};
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    features::{
        context::Context,
        resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
        standing,
    },
    store::find_one,
};

#[tonic::async_trait]
impl Behaviour for DaemonSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.placement.cluster)
    }

    fn secrets(&self) -> Vec<&str> {
        self.secrets.values().map(String::as_str).collect()
    }

    fn powers(&self) -> Vec<Power> {
        vec![Power::to_run(&self.placement, &self.user)]
    }

    fn first_status(&self) -> Value {
        json!(DaemonStatus::default())
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        // Whoever waits for Ready after a change must not see the Ready of before.
        draft.item.new_status = Some(NewStatus { status: draft.item.first_status.clone(), seen: None });
        draft.item.hook = Some(Hook::new("on_standing_applied"));
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(Hook::new("on_daemon_deleted"))).await
    }

    async fn complete(db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        standing::add_machines(db, &filter.project, found).await
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        standing::start(context);
        Ok(())
    }
}

/// `daemons` are those whose logs the caller may read.
pub async fn read_log(db: &Db, daemons: &Filter, request: &ReadDaemonLogRequest) -> Result<Vec<DaemonChunk>, Status> {
    let daemon = find_one(db, daemons, &request.daemon).await?;
    let machine =
        find_one(db, &Filter { kind: Kind::Machine, allowed: None, ..daemons.clone() }, &request.machine).await?;
    Ok(db.read_daemon_log(daemon.uid, machine.uid, request.start, request.offset).await?)
}
