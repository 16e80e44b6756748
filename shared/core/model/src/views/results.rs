//! What came of an action.

use outrigger_proto::v1::{self, applied, refresh_response};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Applied {
    pub kind: String,
    pub name: String,
    pub outcome: Outcome,
    pub revision: i64,
}

impl From<v1::Applied> for Applied {
    fn from(wire: v1::Applied) -> Self {
        let outcome = wire.outcome().into();
        let v1::Reference { kind, name, .. } = wire.reference.unwrap_or_default();
        Self { kind, name, outcome, revision: wire.revision }
    }
}

/// What an apply did to one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    Created,
    #[serde(rename = "configured")]
    Updated,
    Unchanged,
}

impl From<applied::Outcome> for Outcome {
    fn from(wire: applied::Outcome) -> Self {
        match wire {
            applied::Outcome::Created => Self::Created,
            applied::Outcome::Unchanged => Self::Unchanged,
            _ => Self::Updated,
        }
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(out)
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pinged {
    pub machine: String,
    /// From the edge to the node and back.
    pub round_trip_ms: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct Refreshed {
    pub machine: String,
    /// Applied, RestartRequired, Skipped or Failed.
    pub result: &'static str,
    /// Those that need a restart.
    pub paths: Vec<String>,
    /// Why it failed or was skipped.
    pub reason: String,
}

impl From<v1::RefreshResponse> for Refreshed {
    fn from(wire: v1::RefreshResponse) -> Self {
        let result = match wire.outcome() {
            refresh_response::Outcome::Applied => "Applied",
            refresh_response::Outcome::RestartRequired => "RestartRequired",
            refresh_response::Outcome::Skipped => "Skipped",
            _ => "Failed",
        };
        Self { machine: wire.machine, result, paths: wire.paths, reason: wire.reason }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct TestedTarget {
    pub kind: String,
    pub delivered: bool,
    pub error: String,
}

impl From<v1::TestedTarget> for TestedTarget {
    fn from(v1::TestedTarget { kind, error }: v1::TestedTarget) -> Self {
        Self { kind, delivered: error.is_empty(), error }
    }
}

/// Some of a daemon's output on one machine, with both streams in their order.
#[derive(Serialize, JsonSchema)]
pub struct DaemonLog {
    /// Empty if there is no more now.
    pub text: String,
    /// Where to go on.
    pub start: i64,
    pub offset: u64,
}
