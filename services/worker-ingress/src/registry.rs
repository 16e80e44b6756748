//! The sessions that this replica holds, and how much work each has asked for.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use outrigger_db::{Db, Hint};
use outrigger_proto::{
    internal::v1::{DispatchResponse, Want},
    v1::{Demand, Signed},
};
use outrigger_runtime::{Lifecycle, Pace};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use uuid::Uuid;

use crate::turns::Turns;

/// A revocation must end a session within two seconds, even if its hint is lost.
const HEARTBEAT: Duration = Duration::from_millis(1500);
/// The most assignments that may be on their way to one session.
pub const MAX_CREDIT: u64 = 4096;
const WANTS_PER_MESSAGE: usize = 4096;

struct Entry {
    /// Dropping it ends the session.
    offers: mpsc::Sender<Signed>,
    /// These two count from the session's start.
    limit: u64,
    offered: u64,
    /// What control still has of the credit that it was given on the present stream.
    asked: u64,
    challenge: Bytes,
}

#[derive(Default)]
struct State {
    replica: Uuid,
    entries: HashMap<i64, Entry>,
    /// The sessions that control has news of to come.
    dirty: HashSet<i64>,
    linked: bool,
}

#[derive(Default)]
pub struct Registry {
    state: Mutex<State>,
    has_news: Notify,
}

impl Registry {
    pub fn start(lifecycle: &Lifecycle, db: &Db, calls: Arc<Turns>) -> Arc<Self> {
        let registry = Arc::new(Self::default());
        let (own, db, hint) = (registry.clone(), db.clone(), db.hints().receiver(&[Hint::Sessions]));
        lifecycle.tasks.every("heartbeat", lifecycle.admission.clone(), HEARTBEAT, Some(hint), move || {
            own.clone().heartbeat(db.clone(), calls.lag())
        });
        registry
    }

    async fn heartbeat(self: Arc<Self>, db: Db, lag: Duration) -> outrigger_db::Result<Pace> {
        let (replica, sessions) = {
            let state = self.state.lock();
            (state.replica, state.entries.keys().copied().collect::<Vec<_>>())
        };
        db.heartbeat(replica, lag, &sessions).await?.into_iter().for_each(|ended| self.remove(ended));
        Ok(Pace::Idle)
    }

    /// Takes a new name. Sessions that could not be closed during an outage then expire with the old one.
    pub fn start_afresh(&self) {
        self.state.lock().replica = Uuid::new_v4();
    }

    pub fn replica(&self) -> Uuid {
        self.state.lock().replica
    }

    /// Gives the batches that control signs for a session. They end when the session is ended from outside.
    pub fn insert(&self, session: i64) -> mpsc::Receiver<Signed> {
        let (offers, batches) = mpsc::channel(MAX_CREDIT as usize);
        self.state
            .lock()
            .entries
            .insert(session, Entry { offers, limit: 0, offered: 0, asked: 0, challenge: Bytes::new() });
        batches
    }

    pub fn remove(&self, session: i64) {
        self.change(session, |entries| _ = entries.remove(&session));
    }

    pub fn demand(&self, session: i64, demand: &Demand) {
        self.change(session, |entries| {
            if let Some(entry) = entries.get_mut(&session) {
                (entry.limit, entry.challenge) =
                    (entry.limit.max(demand.limit), Bytes::copy_from_slice(&demand.challenge));
            }
        });
    }

    fn change(&self, session: i64, change: impl FnOnce(&mut HashMap<i64, Entry>)) {
        let mut state = self.state.lock();
        change(&mut state.entries);
        if state.linked {
            state.dirty.insert(session);
            self.has_news.notify_one();
        }
    }

    /// A stream to control has begun or ended. Credit lasts only as long as one.
    pub fn set_linked(&self, linked: bool) {
        let mut state = self.state.lock();
        state.linked = linked;
        state.entries.values_mut().for_each(|entry| entry.asked = 0);
        state.dirty = state.entries.keys().copied().filter(|_| linked).collect();
    }

    /// Waits until there is something to tell control.
    pub async fn wants(&self) -> Vec<Want> {
        loop {
            let wants = self.take_wants();
            if !wants.is_empty() {
                return wants;
            }
            self.has_news.notified().await;
        }
    }

    fn take_wants(&self) -> Vec<Want> {
        let State { entries, dirty, .. } = &mut *self.state.lock();
        let wants = dirty.extract_if(|_| true).take(WANTS_PER_MESSAGE).map(|session| match entries.get_mut(&session) {
            None => Want { session, closed: true, ..Want::default() },
            Some(entry) => {
                let credit = entry.limit.saturating_sub(entry.offered).min(MAX_CREDIT).saturating_sub(entry.asked);
                entry.asked += credit;
                Want { session, credit: credit as u32, challenge: entry.challenge.clone(), closed: false }
            }
        });
        wants.collect()
    }

    pub fn deliver(&self, response: DispatchResponse) {
        let taken = self.state.lock().entries.get_mut(&response.session).is_none_or(|entry| {
            entry.offered += u64::from(response.assignments);
            entry.asked = entry.asked.saturating_sub(response.assignments.into());
            entry.offers.try_send(response.batch.unwrap_or_default()).is_ok()
        });
        if !taken {
            self.remove(response.session);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_is_asked_for_each_free_slot_once_on_each_stream() {
        let registry = Registry::default();
        let credit = || registry.take_wants().iter().map(|want| want.credit).sum::<u32>();
        let demand = |limit| registry.demand(1, &Demand { limit, ..Demand::default() });
        let _batches = registry.insert(1);
        demand(4);
        registry.set_linked(true);
        assert_eq!(credit(), 4);
        registry.deliver(DispatchResponse { session: 1, assignments: 3, batch: None });
        demand(6);
        demand(6);
        assert_eq!(credit(), 2);
        registry.set_linked(true);
        assert_eq!(credit(), 3);
    }
}
