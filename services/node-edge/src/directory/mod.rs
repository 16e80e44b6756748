//! What the edge knows: providers, machines, where each node is, and so which seats there are.
//!
//! One lock covers it all. Each hook settles the seats and serves the queue before it returns, so no slot depends on
//! an event.

mod clusters;
mod entrances;
mod holders;
mod models;
mod requests;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Instant,
};

use outrigger_identity::{Peer, PeerRole};
use outrigger_model::kinds::{ModelSpec, Models, ProviderSpec, Site};
use outrigger_model::{Kind, Labels};
use outrigger_proto::{internal::v1::NodeState, v1::ProviderLoad};
use outrigger_runtime::Metrics;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::holders::Holders;
pub use self::{
    clusters::Cluster,
    entrances::{Entrances, Port, ProviderId},
    holders::Place,
    models::Target,
    requests::{Prospect, Ticket},
};
use crate::{
    node::Owner,
    replicas::Replica,
    slots::{Seat, SeatId, Slots},
};

const STATES_PER_MESSAGE: usize = 256;
const BYTES_PER_MESSAGE: usize = 1024 * 1024;

#[derive(Default)]
pub struct Directory {
    state: Mutex<State>,
    /// Changes with each machine, node and provider, and not with loads.
    changed: watch::Sender<()>,
    has_news: Notify,
    pub entrances: watch::Sender<Entrances>,
    /// From then on, other replicas get no slot here.
    pub retired: CancellationToken,
}

#[derive(Default)]
struct State {
    projects: HashMap<String, Project>,
    /// A site counts as drained here if its providers are.
    machines: HashMap<Uuid, (String, Site)>,
    holders: HashMap<Uuid, Holders>,
    /// The other replicas that this one follows.
    replicas: HashMap<String, Arc<Replica>>,
    is_stopping: bool,
    /// The latest state of each node that control has not been told. So it is bounded by the number of machines.
    news: HashMap<Uuid, NodeState>,
}

#[derive(Default)]
struct Project {
    providers: HashMap<String, Provider>,
    /// Each provider's, by which rules choose them.
    labels: HashMap<String, Labels>,
    models: HashMap<String, ModelSpec>,
    clusters: HashMap<String, Cluster>,
    slots: Slots<Place>,
}

struct Provider {
    spec: Arc<ProviderSpec>,
    /// The cluster of each machine that has served it, and what its origin last listed. A model whose machine is away is
    /// unavailable, and not unknown.
    models: HashMap<Uuid, (String, Vec<String>)>,
    /// When it last lost a seat.
    vacated: Option<Instant>,
}

impl State {
    /// Works out again which seats a machine has. A node's word alone gets it none: the placement must match too.
    fn reseat(&mut self, project: &str, machine: Uuid) {
        let Project { providers, slots, .. } = self.projects.entry(project.to_owned()).or_default();
        let site = self.machines.get(&machine).filter(|(own, _)| own == project).map(|(_, site)| site);
        let is_placed = |provider: &Provider| site.is_some_and(|site| provider.spec.is_placed_on(site));
        providers
            .values_mut()
            .filter(|provider| !is_placed(provider))
            .for_each(|provider| _ = provider.models.remove(&machine));
        let holders = self.holders.get_mut(&machine);

        let mut seats = Vec::new();
        if let Some((holder, site)) = holders.as_ref().and_then(|holders| holders.active(self.is_stopping)).zip(site) {
            for (state, load) in holder.offers().filter(|(state, _)| state.trouble.is_empty()) {
                let Some(provider) = providers.get_mut(&state.provider).filter(|provider| is_placed(provider)) else {
                    continue;
                };
                let models = (provider.spec.models == Models::Auto).then(|| state.models.clone());
                provider.models.insert(machine, (site.cluster.clone(), models.clone().unwrap_or_default()));
                let (place, cluster, capacity) = (holder.place.clone(), site.cluster.clone(), provider.spec.capacity);
                let is_here = matches!(place, Place::Here(_));
                let id = SeatId { machine, provider: state.provider.as_str().into() };
                let seat = Seat { id, place, is_here, cluster, models, capacity, load: load.clone(), used: 0 };
                seats.extend((!site.drained).then_some(seat));
            }
        }
        for name in slots.seat(machine, seats) {
            providers.entry(name).and_modify(|provider| provider.vacated = Some(Instant::now()));
        }
        let is_drained = site.is_some_and(|site| site.drained);
        let news = holders.and_then(|it| it.news(|name| providers.get(name).is_some_and(is_placed), is_drained));
        self.news.extend(news.map(|news| (machine, news)));
        if self.holders.get(&machine).is_some_and(Holders::is_empty) {
            self.holders.remove(&machine);
        }
    }

