//! The edge's settings.

use std::path::Path;

use anyhow::ensure;
use outrigger_runtime::config::{self, Duration, Listen, Log, Stop, Tls, Upstream, WebListen};
use serde::Deserialize;

const DEFAULTS: &str = "
gateway.listen = '0.0.0.0:7481'
heartbeat = {interval = '30s', wait = '45s'}
";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) grpc: Listen,
    pub(crate) admin: Listen,
    pub(crate) gateway: WebListen,
    pub(crate) tls: Tls,
    pub(crate) control: Upstream,
    pub(crate) watch: Upstream,
    pub(crate) heartbeat: Heartbeat,
    #[serde(default)]
    pub(crate) log: Log,
    #[serde(default)]
    pub stop: Stop,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heartbeat {
    pub interval: Duration,
    /// A node that is silent for this long loses its session.
    pub wait: Duration,
}

impl Config {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let config: Self = config::load("node-edge", &(config::service_defaults(2) + DEFAULTS), file)?;
        let Heartbeat { interval, wait } = config.heartbeat;
        ensure!(
            Duration::from_millis(10) <= interval && interval < wait,
            "heartbeat.interval must be 10ms at least, and less than heartbeat.wait"
        );
        Ok(config)
    }
}
