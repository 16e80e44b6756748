//! Who gets which slot of one project's providers, and who waits for one. It does no I/O.
//!
//! A replica owns the slots of its own nodes. Of the others it has only an estimate, by which it chooses whom to ask.
//! No waiter could use a free slot here, so a request that takes one at once passes nobody.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use tokio::sync::oneshot;
use uuid::Uuid;

/// Among seats with the same score, the one with fewer in flight goes first.
const PER_REQUEST: f32 = 1e-3;
/// A load counts by how far it is above the mean, as a share of the mean or of this.
const LEAST_MEAN: f32 = 2.0;

/// Which provider, on which machine.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SeatId {
    pub machine: Uuid,
    pub provider: Arc<str>,
}

impl SeatId {
    pub fn to_wire(&self) -> String {
        format!("{}/{}", self.machine, self.provider)
    }

    pub fn from_wire(text: &str) -> Option<Self> {
        let (machine, provider) = text.split_once('/')?;
        Some(Self { machine: machine.parse().ok()?, provider: provider.into() })
    }
}

/// What a request will do with.
#[derive(Clone, Debug, Default)]
pub struct Want {
    /// Any of them. It waits in the first one's queue.
    pub providers: Vec<String>,
    /// Each of these two narrows it, unless it is empty.
    pub model: String,
    pub cluster: String,
    /// Callers take turns.
    pub caller: String,
    pub except: HashSet<SeatId>,
    /// If any are given, a seat's score is its affinity less its load above the mean, and the best goes first.
    pub affinities: HashMap<SeatId, f32>,
}

/// The requests in flight for one provider on one session. It ends with the session, and so do they.
#[derive(Debug, Default)]
pub struct Load {
    own: AtomicU32,
    /// By the replica that holds the node, if that is another.
    reported: AtomicU32,
}

impl Load {
    pub fn get(&self) -> u32 {
        self.own.load(Relaxed).max(self.reported.load(Relaxed))
    }

    pub fn report(&self, in_flight: u32) {
        self.reported.store(in_flight, Relaxed);
    }
}

/// One provider on one healthy node.
pub struct Seat<P> {
    pub id: SeatId,
    pub place: P,
    pub is_here: bool,
    pub cluster: String,
    /// Absent if the provider names its models itself.
    pub models: Option<Vec<String>>,
    pub capacity: Option<u32>,
    pub load: Arc<Load>,
    /// Among equals, the one that was used longest ago goes first.
    pub used: u64,
}

impl<P> Seat<P> {
    fn suits(&self, want: &Want) -> bool {
        (want.cluster.is_empty() || want.cluster == self.cluster)
            && (want.model.is_empty() || self.models.as_ref().is_none_or(|models| models.contains(&want.model)))
            && !want.except.contains(&self.id)
    }

    fn is_free(&self) -> bool {
        self.capacity.is_none_or(|capacity| self.load.get() < capacity)
    }
}

/// A slot that is taken. It must be given back.
pub struct Claim<P> {
    pub place: P,
    pub seat: SeatId,
    load: Arc<Load>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It counts against its queue's limit, which is this.
    New(u32),
    /// It had a slot that it could not use, and goes to the front of its line.
    Returning,
    /// It counts at the replica that it came to.
    Relayed,
}

struct Waiter<P> {
    id: u64,
    want: Arc<Want>,
    counts: bool,
    grant: oneshot::Sender<Claim<P>>,
}

/// The requests of one caller for one provider. It is never empty.
struct Line<P> {
    provider: String,
    caller: String,
    waiters: VecDeque<Waiter<P>>,
}

impl<P> Line<P> {
    fn counted(&self) -> usize {
        self.waiters.iter().filter(|waiter| waiter.counts).count()
    }
}

pub struct Slots<P> {
    seats: HashMap<String, BTreeMap<Uuid, Seat<P>>>,
    /// The next to be served is at the front.
    lines: VecDeque<Line<P>>,
    clock: u64,
}

impl<P> Default for Slots<P> {
    fn default() -> Self {
        Self { seats: HashMap::new(), lines: VecDeque::new(), clock: 0 }
    }
}

impl<P: Clone> Slots<P> {
    /// Gives a machine these seats and no others, and names the providers in which it has lost one.
    pub fn seat(&mut self, machine: Uuid, seats: Vec<Seat<P>>) -> Vec<String> {
        let mut lost = Vec::new();
        self.seats.retain(|provider, seats| {
            lost.extend(seats.remove(&machine).map(|_| provider.clone()));
            !seats.is_empty()
        });
        for seat in seats {
            let provider = seat.id.provider.to_string();
            lost.retain(|name| *name != provider);
            self.seats.entry(provider).or_default().insert(machine, seat);
        }
        self.serve(None);
        lost
    }

