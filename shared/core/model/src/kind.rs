//! The table of kinds, and what can be done with a spec without knowing its type.

use std::{fmt, str::FromStr};

use schemars::{JsonSchema, Schema, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Invalid, MirroredKind, Resource, kinds::*, names, unknown_name};

/// Of a spec. In a page of manifests it must still be within the 64 levels of a file.
const MAX_DEPTH: usize = 60;

/// The `spec` of a kind.
pub trait Spec: Serialize + DeserializeOwned + JsonSchema {
    /// The most that its JSON may take.
    const MAX_BYTES: usize = 256 * 1024;

    /// Checks what the type alone cannot.
    fn check(&self) -> Result<(), Invalid> {
        Ok(())
    }
}

macro_rules! kinds {
    ($($kind:ident($spec:ty), $plural:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $($kind,)*
            /// A Kubernetes kind that operators mirror. Parse its name, such as `deployments.apps`, to get one.
            Mirrored(MirroredKind),
        }

        impl Kind {
            /// Outrigger's own.
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn as_str(&self) -> &str {
                match self { $(Self::$kind => stringify!($kind),)* Self::Mirrored(kind) => kind.as_str() }
            }

            /// In lower case, as in `outrigger get runs`.
            pub fn plural(&self) -> &str {
                match self { $(Self::$kind => $plural,)* Self::Mirrored(kind) => kind.as_str() }
            }

            /// The JSON Schema of its spec.
            pub fn spec_schema(self) -> Schema {
                match self { $(Self::$kind => schema_of::<$spec>(),)* Self::Mirrored(_) => schema_of::<ObjectSpec>() }
            }

            /// Checks a spec, and writes it in the one form that is stored, so that equal specs are equal text.
            pub fn canonical_spec(self, json: &str) -> Result<String, Invalid> {
                match self {
                    $(Self::$kind => parse_spec::<$spec>(json).map(|spec| to_json(&spec)),)*
                    Self::Mirrored(_) => Err(Invalid::new("kind", self.read_only())),
                }
            }
        }
    };
}

kinds! {
    Project(ProjectSpec), "projects";
    Cluster(ClusterSpec), "clusters";
    Machine(MachineSpec), "machines";
    Job(JobSpec), "jobs";
    Run(RunSpec), "runs";
    AlertRule(AlertRuleSpec), "alertrules";
    Provider(ProviderSpec), "providers";
    Object(ObjectSpec), "objects";
    Secret(SecretSpec), "secrets";
    Architecture(ArchitectureSpec), "architectures";
    RemediationPolicy(RemediationPolicySpec), "remediationpolicies";
    Dependency(DependencySpec), "dependencies";
    Module(ModuleSpec), "modules";
    Gate(GateSpec), "gates";
}

impl Kind {
    /// The JSON Schema of its manifests.
    pub fn schema(self) -> Schema {
        let mut schema = Resource::schema();
        if let Some(spec) = schema.pointer_mut("/properties/spec") {
            *spec = self.spec_schema().to_value();
        }
        schema
    }

    /// The JSON Schema of its status.
    pub fn status_schema(self) -> Schema {
        match self {
            Self::Run => schema_of::<RunStatus>(),
            Self::Job => schema_of::<JobStatus>(),
            Self::Machine => schema_of::<MachineStatus>(),
            Self::Provider => schema_of::<ProviderStatus>(),
            Self::Cluster => schema_of::<ClusterStatus>(),
            Self::Architecture => schema_of::<ArchitectureStatus>(),
            Self::Secret => schema_of::<SecretStatus>(),
            _ => schema_of::<serde_json::Value>(),
        }
    }

