//! What can be told of a state without its engine.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, ensure};
pub use outrigger_identity::sha256_hex as digest;
use serde::{Deserialize, Serialize, de::IgnoredAny};

pub const MAX_BYTES: u64 = 256 * 1024 * 1024;

/// Where a state stands in its history.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Random, and the same from the first apply on. The embedded engine of 0.1.0 wrote none.
    pub lineage: String,
    pub serial: u64,
}

/// A state that parses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Its SHA-256, which names its blob.
    pub digest: String,
    pub bytes: u64,
    pub position: Position,
    /// One that is encrypted may have.
    pub has_resources: bool,
    pub is_encrypted: bool,
    pub is_embedded: bool,
    /// The uid of the machine that an embedded one describes, if it says.
    pub machine: String,
}

#[derive(Deserialize)]
struct Head {
    version: Option<u64>,
    serial: u64,
    #[serde(default)]
    lineage: String,
    #[serde(default)]
    machine: String,
    resources: Option<Vec<Item>>,
    encrypted_data: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Item {
    mode: Option<String>,
    #[serde(default)]
    instances: Vec<IgnoredAny>,
}

impl Position {
    /// Whether it is that one, or has come from it.
    pub fn follows(&self, earlier: &Self) -> bool {
        (earlier.lineage.is_empty() || earlier.lineage == self.lineage) && self.serial >= earlier.serial
    }
}

/// The embedded engine's state. It is kept on machines and by control, so later releases must read it.
#[derive(Default, Serialize, Deserialize)]
pub struct EmbeddedState<R = EmbeddedResource> {
    #[serde(default)]
    pub lineage: String,
    pub serial: u64,
    /// The uid of the one machine that it describes.
    #[serde(default)]
    pub machine: String,
    /// Each comes after those that it depends on.
    pub resources: Vec<R>,
    pub outputs: crate::Outputs,
}

/// What a resource of an [`EmbeddedState`] must have for the engine to read it.
#[derive(Deserialize)]
pub struct EmbeddedResource {
    pub address: String,
    pub attributes: IgnoredAny,
    pub sensitive: BTreeMap<String, bool>,
    pub is_unfinished: bool,
    pub real_path: Option<PathBuf>,
}

impl Version {
    /// No error quotes the state.
    pub fn of(bytes: &[u8]) -> anyhow::Result<Self> {
        ensure!(bytes.len() as u64 <= MAX_BYTES, "the state is larger than the limit of 256 MiB");
        let head: Head = serde_json::from_slice(bytes).map_err(|error| match error.is_eof() {
            true => anyhow::anyhow!("the state does not parse: it is cut short"),
            false => anyhow::anyhow!("the state does not parse, at line {}, column {}", error.line(), error.column()),
        })?;
        let is_encrypted = head.encrypted_data.is_some();
        let is_embedded = head.version.is_none() && !is_encrypted;
        if is_embedded {
            serde_json::from_slice::<EmbeddedState>(bytes)
                .ok()
                .context("the state does not parse: it has no version")?;
        } else {
            ensure!(is_encrypted || head.version == Some(4), "the state's format is not version 4");
            ensure!(!head.lineage.is_empty(), "the state has no lineage");
        }
        let is_plain = |text: &str| text.len() <= 128 && !text.contains(char::is_control);
        ensure!(
            is_plain(&head.lineage) && is_plain(&head.machine) && head.serial < 1 << 62,
            "the state's lineage or serial is damaged"
        );
        let is_made =
            |item: &Item| is_embedded || (item.mode.as_deref() == Some("managed") && !item.instances.is_empty());
        Ok(Self {
            digest: digest(bytes),
            bytes: bytes.len() as u64,
            position: Position { lineage: head.lineage, serial: head.serial },
            has_resources: is_encrypted || head.resources.iter().flatten().any(is_made),
            is_encrypted,
            is_embedded,
            machine: head.machine,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_state_passes_for_one() {
        let tofus = r#"{"version":4,"serial":3,"lineage":"a","resources":[{"mode":"managed","instances":[{}]}]}"#;
        let own = r#"{"serial":3,"resources":[],"outputs":{}}"#;
        for (state, has_resources) in [(tofus, true), (own, false)] {
            let version = Version::of(state.as_bytes()).unwrap();
            assert_eq!((version.position.serial, version.has_resources), (3, has_resources));
            assert!((0..state.len()).all(|end| Version::of(&state.as_bytes()[..end]).is_err()));
        }
        assert!(Version::of(br#"{"serial": 1}"#).is_err());
    }
}