    pub fn suitable<'a>(&'a self, want: &'a Want) -> impl Iterator<Item = &'a Seat<P>> {
        let of = |name| self.seats.get(name).into_iter().flat_map(BTreeMap::values);
        want.providers.iter().flat_map(of).filter(|seat| seat.suits(want))
    }

    /// A free slot of the seat with the best score, or else with the fewest in flight. One that is not here is only a hope.
    pub fn take(&mut self, want: &Want, only_here: bool) -> Option<Claim<P>> {
        let free = self.suitable(want).filter(|seat| seat.is_free() && (seat.is_here || !only_here));
        let chosen = if want.affinities.is_empty() {
            free.min_by_key(|seat| (seat.load.get(), !seat.is_here, seat.used))
        } else {
            let (seats, sum) =
                self.suitable(want).fold((0.0, 0.0), |(seats, sum), it| (seats + 1.0, sum + it.load.get() as f32));
            let mean = sum / seats;
            let score = |seat: &Seat<P>| {
                let (affinity, load) =
                    (want.affinities.get(&seat.id).copied().unwrap_or_default(), seat.load.get() as f32);
                affinity - (load - mean).max(0.0) / mean.max(LEAST_MEAN) - load * PER_REQUEST
            };
            free.max_by(|one, other| score(one).total_cmp(&score(other)))
        };
        let id = chosen?.id.clone();
        let seat = self.seats.get_mut(&*id.provider)?.get_mut(&id.machine)?;
        self.clock += 1;
        seat.used = self.clock;
        seat.load.own.fetch_add(1, Relaxed);
        Some(Claim { place: seat.place.clone(), seat: id, load: seat.load.clone() })
    }

    pub fn give_back(&mut self, claim: &Claim<P>) {
        claim.load.own.fetch_sub(1, Relaxed);
        self.serve(Some(&claim.seat.provider));
    }

    /// Hands out free slots, one to each line in turn. With `freed`, only that provider can have one.
    fn serve(&mut self, freed: Option<&str>) {
        let mut index = 0;
        while index < self.lines.len() {
            let mut waiters = std::mem::take(&mut self.lines[index].waiters);
            let mut hopeful = waiters
                .iter()
                .enumerate()
                .filter(|(_, waiter)| freed.is_none_or(|name| waiter.want.providers.iter().any(|own| own == name)));
            let served = hopeful.find_map(|(position, waiter)| Some((position, self.take(&waiter.want, true)?)));
            let served = served.and_then(|(position, claim)| Some((waiters.remove(position)?, claim)));
            self.lines[index].waiters = waiters;
            let Some((waiter, claim)) = served else {
                index += 1;
                continue;
            };
            let line = self.lines.remove(index).filter(|line| !line.waiters.is_empty());
            self.lines.extend(line);
            match waiter.grant.send(claim) {
                Ok(()) if freed.is_some() => return,
                Ok(()) => {}
                Err(claim) => _ = claim.load.own.fetch_sub(1, Relaxed),
            }
        }
    }

    /// Puts a request in line for a slot here. Its channel closes if the queue has no room for it, now or later:
    /// in a full queue, a caller with a shorter line pushes out the newest request of the longest.
    pub fn wait(&mut self, want: &Arc<Want>, standing: Standing) -> (u64, oneshot::Receiver<Claim<P>>) {
        let (grant, granted) = oneshot::channel();
        if let Some(claim) = self.take(want, true) {
            let _ = grant.send(claim);
            return (0, granted);
        }
        self.clock += 1;
        let (id, provider) = (self.clock, want.providers.first().cloned().unwrap_or_default());
        let found = self.lines.iter().position(|line| line.provider == provider && line.caller == want.caller);
        let own = found.unwrap_or(self.lines.len());
        if found.is_none() {
            self.lines.push_back(Line {
                provider: provider.clone(),
                caller: want.caller.clone(),
                waiters: VecDeque::new(),
            });
        }
        let waiter = Waiter { id, want: want.clone(), counts: matches!(standing, Standing::New(_)), grant };
        match standing {
            Standing::Returning => self.lines[own].waiters.push_front(waiter),
            _ => self.lines[own].waiters.push_back(waiter),
        }
        let queue = || self.lines.iter().enumerate().filter(|(_, line)| line.provider == provider);
        if matches!(standing, Standing::New(limit) if queue().map(|(_, line)| line.counted()).sum::<usize>() > limit as usize)
        {
            let longest = queue().max_by_key(|(index, line)| (line.counted(), *index == own));
            let newest = longest.and_then(|(_, line)| line.waiters.iter().rfind(|waiter| waiter.counts));
            self.leave(newest.map_or(id, |waiter| waiter.id));
        }
        (id, granted)
    }

    pub fn leave(&mut self, id: u64) {
        self.lines.retain_mut(|line| {
            line.waiters.retain(|waiter| waiter.id != id);
            !line.waiters.is_empty()
        });
    }

