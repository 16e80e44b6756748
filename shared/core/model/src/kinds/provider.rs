//! Provider: a service on some machines that the gateway makes reachable.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::VariantNames;
use url::Url;

use super::{Placement, Site, is_default};
use crate::{
    Capability, Duration, Invalid, Scope, Spec,
    columns::*,
    names::{self, quoted},
};

const MAX_QUEUE: u32 = 10_000;
const MAX_HOSTS: usize = 16;

/// A service that the gateway reaches through the nodes that its placement matches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct ProviderSpec {
    /// The origin, as the node sees it: `http://`, `https://`, `h2c://`, `unix:///PATH`, `tcp://` or `udp://`.
    pub url: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// The Daemon that is the origin. Each of its machines then serves the provider, while the daemon is healthy there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub daemon: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub models: Models,
    /// Requests at once on each node. There is no limit by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capacity: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub queue: Queue,
    /// Without it, the origin counts as healthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub health: Option<Health>,
    /// A Secret whose value the node sends as `Authorization: Bearer`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub upstream_token_secret_ref: Option<String>,
    /// In PEM: the CAs of an `https://` origin, in place of the machine's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ca: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_header: HostHeader,
    /// Callers need no token. This and the next two take the verb expose.
    #[serde(default, skip_serializing_if = "is_default")]
    pub public: bool,
    /// More names for it, with certificates by ACME.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    /// For `tcp://` and `udp://`: a port of the edge, from its range, on which anyone reaches it with no token.
    #[serde(default, skip_serializing_if = "is_default")]
    pub public_port: Option<u16>,
}

/// What the model routes find it by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
#[non_exhaustive]
pub enum Models {
    Named(Vec<String>),
    /// Those that the origin lists, on each node.
    Auto,
}

impl Default for Models {
    fn default() -> Self {
        Self::Named(Vec::new())
    }
}

impl TryFrom<Value> for Models {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(word) if word.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            other => serde_json::from_value(other)
                .map(Self::Named)
                .map_err(|_| "give a list of names, as in [a, b], or auto"),
        }
    }
}

impl From<Models> for Value {
    fn from(models: Models) -> Self {
        match models {
            Models::Named(names) => names.into(),
            Models::Auto => "auto".into(),
        }
    }
}

impl JsonSchema for Models {
    fn schema_name() -> Cow<'static, str> {
        "Models".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"const": "auto"}, {"type": "array"}], "items": {"type": "string"}})
    }
}

/// Where requests wait while every node is at its capacity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Queue {
    /// At each replica of the edge.
    pub limit: u32,
    pub timeout: Duration,
}

impl Default for Queue {
    fn default() -> Self {
        Self { limit: 100, timeout: Duration::from_secs(30) }
    }
}

/// What each node asks its origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Health {
    /// A GET of it must give 2xx or 3xx. Without it, the origin need only take a connection.
    #[serde(skip_serializing_if = "is_default")]
    pub path: Option<String>,
    pub interval: Duration,
    pub timeout: Duration,
}

impl Default for Health {
    fn default() -> Self {
        Self { path: None, interval: Duration::from_secs(10), timeout: Duration::from_secs(5) }
    }
}

/// Which `Host` the origin sees: that of `url` (`upstream`), or the caller's (`preserve`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum HostHeader {
    #[default]
    Upstream,
    Preserve,
}

impl ProviderSpec {
    /// One with no placement is on no machine, until control has tied it to the only one that could take it.
    pub fn is_placed_on(&self, site: &Site) -> bool {
        !self.placement.is_empty() && self.placement.matches(site)
    }

    /// Not public: with the placement that control keeps in its status, if it has a daemon or none of its own.
    #[doc(hidden)]
    pub fn resolved(mut self, status: &str) -> Self {
        if self.daemon.is_some() || self.placement.is_empty() {
            let status = serde_json::from_str::<ProviderStatus>(status).ok();
            self.placement = status.and_then(|status| status.placement).unwrap_or_default();
        }
        self
    }

    pub fn is_tcp(&self) -> bool {
        self.has_scheme("tcp://")
    }

    pub fn is_udp(&self) -> bool {
        self.has_scheme("udp://")
    }

    /// If not, it is reached with `forward`, or on its public port.
    pub fn is_http(&self) -> bool {
        !self.is_tcp() && !self.is_udp()
    }

    pub fn has_models(&self) -> bool {
        !is_default(&self.models)
    }

    /// Not public: what a node must be able to do to serve it.
    #[doc(hidden)]
    pub fn needs(&self) -> Option<Capability> {
        ["h2c://", "unix://", "udp://"].iter().any(|scheme| self.has_scheme(scheme)).then_some(Capability::AnyOrigin)
    }

    fn has_scheme(&self, scheme: &str) -> bool {
        self.url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme))
    }
}

impl Spec for ProviderSpec {
    type Status = ProviderStatus;

    const PLURAL: &str = "providers";
    const SCOPE: Scope = Scope::Placement;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = ProviderPhase::VARIANTS;
    const COLUMNS: &[Column] = &[
        NAME,
        PHASE,
        Column::new("NODES", |it| text(&it.status["nodes"])),
        Column::new("URL", |it| text(&it.spec["url"])),
        Column::new("PLACEMENT", |it| match it.spec["daemon"].as_str() {
            Some(daemon) => format!("daemon {daemon}"),
            None => (PLACEMENT.cell)(it),
        }),
        AGE,
    ];

