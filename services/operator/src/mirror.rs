//! Following the kinds that the Cluster's spec names, and telling control how that goes.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use outrigger_client::{Client, Reason};
use outrigger_dial::{Backoff, root_cause};
use outrigger_proto::v1::{KindReport, ReportRequest, kind_report::State};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{copy::Copy, follow::Follower, probes::Health};

/// Reports that come closer than this go together.
const LEAST_PAUSE: Duration = Duration::from_millis(200);

const PATIENCE: Duration = Duration::from_secs(15);

struct Followed {
    report: watch::Receiver<KindReport>,
    heard: watch::Receiver<Instant>,
    _task: AbortOnDropHandle<()>,
}

/// The uid of kube-system, which tells this cluster from any other. It is empty if the operator may not read that.
async fn kubernetes_uid(kube: &kube::Client, health: &Health, backoff: &mut Backoff) -> String {
    let namespaces = Api::<Namespace>::all(kube.clone());
    loop {
        match timeout(PATIENCE, namespaces.get_metadata("kube-system")).await {
            Ok(Ok(found)) => return found.metadata.uid.unwrap_or_default(),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => return String::new(),
            Ok(Err(error)) => health.trouble(format!("it cannot reach Kubernetes: {}", root_cause(&error))),
            Err(_) => health.trouble("Kubernetes does not answer".into()),
        }
        backoff.wait().await;
    }
}

/// Ends only if the token cannot do this, or is for another Kubernetes cluster.
pub async fn run(
    control: Client,
    kube: kube::Client,
    groups: &[String],
    health: &Health,
) -> anyhow::Result<Infallible> {
    let mut backoff = Backoff::up_to(crate::timeouts(&control).longest_backoff());
    let kubernetes_uid = kubernetes_uid(&kube, health, &mut backoff).await;
    anyhow::ensure!(
        groups.is_empty() || !kubernetes_uid.is_empty(),
        "with --kubectl the operator must be able to get the namespace kube-system; apply `outrigger operator manifests --rbac-only`"
    );
    let own = ReportRequest {
        version: crate::VERSION.into(),
        kinds: Vec::new(),
        kubectl_groups: groups.to_vec(),
        kubernetes_uid,
    };
    loop {
        // Control may come back from a backup, so after any break every kind is compared anew.
        let Err(error) = keep(&control, &kube, &own, health, &mut backoff).await;
        if error.reason() == Some(Reason::AlreadyExists) {
            return Err(error.into());
        }
        if matches!(error.reason(), Some(Reason::Unauthenticated | Reason::Forbidden)) {
            return Err(anyhow::Error::from(error).context(crate::NEEDS_TOKEN));
        }
        health.trouble(error.to_string());
        backoff.wait().await;
    }
}

async fn keep(
    control: &Client,
    kube: &kube::Client,
    own: &ReportRequest,
    health: &Health,
    backoff: &mut Backoff,
) -> outrigger_client::Result<Infallible> {
    let (mut followed, has_news) = (Vec::<Followed>::new(), Arc::new(Notify::new()));
    let (mut cluster_uid, mut pruned_for) = (String::new(), None);
    loop {
        let kinds: Vec<_> = followed
            .iter()
            .map(|one| KindReport {
                heard_ms_ago: one.heard.borrow().elapsed().as_millis() as u64,
                ..one.report.borrow().clone()
            })
            .collect();
        let answer = control.report_mirror(ReportRequest { kinds, ..own.clone() }).await?;
        health.note_reported();
        backoff.connected();
        if std::mem::replace(&mut cluster_uid, answer.cluster_uid) != cluster_uid {
            tracing::info!(cluster = answer.cluster, "the operator is connected");
            followed.clear();
        }
        followed.retain(|one| answer.mirror.iter().any(|source| one.report.borrow().source.as_ref() == Some(source)));
        for source in answer.mirror {
            if !followed.iter().any(|one| one.report.borrow().source.as_ref() == Some(&source)) {
                let (report, receiver) = watch::channel(KindReport {
                    source: Some(source),
                    state: State::Syncing.into(),
                    ..KindReport::default()
                });
                let (answered, heard) = watch::channel(Instant::now());
                let follower = Follower {
                    control: control.clone(),
                    kube: kube.clone(),
                    report,
                    has_news: has_news.clone(),
                    heard: answered,
                };
                followed.push(Followed {
                    report: receiver,
                    heard,
                    _task: AbortOnDropHandle::new(tokio::spawn(follower.run())),
                });
            }
        }

        // What is stored of any other kind is stale. That is certain only once each is known by name, or known to be absent.
        let name = |one: &Followed| {
            let report = one.report.borrow();
            (!report.kind.is_empty() || report.state() == State::NotServed).then(|| report.kind.clone())
        };
        let wanted: Option<Vec<_>> = followed.iter().map(name).collect();
        if let Some(names) = wanted.as_ref().filter(|_| wanted != pruned_for) {
            for stale in control.mirrored_kinds().await?.into_iter().filter(|kind| !names.contains(kind)) {
                tracing::info!("{stale} is no longer mirrored");
                let mut copy = Copy::new(control, stale);
                let stored = copy.stored().await?;
                copy.delete(stored.into_keys()).await?;
            }
        }
        pruned_for = wanted;
        sleep(LEAST_PAUSE).await;
        let _ =
            timeout(Duration::from_millis(answer.interval_ms).saturating_sub(LEAST_PAUSE), has_news.notified()).await;
    }
}
