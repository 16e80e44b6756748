//! `programs/state.json`: which program this machine's agent is, and what became of its last upgrade.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use outrigger_identity::files;
use serde::{Deserialize, Serialize};

/// Programs of several releases read it, so it may only gain fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct State {
    /// What runs in place of the program that was installed.
    pub current: Option<Fetched>,
    /// The version of that installed program, at the last upgrade.
    pub installed: String,
    /// Only while the old program is trying a new one.
    pub trial: Option<Trial>,
    pub last: Option<Last>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetched {
    pub version: String,
    pub digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    pub id: String,
    pub program: Fetched,
    pub timeout_ms: u64,
    /// The services that the old program had reached, and so the new one must.
    pub services: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Last {
    pub id: String,
    /// Why it was rolled back, if it was.
    pub failure: Option<String>,
}

pub fn programs(dir: &Path) -> PathBuf {
    dir.join("programs")
}

impl Fetched {
    /// The server's own program acts as an agent under a name that starts so.
    pub fn path(&self, dir: &Path) -> PathBuf {
        programs(dir).join(format!("outrigger-agent-{}", self.digest))
    }
}

impl State {
    /// With no file, or a damaged one, the installed program is the agent.
    pub fn read(dir: &Path) -> Self {
        let path = programs(dir).join("state.json");
        let Ok(json) = fs::read(&path) else { return Self::default() };
        serde_json::from_slice(&json)
            .inspect_err(|_| tracing::error!(file = %path.display(), "it is damaged"))
            .unwrap_or_default()
    }

    pub fn write(&self, dir: &Path) -> io::Result<()> {
        files::write_private(&programs(dir).join("state.json"), serde_json::to_string_pretty(self)? + "\n")
    }

    /// Deletes the programs but for the current one and this other.
    pub fn tidy(&self, dir: &Path, other: Option<&Fetched>) {
        let kept: Vec<_> = self.current.iter().chain(other).map(|program| program.path(dir)).collect();
        let files = fs::read_dir(programs(dir)).into_iter().flatten().flatten().map(|entry| entry.path());
        files
            .filter(|file| !kept.contains(file) && !file.ends_with("state.json"))
            .for_each(|file| _ = fs::remove_file(file));
    }
}
