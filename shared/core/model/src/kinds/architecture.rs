//! Architecture: infrastructure that Outrigger keeps true. Module and Gate are parts that several can share.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::VariantNames;

use super::{ArchitecturePhase, ArchitectureStatus, Placement, RunSpec, is_default};
use crate::{Duration, Invalid, Scope, Spec, columns::*, names};

/// What the handlers start with by which an agent says that it has an engine.
#[doc(hidden)]
pub const ENGINE_HANDLERS: &str = "outrigger.dev/";

/// Infrastructure that a machine of its cluster plans and applies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct ArchitectureSpec {
    pub source: Source,
    /// The values of its variables. Any viewer can read them, so one that is sensitive is refused here.
    #[serde(skip_serializing_if = "is_default")]
    pub bindings: BTreeMap<String, Value>,
    /// A Gate that the bindings must meet.
    #[serde(skip_serializing_if = "is_default")]
    pub gate: Option<String>,
    pub engine: Engine,
    /// Within its own cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub placement: Placement,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Variables, each with the name of the Secret whose value it gets.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, String>,
    /// One that the agent's `--run-as` names. By default the first of those.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// A RemediationPolicy of its cluster and namespace.
    #[serde(skip_serializing_if = "is_default")]
    pub remediation_policy_ref: Option<String>,
    /// From one tick to the next: 1s at least.
    pub interval: Duration,
    /// For each plan and each apply.
    pub timeout: Duration,
    #[serde(skip_serializing_if = "is_default")]
    pub suspend: bool,
    pub deletion_policy: DeletionPolicy,
}

impl Default for ArchitectureSpec {
    fn default() -> Self {
        let (source, bindings, gate, engine, placement, env, secrets, user, remediation_policy_ref) =
            Default::default();
        let (interval, timeout, deletion_policy) =
            (Duration::from_secs(300), Duration::from_secs(3600), DeletionPolicy::Orphan);
        Self {
            source,
            bindings,
            gate,
            engine,
            placement,
            env,
            secrets,
            user,
            remediation_policy_ref,
            interval,
            timeout,
            suspend: false,
            deletion_policy,
        }
    }
}

/// `inline`, else the Module that `name` names, else `url`, `rev` and `path`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Source {
    /// HCL.
    #[serde(skip_serializing_if = "is_default")]
    pub inline: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// Of a git repository.
    #[serde(skip_serializing_if = "is_default")]
    pub url: Option<String>,
    /// A branch, a tag or a commit id.
    #[serde(skip_serializing_if = "is_default")]
    pub rev: Option<String>,
    /// The folder in it, or `.`.
    #[serde(skip_serializing_if = "is_default")]
    pub path: Option<String>,
    /// A Secret with a token, `USER:PASSWORD`, or a private key for ssh. It is used for submodules and child modules too.
    #[serde(skip_serializing_if = "is_default")]
    pub secret_ref: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    #[default]
    Embedded,
    Tofu,
    Terraform,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[non_exhaustive]
pub enum DeletionPolicy {
    Orphan,
    Destroy,
}

impl Engine {
    /// Which is also that of its program.
    pub fn name(self) -> String {
        self.to_string()
    }

    /// It has the version of orders and replies, so that no agent is given an order that it would misread.
    #[doc(hidden)]
    pub fn handler(self) -> String {
        format!("{ENGINE_HANDLERS}{}.v2", self.name())
    }
}

impl Source {
    /// Its text, if that is what counts.
    pub fn text(&self) -> Option<&str> {
        self.inline.as_deref().filter(|text| !outrigger_text::unmarked(text).trim().is_empty())
    }

