//! Planning and applying an architecture on its machine. This crate is not public.

mod classify;
mod diff;
mod embedded;
mod git;
mod keeper;
mod program;
mod source;
mod tofu;
mod workspace;

use std::collections::BTreeSet;

pub use embedded::evaluate_text as evaluate;
use outrigger_model::kinds::Change;
use outrigger_orders::{Fork, GIT_SECRET, Order, Outputs, Reply, Seen, Task, check_bindings, exposed, state, syntax};
pub use program::interrupt;
pub use workspace::{Outcome, carry_out};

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

/// Why a Secret would not count.
fn overridden(variable: &str) -> String {
    format!("variable {variable:?} has a Secret, but a binding or a .tfvars file would win over that; take one away")
}
