//! Where each machine's node is: the hooks of this replica's sessions, and what replicas tell each other.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use outrigger_model::names;
use outrigger_proto::{
    internal::v1::{HeldNode, NodeState},
    v1::ProviderState,
};
use uuid::Uuid;

use super::{Directory, State};
use crate::{
    node::{Node, plain},
    replicas::Replica,
    slots::Load,
};

pub const DRAINED: &str = "its machine is drained";

#[derive(Clone)]
pub enum Place {
    Here(Arc<Node>),
    At(Arc<Replica>),
}

/// One session, as this replica knows it.
pub(super) struct Holder {
    pub place: Place,
    /// What the node says that it serves, in order of name. Absent until it is ready.
    offered: Option<Arc<[ProviderState]>>,
    /// These outlast an offer, since requests do.
    loads: HashMap<String, Arc<Load>>,
}

impl Holder {
    fn new(place: Place) -> Self {
        Self { place, offered: None, loads: HashMap::new() }
    }

    fn offer(&mut self, offered: Vec<ProviderState>) {
        self.loads.retain(|_, load| Arc::strong_count(load) > 1);
        offered.iter().for_each(|state| _ = self.loads.entry(state.provider.clone()).or_default());
        self.offered = Some(offered.into());
    }

    pub fn offers(&self) -> impl Iterator<Item = (&ProviderState, &Arc<Load>)> {
        self.offered
            .iter()
            .flat_map(|offered| offered.iter())
            .filter_map(|state| Some((state, self.loads.get(&state.provider)?)))
    }

    fn is_at(&self, replica: &Arc<Replica>) -> bool {
        matches!(&self.place, Place::At(own) if Arc::ptr_eq(own, replica))
    }
}

/// The sessions of one machine. It has more than one while it moves.
#[derive(Default)]
pub(super) struct Holders {
    pub project: String,
    here: Option<Holder>,
    /// The latest is last.
    elsewhere: Vec<Holder>,
    /// What control was last told of the one here.
    pub told: Option<NodeState>,
}

impl Holders {
    /// The one that gets the machine's requests.
    pub fn active(&self, is_stopping: bool) -> Option<&Holder> {
        let (here, elsewhere) = (self.here.as_ref().filter(|holder| holder.offered.is_some()), self.elsewhere.last());
        if is_stopping { elsewhere.or(here) } else { here.or(elsewhere) }
    }

    pub fn is_empty(&self) -> bool {
        self.here.is_none() && self.elsewhere.is_empty()
    }

    fn node(&self) -> Option<&Arc<Node>> {
        match &self.here.as_ref()?.place {
            Place::Here(node) => Some(node),
            Place::At(_) => None,
        }
    }

    /// The state of the node here, if control has not been told it.
    pub fn news(&mut self, is_placed: impl Fn(&str) -> bool, is_drained: bool) -> Option<NodeState> {
        let (node, holder) = (self.node().filter(|node| node.operator.is_none())?, self.here.as_ref()?);
        let (healthy, troubled): (Vec<_>, Vec<_>) = holder
            .offers()
            .map(|(state, _)| state)
            .filter(|state| is_placed(&state.provider))
            .partition(|state| state.trouble.is_empty() && !is_drained);
        let trouble = |state: &ProviderState| if is_drained { DRAINED.into() } else { state.trouble.clone() };
        let state = NodeState {
            project: self.project.clone(),
            machine_uid: node.machine.to_string(),
            generation: node.generation,
            version: node.version.clone(),
            connected: true,
            ready: holder.offered.is_some(),
            listed: healthy.iter().copied().filter(|state| !state.models.is_empty()).cloned().collect(),
            providers: healthy.into_iter().map(|state| state.provider.clone()).collect(),
            troubles: troubled.into_iter().map(|state| (state.provider.clone(), trouble(state))).collect(),
            reason: String::new(),
        };
        (self.told.as_ref() != Some(&state)).then(|| self.told.insert(state).clone())
    }
}

