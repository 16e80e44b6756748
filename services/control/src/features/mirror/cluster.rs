//! The Cluster kind.

use std::collections::HashMap;

use outrigger_db::{Db, Stored, apply::NewStatus, hooks::Hook, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{ClusterSpec, ClusterStatus, to_json},
};
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

fn unreported() -> Value {
    json!({"phase": "Pending", "reason": "no operator has reported; see `outrigger operator manifests --help`"})
}

/// The status of a stored cluster once it has a new spec, if that must differ.
fn status_after(stored: &Stored, spec: &str) -> Result<Option<String>, Status> {
    let mut status: ClusterStatus = stored.parse_status()?;
    if status.phase.is_empty() && !outrigger_model::parse_spec::<ClusterSpec>(spec)?.mirror.is_empty() {
        return Ok(Some(unreported().to_string()));
    }
    if status.phase == "Ready" && stored.spec != spec {
        status.phase = "Syncing".into();
        return Ok(Some(to_json(&status)));
    }
    Ok(None)
}

#[tonic::async_trait]
impl Behaviour for ClusterSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, metadata: &Metadata) -> Confinement {
        Confinement::Cluster(metadata.name.clone())
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        Vec::new()
    }

    fn first_status(&self) -> Value {
        if self.mirror.is_empty() { json!({}) } else { unreported() }
    }

    fn admit(&self, _: &Context, _: &mut Draft) -> Result<(), Invalid> {
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        let mut own: HashMap<_, _> = drafts
            .iter_mut()
            .map(|draft| &mut draft.item)
            .filter(|item| item.kind == Kind::Cluster)
            .map(|item| (item.name.clone(), item))
            .collect();
        for item in own.values_mut() {
            // A machine that joins may make the cluster meanwhile, with an empty status.
            item.new_status = Some(NewStatus { status: item.first_status.clone(), seen: Some("{}".into()) });
        }
        let filter =
            Filter { names: Some(own.keys().cloned().collect()), ..Filter::all(request.project, Kind::Cluster) };
        for stored in request.context.db.list_all(&filter).await? {
            let Some(item) = own.get_mut(&stored.name) else { continue };
            let status = status_after(&stored, &item.spec)?.unwrap_or_else(|| stored.status.clone());
            item.new_status = Some(NewStatus { status, seen: Some(stored.status) });
        }
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        super::clear(&request.context.db, request.project, &found.name).await?;
        let in_use = format!("cluster {} still has machines or objects; delete them first", found.name);
        request.delete_unless_in_use(&found, Some(Hook::new("on_cluster_deleted")), &in_use).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        let period = super::LONGEST_INTERVAL.min(context.config.clusters.offline_after.get() / 4);
        context.every("operators", period, &[], super::drop_silent_operators);
        Ok(())
    }
}
