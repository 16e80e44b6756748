//! One kind: a list, and then a watch from where that ended.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use futures::StreamExt;
use kube::{
    Api,
    api::{ApiResource, ListParams, WatchEvent, WatchParams},
    core::GroupVersion,
};
use outrigger_client::Client;
use outrigger_dial::{Backoff, root_cause};
use outrigger_model::{MirroredKind, kinds::to_json, mirrored::plural};
use outrigger_proto::v1::{KindReport, kind_report::State};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use crate::{
    copy::{Change, Copy},
    object::Object,
    served,
};

const PAGE: u32 = 250;
/// Kubernetes ends each watch after this, so one that lasts much longer has lost its connection.
const WATCH_SECONDS: u32 = 30;
const PATIENCE: Duration = Duration::from_secs(45);
const GONE: u16 = 410;

pub struct Follower {
    pub control: Client,
    pub kube: kube::Client,
    pub report: watch::Sender<KindReport>,
    pub has_news: Arc<Notify>,
    /// When Kubernetes last answered.
    pub heard: watch::Sender<Instant>,
}

async fn in_time<T>(call: impl Future<Output = T>) -> anyhow::Result<T> {
    timeout(PATIENCE, call).await.map_err(|_| anyhow!("Kubernetes did not answer within {PATIENCE:?}"))
}

/// In no version.
#[derive(Debug, thiserror::Error)]
#[error("the cluster has no such kind")]
struct NotServed;

fn code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(status.code),

        _ => None,
    }
}

impl Follower {
    fn tell(&self, change: impl FnOnce(&mut KindReport)) {
        let before = self.report.borrow().clone();
        self.report.send_modify(change);
        let after = self.report.borrow();
        if (after.state, &after.reason) != (before.state, &before.reason) {
            tracing::info!(
                kind = after.source.as_ref().map(|source| &source.kind),
                reason = after.reason,
                "{:?}",
                after.state()
            );
        }
        if *after != before {
            self.has_news.notify_one();
        }
    }

    pub async fn run(self) {
        let new_backoff = || Backoff::up_to(crate::timeouts(&self.control).longest_backoff());
        let mut backoff = new_backoff();
        loop {
            let began = Instant::now();
            let Err(error) = self.follow().await;
            let (state, reason) = match (code(&error), error.downcast_ref()) {
                _ if error.is::<NotServed>() => (State::NotServed, error.to_string()),
                // After a 404, discovery says what has become of the kind.
                (Some(GONE | 404), _) => (State::Syncing, String::new()),
                (Some(403), _) => (
                    State::Forbidden,
                    "the operator may not list and watch it; apply `outrigger operator manifests --cluster NAME --rbac-only`".into(),
                ),

                (_, Some(kube::Error::Api(status))) => (State::Failed, status.message.clone()),
                // serde's words could quote a Secret.
                (_, Some(kube::Error::SerdeError(_))) => {
                    (State::Failed, "Kubernetes sent JSON that cannot be read".into())
                }
                _ => (State::Failed, root_cause(&*error)),
            };
            self.tell(|report| {
                (report.state, report.reason) = (state.into(), reason);
                if state == State::NotServed {
                    report.kind.clear();
                }
            });
            if began.elapsed() > PATIENCE {
                backoff = new_backoff();
            }
            backoff.wait().await;
        }
    }

    /// The kind is found in any letter case, and by its plural too.
    async fn discover(&self) -> anyhow::Result<ApiResource> {
        let source = self.report.borrow().source.clone().unwrap_or_default();
        let version: GroupVersion = source.api_version.to_ascii_lowercase().parse()?;
        let group = match in_time(kube::discovery::group(&self.kube, &version.group)).await? {
            Err(kube::Error::Discovery(_)) => return Err(NotServed.into()),
            group => group?,
        };
        let resources =
            group.versions().flat_map(|version| group.versioned_resources(version)).map(|(resource, _)| resource);
        let is_named = |resource: &ApiResource| {
            [&resource.kind, &resource.plural].into_iter().any(|name| plural(name) == plural(&source.kind))
        };
        let found =
            resources.filter(is_named).max_by_key(|resource| resource.version == version.version).ok_or(NotServed)?;
        // Its objects are still there, so their copies stay.
        anyhow::ensure!(
            found.version == version.version,
            "the cluster has it as {}, and not as {}",
            found.api_version,
            source.api_version
        );
        Ok(found)
    }

    async fn describe(&self, resource: &ApiResource) -> anyhow::Result<()> {
        let served = in_time(served::describe(&self.kube, resource)).await??;
        self.tell(|report| report.served = to_json(&served));
        Ok(())
    }

    async fn follow(&self) -> anyhow::Result<Infallible> {
        let resource = self.discover().await?;
        let name = MirroredKind::new(&resource.plural, &resource.group).context("its name is too long")?;
        self.tell(|report| name.as_str().clone_into(&mut report.kind));
        self.describe(&resource).await?;
        let (api, mut copy) =
            (Api::<Object>::all_with(self.kube.clone(), &resource), Copy::new(&self.control, name.as_str().into()));

        let (mut stale, mut page) = (copy.stored().await?, ListParams::default().limit(PAGE));
        let mut version = loop {
            let list = in_time(api.list(&page)).await??;
            let changes: Vec<_> = list.items.into_iter().map(|object| Change::to(object, &resource)).collect();
            changes.iter().for_each(|change| copy.note_stub(change));
            copy.write(
                changes
                    .into_iter()
                    .filter(|change| stale.remove(&change.key).is_none_or(|digest| digest != change.digest()))
                    .collect(),
            )
            .await?;
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                break list.metadata.resource_version.unwrap_or_default();
            }
        };
        copy.delete(stale.into_keys()).await?;

        loop {
            let (began, events) =
                (Instant::now(), in_time(api.watch(&WatchParams::default().timeout(WATCH_SECONDS), &version)).await??);
            // Those that come while a write is in flight go together in the next.
            let mut batches = pin!(events.ready_chunks(PAGE as usize));
            let mut is_doubted = false;
            self.heard.send_replace(Instant::now());
            loop {
                // A watch that is refused gives its error as its first event, so it counts only once it has lasted.
                let batch = if std::mem::replace(&mut is_doubted, true) {
                    self.tell(|report| {
                        (report.state, report.reason, report.refused) =
                            (State::Synced.into(), String::new(), copy.refused())
                    });
                    in_time(batches.next()).await?
                } else {
                    let Ok(batch) = timeout(Duration::from_millis(100), batches.next()).await else { continue };
                    batch
                };
                let Some(batch) = batch else { break };
                let mut changes = Vec::new();
                let read = batch.into_iter().try_for_each(|event| {
                    let (object, exists) = match event? {
                        WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                        WatchEvent::Deleted(object) => (object, false),
                        WatchEvent::Bookmark(bookmark) => {
                            version = bookmark.metadata.resource_version;
                            return Ok(());
                        }
                        WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                    };
                    version = object.object.metadata.resource_version.clone().unwrap_or_default();
                    changes.push(if exists { Change::to(object, &resource) } else { Change::away(&object.object) });
                    Ok(())
                });
                copy.write(changes).await?;
                read?;
                self.heard.send_replace(Instant::now());
            }
            tokio::time::sleep_until(began + Duration::from_secs(1)).await;
            copy.check_fence().await?;
            // A custom kind's columns can change, and so can the right to read them.
            if resource.group.contains('.') {
                self.describe(&resource).await?;
            }
        }
    }
}
