//! The spec and status of each kind.
//!
//! Specs refuse unknown fields, since users write them. Statuses accept them, since a newer server writes those.

mod machine;
mod placement;
mod plain;
mod provider;
mod run;

pub use machine::{MachinePhase, MachineSpec, MachineStatus, NodeStatus, SideState, WorkerStatus};
pub use placement::{Placement, Site};
pub use plain::{ClusterSpec, ObjectSpec, ProjectSpec, SecretSpec};
pub use provider::{HostHeader, ProviderPhase, ProviderSpec, ProviderStatus};
pub use run::{Attempt, JobSpec, Phase, Retry, RunSpec, RunStatus, Work};

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A spec or a status as JSON text.
pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("specs and statuses have only string keys")
}
