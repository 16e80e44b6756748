//! RemediationPolicy and Dependency: what is done about a plan, and what must come first.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Class, Target, is_default};
use crate::{Duration, Invalid, Kind, Scope, Spec, columns::*, names, unknown_name};

const MAX_TIERS: usize = 16;

/// What is done about a plan of each class.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct RemediationPolicySpec {
    pub cosmetic: Remedy,
    pub functional: Remedy,
    pub critical: Remedy,
    #[serde(skip_serializing_if = "is_default")]
    pub escalation: Escalation,
}

impl Default for RemediationPolicySpec {
    fn default() -> Self {
        Self {
            cosmetic: Remedy::Alert,
            functional: Remedy::AutoCorrect,
            critical: Remedy::RequireApproval,
            escalation: Escalation::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[non_exhaustive]
pub enum Remedy {
    NoOp,
    Alert,
    AutoCorrect,
    RequireApproval,
    Escalate,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Escalation {
    /// They are told in turn, until someone decides or the drift is gone.
    pub tiers: Vec<Tier>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Tier {
    pub target: Target,
    #[serde(default = "quarter_hour")]
    pub wait_before_next: Duration,
}

fn quarter_hour() -> Duration {
    Duration::from_secs(900)
}

impl Remedy {
    /// Whether a plan waits for a person.
    pub fn holds(self) -> bool {
        matches!(self, Self::RequireApproval | Self::Escalate)
    }
}

impl RemediationPolicySpec {
    /// For a plan of this class.
    pub fn remedy(&self, class: Class) -> Remedy {
        match class {
            Class::Cosmetic => self.cosmetic,
            Class::Functional => self.functional,
            Class::Critical => self.critical,
        }
    }
}

impl Spec for RemediationPolicySpec {
    type Status = Value;

    const PLURAL: &str = "remediationpolicies";
    const SCOPE: Scope = Scope::Namespace;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[
        CLUSTER,
        NAMESPACE,
        NAME,
        Column::new("COSMETIC", |it| text(&it.spec["cosmetic"])),
        Column::new("FUNCTIONAL", |it| text(&it.spec["functional"])),
        Column::new("CRITICAL", |it| text(&it.spec["critical"])),
        AGE,
    ];

    fn check(&self) -> Result<(), Invalid> {
        let least = usize::from([self.cosmetic, self.functional, self.critical].contains(&Remedy::Escalate));
        if !(least..=MAX_TIERS).contains(&self.escalation.tiers.len()) {
            return Err(Invalid::new("spec.escalation.tiers", format!("Escalate needs 1 to {MAX_TIERS} tiers")));
        }
        let mut tiers = self.escalation.tiers.iter().enumerate();
        tiers.try_for_each(|(index, tier)| tier.target.check(&format!("spec.escalation.tiers[{index}].target")))
    }
}

/// That one architecture waits for another, or follows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct DependencySpec {
    /// The one that depends.
    pub from: ArchitectureRef,
    pub to: ArchitectureRef,
    #[serde(default)]
    pub kind: DependencyKind,
    /// For BlocksOn.
    #[serde(default = "applied")]
    pub require_phase: String,
}

fn applied() -> String {
    "Applied".into()
}

/// The cluster and the namespace are by default the Dependency's own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ArchitectureRef {
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: String,
    pub name: String,
}

impl ArchitectureRef {
    pub fn new(cluster: impl Into<String>, namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { cluster: cluster.into(), namespace: namespace.into(), name: name.into() }
    }
}

impl std::fmt::Display for ArchitectureRef {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}/{}", self.cluster, self.namespace, self.name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum DependencyKind {
    #[default]
    BlocksOn,
    Influences,
}

impl DependencySpec {
    /// With the defaults of a Dependency in this place.
    pub fn completed(mut self, cluster: &str, namespace: &str) -> Self {
        for end in [&mut self.from, &mut self.to] {
            let parts = [(&mut end.cluster, cluster), (&mut end.namespace, namespace)];
            parts.into_iter().filter(|(part, _)| part.is_empty()).for_each(|(part, own)| own.clone_into(part));
        }
        self
    }
}

fn reference_cell(reference: &Value) -> String {
    ["cluster", "namespace", "name"].iter().filter_map(|part| reference[part].as_str()).collect::<Vec<_>>().join("/")
}

impl Spec for DependencySpec {
    type Status = Value;

    const PLURAL: &str = "dependencies";
    const SCOPE: Scope = Scope::Namespace;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[
        CLUSTER,
        NAMESPACE,
        NAME,
        Column::new("FROM", |it| reference_cell(&it.spec["from"])),
        Column::new("KIND", |it| text(&it.spec["kind"])),
        Column::new("TO", |it| reference_cell(&it.spec["to"])),
        AGE,
    ];

    fn check(&self) -> Result<(), Invalid> {
        let Self { from, to, .. } = self.clone().completed("local", "default");
        for (field, end) in [("spec.from", from), ("spec.to", to)] {
            names::check_name(&end.cluster)
                .and(names::check_namespace(&end.namespace))
                .and(names::check_name(&end.name))
                .map_err(Invalid::at(field))?;
        }
        let phases = Kind::Architecture.phases();
        if !phases.iter().any(|phase| phase.eq_ignore_ascii_case(&self.require_phase)) {
            return Err(Invalid::new("spec.requirePhase", unknown_name("phase", &self.require_phase, phases)));
        }
        Ok(())
    }
}

/// Puts the cautious value in the place of an action or a dependency's kind that is not known, and says so of each.
#[doc(hidden)]
pub fn tolerate(kind: Kind, spec: &mut Value) -> Vec<String> {
    let (fields, cautious, is_known): (&[_], _, fn(&Value) -> bool) = match kind {
        Kind::RemediationPolicy => {
            (&["cosmetic", "functional", "critical"], "Alert", |value| Remedy::deserialize(value).is_ok())
        }
        Kind::Dependency => (&["kind"], "BlocksOn", |value| DependencyKind::deserialize(value).is_ok()),
        _ => return Vec::new(),
    };
    let replace = |field: &&str| {
        let unknown = std::mem::replace(spec.get_mut(field).filter(|value| !is_known(value))?, cautious.into());
        Some(format!(
            "{field}: {} is not known, and counts as {cautious}",
            names::quoted(unknown.as_str().unwrap_or_default())
        ))
    };
    fields.iter().filter_map(replace).collect()
}
