//! Machine: made by joining, never by `apply`.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Work, is_default};
use crate::Spec;

/// A machine that has joined. `apply` can change its labels and its spec.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MachineSpec {
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    /// A drained machine finishes the runs that it has, and is given no more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drained: bool,
}

impl Spec for MachineSpec {}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MachineStatus {
    pub phase: MachinePhase,
    pub cluster: String,
    /// Of its agent.
    pub version: String,
    pub worker: WorkerStatus,
    pub node: NodeStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum MachinePhase {
    /// Its worker or its node is.
    Online,
    #[default]
    Offline,
    Revoked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum SideState {
    Online,
    #[default]
    Offline,
}

/// The side of a machine that takes runs. While it is offline, this is what it last said.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkerStatus {
    pub state: SideState,
    pub since: Option<Timestamp>,
    pub slots: u32,
    /// How many runs it holds. A watch does not show this.
    pub runs: u32,
    pub commands: bool,
    pub handlers: Vec<String>,
}

impl WorkerStatus {
    pub fn can(&self, work: &Work) -> bool {
        match work {
            Work::Commands => self.commands,
            Work::Handler(name) => self.handlers.contains(name),
        }
    }
}

/// The side of a machine that carries tunnels.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeStatus {
    pub state: SideState,
    pub since: Option<Timestamp>,
    pub providers: Vec<String>,
    /// Why it went offline.
    pub reason: String,
}
