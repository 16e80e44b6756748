//! Following the kinds that the Cluster's spec names, and telling control how that goes.

use std::{convert::Infallible, sync::Arc, time::Duration};

use outrigger_client::{Client, Reason};
use outrigger_dial::Backoff;
use outrigger_proto::v1::{KindReport, ReportRequest, kind_report::State};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{copy::Copy, follow::Follower, probes::Health};

/// Reports that come closer than this go together.
const LEAST_PAUSE: Duration = Duration::from_millis(200);

struct Followed {
    report: watch::Receiver<KindReport>,
    heard: watch::Receiver<Instant>,
    _task: AbortOnDropHandle<()>,
}

/// Ends only if the token cannot do this.
pub async fn run(
    control: Client,
    kube: kube::Client,
    groups: &[String],
    health: &Health,
) -> anyhow::Result<Infallible> {
    let mut backoff = Backoff::up_to(crate::timeouts(&control).longest_backoff());
    loop {
        // Control may come back from a backup, so after any break every kind is compared anew.
        let Err(error) = keep(&control, &kube, groups, health, &mut backoff).await;
        if matches!(error.reason(), Some(Reason::Unauthenticated | Reason::Forbidden)) {
            return Err(anyhow::Error::from(error).context(crate::NEEDS_TOKEN));
        }
        if health.control.lock().replace(error.to_string()) != Some(error.to_string()) {
            tracing::warn!("the operator is not connected, and keeps trying: {error}");
        }
        backoff.wait().await;
    }
}

async fn keep(
    control: &Client,
    kube: &kube::Client,
    groups: &[String],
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
        let report = ReportRequest { version: crate::VERSION.into(), kinds, kubectl_groups: groups.to_vec() };
        let answer = control.report_mirror(report).await?;
        *health.control.lock() = None;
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
