//! Which machines a run or a provider may use.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;
use crate::{Invalid, Kind, Labels, names};

/// Not public: the kinds, beside runs, whose work goes on being placed on a machine's name.
#[doc(hidden)]
pub const PLACED_KINDS: [Kind; 5] = [Kind::Job, Kind::Workflow, Kind::Daemon, Kind::Provider, Kind::Architecture];

/// Not public: each machine that a spec or one of its steps names, with the user that the work names.
#[doc(hidden)]
pub fn machines_named(spec: &Value) -> Vec<(&str, Option<&str>)> {
    let mut named = Vec::new();
    for work in spec["steps"].as_array().into_iter().flatten().chain([spec]) {
        let listed = work["rollout"]["machines"].as_array().into_iter().flatten();
        let machines = listed.chain([&work["placement"]["machine"]]).filter_map(Value::as_str);
        named.extend(machines.map(|machine| (machine, work["user"].as_str().filter(|user| !user.is_empty()))));
    }
    named
}

/// All that is given must hold. If nothing is, any machine will do, but not for a provider or for work that names a secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Placement {
    #[serde(skip_serializing_if = "is_default")]
    pub machine: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub cluster: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    /// Any machine, on purpose.
    #[serde(skip_serializing_if = "is_default")]
    pub anywhere: bool,
}

/// What a placement asks about a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Site {
    pub name: String,
    pub cluster: String,
    pub labels: Labels,
    /// It concerns only runs, so `matches` does not ask.
    pub drained: bool,
}

/// How a job that machines fire, a daemon or an upgrade stands on one machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct OnMachine {
    pub name: String,
    /// One word.
    pub state: String,
    /// The one that the machine last said that it has.
    #[serde(skip_serializing_if = "is_default")]
    pub version: String,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// Of a daemon, since its version began there.
    #[serde(skip_serializing_if = "is_default")]
    pub restarts: u32,
}

impl Placement {
    /// Whether it says nothing, not even `anywhere`.
    pub fn is_empty(&self) -> bool {
        is_default(self)
    }

    pub fn matches(&self, site: &Site) -> bool {
        self.machine.as_ref().is_none_or(|name| *name == site.name)
            && self.cluster.as_ref().is_none_or(|cluster| *cluster == site.cluster)
            && self.labels.iter().all(|(key, value)| site.labels.get(key) == Some(value))
    }

    /// Says that no `what` matches, as in "no worker in cluster berlin has gpu=true".
    pub fn unmatched(&self, what: &str) -> String {
        let name = self.machine.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
        let place = self.cluster.as_ref().map(|cluster| format!(" in cluster {cluster}")).unwrap_or_default();
        let labels: Vec<_> = self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        match labels[..] {
            [] => format!("no {what}{name}{place} is online"),
            _ => format!("no {what}{name}{place} has {}", labels.join(",")),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        for (field, name) in [("spec.placement.machine", &self.machine), ("spec.placement.cluster", &self.cluster)] {
            name.as_deref().map_or(Ok(()), names::check_name).map_err(Invalid::at(field))?;
        }
        names::check_labels("spec.placement.labels", &self.labels)
    }
}
