//! One stream and one cache for a kind in all clusters, with handlers for its changes.
//!
//! ```no_run
//! use outrigger_client::{Client, Filter};
//! use outrigger_informer::{Handler, Informer};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let informer = Informer::new(Client::from_env()?, Filter::new("deployments.apps".parse()?));
//! let all = informer.register(Handler::all_clusters().on_add(|found, _is_initial| {
//!     println!("{} has {}", found.cluster, found.object.metadata.name);
//! }));
//! informer.cluster("berlin").register(Handler::one_cluster().on_delete(|object| {
//!     println!("berlin has lost {}", object.metadata.name);
//! }));
//! tokio::spawn(informer.run());
//! all.synced().await;
//! println!("{:?}", informer.clusters());
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod cache;
mod handler;
mod hub;

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
pub use handler::{Handler, Registration};
use outrigger_client::{Client, Error, EventType, Filter, Reason, Resource};
use outrigger_dial::Backoff;

use self::hub::Hub;

/// An object, with the cluster that it is in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Located {
    /// Its `metadata.cluster`, a Machine's cluster, or that of a Run's machine. Empty if it has none.
    pub cluster: String,
    /// The object.
    pub object: Arc<Resource>,
}

/// Clones share the stream, the cache and the handlers.
#[derive(Clone)]
pub struct Informer {
    client: Client,
    filter: Filter,
    hub: Arc<Hub>,
    /// Held by the one that runs.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// One cluster's part of an informer.
#[derive(Clone)]
pub struct View {
    hub: Arc<Hub>,
    cluster: String,
}

impl Informer {
    /// It does nothing until it is [run](Self::run).
    pub fn new(client: Client, filter: Filter) -> Self {
        Self { client, filter, hub: Arc::default(), turn: Arc::default() }
    }

    /// Keeps the cache current, and calls the handlers one at a time. So a handler that blocks holds up the others.
    ///
    /// It waits for a server that is away and for a token that a restore has held, and lists again when its cursor is no longer
    /// good. It ends only with an error that waiting cannot mend, such as a revoked token. The cache stays, and a later run goes
    /// on from it.
    pub fn run(&self) -> impl Future<Output = Error> + Send + use<> {
        let informer = self.clone();
        async move {
            let (_turn, hub) = (informer.turn.lock().await, &informer.hub);
            let _running = hub.begin();
            let mut backoff = Backoff::up_to(Duration::from_secs(2));
            let follow = async {
                loop {
                    match informer.follow(&mut backoff).await {
                        Err(error)
                            if !error.is_transient()
                                && !matches!(
                                    error.reason(),
                                    Some(Reason::CursorExpired | Reason::CursorForeign | Reason::Held)
                                ) =>
                        {
                            return error;
                        }
                        ended => tracing::debug!(?ended, "the informer lists again"),
                    }
                    backoff.wait().await;
                }
            };
            tokio::select! {
                error = follow => error,
                never = hub.replay_when_asked() => match never {},
            }
        }
    }

    async fn follow(&self, backoff: &mut Backoff) -> Result<(), Error> {
        let (mut events, mut list) = (self.client.watch(&self.filter, None), Vec::new());
        while let Some(event) = events.try_next().await? {
            backoff.connected();
            match event
                .object
                .map(|object| Located { cluster: event.cluster.unwrap_or_default(), object: Arc::new(object) })
            {
                Some(found) if event.initial => list.push(found),
                Some(found) if event.r#type == EventType::Deleted => self.hub.delete(found),
                Some(found) => self.hub.put(found, false),
                None if event.initial_events_end => self.hub.replace(std::mem::take(&mut list)),
                None => {}
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    /// Adds a handler for all clusters. These are called before those for one, each in the order in which they were added.
    pub fn register(&self, handler: Handler<Located>) -> Registration {
        self.hub.register(None, handler)
    }

    /// Whether the cache has had its first whole list.
    pub fn has_synced(&self) -> bool {
        self.hub.is_synced()
    }

    /// Waits for that. False means that the informer ended first.
    pub async fn synced(&self) -> bool {
        let registration = self.register(Handler::all_clusters());
        let is_synced = registration.synced().await;
        registration.remove();
        is_synced
    }

    /// One object. The namespace is empty for a kind that has none.
    pub fn get(&self, cluster: &str, namespace: &str, name: &str) -> Option<Arc<Resource>> {
        self.hub.cache(|cache| cache.get(cluster, namespace, name))
    }

    /// All objects, by cluster, namespace and name.
    pub fn list(&self) -> Vec<Located> {
        self.hub.cache(|cache| cache.list(None))
    }

    /// The clusters that have any, in order.
    pub fn clusters(&self) -> Vec<String> {
        self.hub.cache(|cache| cache.clusters())
    }

    /// Files each object, now and later, under the values that `values` gives for it. That must not call the informer.
    /// It takes the place of any index of this name.
    pub fn add_index(&self, name: impl Into<String>, values: impl Fn(&Located) -> Vec<String> + Send + 'static) {
        self.hub.cache(|cache| cache.add_index(name.into(), Box::new(values)));
    }

    /// The objects that an index has under a value. Absent if there is no such index.
    pub fn by_index(&self, name: &str, value: &str) -> Option<Vec<Located>> {
        self.hub.cache(|cache| cache.by_index(name, value))
    }

    /// A view of one cluster, which need not exist yet.
    pub fn cluster(&self, cluster: impl Into<String>) -> View {
        View { hub: self.hub.clone(), cluster: cluster.into() }
    }
}

impl View {
    /// Adds a handler for this cluster. An object that moves in is added, and one that moves out is deleted.
    pub fn register(&self, handler: Handler<Resource>) -> Registration {
        self.hub.register(Some(self.cluster.clone()), handler.located())
    }

    /// As [`Informer::get`].
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<Resource>> {
        self.hub.cache(|cache| cache.get(&self.cluster, namespace, name))
    }

    /// Its objects, by namespace and name.
    pub fn list(&self) -> Vec<Arc<Resource>> {
        self.hub.cache(|cache| cache.list(Some(&self.cluster))).into_iter().map(|found| found.object).collect()
    }

    /// As [`Informer::by_index`].
    pub fn by_index(&self, name: &str, value: &str) -> Option<Vec<Arc<Resource>>> {
        let found = self.hub.cache(|cache| cache.by_index(name, value))?.into_iter();
        Some(found.filter(|found| found.cluster == self.cluster).map(|found| found.object).collect())
    }
}

#[cfg(test)]
mod tests;