    /// The slots in use here, and the requests that wait.
    pub fn census(&self) -> BTreeMap<&str, (usize, usize)> {
        let mut counts = BTreeMap::<_, (usize, usize)>::new();
        for (provider, seats) in &self.seats {
            let here = seats.values().filter(|seat| seat.is_here);
            counts.entry(&**provider).or_default().0 = here.map(|seat| seat.load.get() as usize).sum();
        }
        self.lines.iter().for_each(|line| counts.entry(&line.provider).or_default().1 += line.waiters.len());
        counts
    }
}

#[cfg(test)]
mod tests {
    use oneshot::error::TryRecvError;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn id(machine: u8) -> SeatId {
        SeatId { machine: Uuid::from_u128(machine.into()), provider: "p".into() }
    }

    fn seat(slots: &mut Slots<()>, machine: u8, capacity: Option<u32>) -> Arc<Load> {
        let load = Arc::<Load>::default();
        let seat = Seat {
            id: id(machine),
            place: (),
            is_here: true,
            cluster: String::new(),
            models: None,
            capacity,
            load: load.clone(),
            used: 0,
        };
        slots.seat(Uuid::from_u128(machine.into()), vec![seat]);
        load
    }

    fn want(caller: impl ToString) -> Arc<Want> {
        Arc::new(Want { providers: vec!["p".into()], caller: caller.to_string(), ..Want::default() })
    }

    #[test]
    fn the_node_with_the_fewest_goes_first_and_equals_take_turns() {
        let mut slots = Slots::default();
        (1..=3).for_each(|machine| drop(seat(&mut slots, machine, None)));
        let held = slots.take(&want(""), false).unwrap();
        let chosen = [(); 4].map(|()| {
            let claim = slots.take(&want(""), false).unwrap();
            slots.give_back(&claim);
            claim.seat.machine.as_u128()
        });
        assert_eq!((held.seat.machine.as_u128(), chosen), (1, [2, 3, 2, 3]));
    }

    #[test]
    fn a_prompt_stays_with_its_seat_until_that_is_too_far_above_the_mean() {
        let mut slots = Slots::default();
        (1..=2).for_each(|machine| drop(seat(&mut slots, machine, None)));
        let want = Want { affinities: [(id(2), 0.9)].into(), ..Want::clone(&want("")) };
        let chosen = [(); 6].map(|()| slots.take(&want, false).unwrap().seat.machine.as_u128());
        assert_eq!(chosen, [2, 2, 2, 2, 1, 2]);
    }

    #[test]
    fn a_greedy_caller_neither_fills_the_queue_nor_goes_first() {
        let mut slots = Slots::default();
        seat(&mut slots, 1, Some(1));
        let mut held = slots.take(&want("greedy"), false).unwrap();
        let names = ["greedy 1", "greedy 2", "greedy 3", "greedy 4", "greedy 5", "modest 1"];
        let mut waiters = names.map(|name| (name, slots.wait(&want(&name[..6]), Standing::New(4)).1));
        let mut order = Vec::new();
        for _ in 0..4 {
            slots.give_back(&held);
            let (name, claim) =
                waiters.iter_mut().find_map(|(name, granted)| Some((*name, granted.try_recv().ok()?))).unwrap();
            held = claim;
            order.push(name);
        }
        assert_eq!(order, ["greedy 1", "modest 1", "greedy 2", "greedy 3"]);
        assert_eq!(slots.census().into_values().collect::<Vec<_>>(), [(1, 0)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn no_slot_is_overbooked_lost_or_idle_while_someone_waits(steps in vec((0..9u8, 0..3u8), 0..150)) {
            let (mut slots, mut loads) = (Slots::default(), BTreeMap::new());
            let (mut waiting, mut held) = (Vec::new(), Vec::<Claim<()>>::new());
            for (step, which) in steps {
                match step {
                    0 => drop(loads.insert(which, seat(&mut slots, which, Some(2)))),
                    1 => drop((loads.remove(&which), slots.seat(Uuid::from_u128(which.into()), Vec::new()))),
                    2 if !waiting.is_empty() => {
                        let (id, _) = waiting.remove(usize::from(which) % waiting.len());
                        slots.leave(id);
                    }
                    3 | 4 if !held.is_empty() => slots.give_back(&held.remove(usize::from(which) % held.len())),
                    _ => waiting.push(slots.wait(&want(which), Standing::New(5))),
                }
                waiting.retain_mut(|(_, granted)| granted.try_recv().map(|claim| held.push(claim)) == Err(TryRecvError::Empty));
                prop_assert!(waiting.len() <= 5 && waiting.len() == slots.census().values().map(|counts| counts.1).sum::<usize>());
                for load in loads.values() {
                    prop_assert_eq!(load.get() as usize, held.iter().filter(|claim| Arc::ptr_eq(&claim.load, load)).count());
                    prop_assert!(load.get() == 2 || (load.get() < 2 && waiting.is_empty()));
                }
            }
        }
    }
}