    fn check(&self) -> Result<(), Invalid> {
        check_url(&self.url).map_err(Invalid::at("spec.url"))?;
        if let Models::Named(names) = &self.models {
            names::check_models(names).map_err(Invalid::at("spec.models"))?;
        }
        for (index, host) in self.hosts.iter().take(MAX_HOSTS).enumerate() {
            let twice = self.hosts[..index].contains(host).then(|| format!("{host} is given twice"));
            twice.map_or_else(|| names::check_host(host), Err).map_err(Invalid::at(&format!("spec.hosts[{index}]")))?;
        }
        let (health, least) = (self.health.clone().unwrap_or_default(), Duration::from_millis(100));
        let is_path = |path: &String| {
            path.starts_with('/') && path.len() <= 2048 && path.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let (secret, for_http) = (&self.upstream_token_secret_ref, "is not for a tcp:// or udp:// provider");
        let faults = [
            (self.capacity == Some(0), "capacity", "must be 1 at least; leave it out for no limit"),
            (
                self.daemon.as_ref().is_some_and(|name| names::check_name(name).is_err()),
                "daemon",
                "give a Daemon's name",
            ),
            (
                self.daemon.is_some() && !Placement { cluster: None, ..self.placement.clone() }.is_empty(),
                "placement",
                "it is on the machines of its daemon, so give nothing here but a cluster",
            ),
            (self.queue.limit > MAX_QUEUE, "queue.limit", "must be 10000 at most"),
            (self.queue.timeout < least, "queue.timeout", "must be 100ms at least; for no queue, set its limit to 0"),
            (health.interval < least, "health.interval", "must be 100ms at least"),
            (health.timeout < least, "health.timeout", "must be 100ms at least"),
            (!health.path.iter().all(is_path), "health.path", "write it like /health"),
            (
                secret.as_ref().is_some_and(|name| names::check_name(name).is_err()),
                "upstreamTokenSecretRef",
                names::NAME_A_SECRET,
            ),
            (self.ca.is_some() && !self.has_scheme("https://"), "ca", "is only for an https:// provider"),
            (
                self.ca.as_ref().is_some_and(|pem| pem.contains("PRIVATE KEY")),
                "ca",
                "holds a private key; give only certificates",
            ),
            (!self.is_http() && health.path.is_some(), "health.path", for_http),
            (!self.is_http() && secret.is_some(), "upstreamTokenSecretRef", for_http),
            (!self.is_http() && self.has_models(), "models", for_http),
            (!self.is_http() && !self.hosts.is_empty(), "hosts", for_http),
            (self.hosts.len() > MAX_HOSTS, "hosts", "give 16 at most"),
            (self.is_http() && self.public_port.is_some(), "publicPort", "is only for a tcp:// or udp:// provider"),
            (self.public_port == Some(0), "publicPort", "must be from 1 to 65535"),
            (
                self.is_udp() && self.health.is_some(),
                "health",
                "is not for a udp:// provider, which has no connection to try",
            ),
            (
                self.is_udp() && self.capacity.is_some(),
                "capacity",
                "is not for a udp:// provider, which has no request to count",
            ),
        ];
        if let Some((_, field, why)) = faults.into_iter().find(|(is_wrong, ..)| *is_wrong) {
            return Err(Invalid::new(format!("spec.{field}"), why));
        }
        self.placement.check()
    }
}

fn check_url(text: &str) -> Result<(), String> {
    let example = "write it like http://127.0.0.1:8080";
    if text.len() > 2048 {
        return Err("it is longer than the limit of 2048 bytes".into());
    }
    // These two come first, and do not quote the URL, since it may hold a password.
    if text.split('/').take(3).any(|part| part.contains('@')) {
        return Err("a URL here may not hold a user or a password".into());
    }
    if text.contains(['?', '#']) {
        return Err("a URL here may not have a query or a fragment".into());
    }
    let url = Url::parse(text).map_err(|cause| format!("{} is not a URL ({cause}); {example}", quoted(text)))?;
    let is_plain = text.contains("://") && text.bytes().all(|byte| byte.is_ascii_graphic());
    match url.scheme() {
        "http" | "https" if is_plain => Ok(()),
        "h2c" if is_plain && url.has_host() => Ok(()),
        "tcp" | "udp" if is_plain && url.port().is_some() && url.path().len() <= 1 => Ok(()),
        scheme @ ("tcp" | "udp") => Err(format!("{} is not {scheme}://HOST:PORT", quoted(text))),
        "unix" if is_plain && names::socket_of(text).is_some() => Ok(()),
        "unix" => Err(format!("{} is not unix:///PATH, with three slashes and no . or .. in it", quoted(text))),
        _ => Err(format!("{} is not a plain http, https, h2c, unix, tcp or udp URL; {example}", quoted(text))),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ProviderStatus {
    pub phase: ProviderPhase,
    /// How many nodes the gateway can reach it through.
    pub nodes: u32,
    /// With `models: auto`, those that these nodes have found.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("default" = []))]
    pub models: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("default" = ""))]
    pub reason: String,
    /// That of its daemon; or any machine, if it was stored before a provider needed a placement.
    #[serde(skip_serializing_if = "is_default")]
    pub placement: Option<Placement>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, Serialize, strum::VariantNames)]
#[non_exhaustive]
pub enum ProviderPhase {
    #[default]
    Pending,
    Ready,
}
