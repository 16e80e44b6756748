//! What the audit log says of an apply.

use std::collections::BTreeSet;

use outrigger_db::{Stored, apply::Item};
use outrigger_model::{Kind, columns::text};
use serde_json::{Map, Value, json};

/// The fields of specs whose values are shown. Any other, such as `env` or `url`, may hold a password, and is only named.
const SHOWN: &[&str] = &[
    "approval",
    "artifacts",
    "envFrom",
    "forEach",
    "inputs",
    "job",
    "maxParallel",
    "name",
    "needs",
    "undoes",
    "when",
    "capacity",
    "command",
    "concurrency",
    "daemon",
    "deletionPolicy",
    "description",
    "drained",
    "engine",
    "events",
    "from",
    "gate",
    "groups",
    "handler",
    "interval",
    "lostAfter",
    "mirror",
    "models",
    "offline",
    "offlineFor",
    "parameters",
    "placement",
    "priority",
    "public",
    "remediationPolicyRef",
    "restartedAt",
    "retry",
    "role",
    "rollout",
    "rules",
    "schedule",
    "script",
    "secrets",
    "suspend",
    "timeout",
    "to",
    "update",
    "upstreamTokenSecretRef",
    "user",
    "users",
    "version",
    "workingDir",
    "cosmetic",
    "functional",
    "critical",
];
/// An earlier entry has the old value whole.
const OLD_CHARS: usize = 200;

/// Goes `depth` levels into objects. The keys of `env` say much, and those further down could be anything.
fn compare(path: &str, before: &Value, after: &Value, is_shown: bool, depth: usize, changes: &mut Vec<String>) {
    let (empty, is_fields) =
        (Map::new(), |value: &Value| value.is_null() || value.as_object().is_some_and(|it| !it.is_empty()));
    if before == after {
        return;
    } else if depth > 0 && is_fields(before) && is_fields(after) {
        let [old, new] = [before, after].map(|value| value.as_object().unwrap_or(&empty));
        for key in new.keys().chain(old.keys().filter(|key| !new.contains_key(*key))) {
            let (is_shown, depth) = match path {
                "spec" if SHOWN.contains(&key.as_str()) => (true, 2),
                "spec" => (false, 1),
                _ => (is_shown, depth - 1),
            };
            compare(&format!("{path}.{key}"), &before[key], &after[key], is_shown, depth, changes);
        }
        return;
    }
    changes.push(match (before, after, is_shown) {
        (_, Value::Null, _) => format!("{path} removed"),
        (Value::Null, _, false) => format!("{path} set"),
        (_, _, false) => format!("{path} changed"),
        (Value::Null, _, true) => format!("{path} = {after}"),
        (_, _, true) => {
            format!("{path} = {after}, was {}", before.to_string().chars().take(OLD_CHARS).collect::<String>())
        }
    });
}

pub fn describe(before: Option<&Stored>, item: &Item) -> String {
    // One that cannot be read shows as if all were new.
    let parse =
        |spec: &str| serde_json::from_str::<Value>(spec).ok().filter(|spec| *spec != json!({})).unwrap_or_default();
    let labels = |labels: &outrigger_model::Labels| if labels.is_empty() { Value::Null } else { json!(labels) };
    let (old_spec, old_labels) = before.map(|it| (parse(&it.spec), labels(&it.labels.0))).unwrap_or_default();
    let mut changes = Vec::from_iter(before.is_none().then(|| "created".to_owned()));
    compare("labels", &old_labels, &labels(&item.labels), true, 1, &mut changes);
    let mut specs = [old_spec, parse(&item.spec)];
    // Each step is told as a spec of its own, so that its script shows and its variables do not.
    let [old_steps, new_steps] = specs.each_mut().map(|spec| {
        let steps = spec.as_object_mut().filter(|_| item.kind == Kind::Workflow).and_then(|spec| spec.remove("steps"));
        let steps = steps.iter().filter_map(Value::as_array).flatten();
        steps.map(|step| (text(&step["name"]), step.clone())).collect::<Value>()
    });
    compare("spec", &specs[0], &specs[1], false, 1, &mut changes);
    for name in
        [&old_steps, &new_steps].into_iter().filter_map(Value::as_object).flat_map(Map::keys).collect::<BTreeSet<_>>()
    {
        let mut own = Vec::new();
        compare("spec", &old_steps[name], &new_steps[name], false, 1, &mut own);
        changes.extend(own.iter().map(|change| change.replacen("spec", &format!("spec.steps.{name}"), 1)));
    }
    changes.join("; ").replace('\0', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_values_of_fields_that_hold_no_password_are_shown() {
        let before =
            json!({"script": "a", "env": {"A": "hunter2", "B": "x"}, "url": "http://a/?hunter2", "timeout": "1m"});
        let after = json!({"script": "b", "env": {"A": "hunter3"}, "url": "http://b", "rollout": {}, "schedule": {"cron": "@daily"},
                           "bindings": {"db": {"hunter4": 1}}});
        let mut changes = Vec::new();
        compare("spec", &before, &after, false, 1, &mut changes);
        let expected = r#"spec.script = "b", was "a"|spec.env.A changed|spec.env.B removed|spec.url changed|spec.rollout = {}|spec.schedule.cron = "@daily"|spec.bindings.db set|spec.timeout removed"#;
        assert_eq!(changes.join("|"), expected);
    }
}
