//! The edge's settings.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    ops::RangeInclusive,
    path::Path,
};

use anyhow::{Context, ensure};
use outrigger_runtime::config::{self, Duration, File, Listen, Log, Stop, Tls, Upstream, WebListen};
use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULTS: &str = "
gateway = {listen = '0.0.0.0:7481', linger = '1s', prefix_routing = true, requests_per_token = 4096, stall_timeout = '2m'}
provider_ports = {range = '', address = '0.0.0.0'}
heartbeat = {interval = '30s', wait = '45s'}
commands.timeout = '30s'
events.buffer = 4096
peers.address = ''
";

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) grpc: Listen,
    /// `/livez`, `/readyz` and `/metrics`, with no authentication.
    pub(crate) admin: Listen,
    pub(crate) gateway: Gateway,
    pub(crate) provider_ports: ProviderPorts,
    pub(crate) tls: Tls,
    pub(crate) control: Upstream,
    pub(crate) watch: Upstream,
    pub(crate) peers: Peers,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) commands: Commands,
    pub(crate) events: Events,
    #[serde(default)]
    pub(crate) log: Log,
    #[serde(default)]
    pub stop: Stop,
    #[serde(default)]
    pub(crate) connections: config::Connections,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gateway {
    /// Where callers reach providers.
    pub listen: SocketAddr,
    /// With this and the key, it speaks TLS.
    certificate: Option<File>,
    key: Option<File>,
    /// Each provider has a host below it.
    pub domain: Option<String>,
    /// With `peers.address`, how long a stopping replica still takes requests, so that a load balancer has time to notice.
    pub linger: Duration,
    /// Whether a prompt goes to the node that has seen most of it. If not, to the one with the fewest in flight.
    pub prefix_routing: bool,
    /// How many requests and connections one token may have at once, at each replica.
    pub requests_per_token: NonZeroU32,
    /// At a provider with a `capacity`, a request ends if its caller reads or sends nothing for this long.
    pub stall_timeout: Duration,
}

/// Where providers may have a `publicPort`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProviderPorts {
    /// Such as `5432,20000-20099`. If it is empty, none may.
    #[serde(deserialize_with = "text_or_number")]
    pub range: String,
    /// On a host with several addresses, UDP needs the one that callers use, since replies must come from that.
    pub address: IpAddr,
}

fn text_or_number<'de, D: serde::Deserializer<'de>>(field: D) -> Result<String, D::Error> {
    serde_json::Value::deserialize(field).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

pub fn parse_ports(text: &str) -> Result<Vec<RangeInclusive<u16>>, String> {
    let one = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (1..=last).contains(&first).then_some(first..=last)
    };
    let ranges = text.split_terminator(',').map(one).collect::<Option<_>>();
    ranges.ok_or_else(|| "write it like 5432,20000-20099".into())
}

impl Gateway {
    pub fn web(&self) -> WebListen {
        WebListen { listen: self.listen, certificate: self.certificate.clone(), key: self.key.clone() }
    }
}

/// The other replicas.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Peers {
    /// `HOST:PORT`, or several with commas between them. Each address that a name has is a replica; its own may be among them.
    address: String,
}

impl Peers {
    pub fn names(&self) -> Vec<String> {
        self.address.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect()
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Heartbeat {
    /// How often a node is asked whether it is there.
    pub interval: Duration,
    /// A node that is silent for this long loses its session.
    pub wait: Duration,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Commands {
    /// How long a node has to answer a command or a config.
    pub timeout: Duration,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Events {
    /// So many connects and disconnects wait for control. Past that the oldest are dropped.
    pub buffer: usize,
}

impl Config {
    /// As TOML.
    pub fn defaults() -> String {
        config::service_defaults(2) + DEFAULTS
    }

    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let config: Self = config::load("node-edge", &Self::defaults(), file)?;
        let Heartbeat { interval, wait } = config.heartbeat;
        ensure!(
            Duration::from_millis(10) <= interval && interval < wait,
            "heartbeat.interval must be 10ms at least, and less than heartbeat.wait"
        );
        ensure!(config.gateway.stall_timeout >= Duration::from_secs(1), "gateway.stall_timeout must be 1s at least");
        for name in config.peers.names() {
            outrigger_dial::parse_address(&name).context("peers.address")?;
        }
        parse_ports(&config.provider_ports.range).map_err(anyhow::Error::msg).context("provider_ports.range")?;
        let is_label = |label: &str| {
            !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        ensure!(
            config.gateway.domain.iter().flat_map(|domain| domain.split('.')).all(is_label),
            "gateway.domain must be a bare DNS name, such as example.com"
        );
        Ok(config)
    }
}
