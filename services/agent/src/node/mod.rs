//! The node: it keeps a session with the edge, and carries its requests to origins.

mod allow;
mod attach;
mod clients;
mod dialler;
mod health;
mod origin;
mod providers;
mod session;
mod tunnels;

/// For the fuzzer.
pub mod parsers {
    pub use super::{allow::Allowed, origin::target};
}

use std::sync::{Arc, OnceLock};

pub use allow::Allowed;
pub use dialler::Dialler;
pub use origin::LAST_BYTES;

use outrigger_machine::{Machine, Outage};
use tokio::{sync::mpsc, task::JoinSet};

use self::{providers::Providers, session::Progress};
use crate::ssh::Ssh;

/// The names of this machine's daemons that can take requests.
pub type HealthyDaemons = tokio::sync::watch::Sender<std::collections::BTreeSet<String>>;

/// What outlasts a session.
struct Node {
    machine: Machine,
    providers: Providers,
    /// The connection window that the first session's config gave.
    window: OnceLock<u32>,
}

/// `connections` is how many it may have to origins.
pub async fn run(machine: Machine, allowed: Vec<Allowed>, connections: usize, daemons: HealthyDaemons, ssh: Ssh) {
    let providers = Providers::new(allowed, machine.sealing_key().clone(), connections, daemons, ssh);
    let node = Arc::new(Node { machine, providers, window: OnceLock::new() });
    let new_backoff = || node.machine.backoff();
    let (mut backoff, mut told, mut outage) = (new_backoff(), String::new(), Outage::default());
    // Sessions that were told to move. They serve until their edge ends them.
    let mut leaving = JoinSet::new();
    for generation in u64::from(node.machine.starts()) << 32.. {
        let (report, mut progress) = mpsc::channel(2);
        let mut session = Box::pin(session::run(node.clone(), generation, report));
        let ended = loop {
            tokio::select! {
                failure = &mut session => break Some(failure),
                Some(progress) = progress.recv() => match progress {
                    Progress::Ready => {
                        tracing::info!("the node is connected");
                        node.machine.note_reached(outrigger_identity::PeerRole::NodeEdge);
                        (told, outage) = Default::default();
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
            tokio::join!(backoff.wait(), node.machine.refresh_after(&failure, &mut outage));
        } else {
            // The old edge waits for only a few seconds.
            new_backoff().wait().await;
        }
    }
}