    /// Those of the machines that this replica or another holds, each with its project.
    fn held(&self, chosen: impl Fn(&Holders) -> bool) -> Vec<(String, Uuid)> {
        let held = self.holders.iter().filter(|(_, holders)| chosen(holders));
        held.map(|(machine, holders)| (holders.project.clone(), *machine)).collect()
    }

    fn reseat_all(&mut self, chosen: impl Fn(&Holders) -> bool) {
        self.held(chosen).into_iter().for_each(|(project, machine)| self.reseat(&project, machine));
    }
}

impl Directory {
    pub fn new(metrics: &Metrics) -> Arc<Self> {
        let directory = Arc::new(Self::default());
        let gauges = [
            metrics.gauge("gateway_slots_in_use", "Requests in flight on this replica's nodes"),
            metrics.gauge("gateway_queued_requests", "Requests that wait here for a slot"),
            metrics.gauge("edge_replicas", "Other replicas that this one follows"),
        ];
        let own = directory.clone();
        metrics.on_scrape(move || {
            let state = own.state.lock();
            let counts = state.projects.values().flat_map(|project| project.slots.census().into_values());
            let (in_use, queued) = counts.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
            gauges
                .iter()
                .zip([in_use, queued, state.replicas.len()])
                .for_each(|(gauge, count)| _ = gauge.set(count as i64));
            async {}
        });
        directory
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if !state.news.is_empty() {
            self.has_news.notify_one();
        }
        self.changed.send_replace(());
        result
    }