impl State {
    fn holders(&mut self, project: &str, machine: Uuid) -> &mut Holders {
        self.holders.entry(machine).or_insert_with(|| Holders { project: project.to_owned(), ..Holders::default() })
    }

    /// Only the current session may change a node's state.
    fn current(&mut self, node: &Arc<Node>) -> Option<&mut Holders> {
        self.holders.get_mut(&node.machine).filter(|holders| holders.node().is_some_and(|own| Arc::ptr_eq(own, node)))
    }

    fn active_here(&self) -> impl Iterator<Item = (&Uuid, &Holders, &Holder)> {
        let active = self
            .holders
            .iter()
            .filter_map(|(machine, holders)| Some((machine, holders, holders.active(self.is_stopping)?)));
        active.filter(|(.., holder)| matches!(holder.place, Place::Here(_)))
    }
}

/// What one follower has been told of each node.
#[derive(Default)]
pub struct Told(HashMap<Uuid, (Arc<[ProviderState]>, Vec<u32>)>);

impl Directory {
    pub fn node(&self, machine: Uuid) -> Option<Arc<Node>> {
        self.state.lock().holders.get(&machine)?.node().cloned()
    }

    /// The slots in use of its node here.
    pub fn in_flight(&self, machine: Uuid) -> u32 {
        let state = self.state.lock();
        let here = state.holders.get(&machine).and_then(|holders| holders.here.as_ref());
        here.iter().flat_map(|holder| holder.loads.values()).map(|load| load.get()).sum()
    }

    /// The other replicas that say they hold it.
    pub fn elsewhere(&self, machine: Uuid) -> Vec<Arc<Replica>> {
        let state = self.state.lock();
        let places =
            state.holders.get(&machine).into_iter().flat_map(|holders| &holders.elsewhere).map(|holder| &holder.place);
        places.filter_map(Place::replica).collect()
    }

    /// The session that gets a machine's requests.
    pub fn place(&self, machine: Uuid) -> Option<Place> {
        let state = self.state.lock();
        Some(state.holders.get(&machine)?.active(state.is_stopping)?.place.clone())
    }

    /// Makes this the machine's session here, unless it has one other than `replaced`, or the replica is stopping.
    pub fn connect(&self, node: &Arc<Node>, replaced: Option<&Arc<Node>>) -> bool {
        self.change(|state| {
            let rival = state.holders.get(&node.machine).and_then(Holders::node);
            if state.is_stopping
                || rival.is_some_and(|rival| replaced.is_none_or(|replaced| !Arc::ptr_eq(rival, replaced)))
            {
                return false;
            }
            let holders = state.holders(&node.project, node.machine);
            (holders.here, holders.told) = (Some(Holder::new(Place::Here(node.clone()))), None);
            state.reseat(&node.project, node.machine);
            true
        })
    }

    pub fn ready(&self, node: &Arc<Node>, offered: Vec<ProviderState>) {
        let tidy = |mut state: ProviderState| {
            state.trouble = plain(&state.trouble);
            state.models.retain(|name| names::is_model(name));
            state.models.truncate(names::MAX_MODELS);
            (state.provider.clone(), state)
        };
        let offered: BTreeMap<_, _> = offered.into_iter().take(names::MAX_PROVIDERS_OF_A_NODE).map(tidy).collect();
        self.change(|state| {
            if let Some(holder) = state.current(node).and_then(|holders| holders.here.as_mut()) {
                holder.offer(offered.into_values().collect());
                state.reseat(&node.project, node.machine);
            }
        });
    }

    /// Says whether the machine has lost its session. The late close of one that was replaced changes nothing.
    pub fn disconnect(&self, node: &Arc<Node>, reason: &str) -> bool {
        self.change(|state| {
            let Some(holders) = state.current(node) else { return false };
            let (told, _) = (holders.told.take().unwrap_or_default(), holders.here.take());
            let (providers, troubles, listed) = Default::default();
            let reason = reason.to_owned();
            let news = NodeState { connected: false, ready: false, providers, troubles, listed, reason, ..told };
            state.news.extend(node.operator.is_none().then_some((node.machine, news)));
            state.reseat(&node.project, node.machine);
            true
        })
    }

