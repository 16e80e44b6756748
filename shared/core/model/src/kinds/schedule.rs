//! When a Job starts runs by itself.

use jiff::{Timestamp, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OnMachine, is_default};
use crate::{
    Duration, Invalid,
    cron::{self, Rule},
};

/// Each due time gives one run, which may be Skipped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Schedule {
    /// Five fields as in crontab(5), six with the seconds first, or a name such as `@daily`. Machines also fire `@reboot`.
    pub cron: String,
    /// Such as `Europe/Berlin`. UTC by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_zone: Option<String>,
    /// What a due time does while an earlier run of the job has not ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlap: Overlap,
    /// Which of the times that passed while control, or the machine that fires it, was away still run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub missed: Missed,
    /// A run that has not started this long after it was due is Skipped. By default it waits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start_deadline: Option<Duration>,
    /// Each run is put off by a random time up to this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub jitter: Duration,
    /// A suspended job has no due times.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspend: bool,
    /// With `machine`, each machine starts the runs itself, also with no server in reach.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fired_by: FiredBy,
    /// How long a machine goes on firing it after it has last heard from control: 30d by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offline_for: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FiredBy {
    #[default]
    Server,
    Machine,
}

pub(super) fn check_offline_for(time: Option<Duration>) -> Result<(), String> {
    if time.is_some_and(|time| time < Duration::from_secs(10)) { Err("must be 10s at least".into()) } else { Ok(()) }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Overlap {
    #[default]
    Skip,
    Allow,
    Queue,
    Replace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Missed {
    #[default]
    Once,
    Skip,
    All,
}

impl Schedule {
    /// Not public.
    #[doc(hidden)]
    pub fn rule(&self) -> Result<Rule, Invalid> {
        let zone = self.time_zone.as_deref().map_or(Ok(TimeZone::UTC), cron::zone);
        Rule::parse(&self.cron, zone.map_err(Invalid::at("spec.schedule.timeZone"))?)
            .map_err(Invalid::at("spec.schedule.cron"))
    }

    /// Whether it is due once after each boot, and so has no rule.
    pub fn is_at_boot(&self) -> bool {
        self.cron.trim().eq_ignore_ascii_case("@reboot")
    }

    /// `offlineFor`, or its default.
    pub fn offline_for(&self) -> Duration {
        self.offline_for.unwrap_or(Duration::from_secs(30 * 86_400))
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        if self.start_deadline.is_some_and(|deadline| deadline < Duration::from_secs(1)) {
            return Err(Invalid::new("spec.schedule.startDeadline", "must be 1s at least; leave it out for none"));
        }
        check_offline_for(self.offline_for).map_err(Invalid::at("spec.schedule.offlineFor"))?;
        match (self.fired_by, self.is_at_boot()) {
            (FiredBy::Server, true) => Err(Invalid::new("spec.schedule.cron", "@reboot needs firedBy: machine")),
            (FiredBy::Server, _) if self.offline_for.is_some() => {
                Err(Invalid::new("spec.schedule.offlineFor", "is only for firedBy: machine"))
            }
            (FiredBy::Machine, true) => Self { cron: "@daily".into(), ..self.clone() }.rule().map(drop),
            _ => self.rule().map(drop),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct JobStatus {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub next_due_at: Option<Timestamp>,
    /// Why its schedule cannot be followed.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// How many machines are to fire it, if machines do.
    #[serde(skip_serializing_if = "is_default")]
    pub desired: Option<u32>,
    /// How many of those have its current version.
    #[serde(skip_serializing_if = "is_default")]
    pub updated: Option<u32>,
    /// Only when it is read by itself: a list or a watch does not show this.
    #[serde(skip_serializing_if = "is_default")]
    pub machines: Vec<OnMachine>,
}
