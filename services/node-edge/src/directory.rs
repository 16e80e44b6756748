//! What the edge knows: providers, machines, and which of its nodes serve which provider.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use outrigger_model::kinds::{ProviderSpec, Site};
use outrigger_proto::internal::v1::NodeState;
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};
use uuid::Uuid;

use crate::node::Node;

const STATES_PER_MESSAGE: usize = 256;

#[derive(Default)]
pub struct Directory {
    state: RwLock<State>,
    /// Changes when a machine becomes known.
    machines_changed: watch::Sender<()>,
    has_news: Notify,
    turn: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// By project, and then by name.
    providers: HashMap<String, HashMap<String, Route>>,
    machines: HashMap<Uuid, (String, Site)>,
    nodes: HashMap<Uuid, Connected>,
    /// The latest state of each node that control has not been told. So it is bounded by the number of machines.
    news: HashMap<Uuid, NodeState>,
}

struct Route {
    spec: ProviderSpec,
    /// Each with its cluster.
    nodes: Vec<(Arc<Node>, String)>,
}

struct Connected {
    node: Arc<Node>,
    project: String,
    /// What the node says that it serves. Absent until it is ready.
    offered: Option<HashSet<String>>,
    /// Those of them whose placement matches it. A node's word alone gets it no request.
    serving: BTreeSet<String>,
}

pub enum Choice {
    Node(Arc<Node>),
    UnknownProvider,
    /// With the reason.
    NoNode(String),
}

impl Connected {
    fn state(&self) -> NodeState {
        NodeState {
            project: self.project.clone(),
            machine_uid: self.node.machine.to_string(),
            generation: self.node.generation,
            version: self.node.version.clone(),
            connected: true,
            ready: self.offered.is_some(),
            providers: self.serving.iter().cloned().collect(),
            reason: String::new(),
        }
    }
}

impl State {
    fn unroute(&mut self, machine: Uuid) {
        let Some(connected) = self.nodes.get(&machine) else { return };
        let routes = self.providers.get_mut(&connected.project).into_iter().flatten();
        routes
            .filter(|(name, _)| connected.serving.contains(*name))
            .for_each(|(_, route)| route.nodes.retain(|(node, _)| node.machine != machine));
    }

    /// Works out again what a node serves.
    fn reroute(&mut self, machine: Uuid) {
        self.unroute(machine);
        let Some(connected) = self.nodes.get_mut(&machine) else { return };
        let before = std::mem::take(&mut connected.serving);
        if let (Some(offered), Some((_, site))) = (&connected.offered, self.machines.get(&machine)) {
            let routes = self.providers.get_mut(&connected.project).into_iter().flatten();
            for (name, route) in
                routes.filter(|(name, route)| offered.contains(*name) && route.spec.placement.matches(site))
            {
                route.nodes.push((connected.node.clone(), site.cluster.clone()));
                connected.serving.insert(name.clone());
            }
        }
        if connected.serving != before {
            self.tell(machine);
        }
    }

    fn tell(&mut self, machine: Uuid) {
        self.news.extend(self.nodes.get(&machine).map(|connected| (machine, connected.state())));
    }
}

