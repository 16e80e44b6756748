//! The operator's node, which carries kubectl from the edge to the cluster.

mod callers;
mod created;
mod identity;
mod request;

use std::{convert::Infallible, sync::Arc};

use anyhow::Context;
use outrigger_client::Client;
use outrigger_dial::{Failure, Timeouts};
use outrigger_model::Capability;
use outrigger_node::{Host, States};
use outrigger_proto::v1::{NodeConfig, Signed};
use outrigger_tunnel::Accepted;
use tokio::sync::{Semaphore, watch};

pub use self::request::is_proxied;
use self::{callers::Callers, identity::Identity, request::ApiServer};
use crate::probes::Health;

/// Each holds a connection to the API server.
const MAX_REQUESTS: usize = 2048;

struct Node {
    control: Client,
    identity: Identity,
    callers: Callers,
    api: ApiServer,
    /// The only ones that a caller can be in.
    groups: Vec<String>,
    requests: Semaphore,
    health: Arc<Health>,
    /// It has no provider.
    states: watch::Sender<States>,
}

impl Host for Node {
    const CAPABILITIES: &[Capability] = &[Capability::AnyUpgrade];

    fn version(&self) -> &str {
        crate::VERSION
    }

    fn timeouts(&self) -> Timeouts {
        crate::timeouts(&self.control)
    }

    fn way_to_edge(&self) -> Result<(String, rustls::ClientConfig), Failure> {
        self.identity.way_to_edge().map_err(Failure::other)
    }

    fn configure(&self, _: &Signed) -> Result<NodeConfig, Failure> {
        Err(Failure::other("refused a config: an operator takes none"))
    }

    fn faults(&self) -> String {
        String::new()
    }

    fn states(&self) -> watch::Receiver<States> {
        self.states.subscribe()
    }

    fn serve(&self, request: Accepted) -> impl Future<Output = ()> + Send {
        self.carry(request)
    }

    fn note_connected(&self) {
        *self.health.edge.lock() = None;
    }

    async fn recover(&self, failure: &Failure) {
        *self.health.edge.lock() = Some(failure.reason.clone());
        if !failure.is_outage {
            self.identity.refresh().await;
        }
    }
}

/// With no groups, it does nothing.
pub async fn run(
    control: Client,
    config: kube::Config,
    groups: Vec<String>,
    health: Arc<Health>,
) -> anyhow::Result<Infallible> {
    if groups.is_empty() {
        return std::future::pending().await;
    }
    let node = Arc::new(Node {
        api: ApiServer::new(&config).context("cannot use the Kubernetes cluster's config")?,
        identity: Identity::new(&control).await?,
        callers: Callers::new(&control),
        requests: Semaphore::new(MAX_REQUESTS),
        states: watch::Sender::default(),
        control,
        groups,
        health,
    });
    Ok(tokio::join!(outrigger_node::run(node.clone(), 0), node.identity.keep_renewed()).1)
}
