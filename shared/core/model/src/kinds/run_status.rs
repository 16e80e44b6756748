//! How far a run has got.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{ParameterValues, Progress, StepStatus, is_default};
use crate::unknown_name;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[strum(ascii_case_insensitive, parse_err_ty = String, parse_err_fn = unknown_phase)]
#[non_exhaustive]
pub enum Phase {
    #[default]
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    Lost,
    Skipped,
}

fn unknown_phase(text: &str) -> String {
    unknown_name("phase", text, Phase::VARIANTS)
}

impl Phase {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether the work went wrong, rather than was called off.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::TimedOut | Self::Lost)
    }

    /// A final phase never changes.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct RunStatus {
    pub phase: Phase,
    /// Why it waits, or why it ended as it did.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// Its current machine.
    #[serde(skip_serializing_if = "is_default")]
    pub machine: String,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
    /// The time of its job's schedule that it stands for.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub scheduled_at: Option<Timestamp>,
    /// Whether it had not started five minutes after that time, though no `startDeadline` ends it.
    #[serde(skip_serializing_if = "is_default")]
    pub late: bool,
    /// How the stored stdout of its last attempt compares with what that wrote, if its worker has said.
    #[serde(skip_serializing_if = "is_default")]
    pub stdout: Option<Stdout>,
    /// Of a parent that has begun. It has no attempts of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: Option<Progress>,
    /// Of a workflow's run, in the order of its spec.
    #[serde(skip_serializing_if = "is_default")]
    pub steps: Vec<StepStatus>,
    /// A person's email address, `token/ID (NAME)`, `schedule` or `architecture/NAME`. A child has its parent's.
    #[serde(skip_serializing_if = "is_default")]
    pub started_by: String,
    /// The value of each of its job's parameters.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: ParameterValues,
    /// What its starter changed in its job's spec, as a JSON merge patch.
    #[serde(skip_serializing_if = "is_default")]
    pub overrides: serde_json::Value,
    /// Those that have started, oldest first.
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Stdout {
    Whole,
    // `***` stands in place of a secret's value.
    Masked,
    // It passed its limit, or its spool was damaged.
    Cut,
    // To keep its project's logs within their budget.
    Removed,
}

/// One try of a run on one machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Attempt {
    pub number: u32,
    pub machine: String,
    pub phase: Phase,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
}
