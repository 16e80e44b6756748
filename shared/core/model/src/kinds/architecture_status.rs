//! What Outrigger says of an Architecture, and of a plan.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ArchitectureStatus {
    pub phase: ArchitecturePhase,
    /// Why it is not Applied.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// The generation of the spec that the rest is about.
    pub observed_generation: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub machine: String,
    /// Of the source, the bindings and the engine that were last planned.
    #[serde(skip_serializing_if = "is_default")]
    pub last_synthesized_hash: String,
    /// What a git source was last resolved to.
    #[serde(skip_serializing_if = "is_default")]
    pub commit: String,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub last_applied_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub last_tick_at: Option<Timestamp>,
    /// When the tick began that ended at `lastTickAt`.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub last_tick_began_at: Option<Timestamp>,
    /// The sequence number of its latest receipt.
    pub receipts: u64,
    pub outputs: BTreeMap<String, Value>,
    /// One that waits for approval.
    #[serde(skip_serializing_if = "is_default")]
    pub pending_plan: Option<Plan>,
    /// One that the policy or a rejection has left standing.
    #[serde(skip_serializing_if = "is_default")]
    pub drift: Option<Plan>,
    pub conditions: Vec<Condition>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::VariantNames,
)]
#[non_exhaustive]
pub enum ArchitecturePhase {
    #[default]
    Pending,
    Synthesized,
    Planned,
    Applied,
    Drifted,
    Reconverging,
    Finalizing,
    Failed,
}

/// As in Kubernetes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Condition {
    pub r#type: String,
    /// True, False or Unknown.
    pub status: String,
    pub reason: String,
    pub message: String,
    #[schemars(with = "String")]
    pub last_transition_time: Timestamp,
}

impl ArchitectureStatus {
    /// One of its conditions, such as `Ready` or `Beat.Act`.
    pub fn condition(&self, r#type: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == r#type)
    }

    /// The plan that stands because someone has rejected it.
    pub fn rejected_plan(&self) -> Option<&Plan> {
        self.drift.as_ref().filter(|_| self.condition("Ready").is_some_and(|ready| ready.reason == "Rejected"))
    }

    #[doc(hidden)]
    pub fn set(&mut self, r#type: &str, holds: Option<bool>, reason: &str, message: &str, now: Timestamp) {
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let since = self.condition(r#type).filter(|old| old.status == status).map(|old| old.last_transition_time);
        let new = Condition {
            r#type: r#type.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            last_transition_time: since.unwrap_or(now),
        };
        match self.conditions.iter_mut().find(|old| old.r#type == r#type) {
            Some(old) => *old = new,
            None => self.conditions.push(new),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Plan {
    pub id: String,
    /// That of its worst change. Absent if only outputs change.
    pub class: Option<Class>,
    /// Why the state that it starts from may be wrong. Such a plan always waits for approval.
    #[serde(skip_serializing_if = "is_default")]
    pub caution: String,
    pub counts: Counts,
    /// The worst first. A long plan is cut here, and whole in `counts`.
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Class {
    Cosmetic,
    Functional,
    Critical,
}

/// Of resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Counts {
    pub create: u32,
    pub update: u32,
    pub replace: u32,
    pub delete: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub forget: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub import: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub r#move: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Change {
    pub address: String,
    pub action: ChangeAction,
    pub attributes: Vec<Difference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ChangeAction {
    Create,
    Update,
    Replace,
    Delete,
    /// It stays, but leaves the state.
    Forget,
    /// It is there already, and enters the state. Its attributes are those that change as it does.
    Import,
    /// It gets another address.
    Move,
    /// Of an output, which is no resource.
    Output,
}

/// For people: long values are cut, and sensitive ones hidden.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Difference {
    pub path: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

impl Change {
    pub fn new(address: impl Into<String>, action: ChangeAction, attributes: Vec<Difference>) -> Self {
        Self { address: address.into(), action, attributes }
    }

    /// As `outrigger plan` shows it.
    pub fn lines(&self) -> Vec<String> {
        let (sign, action) = match self.action {
            ChangeAction::Create => ("+", "create"),
            ChangeAction::Update => ("~", "update"),
            ChangeAction::Replace => ("-/+", "replace"),
            ChangeAction::Delete => ("-", "delete"),
            ChangeAction::Forget => (".", "forget"),
            ChangeAction::Import => ("<=", "import"),
            ChangeAction::Move => ("->", "move"),
            ChangeAction::Output => ("~", "output"),
        };
        let mut lines = vec![format!("{sign} {} ({action})", self.address)];
        for difference in &self.attributes {
            let path = if difference.path.is_empty() { "value" } else { &difference.path };
            let sides = [("-", &difference.before), ("+", &difference.after)]
                .into_iter()
                .filter_map(|(sign, text)| Some((sign, text.as_ref()?)));
            if sides.clone().any(|(_, text)| text.contains('\n')) {
                lines.push(format!("    {path}:"));
                lines.extend(
                    sides.flat_map(|(sign, text)| text.lines().map(move |line| format!("      {sign} {line}"))),
                );
            } else {
                lines.extend(sides.map(|(sign, text)| format!("    {sign} {path} = {text}")));
            }
        }
        lines
    }
}

impl Difference {
    pub fn new(path: impl Into<String>, before: Option<String>, after: Option<String>) -> Self {
        Self { path: path.into(), before, after }
    }
}

impl Counts {
    pub fn total(&self) -> u32 {
        self.create + self.update + self.replace + self.delete + self.forget + self.import + self.r#move
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { create, update, replace, delete, forget, import, r#move } = self;
        write!(out, "{create} to create, {update} to update, {replace} to replace, {delete} to delete")?;
        let rare = [(forget, "forget"), (import, "import"), (r#move, "move")];
        rare.into_iter()
            .filter(|(count, _)| **count > 0)
            .try_for_each(|(count, verb)| write!(out, ", {count} to {verb}"))
    }
}
