//! Putting each change into the cache, and then before the handlers. No lock is held while one runs.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{
    Handler, Located, Registration,
    cache::{Cache, identity},
    handler::Subscriber,
};

#[derive(Default)]
pub struct Hub {
    state: Mutex<State>,
    has_replay: Notify,
}

#[derive(Default)]
struct State {
    cache: Cache,
    /// By cluster. Those for all are under `None`.
    subscribers: HashMap<Option<String>, Vec<Arc<Subscriber>>>,
    is_synced: bool,
    has_ended: bool,
}

/// While this lives, those who wait for a sync have something to wait for.
pub struct Running<'a>(&'a Hub);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.set_ended(true);
    }
}

impl Hub {
    pub fn cache<T>(&self, read: impl FnOnce(&mut Cache) -> T) -> T {
        read(&mut self.state.lock().cache)
    }

    pub fn is_synced(&self) -> bool {
        self.state.lock().is_synced
    }

    pub fn begin(&self) -> Running<'_> {
        self.set_ended(false);
        Running(self)
    }

    fn set_ended(&self, has_ended: bool) {
        let mut state = self.state.lock();
        state.has_ended = has_ended;
        state.subscribers.values().flatten().for_each(|subscriber| subscriber.settle(has_ended.then_some(false)));
    }

    /// One that comes in the middle of the initial list gets its start as a replay.
    pub fn register(self: &Arc<Self>, cluster: Option<String>, handler: Handler<Located>) -> Registration {
        let mut state = self.state.lock();
        let replay =
            if handler.wants_replay || !state.is_synced { state.cache.list(cluster.as_deref()) } else { Vec::new() };
        let sync = if state.is_synced && replay.is_empty() { Some(true) } else { state.has_ended.then_some(false) };
        if !replay.is_empty() {
            self.has_replay.notify_one();
        }
        let subscriber = Arc::new(Subscriber {
            cluster: cluster.clone(),
            handler: Mutex::new(handler),
            replay: Mutex::new(replay),
            is_removed: AtomicBool::new(false),
            sync: watch::Sender::new(sync),
        });
        state.subscribers.entry(cluster).or_default().push(subscriber.clone());
        Registration { hub: Arc::downgrade(self), subscriber }
    }

    pub fn forget(&self, subscriber: &Arc<Subscriber>) {
        self.state.lock().subscribers.retain(|_, subscribers| {
            subscribers.retain(|own| !Arc::ptr_eq(own, subscriber));
            !subscribers.is_empty()
        });
    }

    /// Gives each handler what it is owed. After the first list, all are then synced.
    pub fn catch_up(&self) {
        let (is_synced, mut subscribers) = {
            let state = self.state.lock();
            (state.is_synced, state.subscribers.values().flatten().cloned().collect::<Vec<_>>())
        };
        subscribers.sort_by_key(|subscriber| subscriber.cluster.is_some());
        for subscriber in subscribers {
            subscriber.catch_up();
            subscriber.settle(is_synced.then_some(true));
        }
    }

    pub async fn replay_when_asked(&self) -> Infallible {
        loop {
            self.has_replay.notified().await;
            self.catch_up();
        }
    }

    /// The handlers are chosen under the same lock as the cache changes, so a replay neither misses nor repeats this.
    fn change(&self, new: Option<&Located>, is_initial: bool, apply: impl FnOnce(&mut Cache) -> Option<Located>) {
        let (old, subscribers) = {
            let mut state = self.state.lock();
            let old = apply(&mut state.cache);
            let mut audiences = vec![None];
            audiences.extend(old.iter().chain(new).map(|found| Some(found.cluster.clone())));
            audiences.dedup();
            (
                old,
                audiences
                    .iter()
                    .filter_map(|cluster| state.subscribers.get(cluster))
                    .flatten()
                    .cloned()
                    .collect::<Vec<_>>(),
            )
        };
        subscribers.iter().for_each(|subscriber| subscriber.deliver(old.as_ref(), new, is_initial));
    }

    pub fn put(&self, found: Located, is_initial: bool) {
        self.change(Some(&found), is_initial, |cache| cache.insert(&found));
    }

    pub fn delete(&self, found: Located) {
        self.change(None, false, |cache| cache.remove(&found.object));
    }

    /// Takes a whole list, and delivers how it differs from the cache.
    pub fn replace(&self, list: Vec<Located>) {
        let is_initial = !self.is_synced();
        let listed: HashSet<_> =
            list.iter().map(|found| (identity(&found.object), &found.object.metadata.uid)).collect();
        for old in self.cache(|cache| cache.list(None)) {
            if !listed.contains(&(identity(&old.object), &old.object.metadata.uid)) {
                self.delete(old);
            }
        }
        for found in list {
            // After a restore, one revision can stand for two different objects.
            if self.cache(|cache| cache.find(&found.object)).as_ref() != Some(&found) {
                self.put(found, is_initial);
            }
        }
        self.state.lock().is_synced = true;
        self.catch_up();
    }
}
