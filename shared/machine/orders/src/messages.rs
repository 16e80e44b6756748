//! What control orders, and what the machine replies. A state travels beside these, as a blob.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_model::kinds::{Engine, Plan, Source};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Outputs,
    state::{Position, Version},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Only account for the awaited apply, and send its state.
    Collect,
    #[default]
    Plan,
    /// The saved plan with this hash.
    Apply(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    /// The architecture's, which names its working directory.
    pub uid: String,
    /// `CLUSTER/NAMESPACE/NAME`, which an architecture with another uid may have had.
    pub name: String,
    /// The uid of the one machine that may carry it out.
    pub machine: String,
    pub task: Task,
    pub engine: Engine,
    /// It names no Module.
    pub source: Source,
    pub bindings: BTreeMap<String, Value>,
    /// The plan is to delete everything.
    pub destroy: bool,
    /// The variables whose values are secrets.
    pub secrets: Vec<String>,
    /// Control's copy. It replaces the machine's, unless an apply is awaited.
    pub state: Option<Version>,
    /// The number of that version, if a person has pushed it. It is then to go into the module's backend too.
    pub pushed: Option<i64>,
    /// The backend is to take it whatever it has.
    pub is_forced: bool,
    /// The module's variables that have a Secret now, or had one when the state was written.
    pub secrets_in_state: BTreeSet<String>,
    /// The id of the apply on this machine whose state control lacks: this one, or an earlier one. Empty for any.
    pub awaited: Option<String>,
    /// The ids of the applies that control has stopped waiting for.
    pub abandoned: Vec<String>,
    /// Keeps a plan's hash from telling anything of the sensitive values in it.
    pub salt: String,
    /// A hash of its spec, with the user and the environment. A plan's hash covers it, and so an approval does.
    pub declared: String,
}

/// The state that an engine has read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    /// Absent if there is no state.
    pub position: Option<Position>,
    pub has_resources: bool,
    /// The type of the module's backend, if it has one.
    pub backend: String,
    /// The source has a `terraform.tfstate` with resources, which is not this state.
    pub has_stray_file: bool,
    /// OpenTofu's workspace. Absent where that is not known, or a backend keeps a state for each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<String>,
}

/// A state that control is to keep, but not to go on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    /// The id of the apply that wrote it.
    pub apply: String,
    pub version: Version,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// Empty until the source has been had.
    pub source_hash: String,
    pub commit: String,
    pub plan_hash: String,
    /// Absent if nothing is to change.
    pub changes_shown: Option<Plan>,
    /// It stays the same while the same things drift.
    pub fingerprint: String,
    /// A hash of each path that the embedded engine is to manage.
    pub claims: BTreeSet<String>,
    /// The same, of each path that this plan takes or removes.
    pub contested: BTreeSet<String>,
    /// As they are now.
    pub outputs: Option<Outputs>,
    pub seen: Option<Seen>,
    /// Whether all that the awaited apply did is in the state. Absent if the machine could not say.
    pub is_complete: Option<bool>,
    /// The state after that apply, if it is not control's copy.
    pub written: Option<Version>,
    pub fork: Option<Fork>,
    /// The uid of another architecture of this name, which had resources when the machine last worked on it.
    pub namesake: Option<String>,
    pub error: Option<String>,
}

impl Seen {
    /// As it would be with no backend.
    pub fn of(version: &Version) -> Self {
        Self { position: Some(version.position.clone()), has_resources: version.has_resources, ..Self::default() }
    }
}

impl Order {
    /// The variables that Secrets give their values.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.secrets.iter().filter_map(|name| name.strip_prefix("TF_VAR_"))
    }

    /// Whether the spec itself gives a variable its value.
    pub fn exposes(&self, variable: &str) -> bool {
        let name = format!("TF_VAR_{variable}");
        self.bindings.contains_key(variable) || (std::env::var_os(&name).is_some() && !self.secrets.contains(&name))
    }
}