    /// Whether a cluster and a namespace are part of its key.
    pub fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::Object | Self::Mirrored(_) | Self::Architecture | Self::RemediationPolicy | Self::Dependency
        )
    }

    /// Whether it is in a cluster, or can be placed in one.
    pub fn has_cluster(self) -> bool {
        self.is_namespaced() || matches!(self, Self::Cluster | Self::Machine | Self::Job | Self::Run | Self::Provider)
    }

    /// Not public: refuses a cluster or a namespace that could not narrow it.
    #[doc(hidden)]
    pub fn check_scope(self, names_cluster: bool, names_namespace: bool) -> Result<(), String> {
        if names_cluster && !self.has_cluster() {
            Err(format!("{} belong to the whole project, and have no cluster", self.plural()))
        } else if names_namespace && !self.is_namespaced() {
            Err(format!("{} have no namespace", self.plural()))
        } else {
            Ok(())
        }
    }

    /// Not public: why a mirrored kind cannot be changed.
    #[doc(hidden)]
    pub fn read_only(self) -> String {
        format!("{self} are mirrored from Kubernetes, and read-only here; change them with kubectl")
    }

    /// What its `status.phase` can be.
    pub fn phases(self) -> &'static [&'static str] {
        match self {
            Self::Run => &["Queued", "Running", "Succeeded", "Failed", "Cancelled", "TimedOut", "Lost", "Skipped"],
            Self::Machine => &["Online", "Offline", "Revoked"],
            Self::Provider => &["Pending", "Ready"],
            Self::Architecture => {
                &["Pending", "Synthesized", "Planned", "Applied", "Drifted", "Reconverging", "Finalizing", "Failed"]
            }
            Self::Cluster => &["Pending", "Syncing", "Ready", "Degraded", "Offline"],
            _ => &[],
        }
    }

    pub fn check_name(self, name: &str) -> Result<(), String> {
        if matches!(self, Self::Object | Self::Mirrored(_)) {
            names::check_object_name(name)
        } else {
            names::check_name(name)
        }
    }

    /// In lower case, as in `run/r-7f3k`.
    pub fn singular(self) -> String {
        self.as_str().to_ascii_lowercase()
    }
}

impl FromStr for Kind {
    type Err = String;

    /// Takes any letter case, singular or plural.
    fn from_str(text: &str) -> Result<Self, String> {
        let named = |kind: &&Self| kind.as_str().eq_ignore_ascii_case(text) || kind.plural().eq_ignore_ascii_case(text);
        let known = || Self::ALL.iter().map(|kind| kind.as_str()).collect::<Vec<_>>();
        let found = Self::ALL.iter().find(named).copied().or_else(|| MirroredKind::parse(text).map(Self::Mirrored));
        found.ok_or_else(|| match unknown_name("kind", text, &known()) {
            guess if guess.ends_with('?') => guess,
            list => format!("{list}; a mirrored Kubernetes kind has its group after a dot, as in deployments.apps"),
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.as_str())
    }
}

/// A schema with nothing left to look up.
pub(crate) fn schema_of<T: JsonSchema>() -> Schema {
    let mut settings = SchemaSettings::default();
    (settings.inline_subschemas, settings.meta_schema) = (true, None);
    settings.into_generator().into_root_schema_for::<T>()
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or_default(),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or_default(),
        _ => 0,
    }
}

/// Reads and checks a spec. Empty text is the empty spec.
pub fn parse_spec<S: Spec>(json: &str) -> Result<S, Invalid> {
    let fits = |bytes: usize| match bytes <= S::MAX_BYTES {
        true => Ok(()),
        false => Err(Invalid::new(
            "spec",
            format!("its {bytes} bytes are more than the limit of {} KiB", S::MAX_BYTES / 1024),
        )),
    };
    fits(json.len())?;
    let spec: S = parse_json(if json.is_empty() { "{}" } else { json }, "spec")?;
    // As it is stored it can be longer: 1e15 is written out.
    fits(to_json(&spec).len())?;
    // Most specs have too few brackets to be worth reading again.
    if json.matches(['[', '{']).nth(MAX_DEPTH).is_some() && depth(&parse_json(json, "spec")?) > MAX_DEPTH {
        return Err(Invalid::new("spec", format!("it is deeper than the limit of {MAX_DEPTH} levels")));
    }
    spec.check()?;
    Ok(spec)
}

