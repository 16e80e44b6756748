//! What is called for changes, and the handle by which it is removed.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use outrigger_client::Resource;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Located, hub::Hub};

type OnAdd<T> = Box<dyn FnMut(&T, bool) + Send>;
type OnUpdate<T> = Box<dyn FnMut(&T, &T) + Send>;
type OnDelete<T> = Box<dyn FnMut(&T) + Send>;

/// Callbacks, each of which is optional. They may call the informer, whose cache already has the change. One that panics
/// loses only that call.
pub struct Handler<T> {
    add: OnAdd<T>,
    update: OnUpdate<T>,
    delete: OnDelete<T>,
    pub(crate) wants_replay: bool,
}

impl Handler<Located> {
    /// One that gets each object with its cluster.
    pub fn all_clusters() -> Self {
        Self::idle()
    }
}

impl Handler<Resource> {
    /// One for a [`View`](crate::View), which gets the bare object.
    pub fn one_cluster() -> Self {
        Self::idle()
    }

    pub(crate) fn located(self) -> Handler<Located> {
        let Self { mut add, mut update, mut delete, wants_replay } = self;
        Handler { wants_replay, ..Handler::all_clusters() }
            .on_add(move |found, is_initial| add(&found.object, is_initial))
            .on_update(move |old, new| update(&old.object, &new.object))
            .on_delete(move |found| delete(&found.object))
    }
}

impl<T> Handler<T> {
    fn idle() -> Self {
        Self { add: Box::new(|_, _| {}), update: Box::new(|_, _| {}), delete: Box::new(|_| {}), wants_replay: false }
    }

    /// It gets the object, and whether that is from the initial list or a replay.
    #[must_use]
    pub fn on_add(self, callback: impl FnMut(&T, bool) + Send + 'static) -> Self {
        Self { add: Box::new(callback), ..self }
    }

    /// It gets the old object and the new.
    #[must_use]
    pub fn on_update(self, callback: impl FnMut(&T, &T) + Send + 'static) -> Self {
        Self { update: Box::new(callback), ..self }
    }

    /// It gets the object as it was last in the cache.
    #[must_use]
    pub fn on_delete(self, callback: impl FnMut(&T) + Send + 'static) -> Self {
        Self { delete: Box::new(callback), ..self }
    }

    /// If the informer has synced already, it first gets an add for each object in the cache, and is synced after those.
    #[must_use]
    pub fn with_replay(self) -> Self {
        Self { wants_replay: true, ..self }
    }
}

pub(crate) struct Subscriber {
    /// Absent for all.
    pub cluster: Option<String>,
    pub handler: Mutex<Handler<Located>>,
    /// What it gets before any change.
    pub replay: Mutex<Vec<Located>>,
    pub is_removed: AtomicBool,
    /// Whether it has synced, once that is decided.
    pub sync: watch::Sender<Option<bool>>,
}

impl Subscriber {
    fn call(&self, old: Option<&Located>, new: Option<&Located>, is_initial: bool) {
        if self.is_removed.load(Ordering::SeqCst) {
            return;
        }
        let handler = &mut *self.handler.lock();
        let call = AssertUnwindSafe(|| match (old, new) {
            (None, Some(new)) => (handler.add)(new, is_initial),
            (Some(old), Some(new)) => (handler.update)(old, new),
            (Some(old), None) => (handler.delete)(old),
            (None, None) => {}
        });
        if catch_unwind(call).is_err() {
            tracing::error!("an informer's handler panicked");
        }
    }

    pub fn catch_up(&self) {
        let replay = std::mem::take(&mut *self.replay.lock());
        replay.iter().for_each(|found| self.call(None, Some(found), true));
    }

    /// One for a cluster sees only the side of a change that is there.
    pub fn deliver(&self, old: Option<&Located>, new: Option<&Located>, is_initial: bool) {
        self.catch_up();
        let is_seen = |found: &&Located| self.cluster.as_ref().is_none_or(|cluster| *cluster == found.cluster);
        self.call(old.filter(is_seen), new.filter(is_seen), is_initial);
    }

    /// Having synced is for good.
    pub fn settle(&self, sync: Option<bool>) {
        let sync = if self.is_removed.load(Ordering::SeqCst) { Some(false) } else { sync };
        self.sync.send_if_modified(|own| *own != Some(true) && std::mem::replace(own, sync) != sync);
    }
}

/// A handler that was added. Dropping this does not remove it.
#[derive(Clone)]
pub struct Registration {
    pub(crate) hub: Weak<Hub>,
    pub(crate) subscriber: Arc<Subscriber>,
}

impl Registration {
    /// It gets no later change. This may be called from any callback, also its own, and does not wait for one that has begun.
    pub fn remove(&self) {
        self.subscriber.is_removed.store(true, Ordering::SeqCst);
        self.subscriber.settle(Some(false));
        self.hub.upgrade().inspect(|hub| hub.forget(&self.subscriber));
    }

    /// Whether it has had all that it gets of the initial list.
    pub fn has_synced(&self) -> bool {
        *self.subscriber.sync.borrow() == Some(true)
    }

    /// Waits for that. False means that it was removed, or that the informer ended first.
    pub async fn synced(&self) -> bool {
        self.subscriber.sync.subscribe().wait_for(Option::is_some).await.is_ok_and(|sync| *sync == Some(true))
    }
}
