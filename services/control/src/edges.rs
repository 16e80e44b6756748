//! The stream of an edge: up comes the state of its nodes, and down go their configs.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use futures::StreamExt;
use outrigger_db::{
    Db, Hint, machines,
    resources::{Filter, Stored},
};
use outrigger_model::{
    Kind,
    kinds::{HostHeader, ProviderSpec, Site},
};
use outrigger_proto::{
    internal::v1::{
        ConfigForNode, LinkRequest, LinkResponse, NodeState, Projects, edge_service_server::EdgeService,
        link_response::Message,
    },
    v1::{NodeConfig, Origin},
};
use outrigger_runtime::grpc::Replies;
use tonic::{Request, Response, Status, Streaming};
use uuid::Uuid;

use crate::{Control, keys::Keys};

const HEARTBEAT: Duration = Duration::from_secs(2);

struct Link {
    db: Db,
    keys: Keys,
    /// New for each stream. The nodes that an edge does not name again go offline with the old one.
    replica: Uuid,
    projects: HashMap<String, Project>,
}

#[derive(Default)]
struct Project {
    /// Each connected node, with its generation and what it was last sent.
    nodes: HashMap<Uuid, (u64, Option<Vec<Origin>>)>,
    news: Vec<machines::NodeState>,
    providers: Vec<Uuid>,
    /// The project's revision when the configs were last made.
    configured_at: i64,
}

fn origins(providers: &[(String, ProviderSpec)], site: &Site) -> Vec<Origin> {
    let placed = providers.iter().filter(|(_, spec)| spec.placement.matches(site));
    placed
        .map(|(name, spec)| Origin {
            provider: name.clone(),
            url: spec.url.clone(),
            preserve_host: spec.host_header == HostHeader::Preserve,
        })
        .collect()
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
            let NodeState { version, providers, reason, .. } = state;
            project.news.push(machines::NodeState {
                machine,
                generation: state.generation as i64,
                version,
                online: state.ready,
                providers,
                reason,
            });
        }
    }

    /// The list of projects, if it has changed.
    async fn list_projects(&mut self) -> Result<Option<Message>, Status> {
        let names = self.db.projects().await?;
        let same = names.len() == self.projects.len() && names.iter().all(|name| self.projects.contains_key(name));
        self.projects =
            names.iter().map(|name| (name.clone(), self.projects.remove(name).unwrap_or_default())).collect();
        Ok((!same).then_some(Message::Projects(Projects { names })))
    }

    /// Records the news, and gives the configs that have changed.
    async fn reconcile(&mut self) -> Result<Vec<Message>, Status> {
        let mut configs = Vec::new();
        for (name, project) in
            self.projects.iter_mut().filter(|(_, project)| !project.nodes.is_empty() || !project.news.is_empty())
        {
            if !project.news.is_empty() {
                self.db.record_nodes(name, self.replica, &std::mem::take(&mut project.news)).await?;
            }
            let revision = self.db.head(name).await?.revision;
            if revision == project.configured_at && project.nodes.values().all(|(_, sent)| sent.is_some()) {
                continue;
            }
            project.configured_at = revision;
            let issued_at =
                self.db.now().await?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
            let stored = self.db.list_all(&Filter::all(name, Kind::Provider)).await?;
            let uids: Vec<_> = stored.iter().map(|provider| provider.uid).collect();
            // One that was deleted and made again has a fresh status, though no node has anything new to say.
            if std::mem::replace(&mut project.providers, uids) != project.providers {
                self.db.record_nodes(name, self.replica, &[]).await?;
            }
            let providers: Vec<_> = stored
                .into_iter()
                .filter_map(|Stored { name, spec, .. }| Some((name, serde_json::from_str(&spec).ok()?)))
                .collect();
            for machine in self.db.list_all(&Filter::all(name, Kind::Machine)).await? {
                let uid = machine.uid;
                let Some((_, sent)) = project.nodes.get_mut(&uid) else { continue };
                let origins = origins(&providers, &machine.into_machine().0);
                if sent.as_ref() != Some(&origins) {
                    let config =
                        NodeConfig { machine_uid: uid.to_string(), issued_at, origins: sent.insert(origins).clone() };
                    configs.push(Message::Config(ConfigForNode {
                        machine_uid: uid.to_string(),
                        config: Some(self.keys.signer.get().sign(&config)),
                    }));
                }
            }
        }
        Ok(configs)
    }
}

#[tonic::async_trait]
impl EdgeService for Control {
    type LinkStream = Replies<LinkResponse>;

    async fn link(&self, request: Request<Streaming<LinkRequest>>) -> Result<Response<Self::LinkStream>, Status> {
        let mut link =
            Link { db: self.db.clone(), keys: self.keys.clone(), replica: Uuid::new_v4(), projects: HashMap::new() };
        let mut requests = request.into_inner().ready_chunks(16);
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let (mut fleet, mut heartbeat) = (link.db.hints().subscribe(Hint::Fleet), tokio::time::interval(HEARTBEAT));
            heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                let (heard, beat) = tokio::select! {
                    biased;
                    _ = heartbeat.tick() => (Vec::new(), true),
                    heard = requests.next() => match heard {
                        Some(heard) => (heard, false),
                        None => break,
                    },
                    () = fleet.next() => (Vec::new(), false),
                };
                if beat {
                    link.db.heartbeat(link.replica, &[]).await?;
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
        })))
    }
}
