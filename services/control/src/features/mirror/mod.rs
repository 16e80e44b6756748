//! What operators call, and noticing that one has stopped.

mod object;
mod status;

use std::{sync::Arc, time::Duration};

use outrigger_db::{Db, mirror::Mirrored, resources::Filter};
use outrigger_model::{
    Kind, Role,
    kinds::{ClusterSpec, ClusterStatus, to_json},
};
use outrigger_proto::{
    Reason,
    time::millis,
    v1::{mirror_service_server::MirrorService, *},
};
use outrigger_runtime::{Lifecycle, Pace};
use tonic::{Request, Response, Status};

use crate::{Control, auth::Principal, recovery::Recovery};

const MAX_CHANGES: usize = 1000;
const DIGESTS_PER_PAGE: i64 = 5000;
/// Deletions carry whole objects into the feed.
const DELETED_AT_ONCE: i64 = 100;
/// This is also how soon an operator hears of a new spec.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

pub fn start(lifecycle: &Lifecycle, db: &Db, recovery: Arc<Recovery>, offline_after: Duration) {
    let db = db.clone();
    lifecycle.tasks.every(
        "operators",
        lifecycle.admission.clone(),
        LONGEST_INTERVAL.min(offline_after / 4),
        None,
        move || {
            // After an outage of our own, operators have as long to return as after one of theirs.
            let (db, is_settled) = (db.clone(), recovery.active_for() >= offline_after);
            async move {
                outrigger_db::Result::<_>::Ok(Pace::again_if(
                    is_settled && db.drop_silent_operators(offline_after).await?,
                ))
            }
        },
    );
}

/// The project and the cluster of an operator.
fn own(principal: &Principal) -> Result<(&str, &str), Status> {
    if principal.role() != Role::Operator || principal.cluster().is_empty() {
        return Err(Reason::Forbidden.status("only a cluster's own operator may keep its mirror"));
    }
    Ok((&principal.token().token.project, principal.cluster()))
}

fn mirrored(kind: &str) -> Result<Kind, Status> {
    let kind = kind.parse().ok().filter(|kind| matches!(kind, Kind::Mirrored(_)));
    kind.ok_or_else(|| Reason::Invalid.status("a mirrored kind is named like deployments.apps"))
}

impl Control {
    /// For a cluster that is about to be deleted. One that cannot be keeps its mirror. Its operator would make it again.
    pub(crate) async fn clear_mirror(&self, project: &str, cluster: &str) -> Result<(), Status> {
        if self.db.has_own_resources(project, cluster).await? {
            return Ok(());
        }
        self.db.revoke_operators(project, cluster).await?;
        for kind in self.db.mirrored_kinds(project, cluster).await? {
            let kind = mirrored(&kind)?;
            loop {
                let page = self.db.digests(project, kind, cluster, [""; 2], DELETED_AT_ONCE).await?;
                if page.is_empty() {
                    break;
                }
                let gone = page.into_iter().map(|ObjectDigest { namespace, name, .. }| Mirrored {
                    namespace,
                    name,
                    ..Mirrored::default()
                });
                self.db.write_mirrored(project, kind, cluster, &gone.collect::<Vec<_>>()).await?;
            }
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl MirrorService for Control {
    async fn report(&self, request: Request<ReportRequest>) -> Result<Response<ReportResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let (project, cluster) = own(&principal)?;
        let clusters = Filter::all(project, Kind::Cluster);
        let Some(stored) = self.db.find(&clusters, cluster).await?.pop() else {
            self.db.report_cluster(project, cluster, "{}").await?;
            return Ok(Response::new(ReportResponse { cluster: cluster.to_owned(), ..ReportResponse::default() }));
        };
        let spec: ClusterSpec = serde_json::from_str(&stored.spec).unwrap_or_default();
        let old: ClusterStatus = serde_json::from_str(&stored.status).unwrap_or_default();
        let (mut new, is_current) = status::of(&spec, request.get_ref());
        new.last_synced_at = old.last_synced_at;
        // A quiet cluster costs the feed one event in each third of the time after which it would be Offline.
        if new != old || self.db.operator_seen(project, cluster).await?.is_none_or(|ago| ago > self.offline_after / 3) {
            if is_current {
                let synced = request.get_ref().kinds.iter().filter(|kind| kind.state() == kind_report::State::Synced);
                let silence = Duration::from_millis(synced.map(|kind| kind.heard_ms_ago).max().unwrap_or_default());
                let heard = self.db.now().await?.checked_sub(silence).and_then(|at| at.try_into().ok());
                new.last_synced_at = new.last_synced_at.max(heard);
            }
            self.db.report_cluster(project, cluster, &to_json(&new)).await?;
        }
        let mirror = spec
            .mirror
            .into_iter()
            .map(|source| KubernetesKind { api_version: source.api_version, kind: source.kind })
            .collect();
        let interval_ms = millis(LONGEST_INTERVAL.min(self.offline_after / 6));
        Ok(Response::new(ReportResponse {
            mirror,
            cluster_uid: stored.uid.to_string(),
            interval_ms,
            cluster: cluster.to_owned(),
        }))
    }

    async fn write(&self, request: Request<WriteRequest>) -> Result<Response<WriteResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let ((project, cluster), WriteRequest { kind, changes }) = (own(&principal)?, request.into_inner());
        if changes.len() > MAX_CHANGES {
            return Err(Reason::Invalid
                .status(format!("{} changes in one call are more than the limit of {MAX_CHANGES}", changes.len())));
        }
        let (kind, (objects, refusals)): (_, (Vec<_>, _)) =
            (mirrored(&kind)?, changes.into_iter().map(object::admit).unzip());
        self.db.write_mirrored(project, kind, cluster, &objects.into_iter().flatten().collect::<Vec<_>>()).await?;
        Ok(Response::new(WriteResponse { refusals }))
    }

    async fn list_digests(
        &self,
        request: Request<ListDigestsRequest>,
    ) -> Result<Response<ListDigestsResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let ((project, cluster), ListDigestsRequest { kind, after_namespace, after_name }) =
            (own(&principal)?, request.get_ref());
        let objects =
            self.db.digests(project, mirrored(kind)?, cluster, [after_namespace, after_name], DIGESTS_PER_PAGE).await?;
        Ok(Response::new(ListDigestsResponse { objects }))
    }

    async fn list_kinds(&self, request: Request<ListKindsRequest>) -> Result<Response<ListKindsResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let (project, cluster) = own(&principal)?;
        Ok(Response::new(ListKindsResponse { kinds: self.db.mirrored_kinds(project, cluster).await? }))
    }
}