    /// Its Module, if that is what counts.
    pub fn module(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| self.text().is_none() && !name.is_empty())
    }

    fn check(&self) -> Result<(), Invalid> {
        let wrong = |field: &str, why: &str| Err(Invalid::new(format!("spec.source{field}"), why));
        if self.secret_ref.as_ref().is_some_and(|name| names::check_name(name).is_err()) {
            return wrong(".secretRef", names::NAME_A_SECRET);
        }
        if self.text().is_some() || self.module().is_some() {
            return self.module().map_or(Ok(()), names::check_name).map_err(Invalid::at("spec.source.name"));
        }
        let git = [(".url", &self.url), (".rev", &self.rev), (".path", &self.path)]
            .map(|(field, value)| (field, value.as_deref().unwrap_or_default()));
        if git.iter().all(|(_, value)| value.is_empty()) {
            return wrong("", "it is empty; give inline, the name of a Module, or url, rev and path");
        }
        for (field, value) in git {
            if value.is_empty() {
                return wrong(
                    field,
                    "a git source needs url, rev and path; for the repository's top, the path is \".\"",
                );
            } else if value.starts_with('-') || value.len() > 2048 || value.contains(char::is_control) {
                return wrong(field, "use up to 2048 bytes, with no control character and no \"-\" at the start");
            }
        }
        let [(_, url), (_, rev), (_, path)] = git;
        if url::Url::parse(url).is_ok_and(|url| {
            url.password().is_some() || (url.scheme().starts_with("http") && !url.username().is_empty())
        }) {
            return wrong(".url", "a URL may not hold a password or a token; use secretRef");
        } else if rev.contains([':', '*', ' ']) || rev.starts_with(['+', '^']) {
            return wrong(".rev", "give a branch, a tag or a commit id");
        } else if path.starts_with('/') || path.split('/').any(|part| part == "..") {
            return wrong(".path", "give a folder within the repository");
        }
        Ok(())
    }
}

impl ArchitectureSpec {
    /// What its plans and applies share, as runs.
    #[doc(hidden)]
    pub fn run(&self) -> RunSpec {
        let Self { env, secrets, user, placement, .. } = self.clone();
        RunSpec {
            env,
            secrets,
            user,
            placement,
            timeout: Some(self.timeout),
            ..RunSpec::handler(self.engine.handler(), Value::Null)
        }
    }
}

impl Spec for ArchitectureSpec {
    type Status = ArchitectureStatus;

    const PLURAL: &str = "architectures";
    const SCOPE: Scope = Scope::Namespace;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = ArchitecturePhase::VARIANTS;
    const COLUMNS: &[Column] = &[
        CLUSTER,
        NAMESPACE,
        NAME,
        PHASE,
        Column::new("ENGINE", |it| text(&it.spec["engine"])),
        MACHINE,
        Column::new("APPLIED", |it| ago(&it.status["lastAppliedAt"])),
        AGE,
        REASON,
    ];

    fn check(&self) -> Result<(), Invalid> {
        self.source.check()?;
        for (field, name) in [("spec.gate", &self.gate), ("spec.remediationPolicyRef", &self.remediation_policy_ref)] {
            name.as_deref().map_or(Ok(()), names::check_name).map_err(Invalid::at(field))?;
        }
        if self.interval < Duration::from_secs(1) {
            return Err(Invalid::new("spec.interval", "must be 1s at least"));
        }
        self.run().check()
    }
}

/// A source that architectures name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct ModuleSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    pub source: Source,
}

impl Spec for ModuleSpec {
    type Status = Value;

    const PLURAL: &str = "modules";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[NAME, AGE, LABELS];

    fn check(&self) -> Result<(), Invalid> {
        if self.source.name.is_some() {
            return Err(Invalid::new("spec.source.name", "a Module cannot name another"));
        }
        self.source.check()
    }
}

/// What an architecture's bindings must meet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GateSpec {
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    /// A JSON Schema.
    pub schema: Value,
}

impl Spec for GateSpec {
    type Status = Value;

    const PLURAL: &str = "gates";
    const SCOPE: Scope = Scope::Project;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[NAME, AGE, LABELS];

    fn check(&self) -> Result<(), Invalid> {
        Ok(())
    }
}
