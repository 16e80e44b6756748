//! What each kind declares about itself, and how a spec is read.

use schemars::{JsonSchema, Schema, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Invalid, Kind, columns::Column, kinds::to_json, unknown_name};

/// The most that a spec's JSON may take.
const MAX_BYTES: usize = 256 * 1024;
const MAX_FREE_FORM_BYTES: usize = 1536 * 1024;
/// How deep a spec may be. In a page of manifests it must still be within the 64 levels of a file.
const MAX_DEPTH: usize = 60;

/// Where the resources of a kind live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// They belong to the whole project.
    Project,
    /// Each is in a cluster, though its name is unique in the project.
    Cluster,
    /// `spec.placement.cluster` may confine each to a cluster.
    Placement,
    /// A cluster and a namespace are part of the key.
    Namespace,
}

/// Only the table in `kinds/mod.rs` implements this, so a [`Spec`] that is missing there does not compile.
pub trait Registered {
    const KIND: Kind;
}

/// A kind's `spec`, and all that clients know of the kind. Control's `Behaviour` says what the server does with it.
pub trait Spec: Registered + Serialize + DeserializeOwned + JsonSchema {
    /// `serde_json::Value` if the kind has no status.
    type Status: DeserializeOwned + JsonSchema;

    /// In lower case, as in `outrigger get runs`.
    const PLURAL: &str;
    const SCOPE: Scope;
    /// Whether the spec is any JSON of the user's. Such a spec may be larger, and its name may be like a Kubernetes object's.
    const IS_FREE_FORM: bool;
    /// What `status.phase` can be.
    const PHASES: &[&str];
    /// What `outrigger get` shows.
    const COLUMNS: &[Column];

    /// Checks what the type alone cannot. The CLI runs this too, so it can name the line.
    fn check(&self) -> Result<(), Invalid>;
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
    let limit = if S::IS_FREE_FORM { MAX_FREE_FORM_BYTES } else { MAX_BYTES };
    let fits = |bytes: usize| match bytes <= limit {
        true => Ok(()),
        false => {
            Err(Invalid::new("spec", format!("its {bytes} bytes are more than the limit of {} KiB", limit / 1024)))
        }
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
