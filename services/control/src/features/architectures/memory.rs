//! What control keeps of an architecture from one step to the next. It is stored, so later releases must read it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use outrigger_model::kinds::{AlertEvent, Target};
use outrigger_orders::Seen;
use outrigger_receipts::Record;
use serde::{Deserialize, Serialize};

use super::custody::{Custody, Host};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// The one in flight.
    pub tick: Option<Tick>,
    pub next_tick: Timestamp,
    /// The synthesized hash of the last tick that left nothing to do. A plan under another is a spec change.
    pub converged: String,
    /// Whether anything may exist that it has made, and if so whether with the embedded engine.
    pub owns: Option<bool>,
    pub has_key: bool,
    /// Absent before its first step, and in what 0.1.0 stored.
    pub custody: Option<Custody>,
    /// The hash of what was declared when a tick last left nothing to do.
    pub declared: String,
    /// Before it is orphaned, its machine has been asked for the state.
    pub has_asked_last: bool,
    /// The last run, if it ended with no reply. Its machine may still be at work on it, and it keeps the lock until then.
    pub silent_run: Option<(String, Host)>,
    /// The hashes of the paths that its embedded engine manages.
    pub claims: BTreeSet<String>,
    pub failures: u32,
    /// The fingerprint of the drift that was corrected last, and how often in a row.
    pub corrections: (String, u32),
    pub escalation: Option<Escalation>,
    /// What it has not recovered from, each with the plan that was told of.
    pub troubles: BTreeMap<AlertEvent, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tick {
    /// Its receipt so far.
    pub record: Record,
    pub began_at: Timestamp,
    pub destroy: bool,
    pub is_applying: bool,
    /// Its machine only hands over the state.
    pub is_collecting: bool,
    pub host: Host,
    /// The embedded engine starts from no state, since its state describes another machine.
    pub is_move: bool,
    /// The apply that its machine is to account for.
    pub awaited: Option<String>,
    /// The machine's own hash of the plan, and the state that this starts from.
    pub saved: String,
    pub seen: Seen,
    pub is_cautioned: bool,
    /// Those of its plan, until that is decided on.
    #[serde(skip)]
    pub claims: BTreeSet<String>,
    pub declared: String,
    /// Of its engine and its bindings.
    pub inputs: String,
    /// As `owns` was before the apply.
    pub owned: Option<bool>,
    /// The reason and the message of each beat that has run well, in order.
    pub beats: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Escalation {
    pub told: Vec<Target>,
    pub last_told_at: Timestamp,
}
