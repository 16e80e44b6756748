//! One run on each of many machines.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::{Invalid, names};

/// Makes a run the parent of one child on each machine that its placement matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Rollout {
    /// How many children may be under way at once. There is no limit by default.
    #[serde(skip_serializing_if = "is_default")]
    pub max_parallel: Option<u32>,
    /// Once this many have failed, no other starts. 0 is as 1. There is no limit by default.
    #[serde(skip_serializing_if = "is_default")]
    pub max_failures: Option<u32>,
    /// What becomes of the child of a machine that is offline or drained at its turn. By default it is skipped, and the
    /// rollout then fails; with `skip` it does not.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Offline")]
    pub offline: Option<Offline>,
    /// If given, only these of the matching machines. One that does not match counts as skipped.
    #[serde(skip_serializing_if = "is_default")]
    pub machines: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Offline {
    #[default]
    Skip,
    Wait,
    Fail,
}

impl Rollout {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        if self.max_parallel == Some(0) {
            return Err(Invalid::new("spec.rollout.maxParallel", "must be 1 at least; leave it out for no limit"));
        }
        self.machines
            .iter()
            .flatten()
            .try_for_each(|name| names::check_name(name))
            .map_err(Invalid::at("spec.rollout.machines"))
    }
}

/// How many children a rollout has, and how many of them have ended in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Progress {
    pub total: u32,
    pub succeeded: u32,
    /// Failed, TimedOut or Lost.
    pub failed: u32,
    pub cancelled: u32,
    pub skipped: u32,
}

impl Progress {
    pub fn ended(&self) -> u32 {
        self.succeeded + self.failed + self.cancelled + self.skipped
    }
}
