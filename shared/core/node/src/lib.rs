//! A node keeps a session with the edge, and tunnels on which requests come. This crate is not public.

mod attach;
mod session;
mod tunnels;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use outrigger_dial::{Backoff, Failure, Timeouts};
use outrigger_model::Capability;
use outrigger_proto::v1::{NodeConfig, ProviderState, Signed};
use outrigger_tunnel::Accepted;
use rustls::ClientConfig;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use self::session::Progress;

/// Of a node's providers, by their names.
pub type States = BTreeMap<String, ProviderState>;

/// The program that a node is part of: an agent, or an operator.
pub trait Host: Send + Sync + 'static {
    const CAPABILITIES: &[Capability];

    fn version(&self) -> &str;

    fn timeouts(&self) -> Timeouts;

    /// The edge's address, and TLS with the certificate of this moment.
    fn way_to_edge(&self) -> Result<(String, ClientConfig), Failure>;

    /// Checks a config, and serves its origins from now on. Gives the rest of it.
    fn configure(&self, signed: &Signed) -> Result<NodeConfig, Failure>;

    /// What of the config cannot be served.
    fn faults(&self) -> String;

    fn states(&self) -> watch::Receiver<States>;

    fn serve(&self, request: Accepted) -> impl Future<Output = ()> + Send;

    fn note_connected(&self);

    /// A session has ended, or did not begin. A new certificate may mend that.
    fn recover(&self, failure: &Failure) -> impl Future<Output = ()> + Send;
}

/// What outlasts a session.
struct Node<H> {
    host: Arc<H>,
    /// The connection window that the first session's config gave.
    window: OnceLock<u32>,
}

/// It never ends. Its sessions are numbered from `first_generation`.
pub async fn run<H: Host>(host: Arc<H>, first_generation: u64) {
    let node = Arc::new(Node { host, window: OnceLock::new() });
    let new_backoff = || Backoff::up_to(node.host.timeouts().longest_backoff());
    let (mut backoff, mut told) = (new_backoff(), String::new());
    // Sessions that were told to move. They serve until their edge ends them.
    let mut leaving = JoinSet::new();
    for generation in first_generation.. {
        let (report, mut progress) = mpsc::channel(2);
        let mut session = Box::pin(session::run(node.clone(), generation, report));
        let ended = loop {
            tokio::select! {
                failure = &mut session => break Some(failure),
                Some(progress) = progress.recv() => match progress {
                    Progress::Ready => {
                        tracing::info!("the node is connected");
                        node.host.note_connected();
                        told.clear();
                        backoff.connected();
                    }
                    Progress::ToldToMove => break None,
                },
            }
        };
        while leaving.try_join_next().is_some() {}
        let Some(failure) = ended else {
            tracing::info!("the edge is stopping, so the node moves");
            leaving.spawn(session);
            backoff = new_backoff();
            backoff.wait().await;
            continue;
        };
        if failure.reason != told && leaving.is_empty() {
            tracing::warn!("the node is not connected, and keeps trying: {}", failure.reason);
            told.clone_from(&failure.reason);
        }
        if leaving.is_empty() {
            tokio::join!(backoff.wait(), node.host.recover(&failure));
        } else {
            // The old edge waits for only a few seconds.
            new_backoff().wait().await;
        }
    }
}
