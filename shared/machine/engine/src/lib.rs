//! Planning and applying an architecture on its machine, and what control and the machine say to each other about that.
//! This crate is not public.

pub mod envelope;
pub mod state;

mod classify;
mod diff;
mod embedded;
mod git;
mod keeper;
mod messages;
mod program;
mod source;
mod syntax;
mod tofu;
mod workspace;

use std::collections::{BTreeMap, BTreeSet};

pub use messages::{Fork, Order, Reply, Seen, Task};
use outrigger_model::kinds::Change;
pub use program::interrupt;
use serde_json::Value;
pub use syntax::{check, evaluate};
pub use workspace::{Outcome, carry_out};

/// The variable in which a run gets the secret of its git source.
pub const GIT_SECRET: &str = "OUTRIGGER_GIT_SECRET";

pub type Outputs = BTreeMap<String, Value>;

/// A plan that an engine has saved.
#[derive(Default)]
struct Planned {
    changes: Vec<Change>,
    /// A hash of the changes in full.
    exact: String,
    /// These two are as in a reply.
    claims: BTreeSet<String>,
    contested: BTreeSet<String>,
    /// The state has resources, but none of them exists any more.
    is_all_gone: bool,
    /// The engine has put the plan into the log itself.
    is_logged: bool,
}

/// What the state holds.
#[derive(Default)]
struct Standing {
    outputs: Outputs,
    seen: Seen,
    /// The state itself, if its backend is a file that no other machine has.
    copy: Option<Vec<u8>>,
}

/// How an apply has ended.
struct Applied {
    result: anyhow::Result<()>,
    /// All that it did is in the state.
    is_recorded: bool,
    /// A state that it could not save.
    rescued: Option<Vec<u8>>,
}

/// An engine works in the module's folder.
trait Engine {
    fn plan(&self) -> anyhow::Result<Planned>;
    /// Applies the plan that was saved last.
    fn apply(&self) -> Applied;
    fn standing(&self) -> anyhow::Result<Standing>;
    /// Whether the state is in the workspace's own file.
    fn keeps_state_here(&self) -> bool;
}

/// Why the value of a sensitive variable cannot be in a spec.
fn exposed(variable: &str) -> String {
    format!(
        "variable {variable:?} is sensitive, and any viewer can read a spec; give it as secrets: {{TF_VAR_{variable}: SECRET}}"
    )
}

/// A mistyped name would leave its variable at the default.
fn check_bindings(bindings: &BTreeMap<String, Value>, is_declared: impl Fn(&str) -> bool) -> anyhow::Result<()> {
    match bindings.keys().find(|name| !is_declared(name)) {
        Some(name) => anyhow::bail!("there is a binding for {name:?}, but the module has no such variable"),
        None => Ok(()),
    }
}

/// Why a Secret would not count.
fn overridden(variable: &str) -> String {
    format!("variable {variable:?} has a Secret, but a binding or a .tfvars file would win over that; take one away")
}