    /// What this replica carries for a project, and whom to ask for the rest.
    pub fn load(&self, project: &str) -> (Vec<ProviderLoad>, Vec<Arc<Replica>>) {
        let state = self.state.lock();
        let counts = state.projects.get(project).into_iter().flat_map(|project| project.slots.census());
        let loads = counts.map(|(provider, (in_flight, queued))| ProviderLoad {
            provider: provider.to_owned(),
            in_flight: in_flight as u64,
            queued: queued as u64,
        });
        (loads.collect(), state.replicas.values().cloned().collect())
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    async fn until<T>(&self, found: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            if let Some(found) = found(&self.state.lock()) {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    /// Sets or, with `None`, removes providers of a project. If `whole`, the project has no others.
    pub fn set_providers(&self, project: &str, changes: Vec<(String, Option<ProviderSpec>)>, whole: bool) {
        self.change(|state| {
            let providers = &mut state.projects.entry(project.to_owned()).or_default().providers;
            let mut differs = whole;
            providers.retain(|name, _| !whole || changes.iter().any(|(listed, _)| listed == name));
            for (name, spec) in changes {
                if providers.get(&name).map(|provider| &*provider.spec) != spec.as_ref() {
                    differs = true;
                    providers.remove(&name);
                    providers.extend(
                        spec.map(|spec| {
                            (name, Provider { spec: Arc::new(spec), models: HashMap::new(), vacated: None })
                        }),
                    );
                }
            }
            if differs {
                state.reseat_all(|holders| holders.project == project);
                self.entrances.send_if_modified(|entrances| entrances.set(project, &state.projects[project].providers));
            }
        });
    }

    /// The same, for their labels.
    pub fn set_labels(&self, project: &str, changes: Vec<(String, Option<Labels>)>, whole: bool) {
        self.change(|state| {
            let all = &mut state.projects.entry(project.to_owned()).or_default().labels;
            all.retain(|_, _| !whole);
            for (name, labels) in changes {
                all.remove(&name);
                all.extend(labels.map(|labels| (name, labels)));
            }
        });
    }

    /// Those of a provider or a machine. One that is not known has none.
    pub fn labels(&self, project: &str, kind: Kind, name: &str) -> Labels {
        let state = self.state.lock();
        let found = match kind {
            Kind::Provider => state.projects.get(project).and_then(|project| project.labels.get(name)),
            _ => state
                .machines
                .values()
                .find(|(own, site)| own == project && site.name == name)
                .map(|(_, site)| &site.labels),
        };
        found.cloned().unwrap_or_default()
    }

    pub fn provider_names(&self, project: &str) -> Vec<String> {
        self.state
            .lock()
            .projects
            .get(project)
            .map(|project| project.providers.keys().cloned().collect())
            .unwrap_or_default()
    }

    /// The same, for machines.
    pub fn set_machines(&self, project: &str, mut changes: Vec<(Uuid, Option<Site>)>, whole: bool) {
        self.change(|state| {
            if whole {
                let listed: HashSet<_> = changes.iter().map(|(machine, _)| *machine).collect();
                let gone =
                    state.machines.iter().filter(|(machine, (own, _))| own == project && !listed.contains(machine));
                changes.extend(gone.map(|(machine, _)| (*machine, None)));
            }
            for (machine, site) in changes {
                if state.machines.get(&machine).map(|(_, site)| site) != site.as_ref() {
                    state.machines.remove(&machine);
                    state.machines.extend(site.map(|site| (machine, (project.to_owned(), site))));
                    state.reseat(project, machine);
                }
            }
        });
    }

    pub fn machine_name(&self, machine: Uuid) -> Option<String> {
        self.state.lock().machines.get(&machine).map(|(_, site)| site.name.clone())
    }

    /// Waits until a node is known.
    pub async fn owner(&self, peer: Peer) -> Owner {
        self.until(|state| match peer.role {
            PeerRole::Operator => state.operator(peer.uid),
            _ => {
                let (project, site) = state.machines.get(&peer.uid)?;
                Some(Owner { project: project.clone(), name: site.name.clone(), operator: None })
            }
        })
        .await
    }

    /// For a new stream to control, which knows of no node.
    pub fn retell(&self) {
        self.change(|state| {
            state
                .news
                .extend(state.holders.iter().filter_map(|(machine, holders)| Some((*machine, holders.told.clone()?))))
        });
    }

    /// Waits until there is something to tell control.
    pub async fn news(&self) -> Vec<NodeState> {
        loop {
            let mut bytes = 0;
            let fits = |_: &Uuid, state: &mut NodeState| {
                let has_room = bytes < BYTES_PER_MESSAGE;
                bytes += if has_room { state.encoded_len() } else { 0 };
                has_room
            };
            let news: Vec<_> =
                self.state.lock().news.extract_if(fits).take(STATES_PER_MESSAGE).map(|(_, state)| state).collect();
            if !news.is_empty() {
                return news;
            }
            self.has_news.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1::{ProviderState, Register};
    use serde_json::{from_value, json};

    use super::*;
    use crate::{node::Node, slots::Want};

    #[test]
    fn only_a_ready_current_healthy_and_matching_node_gets_requests() {
        let (directory, machine) = (Arc::new(Directory::default()), Uuid::new_v4());
        let provider = |name: &str, cluster: &str| {
            let spec = json!({"url": "http://a", "capacity": 1, "placement": {"cluster": cluster}});
            (name.to_owned(), Some(from_value(spec).unwrap()))
        };
        directory.set_providers(
            "p",
            vec![provider("here", "berlin"), provider("sick", "berlin"), provider("far", "paris")],
            true,
        );
        directory.set_machines("p", vec![(machine, Some(Site { cluster: "berlin".into(), ..Site::default() }))], true);
        let take = |name: &str| directory.take("p", &Want { providers: vec![name.into()], ..Want::default() }, false);
        let offers = || {
            let offer = |(name, trouble): (&str, &str)| ProviderState {
                provider: name.into(),
                trouble: trouble.into(),
                models: Vec::new(),
            };
            [("here", ""), ("sick", "it is down"), ("far", "")].map(offer).to_vec()
        };
        let owner = || Owner { project: "p".into(), ..Owner::default() };
        let [old, new, refused] = [(); 3].map(|()| Node::new(machine, owner(), Register::default()).0);

        assert!(directory.connect(&old, None));
        assert!(take("here").is_none());
        directory.ready(&old, offers());
        let held = take("here").unwrap();
        assert!(directory.connect(&new, Some(&old)) && !directory.connect(&refused, Some(&old)));
        directory.ready(&old, offers());
        assert!(take("here").is_none());

        directory.ready(&new, offers());
        assert!(!directory.disconnect(&old, ""));
        let again = take("here").unwrap();
        drop(held);
        assert!(["here", "sick", "far"].iter().all(|name| take(name).is_none()));
        drop(again);
        assert!(directory.disconnect(&new, "") && take("here").is_none());
    }
}
