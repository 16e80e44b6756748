//! Keeps the directory's providers, Models, machines and clusters current, with a watch of each in each project.

use std::{collections::HashMap, sync::Arc, time::Duration};

use outrigger_dial::{Backoff, explain};
use outrigger_model::{
    Kind,
    kinds::{ClusterStatus, ModelSpec, ProviderSpec, Site},
};
use outrigger_proto::v1::{Event, Filter, WatchRequest, event::Type, watch_service_client::WatchServiceClient};
use tokio::{sync::watch, task::JoinSet};
use tonic::{Status, transport::Channel};
use uuid::Uuid;

use crate::directory::{Cluster, Directory};

/// Sets `synced` once every project has had its first lists.
pub async fn follow(
    channel: Channel,
    directory: Arc<Directory>,
    mut projects: watch::Receiver<Option<Vec<String>>>,
    synced: watch::Sender<bool>,
) {
    // Dropping a project's set ends its watches.
    let mut followed: HashMap<String, (JoinSet<()>, Vec<watch::Receiver<bool>>)> = HashMap::new();
    while projects.changed().await.is_ok() {
        let names = projects.borrow_and_update().clone().unwrap_or_default();
        for (gone, _) in followed.extract_if(|name, _| !names.contains(name)) {
            directory.set_providers(&gone, Vec::new(), true);
            directory.set_models(&gone, Vec::new(), true);
            directory.set_clusters(&gone, Vec::new(), true);
            directory.set_machines(&gone, Vec::new(), true);
        }
        for name in names {
            followed.entry(name).or_insert_with_key(|project| {
                let mut watches = JoinSet::new();
                let listed = [Kind::Provider, Kind::Model, Kind::Machine, Kind::Cluster].map(|kind| {
                    let (listed, receiver) = watch::channel(false);
                    watches.spawn(
                        Follower {
                            channel: channel.clone(),
                            directory: directory.clone(),
                            project: project.clone(),
                            kind,
                            listed,
                        }
                        .run(),
                    );
                    receiver
                });
                (watches, listed.into())
            });
        }
        let all_listed = async {
            for listed in followed.values_mut().flat_map(|(_, listed)| listed) {
                let _ = listed.wait_for(|listed| *listed).await;
            }
        };
        let mut newer = projects.clone();
        tokio::select! {
            () = all_listed => synced.send_modify(|synced| *synced = true),
            _ = newer.changed() => {}
        }
    }
}

struct Follower {
    channel: Channel,
    directory: Arc<Directory>,
    project: String,
    kind: Kind,
    listed: watch::Sender<bool>,
}

impl Follower {
    async fn run(self) {
        let mut backoff = Backoff::up_to(Duration::from_secs(1));
        loop {
            if let Err(status) = self.watch(&mut backoff).await {
                tracing::debug!(project = self.project, "no watch of {}: {}", self.kind.plural(), explain(&status));
            }
            backoff.wait().await;
        }
    }

    /// After a break it lists again. What it had serves until the new list is whole.
    async fn watch(&self, backoff: &mut Backoff) -> Result<(), Status> {
        let filter = Filter { project: self.project.clone(), kind: self.kind.to_string(), ..Filter::default() };
        let mut client = WatchServiceClient::new(self.channel.clone());
        let mut responses =
            client.watch(WatchRequest { filter: Some(filter), since: String::new() }).await?.into_inner();
        backoff.connected();
        let (mut pending, mut listing) = (Vec::new(), true);
        while let Some(response) = responses.message().await? {
            let ends_list = response.events.iter().any(|event| event.initial_events_end);
            pending.extend(response.events.into_iter().filter(|event| event.r#type() != Type::Bookmark));
            if ends_list || !listing {
                if self.kind == Kind::Provider {
                    self.directory.set_labels(&self.project, pending.iter().filter_map(labels).collect(), listing);
                }
                let events = pending.drain(..);
                match self.kind {
                    Kind::Provider => {
                        self.directory.set_providers(&self.project, events.filter_map(provider).collect(), listing)
                    }
                    Kind::Model => {
                        self.directory.set_models(&self.project, events.filter_map(model).collect(), listing)
                    }
                    Kind::Cluster => {
                        self.directory.set_clusters(&self.project, events.filter_map(cluster).collect(), listing)
                    }
                    _ => self.directory.set_machines(&self.project, events.filter_map(machine).collect(), listing),
                }
                listing = false;
                self.listed.send_replace(true);
            }
        }
        Ok(())
    }
}

fn labels(event: &Event) -> Option<(String, Option<outrigger_model::Labels>)> {
    let metadata = event.object.as_ref()?.metadata.as_ref()?;
    Some((metadata.name.clone(), (event.r#type() != Type::Deleted).then(|| metadata.labels.clone())))
}

fn provider(event: Event) -> Option<(String, Option<ProviderSpec>)> {
    let (exists, object) = (event.r#type() != Type::Deleted, event.object?);
    let name = object.metadata?.name;
    let spec = serde_json::from_str(&object.spec)
        .map(|spec: ProviderSpec| spec.resolved(&object.status))
        .inspect_err(|_| tracing::error!(provider = name, "a provider's spec cannot be read, so it is not served"));
    Some((name, spec.ok().filter(|_| exists)))
}

fn model(event: Event) -> Option<(String, Option<ModelSpec>)> {
    let (exists, object) = (event.r#type() != Type::Deleted, event.object?);
    Some((object.metadata?.name, serde_json::from_str(&object.spec).ok().filter(|_| exists)))
}

fn cluster(event: Event) -> Option<(String, Option<Cluster>)> {
    let (exists, object) = (event.r#type() != Type::Deleted, event.object?);
    let status = serde_json::from_str::<ClusterStatus>(&object.status).ok();
    Some((object.metadata?.name, status.filter(|_| exists).map(Cluster::from)))
}

fn machine(event: Event) -> Option<(Uuid, Option<Site>)> {
    let (exists, object) = (event.r#type() != Type::Deleted, event.object?);
    let metadata = object.metadata?;
    let drained =
        serde_json::from_str::<serde_json::Value>(&object.spec).is_ok_and(|spec| spec["node"]["drained"] == true);
    let site = Site { name: metadata.name, cluster: event.cluster, labels: metadata.labels, drained };
    Some((metadata.uid.parse().ok()?, exists.then_some(site)))
}
