//! What can be told of a state without its engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    marker::PhantomData,
    path::PathBuf,
};

use anyhow::{Context, ensure};
pub use outrigger_identity::sha256_hex as digest;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, IgnoredAny, value},
};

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

/// Control reads states that anyone may have written, so nothing here grows with the length of a list or a map.
#[derive(Deserialize)]
struct Head {
    version: Option<NoText<u64>>,
    serial: NoText<u64>,
    #[serde(default)]
    lineage: String,
    #[serde(default)]
    machine: String,
    resources: Option<NoText<BTreeSet<IsMade>>>,
    encrypted_data: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Item {
    mode: Option<String>,
    #[serde(default)]
    instances: NoText<Vec<IgnoredAny>>,
}

/// All that is kept of an [`Item`], so a set of them has two members at most.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(from = "NoText<Item>")]
struct IsMade(bool);

impl From<NoText<Item>> for IsMade {
    fn from(NoText(item): NoText<Item>) -> Self {
        Self(item.mode.as_deref() == Some("managed") && !item.instances.0.is_empty())
    }
}

/// What was read as a `T`, and then dropped. A list of them takes no memory.
struct Checked<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Checked<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(from).map(|_| Self(PhantomData))
    }
}

/// All are equal, so a map with such keys has one entry at most.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(from = "IgnoredAny")]
struct AnyKey;

impl From<IgnoredAny> for AnyKey {
    fn from(_: IgnoredAny) -> Self {
        Self
    }
}

/// Refuses a string by itself, since serde's error would quote it, at up to six times its size.
#[derive(Default)]
struct NoText<T>(T);

struct AnyButText<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for NoText<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(AnyButText::<T>(PhantomData)).map(Self)
    }
}

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for AnyButText<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a part of a state")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<T, E> {
        Err(E::custom("a string is out of place"))
    }

    fn visit_bool<E: de::Error>(self, found: bool) -> Result<T, E> {
        T::deserialize(value::BoolDeserializer::<E>::new(found))
    }

    fn visit_u64<E: de::Error>(self, found: u64) -> Result<T, E> {
        T::deserialize(value::U64Deserializer::<E>::new(found))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, found: A) -> Result<T, A::Error> {
        T::deserialize(value::SeqAccessDeserializer::new(found))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, found: A) -> Result<T, A::Error> {
        T::deserialize(value::MapAccessDeserializer::new(found))
    }
}

impl Position {
    /// Whether it is that one, or has come from it.
    pub fn follows(&self, earlier: &Self) -> bool {
        (earlier.lineage.is_empty() || earlier.lineage == self.lineage) && self.serial >= earlier.serial
    }
}

/// The embedded engine's state. It is kept on machines and by control, so later releases must read it.
#[derive(Default, Serialize, Deserialize)]
pub struct EmbeddedState<R, O = crate::Outputs> {
    #[serde(default)]
    pub lineage: String,
    pub serial: u64,
    /// The uid of the one machine that it describes.
    #[serde(default)]
    pub machine: String,
    /// Each comes after those that it depends on.
    pub resources: Vec<R>,
    pub outputs: O,
}

/// What a resource of an [`EmbeddedState`] must have for the engine to read it.
#[derive(Deserialize)]
#[allow(dead_code)]
struct EmbeddedResource {
    address: String,
    attributes: IgnoredAny,
    sensitive: MapOf<NoText<bool>>,
    is_unfinished: NoText<bool>,
    real_path: Option<PathBuf>,
}

type MapOf<T> = NoText<BTreeMap<AnyKey, T>>;
type EmbeddedShape = EmbeddedState<Checked<EmbeddedResource>, MapOf<IgnoredAny>>;

impl Version {
    /// No error quotes the state.
    pub fn of(bytes: &[u8]) -> anyhow::Result<Self> {
        ensure!(bytes.len() as u64 <= MAX_BYTES, "the state is larger than the limit of 256 MiB");
        let NoText(head) = serde_json::from_slice::<NoText<Head>>(bytes).map_err(|error| match error.is_eof() {
            true => anyhow::anyhow!("the state does not parse: it is cut short"),
            false => anyhow::anyhow!("the state does not parse, at line {}, column {}", error.line(), error.column()),
        })?;
        let is_encrypted = head.encrypted_data.is_some();
        let (version, serial) = (head.version.map(|version| version.0), head.serial.0);
        let is_embedded = version.is_none() && !is_encrypted;
        if is_embedded {
            serde_json::from_slice::<EmbeddedShape>(bytes)
                .ok()
                .context("the state does not parse: it has no version")?;
        } else {
            ensure!(is_encrypted || version == Some(4), "the state's format is not version 4");
            ensure!(!head.lineage.is_empty(), "the state has no lineage");
        }
        let is_plain = |text: &str| text.len() <= 128 && !text.contains(char::is_control);
        ensure!(
            is_plain(&head.lineage) && is_plain(&head.machine) && serial < 1 << 62,
            "the state's lineage or serial is damaged"
        );
        let resources = head.resources.unwrap_or_default().0;
        Ok(Self {
            digest: digest(bytes),
            bytes: bytes.len() as u64,
            position: Position { lineage: head.lineage, serial },
            has_resources: is_encrypted || resources.iter().any(|is_made| is_embedded || is_made.0),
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

    #[test]
    fn each_resource_is_read_though_none_is_kept() {
        let has_resources = |head: &str, resources: &str| {
            let state = format!(r#"{{{head},"serial":1,"resources":[{resources}],"outputs":{{"a":[1],"b":"c"}}}}"#);
            Version::of(state.as_bytes()).ok().map(|version| version.has_resources)
        };
        let (tofus, own) = (r#""version":4,"lineage":"a""#, r#""lineage":"a""#);
        assert_eq!(has_resources(tofus, r#"{},{"mode":"managed","instances":[{}]},{}"#), Some(true));
        assert_eq!(has_resources(tofus, r#"{"mode":"managed"},{"mode":"data","instances":[{}]}"#), Some(false));
        let good = r#"{"address":"a","attributes":{},"sensitive":{"a":true,"b":false},"is_unfinished":false}"#;
        assert_eq!(has_resources(own, good), Some(true));
        assert_eq!(has_resources(own, &format!("{good},{}", good.replace("true", "1"))), None);
    }

    #[test]
    fn a_string_that_is_out_of_place_is_not_copied_into_an_error() {
        for state in [r#""long""#, r#"{"serial":"long"}"#, r#"{"resources":["long"]}"#] {
            let error = serde_json::from_str::<NoText<Head>>(state).map(drop).unwrap_err();
            assert!(!error.to_string().contains("long"), "{error}");
        }
    }
}
