//! Planning and applying an architecture on its machine, and what control and the machine say to each other about that.
//! This crate is not public.

pub mod envelope;

mod diff;
mod embedded;
mod program;
mod source;
mod syntax;
mod tofu;
mod workspace;

use std::collections::BTreeMap;

use outrigger_model::kinds::{Change, Engine as EngineName, Source};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use syntax::{check, evaluate};
pub use workspace::carry_out;

/// The variable in which a run gets the secret of its git source.
pub const GIT_SECRET: &str = "OUTRIGGER_GIT_SECRET";

pub type Outputs = BTreeMap<String, Value>;

/// One plan or one apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// The architecture's, which names its working directory.
    pub uid: String,
    pub engine: EngineName,
    /// It names no Module.
    pub source: Source,
    pub bindings: BTreeMap<String, Value>,
    /// The plan is to delete everything.
    pub destroy: bool,
    /// The id of the saved plan to apply. Absent to make one.
    pub apply: Option<String>,
    /// The variables whose values are secrets.
    pub secrets: Vec<String>,
    /// Control's copy.
    pub state: Option<String>,
    /// Keeps a plan's id from telling anything of the sensitive values in it.
    pub salt: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// Empty until the source has been had.
    pub source_hash: String,
    pub commit: String,
    pub plan: String,
    pub changes: Vec<Change>,
    /// As they are now.
    pub outputs: Option<Outputs>,
    /// Whether the state has any.
    pub has_resources: Option<bool>,
    /// If it is not control's copy, after a failure too.
    pub state: Option<String>,
    pub error: Option<String>,
}

/// A plan that an engine has saved.
struct Planned {
    changes: Vec<Change>,
    /// The changes in full, and the version of the state that they start from.
    exact: Value,
}

/// What the state holds.
struct Standing {
    outputs: Outputs,
    has_resources: bool,
}

/// An engine works in the module's folder.
trait Engine {
    fn plan(&self, order: &Order) -> anyhow::Result<(Planned, Standing)>;
    /// Applies the plan that was saved last.
    fn apply(&self) -> anyhow::Result<Standing>;
}
