//! A machine's node: it carries the edge's requests to origins.

mod allow;
mod clients;
mod dialler;
mod health;
mod origin;
mod providers;

/// For the fuzzer.
pub mod parsers {
    pub use super::{allow::Allowed, origin::target};
    pub use crate::{log::Log, ssh::sftp::Fields};
}

use std::sync::Arc;

pub use allow::Allowed;
pub use dialler::Dialler;
pub use origin::LAST_BYTES;

use outrigger_dial::{Failure, Timeouts};
use outrigger_identity::PeerRole::NodeEdge;
use outrigger_machine::{Machine, Outage};
use outrigger_model::Capability;
use outrigger_node::{Host, States};
use outrigger_proto::v1::{NodeConfig, Signed};
use outrigger_tunnel::Accepted;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::providers::Providers;
use crate::ssh::Ssh;

/// The names of this machine's daemons that can take requests.
pub type HealthyDaemons = watch::Sender<std::collections::BTreeSet<String>>;

struct Node {
    machine: Machine,
    providers: Providers,
    outage: Mutex<Outage>,
}

impl Host for Node {
    const CAPABILITIES: &[Capability] = &[Capability::AnyUpgrade, Capability::Ssh, Capability::AnyOrigin];

    fn version(&self) -> &str {
        outrigger_machine::version()
    }

    fn timeouts(&self) -> Timeouts {
        self.machine.timeouts()
    }

    fn way_to_edge(&self) -> Result<(String, rustls::ClientConfig), Failure> {
        self.machine.way_to(NodeEdge).map_err(Failure::other)
    }

    /// The edge only carries a config, so one that control did not sign for this machine is refused.
    fn configure(&self, signed: &Signed) -> Result<NodeConfig, Failure> {
        let mut config: NodeConfig =
            self.machine.verify(signed).map_err(|error| Failure::other(format!("refused a config: {error}")))?;
        if config.machine_uid != self.machine.uid() {
            return Err(Failure::other("refused a config: it is for another machine"));
        }
        self.providers.set(config.issued_at, std::mem::take(&mut config.origins));
        Ok(config)
    }

    fn faults(&self) -> String {
        self.providers.faults()
    }

    fn states(&self) -> watch::Receiver<States> {
        self.providers.states()
    }

    fn serve(&self, request: Accepted) -> impl Future<Output = ()> + Send {
        self.providers.serve(request)
    }

    fn note_connected(&self) {
        self.machine.note_reached(NodeEdge);
        *self.outage.lock() = Outage::default();
    }

    async fn recover(&self, failure: &Failure) {
        let mut outage = std::mem::take(&mut *self.outage.lock());
        self.machine.refresh_after(failure, &mut outage).await;
        *self.outage.lock() = outage;
    }
}

/// `connections` is how many it may have to origins.
pub async fn run(machine: Machine, allowed: Vec<Allowed>, connections: usize, daemons: HealthyDaemons, ssh: Ssh) {
    let providers = Providers::new(allowed, machine.sealing_key().clone(), connections, daemons, ssh);
    let first_generation = u64::from(machine.starts()) << 32;
    outrigger_node::run(Arc::new(Node { machine, providers, outage: Mutex::default() }), first_generation).await;
}
