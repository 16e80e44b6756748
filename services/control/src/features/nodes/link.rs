//! What an edge calls: up come the state of its nodes, events and usage, and down go configs.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use futures::StreamExt;
use outrigger_db::{Error, Hint, Json, machines};
use outrigger_model::Kind;
use outrigger_proto::{
    Reason,
    internal::v1::{
        ConfigForNode, LinkRequest, LinkResponse, NodeEvent, NodeState, Projects, RecordRequest, link_response::Message,
    },
    v1::NodeConfig,
};
use outrigger_runtime::grpc::Replies;
use tonic::{Status, Streaming};
use uuid::Uuid;

use super::{Nodes, config::Catalogue};

/// All that a node's config is made of.
const CONFIG_HINTS: [Hint<'_>; 4] = [
    Hint::Changed(Kind::Machine),
    Hint::Changed(Kind::Provider),
    Hint::Changed(Kind::Project),
    Hint::Changed(Kind::Secret),
];
const HEARTBEAT: Duration = Duration::from_secs(2);

struct Link {
    nodes: Nodes,
    /// New for each stream. The nodes that an edge does not name again go offline with the old one.
    replica: Uuid,
    projects: HashMap<String, Project>,
}

#[derive(Default)]
struct Project {
    /// Each connected node, with its generation and what it was last sent.
    nodes: HashMap<Uuid, (u64, Option<NodeConfig>)>,
    news: Vec<machines::NodeState>,
    /// What the configs were last made of, and the project's revision then.
    catalogue: Option<Catalogue>,
    configured_at: i64,
}

fn event(event: NodeEvent) -> Option<machines::NodeEvent> {
    let mut json = serde_json::json!({"type": if event.connected { "Connected" } else { "Disconnected" }, "machine": event.machine});
    for (key, text) in
        [("reason", event.reason), ("error", event.error)].into_iter().filter(|(_, text)| !text.is_empty())
    {
        json[key] = text.into();
    }
    let at = SystemTime::UNIX_EPOCH + Duration::from_micros(event.at.try_into().ok()?);
    Some(machines::NodeEvent { machine: event.machine_uid.parse().ok()?, at, event: json })
}

impl Link {
    fn hear(&mut self, state: NodeState) {
        let (Some(project), Ok(machine)) = (self.projects.get_mut(&state.project), state.machine_uid.parse()) else {
            return;
        };
        if !state.connected {
            project.nodes.remove(&machine);
        } else if project.nodes.get(&machine).is_none_or(|(generation, _)| *generation != state.generation) {
            project.nodes.insert(machine, (state.generation, None));
        }
        // A node that has only registered is neither online nor offline yet.
        if state.ready || !state.connected {
            let NodeState { version, providers, troubles, listed, reason, .. } = state;
            project.news.push(machines::NodeState {
                machine,
                generation: state.generation as i64,
                version,
                online: state.ready,
                troubles: Json(troubles),
                models: Json(listed.into_iter().map(|state| (state.provider, state.models)).collect()),
                providers,
                reason,
            });
        }
    }

    /// The list of projects, if it has changed.
    async fn list_projects(&mut self) -> Result<Option<Message>, Status> {
        let names = self.nodes.db.projects().await?;
        let same = names.len() == self.projects.len() && names.iter().all(|name| self.projects.contains_key(name));
        self.projects =
            names.iter().map(|name| (name.clone(), self.projects.remove(name).unwrap_or_default())).collect();
        Ok((!same).then_some(Message::Projects(Projects { names })))
    }

    /// Records the news, and gives the configs that have changed.
    async fn reconcile(&mut self) -> Result<Vec<Message>, Status> {
        let (db, mut configs) = (&self.nodes.db, Vec::new());
        for (name, project) in
            self.projects.iter_mut().filter(|(_, project)| !project.nodes.is_empty() || !project.news.is_empty())
        {
            if !project.news.is_empty() {
                db.record_nodes(name, self.replica, &std::mem::take(&mut project.news)).await?;
            }
            let revision = db.head(name).await?.revision;
            if revision == project.configured_at && project.nodes.values().all(|(_, sent)| sent.is_some()) {
                continue;
            }
            let (mut since, catalogue) =
                (std::mem::replace(&mut project.configured_at, revision), self.nodes.catalogue(name).await?);
            if project.catalogue.as_ref().is_none_or(|last| !last.has_providers_of(&catalogue)) {
                since = 0;
            }
            let catalogue = &*project.catalogue.insert(catalogue);
            let new: Vec<_> =
                project.nodes.iter().filter(|(_, (_, sent))| sent.is_none()).map(|(uid, _)| *uid).collect();
            for machine in db.machines_changed(name, since, &new).await? {
                let Some((_, sent)) = project.nodes.get_mut(&machine.uid) else { continue };
                let Ok(draft) = catalogue
                    .draft(machine.clone())
                    .inspect_err(|error| tracing::error!(project = name, %error, "a node gets no config"))
                else {
                    continue;
                };
                if sent.as_ref() != Some(&draft) {
                    let config = self.nodes.issue(catalogue, &machine, sent.insert(draft).clone()).await?;
                    configs.push(Message::Config(ConfigForNode {
                        machine_uid: machine.uid.to_string(),
                        config: Some(config),
                    }));
                }
            }
        }
        Ok(configs)
    }
}

impl Nodes {
    /// Stores the events and the usage that an edge has gathered.
    pub async fn record(&self, request: RecordRequest) -> Result<(), Status> {
        let RecordRequest { sender, batch, events, uses } = request;
        if !uses.is_empty() {
            self.db
                .record_usage(sender.parse().map_err(|_| Reason::Invalid.status("a sender is a UUID"))?, batch, &uses)
                .await?;
        }
        let mut by_project: HashMap<String, Vec<_>> = HashMap::new();
        events.into_iter().for_each(|one| by_project.entry(one.project.clone()).or_default().extend(event(one)));
        for (project, events) in by_project {
            match self.db.record_node_events(&project, &events).await {
                Ok(()) | Err(Error::NoProject(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Serves one edge for as long as its stream lasts.
    pub fn link(&self, requests: Streaming<LinkRequest>) -> Replies<LinkResponse> {
        let mut link = Link { nodes: self.clone(), replica: Uuid::new_v4(), projects: HashMap::new() };
        let mut requests = requests.ready_chunks(16);
        Box::pin(async_stream::try_stream! {
            let (mut fleet, mut heartbeat) = (link.nodes.db.hints().receiver(&CONFIG_HINTS), tokio::time::interval(HEARTBEAT));
            heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                let (heard, beat) = tokio::select! {
                    biased;
                    // On a slow database a heartbeat is due in every turn, and must not keep the edge from being heard.
                    _ = heartbeat.tick() => (futures::FutureExt::now_or_never(requests.next()).flatten().unwrap_or_default(), true),
                    heard = requests.next() => match heard {
                        Some(heard) => (heard, false),
                        None => break,
                    },
                    _ = fleet.changed() => (Vec::new(), false),
                };
                if beat {
                    link.nodes.db.heartbeat(link.replica, Duration::ZERO, &[]).await?;
                }
                if let Some(projects) = link.list_projects().await? {
                    yield LinkResponse { message: Some(projects) };
                }
                for request in heard {
                    request?.nodes.into_iter().for_each(|state| link.hear(state));
                }
                for config in link.reconcile().await? {
                    yield LinkResponse { message: Some(config) };
                }
            }
        })
    }
}
