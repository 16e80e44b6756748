//! What one machine's orders are made of. It names versions, and holds no spec and no secret.

use std::collections::BTreeMap;

use outrigger_db::{Result, parse_stored, standing::Standing};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Posting {
    pub jobs: BTreeMap<String, PostedJob>,
    /// It changes with `jobs`. A report that has it has seen them.
    pub serial: i64,
    /// The versions of jobs that it had before, and may still record runs of, each with its job's name.
    pub earlier: BTreeMap<String, String>,
    pub daemons: BTreeMap<String, PostedDaemon>,
    pub upgrade: Option<PostedUpgrade>,
    /// When the latest upgrade was made that has dealt with it. No older one may undo that.
    pub upgraded_by_ms: i64,
    /// These two only have its orders issued anew when they change.
    pub secrets_revision: i64,
    pub drained: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PostedJob {
    pub version: String,
    /// Its rule and its zone. When they change, its due times count from then.
    pub timing: String,
    pub since_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PostedDaemon {
    pub uid: String,
    pub version: String,
    pub fallback: Option<String>,
    /// While it has this, it counts against `maxParallel`.
    pub changing_since_ms: Option<i64>,
    pub min_healthy_ms: u64,
    pub offline_for_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PostedUpgrade {
    pub id: String,
    pub digest: String,
    pub timeout_ms: u64,
    #[serde(default)]
    pub sessions_wait_ms: u64,
}

impl Posting {
    pub fn of(standing: &Standing) -> Result<Self> {
        parse_stored(&standing.posting, || format!("the orders of machine {}", standing.machine.name))
    }

    /// Those that its orders hold.
    pub fn versions(&self) -> impl Iterator<Item = &str> {
        let daemons = self.daemons.values().flat_map(|daemon| [&daemon.version].into_iter().chain(&daemon.fallback));
        self.jobs.values().map(|job| &job.version).chain(daemons).map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.earlier.is_empty() && self.daemons.is_empty() && self.upgrade.is_none()
    }
}