impl Directory {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.write();
        let result = change(&mut state);
        if !state.news.is_empty() {
            self.has_news.notify_one();
        }
        result
    }

    /// Sets or, with `None`, removes providers of a project. If `whole`, the project has no others.
    pub fn set_providers(&self, project: &str, changes: Vec<(String, Option<ProviderSpec>)>, whole: bool) {
        self.change(|state| {
            let routes = state.providers.entry(project.to_owned()).or_default();
            if !whole && changes.iter().all(|(name, spec)| routes.get(name).map(|route| &route.spec) == spec.as_ref()) {
                return;
            }
            routes.retain(|_, _| !whole);
            for (name, spec) in changes {
                routes.remove(&name);
                routes.extend(spec.map(|spec| (name, Route { spec, nodes: Vec::new() })));
            }
            routes.values_mut().for_each(|route| route.nodes.clear());
            let nodes: Vec<_> = state
                .nodes
                .iter()
                .filter(|(_, connected)| connected.project == project)
                .map(|(machine, _)| *machine)
                .collect();
            nodes.into_iter().for_each(|machine| state.reroute(machine));
        });
    }

    /// The same, for machines.
    pub fn set_machines(&self, project: &str, mut changes: Vec<(Uuid, Option<Site>)>, whole: bool) {
        self.change(|state| {
            if whole {
                let listed: HashSet<_> = changes.iter().map(|(machine, _)| *machine).collect();
                changes.extend(
                    state
                        .machines
                        .iter()
                        .filter(|(machine, (own, _))| own == project && !listed.contains(machine))
                        .map(|(machine, _)| (*machine, None)),
                );
            }
            for (machine, site) in changes {
                if state.machines.get(&machine).map(|(_, site)| site) != site.as_ref() {
                    state.machines.remove(&machine);
                    state.machines.extend(site.map(|site| (machine, (project.to_owned(), site))));
                    state.reroute(machine);
                }
            }
        });
        self.machines_changed.send_replace(());
    }

    /// Waits until a machine is known, and gives its project and its name.
    pub async fn machine(&self, machine: Uuid) -> (String, String) {
        let mut changed = self.machines_changed.subscribe();
        loop {
            if let Some((project, site)) = self.state.read().machines.get(&machine) {
                return (project.clone(), site.name.clone());
            }
            let _ = changed.changed().await;
        }
    }

    /// Makes this the machine's session, and ends the one that it had.
    pub fn connect(&self, node: &Arc<Node>, project: String) {
        let replaced = self.change(|state| {
            state.unroute(node.machine);
            let replaced = state.nodes.insert(
                node.machine,
                Connected { node: node.clone(), project, offered: None, serving: BTreeSet::new() },
            );
            state.tell(node.machine);
            replaced
        });
        if let Some(replaced) = replaced {
            replaced.node.end("a newer session replaced it");
        }
    }

    pub fn node(&self, machine: Uuid) -> Option<Arc<Node>> {
        self.state.read().nodes.get(&machine).map(|connected| connected.node.clone())
    }

    pub fn ready(&self, node: &Arc<Node>, offered: Vec<String>) {
        self.change(|state| {
            let Some(connected) =
                state.nodes.get_mut(&node.machine).filter(|connected| Arc::ptr_eq(&connected.node, node))
            else {
                return;
            };
            connected.offered = Some(offered.into_iter().collect());
            state.reroute(node.machine);
            state.tell(node.machine);
        });
    }

    /// The late close of a session that was replaced changes nothing.
    pub fn disconnect(&self, node: &Arc<Node>, reason: String) {
        self.change(|state| {
            let Some(connected) = state.nodes.get(&node.machine).filter(|connected| Arc::ptr_eq(&connected.node, node))
            else {
                return;
            };
            let last = NodeState { connected: false, ready: false, providers: Vec::new(), reason, ..connected.state() };
            state.unroute(node.machine);
            state.nodes.remove(&node.machine);
            state.news.insert(node.machine, last);
        });
    }

    /// For a new stream to control, which knows of no node.
    pub fn retell(&self) {
        self.change(|state| {
            state.nodes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|machine| state.tell(machine))
        });
    }

    /// Waits until there is something to tell control.
    pub async fn news(&self) -> Vec<NodeState> {
        loop {
            let news: Vec<_> = self
                .state
                .write()
                .news
                .extract_if(|_, _| true)
                .take(STATES_PER_MESSAGE)
                .map(|(_, state)| state)
                .collect();
            if !news.is_empty() {
                return news;
            }
            self.has_news.notified().await;
        }
    }

    pub fn is_public(&self, project: &str, provider: &str) -> bool {
        self.state
            .read()
            .providers
            .get(project)
            .and_then(|routes| routes.get(provider))
            .is_some_and(|route| route.spec.public)
    }

    /// The node with the fewest requests in flight, in `cluster` unless that is empty. Equals take turns.
    pub fn choose(&self, project: &str, provider: &str, cluster: &str) -> Choice {
        let state = self.state.read();
        let Some(route) = state.providers.get(project).and_then(|routes| routes.get(provider)) else {
            return Choice::UnknownProvider;
        };
        let (before, after) =
            route.nodes.split_at(self.turn.fetch_add(1, Ordering::Relaxed) % route.nodes.len().max(1));
        let allowed = after.iter().chain(before).filter(|(_, own)| cluster.is_empty() || own == cluster);
        match allowed.min_by_key(|(node, _)| node.link.in_flight()) {
            Some((node, _)) => Choice::Node(node.clone()),
            None if route.nodes.is_empty() => Choice::NoNode(route.spec.placement.unmatched("node")),
            None => Choice::NoNode(format!("none of its nodes is in this token's cluster, {cluster}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1::Register;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_ready_current_and_matching_node_gets_requests() {
        let (directory, machine) = (Directory::default(), Uuid::new_v4());
        let provider = |name: &str, cluster: &str| {
            (name.to_owned(), Some(from_value(json!({"url": "http://a", "placement": {"cluster": cluster}})).unwrap()))
        };
        directory.set_providers("p", vec![provider("here", "berlin"), provider("elsewhere", "paris")], true);
        directory.set_machines("p", vec![(machine, Some(Site { cluster: "berlin".into(), ..Site::default() }))], true);
        let serves = |name| matches!(directory.choose("p", name, ""), Choice::Node(_));
        let [old, new] = [(); 2].map(|()| Node::new(machine, Register::default()));

        directory.connect(&old, "p".into());
        directory.connect(&new, "p".into());
        directory.ready(&old, vec!["here".into()]);
        assert!(!serves("here"));
        directory.ready(&new, vec!["here".into(), "elsewhere".into()]);
        directory.disconnect(&old, String::new());
        assert!(serves("here") && !serves("elsewhere"));
        directory.disconnect(&new, String::new());
        assert!(!serves("here"));
    }
}