/// Reads JSON that a user wrote. A fault's field begins with `root`, unless that is empty.
pub fn parse_json<T: DeserializeOwned>(json: &str, root: &str) -> Result<T, Invalid> {
    let mut reader = serde_json::Deserializer::from_str(json);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let (path, message) = (error.path().to_string(), reword(error.inner()));
        let missing = message.strip_prefix("missing field `").map(|name| name.trim_end_matches('`'));
        let parts = [root, &path, missing.unwrap_or_default()].into_iter().filter(|part| !["", "."].contains(part));
        Invalid::new(parts.collect::<Vec<_>>().join("."), if missing.is_some() { "is required" } else { &message })
    })?;
    reader.end().map_err(|error| Invalid::new(root, reword(&error)))?;
    Ok(value)
}

/// Drops serde's position, which is in JSON that the user never saw, and turns its lists into suggestions.
fn reword(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let text = text.rsplit_once(" at line ").map_or(&*text, |(message, _)| message);
    let what = match text {
        _ if text.starts_with("unknown field") => "field",
        _ if text.starts_with("unknown variant") => "value",
        _ => return text.chars().take(300).collect(),
    };
    let mut names = text.split('`').skip(1).step_by(2);
    unknown_name(what, names.next().unwrap_or_default(), &names.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_read_in_any_case_and_number() {
        for text in ["Run", "run", "RUNS"] {
            assert_eq!(text.parse(), Ok(Kind::Run));
        }
        assert_eq!("Jbo".parse::<Kind>(), Err("unknown kind \"Jbo\"; did you mean \"Job\"?".into()));
    }

    #[test]
    fn an_unknown_field_is_named_with_the_nearest_known_one() {
        let error = Kind::Job.canonical_spec(r#"{"command": ["true"], "placement": {"clutser": "a"}}"#).unwrap_err();
        assert_eq!(error.to_string(), "spec.placement.clutser: unknown field \"clutser\"; did you mean \"cluster\"?");
    }

    #[test]
    fn equal_specs_are_equal_text() {
        let one = Kind::Run.canonical_spec(r#"{"timeout": "90s", "command": ["true"], "env": {}}"#);
        assert_eq!(one, Kind::Run.canonical_spec(r#"{"command":["true"],"timeout":"PT1M30S"}"#));
        assert_eq!(one.unwrap(), r#"{"command":["true"],"timeout":"1m30s"}"#);
        assert_eq!(Kind::Object.canonical_spec(r#"{"b": 1, "a": 2}"#), Kind::Object.canonical_spec(r#"{"a":2,"b":1}"#));
    }

    #[test]
    fn what_cannot_work_is_refused_by_field() {
        for (kind, spec, field) in [
            (Kind::Run, r#"{}"#, "spec"),
            (Kind::Run, r#"{"command": ["a"], "script": "b"}"#, "spec"),
            (Kind::Run, r#"{"command": ["a"]} trailing"#, "spec"),
            (Kind::Run, r#"{"command": [""]}"#, "spec.command[0]"),
            (Kind::Run, r#"{"command": ["a", "b\u0000"]}"#, "spec.command[1]"),
            (Kind::Run, r#"{"command": ["a"], "env": {"A=B": "c"}}"#, "spec.env.A=B"),
            (Kind::Run, r#"{"command": ["a"], "input": 1}"#, "spec.input"),
            (Kind::Run, r#"{"command": ["a"], "lostAfter": "4s"}"#, "spec.lostAfter"),
            (Kind::Run, r#"{"command": ["a"], "timeout": "0s"}"#, "spec.timeout"),
            (Kind::Run, r#"{"command": ["a"], "retry": {"attempts": 0}}"#, "spec.retry.attempts"),
            (Kind::Run, r#"{"command": ["a"], "placement": {"machine": "A"}}"#, "spec.placement.machine"),
            (Kind::Run, r#"{"command": ["a"], "secrets": {"A": "No"}}"#, "spec.secrets.A"),
            (Kind::Run, r#"{"command": ["a"], "secrets": {"A": "a"}, "env": {"A": "b"}}"#, "spec.secrets.A"),
            (Kind::Run, r#"{"command": ["a"], "schedule": {"cron": "@daily"}}"#, "spec.schedule"),
            (Kind::Run, r##"{"script": "#!a\u0000"}"##, "spec.script"),
            (Kind::Run, r#"{"command": ["a"], "rollout": {"maxParallel": 0}}"#, "spec.rollout.maxParallel"),
            (Kind::Run, r#"{"command": ["a"], "concurrency": {"key": ""}}"#, "spec.concurrency.key"),
            (Kind::Job, r#"{"command": ["a"], "schedule": {"cron": "0 0 31 4 *"}}"#, "spec.schedule.cron"),
            (
                Kind::Job,
                r#"{"command": ["a"], "schedule": {"cron": "@daily", "timeZone": "Mars"}}"#,
                "spec.schedule.timeZone",
            ),
            (
                Kind::AlertRule,
                r#"{"events": ["Failed"], "targets": [{"kind": "slack"}]}"#,
                "spec.targets[0].webhookSecretRef",
            ),
            (
                Kind::AlertRule,
                r#"{"events": ["Failed"], "targets": [{"kind": "ntfy", "topic": "a/b"}]}"#,
                "spec.targets[0].topic",
            ),
            (
                Kind::AlertRule,
                r#"{"events": ["Failed"], "targets": [{"kind": "email", "url": "http://a"}]}"#,
                "spec.targets[0].url",
            ),
            (
                Kind::Cluster,
                r#"{"mirror": [{"apiVersion": "apps", "kind": "Deployment"}]}"#,
                "spec.mirror[0].apiVersion",
            ),
            (
                Kind::Cluster,
                r#"{"mirror": [{"apiVersion": "v1", "kind": "Pod"}, {"apiVersion": "v1", "kind": "pods"}]}"#,
                "spec.mirror[1].kind",
            ),
            ("pods".parse().unwrap(), "{}", "kind"),
            (Kind::Architecture, r#"{"source": {"inline": " \n"}}"#, "spec.source"),
            (Kind::Architecture, r#"{"source": {"url": "u", "path": "."}}"#, "spec.source.rev"),
            (
                Kind::Architecture,
                r#"{"source": {"url": "--upload-pack=x", "rev": "a", "path": "."}}"#,
                "spec.source.url",
            ),
            (
                Kind::Architecture,
                r#"{"source": {"url": "https://token@h/r", "rev": "a", "path": "."}}"#,
                "spec.source.url",
            ),
            (Kind::Architecture, r#"{"source": {"url": "u", "rev": "a", "path": "a/../.."}}"#, "spec.source.path"),
            (Kind::Architecture, r#"{"source": {"name": "m"}, "interval": "999ms"}"#, "spec.interval"),
            (Kind::RemediationPolicy, r#"{"critical": "Ignore"}"#, "spec.critical"),
            (Kind::RemediationPolicy, r#"{"critical": "Escalate"}"#, "spec.escalation.tiers"),
            (Kind::Dependency, r#"{"from": {"name": "a"}, "to": {"name": "b"}, "kind": "Needs"}"#, "spec.kind"),
            (Kind::Secret, r#"{"value": "hunter2"}"#, "spec.value"),
            (Kind::Provider, r#"{"url": "localhost:80"}"#, "spec.url"),
            (Kind::Provider, r#"{"url": "tcp://localhost"}"#, "spec.url"),
            (Kind::Provider, r#"{"url": "tcp://a:1", "models": "auto"}"#, "spec.models"),
            (Kind::Provider, r#"{"url": "http://a", "models": "all"}"#, "spec.models"),
            (Kind::Provider, r#"{"url": "http://a", "capacity": 0}"#, "spec.capacity"),
            (Kind::Provider, r#"{"url": "http://a", "health": {"path": "up"}}"#, "spec.health.path"),
            (Kind::Machine, r#"{"node": {"heartbeat": {"interval": "2s", "wait": "1s"}}}"#, "spec.node.heartbeat"),
            (Kind::Provider, r#"{"url": "http://user:password@localhost"}"#, "spec.url"),
        ] {
            assert_eq!(kind.canonical_spec(spec).unwrap_err().field, field, "{spec}");
        }
    }
}
