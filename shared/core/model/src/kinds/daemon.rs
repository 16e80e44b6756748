//! Daemon: a program that is kept running on every machine that matches.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantNames;
use url::Url;

use super::{OnMachine, Placement, RunSpec, is_default, schedule::check_offline_for};
use crate::{Duration, Invalid, Scope, Spec, columns::*};

/// A program that each matching machine keeps running, also with no server in reach. It takes no slot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct DaemonSpec {
    /// A program and its arguments. It must stay in the foreground.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// Text for the interpreter of its `#!` line, else for `/bin/sh`.
    #[serde(skip_serializing_if = "is_default")]
    pub script: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Variables, each with the name of the Secret whose value it gets. A new value is a new version of the daemon.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, String>,
    /// One that the agent's `--run-as` names. By default the first of those.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub working_dir: Option<String>,
    /// For every machine, give `anywhere: true`.
    #[serde(skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// Without it, the daemon is healthy while it runs.
    #[serde(skip_serializing_if = "is_default")]
    pub health: Option<DaemonHealth>,
    #[serde(skip_serializing_if = "is_default")]
    pub update: DaemonUpdate,
    /// From SIGTERM to SIGKILL: 10s by default, and 5m at most.
    #[serde(skip_serializing_if = "is_default")]
    pub stop_timeout: Option<Duration>,
    /// How long a machine keeps it running after it has last heard from control: 365d by default.
    #[serde(skip_serializing_if = "is_default")]
    pub offline_for: Option<Duration>,
    /// Each machine stops it, and it is kept with its logs.
    #[serde(skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// `outrigger restart` sets this. A change of it restarts the daemon as an update does.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub restarted_at: Option<Timestamp>,
}

/// What each machine asks its daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct DaemonHealth {
    /// An `http://` URL on the machine's loopback. A GET of it must give 2xx or 3xx.
    #[serde(skip_serializing_if = "is_default")]
    pub url: Option<String>,
    /// It runs with the daemon's user and variables, and must exit with 0.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    /// A daemon that has not been healthy for this long is restarted, or rolled back if it is a new version.
    pub deadline: Duration,
}

impl Default for DaemonHealth {
    fn default() -> Self {
        let [interval, timeout, deadline] = [10, 5, 300].map(Duration::from_secs);
        Self { url: None, command: Vec::new(), interval, timeout, deadline }
    }
}

/// How a new version reaches the machines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct DaemonUpdate {
    /// How many machines may be changing at once.
    pub max_parallel: u32,
    /// How long it must be healthy on a machine before the next one's turn.
    pub min_healthy: Duration,
}

impl Default for DaemonUpdate {
    fn default() -> Self {
        Self { max_parallel: 1, min_healthy: Duration::from_secs(10) }
    }
}

impl DaemonHealth {
    fn check(&self) -> Result<(), Invalid> {
        if self.url.is_some() != self.command.is_empty() {
            return Err(Invalid::new("spec.health", "give exactly one of url and command"));
        }
        let is_local = |url: Url| match url.host() {
            _ if url.scheme() != "http" || !url.username().is_empty() || url.password().is_some() => false,
            Some(url::Host::Ipv4(address)) => address.is_loopback(),
            Some(url::Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(url::Host::Domain("localhost")),
        };
        let is_plain = |url: &str| url.bytes().all(|byte| byte.is_ascii_graphic());
        if self.url.as_ref().is_some_and(|url| !is_plain(url) || !Url::parse(url).is_ok_and(is_local)) {
            let why = "write it like http://127.0.0.1:8080/health; to ask any other, give a command";
            return Err(Invalid::new("spec.health.url", why));
        }
        for (field, time) in [("interval", self.interval), ("timeout", self.timeout), ("deadline", self.deadline)] {
            if time < Duration::from_millis(100) {
                return Err(Invalid::new(format!("spec.health.{field}"), "must be 100ms at least"));
            }
        }
        if self.deadline <= self.interval {
            return Err(Invalid::new("spec.health.deadline", "must be longer than interval"));
        }
        let checked = if self.command.is_empty() { Ok(()) } else { RunSpec::command(&self.command).check() };
        checked.map_err(|invalid| Invalid::new(invalid.field.replace("spec", "spec.health"), invalid.message))
    }
}

impl DaemonSpec {
    /// Not public: the process, as a run would describe it.
    #[doc(hidden)]
    pub fn process(&self) -> RunSpec {
        let Self { command, script, env, secrets, user, working_dir, .. } = self.clone();
        RunSpec { command, script, env, secrets, user, working_dir, ..RunSpec::default() }
    }

    /// Not public: the part of it whose change needs a restart.
    #[doc(hidden)]
    pub fn versioned(&self) -> Self {
        let (placement, update) = Default::default();
        Self { placement, update, offline_for: None, suspend: false, ..self.clone() }
    }

    /// `offlineFor`, or its default.
    pub fn offline_for(&self) -> Duration {
        self.offline_for.unwrap_or(Duration::from_secs(365 * 86_400))
    }
}

impl Spec for DaemonSpec {
    type Status = DaemonStatus;

    const PLURAL: &str = "daemons";
    const SCOPE: Scope = Scope::Placement;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = DaemonPhase::VARIANTS;
    const COLUMNS: &[Column] = &[
        NAME,
        PHASE,
        Column::new("READY", |it| format!("{}/{}", it.status["ready"], it.status["desired"])),
        RUNS,
        PLACEMENT,
        AGE,
        REASON,
    ];

    fn check(&self) -> Result<(), Invalid> {
        if self.command.is_empty() == self.script.is_none() {
            return Err(Invalid::new("spec", "give exactly one of command and script"));
        }
        self.process().check()?;
        if self.placement.is_empty() {
            return Err(Invalid::new("spec.placement", "say which machines run it; for all of them, anywhere: true"));
        }
        if self.update.max_parallel == 0 {
            return Err(Invalid::new("spec.update.maxParallel", "must be 1 at least"));
        }
        let stop_timeouts = Duration::from_secs(1)..=Duration::from_secs(300);
        if self.stop_timeout.is_some_and(|timeout| !stop_timeouts.contains(&timeout)) {
            return Err(Invalid::new("spec.stopTimeout", "must be from 1s to 5m"));
        }
        check_offline_for(self.offline_for).map_err(Invalid::at("spec.offlineFor"))?;
        self.health.as_ref().map_or(Ok(()), DaemonHealth::check)?;
        self.placement.check()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct DaemonStatus {
    pub phase: DaemonPhase,
    /// On how many machines that are online it is healthy.
    pub ready: u32,
    /// How many machines match.
    pub desired: u32,
    /// How many of those run the version of its spec.
    pub updated: u32,
    /// That of its spec.
    #[serde(skip_serializing_if = "is_default")]
    pub version: String,
    /// Why it is not Ready.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// Only when it is read by itself: a list or a watch does not show this.
    #[serde(skip_serializing_if = "is_default")]
    pub machines: Vec<OnMachine>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::VariantNames)]
#[non_exhaustive]
pub enum DaemonPhase {
    /// It is starting or suspended, or no machine matches.
    #[default]
    Pending,
    Ready,
    Updating,
    /// It was rolled back, or some machine does not run it.
    Degraded,
}
