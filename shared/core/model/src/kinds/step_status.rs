//! How far each step of a workflow's run has got.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Phase, Progress, is_default};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[non_exhaustive]
pub enum StepPhase {
    // For the steps that it needs.
    #[default]
    Pending,
    Queued,
    Running,
    // For a person.
    Waiting,
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    Lost,
    Skipped,
}

impl StepPhase {
    /// A final phase never changes.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Queued | Self::Running | Self::Waiting)
    }

    /// Whether it was to run, and did not succeed.
    pub fn went_wrong(self) -> bool {
        self.is_final() && !matches!(self, Self::Succeeded | Self::Skipped)
    }
}

impl From<Phase> for StepPhase {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Queued => Self::Queued,
            Phase::Running => Self::Running,
            Phase::Succeeded => Self::Succeeded,
            Phase::Failed => Self::Failed,
            Phase::Cancelled => Self::Cancelled,
            Phase::TimedOut => Self::TimedOut,
            Phase::Lost => Self::Lost,
            Phase::Skipped => Self::Skipped,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct StepStatus {
    pub name: String,
    pub phase: StepPhase,
    /// Its run, once it has one. With `forEach` it has one for each item, with the label `outrigger.dev/step`.
    #[serde(skip_serializing_if = "is_default")]
    pub run: String,
    /// Why it ended as it did.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// With `forEach`.
    #[serde(skip_serializing_if = "is_default")]
    pub items: Option<Progress>,
    /// It ended so in the run that this one tries again.
    #[serde(skip_serializing_if = "is_default")]
    pub kept: bool,
}

impl StepStatus {
    pub fn pending(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }
}
