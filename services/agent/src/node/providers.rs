//! The providers that the node serves, over all its sessions: their origins, their health and their capacity.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use outrigger_dial::ResetUnlessEnded;
use outrigger_identity::sealing::SealingKey;
use outrigger_node::States;
use outrigger_proto::v1::{self, ProviderState};
use outrigger_tunnel::{Accepted, Broken, Seen};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Allowed, HealthyDaemons,
    dialler::Dialler,
    health,
    origin::{self, Origin},
};

use crate::ssh::Ssh;

pub struct Providers {
    dialler: Dialler,
    key: SealingKey,
    /// With the time at which their config was issued.
    served: Mutex<(i64, BTreeMap<String, Served>)>,
    states: watch::Sender<States>,
    /// One permit for each request, since each holds a connection.
    connections: Semaphore,
    daemons: HealthyDaemons,
    ssh: Ssh,
}

struct Served {
    /// Without its sealed token, which differs each time.
    given: v1::Origin,
    origin: Result<Arc<Origin>, String>,
    in_flight: Arc<AtomicU32>,
    _monitor: Option<AbortOnDropHandle<()>>,
}

struct InFlight(Arc<AtomicU32>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Providers {
    pub fn new(allowed: Vec<Allowed>, key: SealingKey, connections: usize, daemons: HealthyDaemons, ssh: Ssh) -> Self {
        // The rest is for those that are idle.
        let connections = Semaphore::new(connections - connections / 4);
        Self {
            connections,
            daemons,
            ssh,
            dialler: Dialler::new(allowed),
            key,
            served: Mutex::default(),
            states: watch::Sender::default(),
        }
    }

    pub fn states(&self) -> watch::Receiver<States> {
        self.states.subscribe()
    }

    /// Serves these from now on, unless a later config has come first. One that has not changed is left alone.
    pub fn set(&self, issued_at: i64, origins: Vec<v1::Origin>) {
        let (latest, served) = &mut *self.served.lock();
        if issued_at < *latest {
            return;
        }
        *latest = issued_at;
        let (mut before, mut states) = (std::mem::take(served), self.states.borrow().clone());
        for mut given in origins {
            let (name, token) = (given.provider.clone(), std::mem::take(&mut given.sealed_token));
            let old = match before.remove(&name) {
                Some(old) if old.given == given => {
                    served.insert(name, old);
                    continue;
                }
                old => old,
            };
            let origin = Origin::new(&given, &token, &self.key, &self.dialler).map(Arc::new);
            let monitored = origin
                .clone()
                .ok()
                .filter(|_| given.health.is_some() || given.discover_models || !given.daemon.is_empty());
            // An origin that has not moved keeps its health until the next check.
            let is_known = old.as_ref().is_some_and(|old| old.origin.is_ok() && old.given.url == given.url);
            if !(is_known && monitored.is_some()) {
                let unchecked = monitored.as_ref().map(|_| "its origin has not been checked yet".to_owned());
                let trouble = origin.as_ref().err().cloned().or(unchecked).unwrap_or_default();
                states.insert(name.clone(), ProviderState { provider: name.clone(), trouble, models: Vec::new() });
            }
            let _monitor = monitored.map(|origin| {
                AbortOnDropHandle::new(tokio::spawn(health::monitor(
                    origin,
                    given.clone(),
                    self.states.clone(),
                    self.daemons.subscribe(),
                )))
            });
            served.insert(
                name,
                Served { given, origin, in_flight: old.map(|old| old.in_flight).unwrap_or_default(), _monitor },
            );
        }

        states.retain(|name, _| served.contains_key(name));
        self.states.send_if_modified(|known| std::mem::replace(known, states) != *known);
    }

    /// What of the config cannot be served.
    pub fn faults(&self) -> String {
        let served = self.served.lock();
        let faults = served
            .1
            .iter()
            .filter_map(|(name, served)| Some(format!("providers.{name}: {}", served.origin.as_ref().err()?)));
        faults.collect::<Vec<_>>().join("; ")
    }

    /// The edges count too, but only the node sees the requests of all of them.
    fn admit(&self, provider: &str) -> Result<(Arc<Origin>, InFlight), Broken> {
        let never = |why: &str| Broken::new(why).seen(Seen::Never);
        let served = self.served.lock();
        let Served { given, origin, in_flight, .. } =
            served.1.get(provider).ok_or_else(|| never("the node does not serve it"))?;
        let origin = origin.as_ref().map_err(|why| never(why))?;
        let (others, counted) = (in_flight.fetch_add(1, Ordering::Relaxed), InFlight(in_flight.clone()));
        if (1..=others).contains(&given.capacity) {
            return Err(Broken::new("the node is at its capacity").seen(Seen::NotYet));
        }
        Ok((origin.clone(), counted))
    }

    /// When the caller leaves, the request to the origin is dropped.
    pub async fn serve(&self, Accepted { head, body, mut reply }: Accepted) {
        let broken = reply.broken();
        // A connection passes on what had arrived before it broke, so it finds out for itself.
        let is_connection = !head.upgrade.is_empty();
        let exchange = async {
            let full =
                |_| Broken::new("the node has as many connections as its limit on open files allows").seen(Seen::Never);
            let _connection = self.connections.try_acquire().map_err(full)?;
            match u16::try_from(head.port) {
                _ if head.ssh => origin::connect(self.ssh.connect(), body, &mut reply).await,
                Ok(port @ 1..) => {
                    origin::connect(self.dialler.loopback(port).await.map(ResetUnlessEnded::from), body, &mut reply)
                        .await
                }
                _ => {
                    let (origin, _counted) = self.admit(&head.provider)?;
                    origin.exchange(head, body, &mut reply).await
                }
            }
        };
        let given_up = async {
            broken.await;
            if is_connection {
                tokio::time::sleep(origin::LAST_BYTES).await;
            }
        };
        let result = tokio::select! {
            biased;
            result = exchange => result,
            () = given_up => Ok(()),
        };
        drop(result.map_err(|broken| reply.cancel(broken)));
    }
}
