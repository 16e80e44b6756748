//! The watch service's settings.

use std::path::Path;

use anyhow::ensure;
use outrigger_runtime::config::{self, Duration, Listen, Log, Stop, Tls, Upstream};
use schemars::JsonSchema;
use serde::Deserialize;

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
    pub(crate) bookmarks: Bookmarks,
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
pub struct Bookmarks {
    /// A watch that has had nothing to send for this long sends a bookmark.
    pub interval: Duration,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// The memory for the latest changes of each kind of each project that is watched. A watcher who is further
    /// behind reads from the database.
    pub buffer_bytes: usize,
    /// How many watches one token may have at once, at each replica.
    pub streams_per_token: u32,
}

impl Config {
    /// As TOML.
    pub fn defaults() -> String {
        config::service_defaults(3)
            + "bookmarks.interval = '10s'\nlimits = {buffer_bytes = 16777216, streams_per_token = 2048}"
    }

    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let config: Self = config::load("watch", &Self::defaults(), file)?;
        ensure!(config.bookmarks.interval >= Duration::from_millis(100), "bookmarks.interval must be 100ms at least");
        ensure!(config.limits.buffer_bytes >= 64 * 1024, "limits.buffer_bytes must be 64 KiB at least");
        ensure!(config.limits.streams_per_token >= 1, "limits.streams_per_token must be 1 at least");
        Ok(config)
    }
}
