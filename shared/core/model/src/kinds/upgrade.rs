//! Upgrade: a change of the agents' version.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{OnMachine, Placement, is_default};
use crate::{Duration, Invalid, Scope, Spec, columns::*};

/// Brings the agents of the machines that match to a version. Deleting it stops it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct UpgradeSpec {
    /// As `outrigger release list` shows it.
    pub version: String,
    /// All machines by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// How many machines may be upgrading at once, after the first of each architecture has succeeded: 5 by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_parallel: Option<u32>,
    /// How long a new program has to reconnect before its machine goes back to the old one: 2m by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout: Option<Duration>,
    /// How long a machine waits for its ssh sessions to end, before it ends them: 15m by default, and 24h at most.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wait_for_sessions: Option<Duration>,
}

impl UpgradeSpec {
    /// For all machines.
    pub fn to(version: impl Into<String>) -> Self {
        Self {
            version: version.into(),
            placement: Placement::default(),
            max_parallel: None,
            timeout: None,
            wait_for_sessions: None,
        }
    }

    /// `maxParallel`, or its default.
    pub fn max_parallel(&self) -> u32 {
        self.max_parallel.unwrap_or(5)
    }

    /// `waitForSessions`, or its default.
    pub fn wait_for_sessions(&self) -> Duration {
        self.wait_for_sessions.unwrap_or(Duration::from_secs(900))
    }

    /// `timeout`, or its default.
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(120))
    }
}

impl Spec for UpgradeSpec {
    type Status = UpgradeStatus;

    const PLURAL: &str = "upgrades";
    const SCOPE: Scope = Scope::Placement;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = UpgradePhase::VARIANTS;
    const COLUMNS: &[Column] = &[
        NAME,
        PHASE,
        Column::new("VERSION", |it| text(&it.spec["version"])),
        Column::new("UPGRADED", |it| format!("{}/{}", it.status["upgraded"], it.status["desired"])),
        PLACEMENT,
        AGE,
        REASON,
    ];

    fn check(&self) -> Result<(), Invalid> {
        let is_version = (1..=64).contains(&self.version.len())
            && self.version.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-+".contains(&byte));
        if !is_version {
            return Err(Invalid::new("spec.version", "write it like 1.2.3"));
        }
        if self.max_parallel == Some(0) {
            return Err(Invalid::new("spec.maxParallel", "must be 1 at least"));
        }
        if !(Duration::from_secs(10)..=Duration::from_secs(3600)).contains(&self.timeout()) {
            return Err(Invalid::new("spec.timeout", "must be from 10s to 1h"));
        }
        if self.wait_for_sessions() > Duration::from_secs(86_400) {
            return Err(Invalid::new("spec.waitForSessions", "must be 24h at most"));
        }
        self.placement.check()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct UpgradeStatus {
    pub phase: UpgradePhase,
    /// How many machines have the release's build of the version.
    pub upgraded: u32,
    /// How many match.
    pub desired: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// The generation of the spec that this is about.
    pub observed_generation: i64,
    /// Only when it is read by itself: a list or a watch does not show this.
    #[serde(skip_serializing_if = "is_default")]
    pub machines: Vec<OnMachine>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::VariantNames)]
#[non_exhaustive]
pub enum UpgradePhase {
    #[default]
    Running,
    /// Only machines that are off are left. Each upgrades when it returns.
    Waiting,
    Succeeded,
    /// A machine was rolled back, or some could not be upgraded.
    Failed,
}

impl UpgradePhase {
    /// After a final phase it upgrades no machine.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}
