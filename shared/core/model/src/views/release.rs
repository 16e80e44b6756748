//! An agent program that the server hands out.

use outrigger_proto::v1;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Time, time};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    pub version: String,
    /// `x86_64` or `aarch64`.
    pub arch: String,
    /// Its SHA-256. The web serves it as `/agent/DIGEST`.
    pub digest: String,
    pub bytes: u64,
    /// It is the one that a new machine of its architecture gets.
    pub handed_out: bool,
    pub added_at: Option<Time>,
}

impl From<v1::Release> for Release {
    fn from(wire: v1::Release) -> Self {
        let v1::Program { version, arch, digest, bytes } = wire.program.unwrap_or_default();
        Self { version, arch, digest, bytes, handed_out: wire.is_handed_out, added_at: time(wire.added_at) }
    }
}
