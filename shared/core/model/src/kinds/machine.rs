//! Machine: made by joining, never by `apply`.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{Facts, Usage, Work, is_default};
use crate::{Capability, Duration, Invalid, Resource, Scope, Spec, columns::*};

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
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: NodeSpec,
}

/// The settings of a machine's node, beside its providers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct NodeSpec {
    /// In place of the edge's own settings.
    #[serde(skip_serializing_if = "is_default")]
    pub heartbeat: Option<NodeHeartbeat>,
    /// How many bytes may be on their way to the node on one connection, from 65536 to 1073741824. With it the node's tunnels keep to HTTP/2, which is slower and does not add tunnels on a lossy link. It needs a restart of the agent.
    #[serde(skip_serializing_if = "is_default")]
    pub connection_window: Option<u32>,
    /// Its providers finish the requests that they have here, and are given no more. ssh and the machine's ports go on.
    #[serde(skip_serializing_if = "is_default")]
    pub drained: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeHeartbeat {
    pub interval: Duration,
    /// A node that is silent for this long loses its session.
    pub wait: Duration,
}

impl NodeHeartbeat {
    /// Not public.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), String> {
        let is_sound = Duration::from_millis(10) <= self.interval
            && self.interval < self.wait
            && self.wait <= Duration::from_secs(86_400);
        if is_sound {
            Ok(())
        } else {
            Err("interval must be 10ms at least and less than wait, and wait 24h at most".into())
        }
    }
}

impl Spec for MachineSpec {
    type Status = MachineStatus;

    const PLURAL: &str = "machines";
    const SCOPE: Scope = Scope::Cluster;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = MachinePhase::VARIANTS;
    const COLUMNS: &[Column] = &[
        NAME,
        Column::new("CLUSTER", |it| text(&it.status["cluster"])),
        PHASE,
        Column::new("WORKER", worker_cell),
        Column::new("NODE", |it| {
            text(&it.status["node"]["state"]) + if it.spec["node"]["drained"] == true { ",Drained" } else { "" }
        }),
        Column::new("VERSION", |it| text(&it.status["version"])),
        AGE,
        LABELS,
    ];

    fn check(&self) -> Result<(), Invalid> {
        if self.node.connection_window.is_some_and(|bytes| !(1 << 16..=1 << 30).contains(&bytes)) {
            return Err(Invalid::new("spec.node.connectionWindow", "must be from 65536 to 1073741824 bytes"));
        }
        self.node.heartbeat.as_ref().map_or(Ok(()), NodeHeartbeat::check).map_err(Invalid::at("spec.node.heartbeat"))
    }
}

fn worker_cell(Resource { spec, status, .. }: &Resource) -> String {
    let clone_seen_at = text(&status["worker"]["cloneSeenAt"]).parse::<Timestamp>();
    let is_cloned = clone_seen_at.is_ok_and(|seen| Timestamp::now().duration_since(seen).as_mins() < 5);
    let marks = [(spec["drained"] == true, ",Drained"), (status["held"] == true, ",Held"), (is_cloned, ",Cloned")];
    marks.iter().filter(|(holds, _)| *holds).fold(text(&status["worker"]["state"]), |state, (_, mark)| state + mark)
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct MachineStatus {
    pub phase: MachinePhase,
    /// What needs an owner's attention: a clone, a restore, or orders that it has refused.
    pub reason: String,
    /// It came from a backup, and is refused until an owner confirms the restore.
    pub held: bool,
    pub cluster: String,
    /// Of its agent.
    pub version: String,
    pub worker: WorkerStatus,
    pub node: NodeStatus,
    /// Absent until an agent that is new enough has told them.
    pub facts: Option<Facts>,
    /// As it last said. A watch does not show this.
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, strum::VariantNames)]
#[non_exhaustive]
pub enum MachinePhase {
    /// Its worker or its node is.
    Online,
    #[default]
    Offline,
    Revoked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum SideState {
    Online,
    #[default]
    Offline,
}

/// The side of a machine that takes runs. While it is offline, this is what it last said.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct WorkerStatus {
    pub state: SideState,
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    pub slots: u32,
    /// How many runs it holds. A watch does not show this.
    pub runs: u32,
    pub commands: bool,
    pub handlers: Vec<String>,
    /// What it can do that the first release could not.
    pub capabilities: Vec<String>,
    /// When another process with this machine's keys was last refused, to within a minute.
    #[schemars(with = "Option<String>")]
    pub clone_seen_at: Option<Timestamp>,
}

impl WorkerStatus {
    pub fn can(&self, work: &Work) -> bool {
        match work {
            Work::Commands => self.commands,
            Work::Handler(name) => self.handlers.contains(name),
        }
    }

    /// Not public: the first of these that the worker has not declared.
    #[doc(hidden)]
    pub fn lacks(&self, needed: &[Capability]) -> Option<Capability> {
        needed.iter().copied().find(|capability| !capability.is_among(&self.capabilities))
    }
}

/// The side of a machine that carries tunnels.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeStatus {
    pub state: SideState,
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    pub providers: Vec<String>,
    /// By provider with `models: auto`, those that its origin has listed.
    pub models: std::collections::BTreeMap<String, Vec<String>>,
    /// Why it cannot take requests for its other providers.
    pub troubles: std::collections::BTreeMap<String, String>,
    /// Why it went offline.
    pub reason: String,
    /// The latest, oldest first. Some may be missing.
    pub events: Vec<NodeEvent>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeEvent {
    /// Connected or Disconnected.
    pub r#type: String,
    pub machine: String,
    #[schemars(with = "String")]
    pub at: Timestamp,
    /// Of a disconnect: one word, and what went wrong.
    pub reason: String,
    pub error: String,
}
