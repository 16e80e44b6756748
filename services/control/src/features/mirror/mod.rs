//! Clusters, and the copies of Kubernetes objects that their operators keep.

mod cluster;
mod object;
mod status;

use std::time::Duration;

use outrigger_db::{
    Db, Error,
    mirror::Mirrored,
    quotas::{Weighed, resource_weight},
    resources::Filter,
};
use outrigger_model::{
    Kind,
    kinds::{ClusterSpec, ClusterStatus, to_json},
};
use outrigger_proto::{Reason, time::millis, v1::*};
use outrigger_runtime::Pace;
use tonic::Status;

use crate::{
    authz::{Authenticator, Subject},
    features::context::Context,
};

const MAX_CHANGES: usize = 1000;
const DIGESTS_PER_PAGE: i64 = 5000;
/// Deletions carry whole objects into the feed.
const DELETED_AT_ONCE: i64 = 100;
/// This is also how soon an operator hears of a new spec.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

fn mirrored(kind: &str) -> Result<Kind, Status> {
    let kind = kind.parse().ok().filter(|kind| matches!(kind, Kind::Mirrored(_)));
    kind.ok_or_else(|| Reason::Invalid.status("a mirrored kind is named like deployments.apps"))
}

/// The operator's token and the Kubernetes cluster that a Cluster has after a report. Manifests that were applied in the wrong
/// place must not take over its mirror, its architectures and its kubectl.
async fn whose(
    auth: &Authenticator,
    operator: &Subject,
    old: &ClusterStatus,
    uid: String,
) -> Result<(String, String), Status> {
    let ClusterStatus { operator_token: token, kubernetes_uid: known, .. } = old;
    // One that cannot tell is taken at its token's word.
    if uid.is_empty() && token == operator.account() {
        return Ok((token.clone(), known.clone()));
    }
    if !known.is_empty() && *known != uid && auth.find(token).await?.is_some() {
        return Err(Reason::AlreadyExists.status(format!(
            "cluster {} is the Kubernetes cluster whose kube-system has the uid {known}, and this operator finds {}. If this \
             one is to take its place, run `outrigger token revoke {token}`, and apply new manifests here",
            operator.cluster(),
            if uid.is_empty() { "none, or may not read it" } else { &uid },
        )));
    }
    Ok((operator.account().to_owned(), uid))
}

/// Takes an operator's report, and tells it what to mirror.
pub async fn report(
    context: &Context,
    auth: &Authenticator,
    operator: &Subject,
    request: &ReportRequest,
) -> Result<ReportResponse, Status> {
    let (project, cluster) = (operator.project(), operator.cluster());
    let (db, offline_after) = (&context.db, context.config.clusters.offline_after.get());
    let clusters = Filter::all(project, Kind::Cluster);
    let Some(stored) = db.find(&clusters, cluster).await?.pop() else {
        db.report_cluster(project, cluster, "{}").await?;
        return Ok(ReportResponse { cluster: cluster.to_owned(), ..ReportResponse::default() });
    };
    let spec: ClusterSpec = stored.parse_spec()?;
    let old: ClusterStatus = stored.parse_status()?;
    let (mut new, is_current) = status::of(&spec, &old, request);
    (new.last_synced_at, new.kubectl) = (old.last_synced_at, status::kubectl(request)?);
    (new.operator_token, new.kubernetes_uid) =
        whose(auth, operator, &old, status::plain(&request.kubernetes_uid)).await?;
    // A quiet cluster costs the feed one event in each third of the time after which it would be Offline.
    if new != old || db.operator_seen(project, cluster).await?.is_none_or(|ago| ago > offline_after / 3) {
        if is_current {
            let synced = request.kinds.iter().filter(|kind| kind.state() == kind_report::State::Synced);
            let silence = Duration::from_millis(synced.map(|kind| kind.heard_ms_ago).max().unwrap_or_default());
            let heard = db.now().await?.checked_sub(silence).and_then(|at| at.try_into().ok());
            new.last_synced_at = new.last_synced_at.max(heard);
        }
        db.report_cluster(project, cluster, &to_json(&new)).await?;
    }
    let mirror = spec
        .mirror
        .into_iter()
        .map(|source| KubernetesKind { api_version: source.api_version, kind: source.kind })
        .collect();
    let interval_ms = millis(LONGEST_INTERVAL.min(offline_after / 6));
    Ok(ReportResponse { mirror, cluster_uid: stored.uid.to_string(), interval_ms, cluster: cluster.to_owned() })
}

