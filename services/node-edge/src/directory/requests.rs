//! What a request asks of the directory: its provider, and a slot.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_model::kinds::{Models, ProviderSpec};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{Directory, Place, Provider, State};
use crate::{
    replicas::Replica,
    slots::{Claim, Slots, Standing, Want},
};

/// A node that has only just gone may be on its way to another replica.
const GRACE: Duration = Duration::from_secs(2);

/// A slot, which is settled when this is dropped.
pub struct Ticket {
    directory: Arc<Directory>,
    project: String,
    pub claim: Claim<Place>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.directory.with_slots(&self.project, |slots| slots.give_back(&self.claim));
    }
}

/// A place in line, which is given up when this is dropped.
pub struct Waiting {
    directory: Arc<Directory>,
    project: String,
    id: u64,
    granted: oneshot::Receiver<Claim<Place>>,
}

impl Waiting {
    /// Absent if the queue has no room for it.
    pub async fn ticket(&mut self) -> Option<Ticket> {
        let claim = (&mut self.granted).await.ok()?;
        self.id = 0;
        Some(self.directory.ticket(&self.project, claim))
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.id != 0 {
            self.directory.with_slots(&self.project, |slots| slots.leave(self.id));
        }
        drop(self.granted.try_recv().map(|claim| self.directory.ticket(&self.project, claim)));
    }
}

/// Whether waiting can get a request a slot.
pub enum Prospect {
    /// Some node suits it. These are the other replicas that hold one.
    Nodes(Vec<Arc<Replica>>),
    /// One may be back in a moment.
    Moving,
    None,
}

impl Provider {
    /// Those in a cluster, unless that is empty.
    fn models<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = &'a String> {
        let there = move || self.models.values().filter(move |(own, _)| cluster.is_empty() || own == cluster);
        let is_there =
            cluster.is_empty() || self.spec.placement.cluster.as_deref() == Some(cluster) || there().next().is_some();
        let named = match &self.spec.models {
            Models::Named(names) if is_there => &names[..],
            _ => &[],
        };
        named.iter().chain(there().flat_map(|(_, listed)| listed))
    }
}

impl State {
    fn providers(&self, project: &str) -> impl Iterator<Item = (&String, &Provider)> {
        self.projects.get(project).into_iter().flat_map(|project| &project.providers)
    }
}

impl Directory {
    fn with_slots<T>(&self, project: &str, act: impl FnOnce(&mut Slots<Place>) -> T) -> Option<T> {
        self.state.lock().projects.get_mut(project).map(|project| act(&mut project.slots))
    }

    fn ticket(self: &Arc<Self>, project: &str, claim: Claim<Place>) -> Ticket {
        Ticket { directory: self.clone(), project: project.to_owned(), claim }
    }

    pub fn provider(&self, project: &str, name: &str) -> Option<Arc<ProviderSpec>> {
        Some(self.state.lock().projects.get(project)?.providers.get(name)?.spec.clone())
    }

    /// The providers that have a model.
    pub fn providers_of(&self, project: &str, cluster: &str, model: &str) -> BTreeMap<String, Arc<ProviderSpec>> {
        let state = self.state.lock();
        let found = state.providers(project).filter(|(_, provider)| provider.models(cluster).any(|name| name == model));
        found.map(|(name, provider)| (name.clone(), provider.spec.clone())).collect()
    }

    /// The models of the providers that are `shown`, each with the first that has it.
    pub fn models(&self, project: &str, cluster: &str, shown: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
        let (state, mut models) = (self.state.lock(), BTreeMap::<String, String>::new());
        for (name, provider) in state.providers(project).filter(|(name, _)| shown(name)) {
            for model in provider.models(cluster) {
                let first = models.entry(model.clone()).or_insert_with(|| name.clone());
                if name < first {
                    first.clone_from(name);
                }
            }
        }
        models
    }

    /// A machine by its name, in `cluster` unless that is empty.
    pub fn find_machine(&self, project: &str, cluster: &str, name: &str) -> Option<Uuid> {
        let state = self.state.lock();
        let mut machines = state.machines.iter().filter(|(_, (own, site))| own == project && site.name == name);
        machines.find(|(_, (_, site))| cluster.is_empty() || site.cluster == cluster).map(|(machine, _)| *machine)
    }

    pub fn take(self: &Arc<Self>, project: &str, want: &Want, only_here: bool) -> Option<Ticket> {
        self.with_slots(project, |slots| slots.take(want, only_here))?.map(|claim| self.ticket(project, claim))
    }

    pub fn wait(self: &Arc<Self>, project: &str, want: &Arc<Want>, standing: Standing) -> Waiting {
        let (id, granted) =
            self.state.lock().projects.entry(project.to_owned()).or_default().slots.wait(want, standing);
        Waiting { directory: self.clone(), project: project.to_owned(), id, granted }
    }

    pub fn prospect(&self, project: &str, want: &Want) -> Prospect {
        let state = self.state.lock();
        let Some(project) = state.projects.get(project) else { return Prospect::None };
        let mut seats = project.slots.suitable(want).peekable();
        if seats.peek().is_some() {
            let replicas: BTreeMap<_, _> = seats
                .filter_map(|(.., seat)| seat.place.replica())
                .map(|replica| (Arc::as_ptr(&replica), replica))
                .collect();
            return Prospect::Nodes(replicas.into_values().collect());
        }
        let mut vacated = want.providers.iter().filter_map(|name| project.providers.get(name)?.vacated);
        if vacated.any(|at| Instant::now() < at + GRACE) { Prospect::Moving } else { Prospect::None }
    }

    /// Why no node suits a request.
    pub fn why_none(&self, project: &str, want: &Want) -> String {
        let state = self.state.lock();
        let name = want.providers.first().map_or("", String::as_str);
        let Some((own, provider)) = state.projects.get(project).and_then(|own| Some((own, own.providers.get(name)?)))
        else {
            return "it was deleted".into();
        };
        if own.slots.suitable(&Want { cluster: String::new(), ..want.clone() }).next().is_some() {
            return format!("none of its nodes is in this token's cluster, {}", want.cluster);
        }
        let placed =
            state.machines.iter().filter(|(_, (own, site))| own == project && provider.spec.is_placed_on(site));
        let mut offers = placed
            .filter_map(|(machine, _)| state.holders.get(machine)?.active(state.is_stopping))
            .flat_map(|holder| holder.offers());
        match offers.find(|(offer, _)| offer.provider == name) {
            Some((offer, _)) if offer.trouble.is_empty() => "none that is online has this model".into(),
            Some((offer, _)) => format!("none is healthy: {}", offer.trouble),
            None => provider.spec.placement.unmatched("node"),
        }
    }
}
