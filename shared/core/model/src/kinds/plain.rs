//! The kinds whose specs ask nothing of Outrigger.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;
use crate::{Invalid, Scope, Spec, columns::*};

/// The boundary of isolation. No reference crosses projects.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ProjectSpec {
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
}

impl Spec for ProjectSpec {
    type Status = Value;

    const PLURAL: &str = "projects";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[NAME, AGE, LABELS];

    fn check(&self) -> Result<(), Invalid> {
        Ok(())
    }
}

/// A value that runs can be given. `outrigger secret set` stores it, and no manifest or event ever holds it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SecretSpec {
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    /// A machine whose own schedules or daemons name it may keep it on its disk, sealed, and so has it after a reboot with no server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub offline: bool,
}

impl Spec for SecretSpec {
    type Status = SecretStatus;

    const PLURAL: &str = "secrets";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[NAME, AGE, LABELS];

    fn check(&self) -> Result<(), Invalid> {
        Ok(())
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SecretStatus {
    /// When its value was last set. Absent if it has none.
    #[schemars(with = "Option<String>")]
    pub updated_at: Option<jiff::Timestamp>,
}

/// Any JSON of the user's. Keys are stored sorted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Value")]
pub struct ObjectSpec(Value);

impl From<Value> for ObjectSpec {
    fn from(mut value: Value) -> Self {
        value.sort_all_objects();
        Self(value)
    }
}

impl Spec for ObjectSpec {
    type Status = Value;

    const PLURAL: &str = "objects";
    const SCOPE: Scope = Scope::Namespace;
    const IS_FREE_FORM: bool = true;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[CLUSTER, NAMESPACE, NAME, AGE, LABELS];

    fn check(&self) -> Result<(), Invalid> {
        Ok(())
    }
}
