//! What control and agents share: due times, runs' names, and an engine's orders and replies, with the checks of a module
//! or a state that need no machine. Control links this crate and not the engine, so it holds no code that applies a plan. This crate is not public.

pub mod due_times;
pub mod envelope;
pub mod module;
pub mod run_names;
pub mod state;
pub mod syntax;

mod messages;

use std::collections::BTreeMap;

pub use messages::{Fork, Order, Reply, Seen, Task};
use serde_json::Value;
pub use syntax::check;

/// The variable in which a run gets the secret of its git source.
pub const GIT_SECRET: &str = "OUTRIGGER_GIT_SECRET";

pub type Outputs = BTreeMap<String, Value>;

/// Why the value of a sensitive variable cannot be in a spec.
pub fn exposed(variable: &str) -> String {
    format!(
        "variable {variable:?} is sensitive, and any viewer can read a spec; give it as secrets: {{TF_VAR_{variable}: SECRET}}"
    )
}

/// Refuses a binding for no variable, since a mistyped name would leave its variable at the default.
pub fn check_bindings(bindings: &BTreeMap<String, Value>, is_declared: impl Fn(&str) -> bool) -> anyhow::Result<()> {
    match bindings.keys().find(|name| !is_declared(name)) {
        Some(name) => anyhow::bail!("there is a binding for {name:?}, but the module has no such variable"),
        None => Ok(()),
    }
}