/// Gives, for each change, why it was refused, or nothing.
pub async fn write(
    Context { db, space, .. }: &Context,
    project: &str,
    cluster: &str,
    WriteRequest { kind, changes, fence }: WriteRequest,
) -> Result<Vec<String>, Status> {
    if changes.len() > MAX_CHANGES {
        return Err(Reason::Invalid
            .status(format!("{} changes in one call are more than the limit of {MAX_CHANGES}", changes.len())));
    }
    let kind = mirrored(&kind)?;
    let (objects, refusals): (Vec<_>, _) = changes.into_iter().map(object::admit).unzip();
    let objects: Vec<_> = objects.into_iter().flatten().collect();
    let weighed = objects.iter().map(|Mirrored { namespace, name, digest, labels, spec, status, .. }| {
        let weight = digest.as_ref().map_or(0, |_| resource_weight(spec.len() + status.len(), &labels.0));
        Weighed { cluster, namespace, name, weight }
    });
    space.admit(project, kind, &weighed.collect::<Vec<_>>()).await?;
    match db.write_mirrored(project, kind, cluster, &objects, fence).await {
        Err(Error::InUse) => {
            Err(Reason::Refused.status("the mirror must be compared anew: its operator was away, or there are two"))
        }
        written => Ok(written.map(|()| refusals)?),
    }
}

pub async fn digests(
    db: &Db,
    project: &str,
    cluster: &str,
    request: &ListDigestsRequest,
) -> Result<Vec<ObjectDigest>, Status> {
    let (kind, after) = (mirrored(&request.kind)?, [&*request.after_namespace, &*request.after_name]);
    if request.fence != 0 {
        db.fence_mirror(project, kind, cluster, request.fence).await?;
    }
    Ok(db.digests(project, kind, cluster, after, DIGESTS_PER_PAGE).await?)
}

/// Before a cluster is deleted, revokes its operator, which would make it again, and deletes its mirror.
/// A cluster that still has machines or objects cannot be deleted, so it keeps both.
async fn clear(db: &Db, project: &str, cluster: &str) -> Result<(), Status> {
    if db.has_own_resources(project, cluster).await? {
        return Ok(());
    }
    db.revoke_operators(project, cluster).await?;
    for kind in db.mirrored_kinds(project, cluster).await? {
        let kind = mirrored(&kind)?;
        loop {
            let page = db.digests(project, kind, cluster, [""; 2], DELETED_AT_ONCE).await?;
            if page.is_empty() {
                break;
            }
            let gone = page.into_iter().map(|ObjectDigest { namespace, name, .. }| Mirrored {
                namespace,
                name,
                ..Mirrored::default()
            });
            db.write_mirrored(project, kind, cluster, &gone.collect::<Vec<_>>(), 0).await?;
        }
    }
    Ok(())
}

/// Marks as Offline some of the clusters whose operator has been silent.
async fn drop_silent_operators(Context { db, uptime, config, .. }: Context) -> outrigger_db::Result<Pace> {
    let offline_after = config.clusters.offline_after.get();
    // After an outage of our own, operators have as long to return as after one of theirs.
    if uptime.active_for() < offline_after {
        return Ok(Pace::Idle);
    }
    let mut has_dropped = false;
    for (project, cluster) in db.silent_clusters(offline_after).await? {
        match cluster.parse_status::<ClusterStatus>() {
            Ok(mut status) => {
                status.phase = "Offline".into();
                status.reason = "its operator has stopped reporting".into();
                db.drop_silent_operator(&project, &cluster.name, offline_after, &to_json(&status)).await?;
                has_dropped = true;
            }
            Err(error) => tracing::error!(project, %error, "a cluster cannot be marked as offline"),
        }
    }
    Ok(Pace::again_if(has_dropped))
}
