//! Control's settings.

use std::path::Path;

use anyhow::{Context, ensure};
use outrigger_proto::v1::Endpoints;
use outrigger_runtime::config::{self, Duration, File, Listen, Log, Stop, Tls, WebListen};
use serde::Deserialize;

const DEFAULTS: &str = "
web.listen = '0.0.0.0:7480'
machines.certificate_ttl = '24h'
recovery = {grace = '30s', replica_timeout = '20s'}
retention.feed = '24h'
";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) grpc: Listen,
    pub(crate) admin: Listen,
    pub(crate) web: WebListen,
    pub(crate) tls: Tls,
    #[serde(default)]
    pub(crate) database: outrigger_db::Config,
    pub(crate) keys: KeyFiles,
    pub(crate) advertise: Advertise,
    #[serde(default)]
    pub(crate) peers: Peers,
    pub(crate) machines: Machines,
    pub(crate) recovery: Recovery,
    pub(crate) retention: Retention,
    #[serde(default)]
    pub(crate) log: Log,
    #[serde(default)]
    pub stop: Stop,
}

impl Config {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        config::load("control", &(config::service_defaults(0) + DEFAULTS), file)
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyFiles {
    pub api_pepper_file: File,
    pub signing_key_file: File,
    pub secret_key_file: File,
    pub machines_ca_key_file: File,
    /// The digest of the first owner's token, which control stores if it has never seen that token.
    pub first_owner_file: Option<File>,
}

/// Where the world reaches the services.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Advertise {
    pub control: String,
    pub worker_ingress: String,
    pub node_edge: String,
    pub watch: String,
    pub web: String,
    pub gateway: String,
}

impl Advertise {
    pub fn endpoints(&self) -> anyhow::Result<Endpoints> {
        let address = |key: &str, value: &String| {
            outrigger_dial::parse_address(value).map(|_| value.clone()).context(format!("advertise.{key}"))
        };
        let url = |key: &str, value: &str| {
            ensure!(
                value.starts_with("http://") || value.starts_with("https://"),
                "advertise.{key} must start with https:// or http://"
            );
            Ok(value.trim_end_matches('/').to_owned())
        };
        Ok(Endpoints {
            control: address("control", &self.control)?,
            worker_ingress: address("worker_ingress", &self.worker_ingress)?,
            node_edge: address("node_edge", &self.node_edge)?,
            watch: address("watch", &self.watch)?,
            web: url("web", &self.web)?,
            gateway: url("gateway", &self.gateway)?,
        })
    }
}

/// Where control reaches the other services, if not where the world does.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peers {
    pub worker_ingress: Option<String>,
    pub node_edge: Option<String>,
    pub watch: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machines {
    pub certificate_ttl: Duration,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recovery {
    /// After control's or the database's outage, how long workers have to return before anything is called lost.
    pub grace: Duration,
    /// The machines of an ingress or an edge that has been silent for this long count as offline.
    pub replica_timeout: Duration,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    pub feed: Duration,
}
