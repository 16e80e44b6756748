//! What a request asks of the directory: its provider, and a slot.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_model::kinds::ProviderSpec;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{Directory, Place, holders::DRAINED};
use crate::{
    replicas::Replica,
    slots::{Claim, SeatId, Slots, Standing, Want},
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

    /// Those that suit a request, whether they have a free slot or not.
    pub fn seats(&self, project: &str, want: &Want) -> Vec<SeatId> {
        self.with_slots(project, |slots| slots.suitable(want).map(|seat| seat.id.clone()).collect()).unwrap_or_default()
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
            let replicas: BTreeMap<_, _> =
                seats.filter_map(|seat| seat.place.replica()).map(|replica| (Arc::as_ptr(&replica), replica)).collect();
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
        let online =
            placed.filter_map(|(id, (_, site))| Some((site, state.holders.get(id)?.active(state.is_stopping)?)));
        let offers = online.flat_map(|(site, holder)| holder.offers().map(move |(offer, _)| (offer, site.drained)));
        match offers.filter(|(offer, _)| offer.provider == name).min_by_key(|(_, is_drained)| *is_drained) {
            Some((_, true)) => DRAINED.into(),
            Some((offer, _)) if offer.trouble.is_empty() => "none that is online has this model".into(),
            Some((offer, _)) => format!("none is healthy: {}", offer.trouble),
            None => provider.spec.placement.unmatched("node"),
        }
    }
}
