//! What runs have made.

use std::collections::BTreeMap;

use outrigger_proto::v1;
use schemars::JsonSchema;
use serde::Serialize;

/// A file that a run left.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Artifact {
    /// In a workflow it starts with the step's name, and then with the item's number or the machine's name if it has one.
    pub path: String,
    pub bytes: u64,
    /// Its SHA-256, in hex.
    pub digest: String,
    pub executable: bool,
    /// Its `keep` has passed, and its content is gone.
    pub expired: bool,
}

impl From<v1::Artifact> for Artifact {
    fn from(v1::Artifact { path, bytes, digest, executable, expired }: v1::Artifact) -> Self {
        Self { path, bytes, digest, executable, expired }
    }
}

/// What one run of a step wrote to `$OUTRIGGER_OUTPUT`.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Outputs {
    pub step: String,
    /// The item's number or the machine's name, if the step has several runs.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub part: String,
    pub values: BTreeMap<String, String>,
}

impl From<v1::Outputs> for Outputs {
    fn from(v1::Outputs { step, part, values }: v1::Outputs) -> Self {
        Self { step, part, values }
    }
}
