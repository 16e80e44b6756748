//! The ingress's settings.

use std::path::Path;

use anyhow::ensure;
use outrigger_runtime::config::{self, File, Listen, Log, Stop, Tls, Upstream};
use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULTS: &str = "limits = {message_bytes = 65536, calls_in_progress = 64}";

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) grpc: Listen,
    /// `/livez`, `/readyz` and `/metrics`, with no authentication.
    pub(crate) admin: Listen,
    pub(crate) tls: Tls,
    #[serde(default)]
    pub(crate) database: outrigger_db::Config,
    pub(crate) control: Upstream,
    pub(crate) keys: KeyFiles,
    pub(crate) limits: Limits,
    #[serde(default)]
    pub(crate) log: Log,
    #[serde(default)]
    pub stop: Stop,
    #[serde(default)]
    pub(crate) connections: config::Connections,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyFiles {
    /// The peppers of workers' credentials.
    pub worker_pepper_file: File,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// The largest message that a worker may send: 1024 to 65536. A reply is 256 KiB at most.
    pub message_bytes: usize,
    /// How many workers' calls may be at the database at once: 1 to 256. An idle stream is none, and those over it wait.
    pub calls_in_progress: usize,
}

impl Config {
    /// As TOML.
    pub fn defaults() -> String {
        config::service_defaults(1) + DEFAULTS
    }

    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let config: Self = config::load("worker-ingress", &Self::defaults(), file)?;
        let Limits { message_bytes, calls_in_progress } = config.limits;
        ensure!(
            (1024..=65_536).contains(&message_bytes),
            "limits.message_bytes must be from 1024 to 65536, not {message_bytes}"
        );
        ensure!(
            (1..=256).contains(&calls_in_progress),
            "limits.calls_in_progress must be from 1 to 256, not {calls_in_progress}"
        );
        Ok(config)
    }
}
