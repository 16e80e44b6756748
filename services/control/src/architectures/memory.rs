//! What control keeps of an architecture from one step to the next. It is stored, so later releases must read it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outrigger_model::kinds::{AlertEvent, Target};
use outrigger_receipts::Record;
use serde::{Deserialize, Serialize};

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
    pub destroy: bool,
    pub is_applying: bool,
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