    /// From now on a node's session at another replica goes before its session here. Gives the nodes here.
    pub fn begin_to_stop(&self) -> Vec<Arc<Node>> {
        self.change(|state| {
            state.is_stopping = true;
            state.reseat_all(|holders| !holders.elsewhere.is_empty());
            state.holders.values().filter_map(Holders::node).cloned().collect()
        })
    }

    /// Waits until the nodes have moved, or have nowhere to go.
    pub async fn vacated(&self) {
        self.until(|state| (state.replicas.is_empty() || state.active_here().next().is_none()).then_some(())).await;
    }

    /// What a follower has not been told of this replica's nodes.
    pub fn untold(&self, Told(told): &mut Told) -> Vec<HeldNode> {
        let (state, mut before, mut nodes) = (self.state.lock(), std::mem::take(told), Vec::new());
        for (machine, holders, holder) in state.active_here().filter(|_| !self.retired.is_cancelled()) {
            let Some(offered) = holder.offered.clone() else { continue };
            let in_flight: Vec<_> = holder.offers().map(|(_, load)| load.get()).collect();
            if before.remove(machine).is_none_or(|(old, loads)| !Arc::ptr_eq(&old, &offered) || loads != in_flight) {
                let (project, machine_uid) = (holders.project.clone(), machine.to_string());
                nodes.push(HeldNode {
                    project,
                    machine_uid,
                    ready: true,
                    providers: offered.to_vec(),
                    in_flight: in_flight.clone(),
                });
            }
            told.insert(*machine, (offered, in_flight));
        }
        nodes.extend(before.keys().map(|machine| HeldNode { machine_uid: machine.to_string(), ..HeldNode::default() }));
        nodes
    }

    /// Says whether the replica is new. One may have several addresses.
    pub fn meet(&self, replica: &Arc<Replica>) -> bool {
        self.change(|state| Arc::ptr_eq(state.replicas.entry(replica.id.clone()).or_insert(replica.clone()), replica))
    }

    /// Takes what another replica says of its nodes.
    pub fn hear(&self, replica: &Arc<Replica>, nodes: Vec<HeldNode>) {
        let (mut state, mut has_changed) = (self.state.lock(), false);
        for HeldNode { project, machine_uid, ready, providers, in_flight } in nodes {
            let Ok(machine) = machine_uid.parse() else { continue };
            let Holders { elsewhere, project, .. } = state.holders(&project, machine);
            let (project, mut differs) = (project.clone(), true);
            if !elsewhere.iter().any(|holder| holder.is_at(replica)) {
                elsewhere.push(Holder::new(Place::At(replica.clone())));
            }
            elsewhere.retain(|holder| ready || !holder.is_at(replica));
            if let Some(holder) = elsewhere.iter_mut().find(|holder| holder.is_at(replica)) {
                differs = holder.offered.as_deref() != Some(&providers);
                if differs {
                    holder.offer(providers);
                }
                holder.offers().zip(in_flight).for_each(|((_, load), in_flight)| load.report(in_flight));
            }
            if differs {
                state.reseat(&project, machine);
                has_changed = true;
            }
        }
        // A change of loads wakes no follower, or two replicas would keep each other busy.
        if has_changed {
            self.changed.send_replace(());
        }
    }

    pub fn part(&self, replica: &Arc<Replica>) {
        self.change(|state| {
            state.replicas.remove(&replica.id);
            for (project, machine) in state.held(|holders| holders.elsewhere.iter().any(|holder| holder.is_at(replica)))
            {
                state.holders(&project, machine).elsewhere.retain(|holder| !holder.is_at(replica));
                state.reseat(&project, machine);
            }
        });
    }
}

impl Place {
    pub fn replica(&self) -> Option<Arc<Replica>> {
        match self {
            Self::At(replica) => Some(replica.clone()),
            Self::Here(_) => None,
        }
    }
}
