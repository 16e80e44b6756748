//! Hides the values of a spec that may hold a password, since a diff ends up in CI logs and pull requests.
//!
//! Text is hidden unless its field is listed here, so a new field cannot leak. No digest is shown, since one can be guessed at.

use serde_json::Value;

const HIDDEN: &str = "(hidden)";
const CHANGED: &str = "(hidden, changed)";

/// Of these, wherever they are, only the keys at the top are shown. Even a number there may be a PIN.
const OPAQUE: &[&str] = &["bindings", "default", "env", "inline", "input", "topic", "url"];

/// The text in these, and below them, is shown. So is that of a field that ends in `Ref`, which names a resource.
#[rustfmt::skip]
const SHOWN: &[&str] = &[
    "address", "apiVersion", "approval", "artifacts", "choices", "command", "concurrency", "cosmetic", "critical", "daemon",
    "deadline", "deletionPolicy", "description", "engine", "envFrom", "events", "forEach", "from", "functional", "gate", "groups", "handler",
    "heartbeat", "hostHeader", "hosts", "inputs", "interval", "job", "kind", "lostAfter", "mirror", "model", "models", "name", "needs",
    "offlineFor", "outputs", "pattern", "placement", "queue", "requirePhase", "restartedAt", "retry", "rev", "role", "rollout",
    "rules", "schedule", "schema", "script", "secrets", "selector", "stopTimeout", "timeout", "to", "type", "undoes", "update", "user", "users",
    "version", "waitBeforeNext", "waitForSessions", "when", "workingDir",
];

/// A hidden value says whether it differs from its like in `earlier`.
pub fn spec(spec: &Value, earlier: Option<&Value>, is_free_form: bool) -> Value {
    if is_free_form { opaque(spec, earlier) } else { mask(spec, earlier, false) }
}

fn hidden(value: &Value, earlier: Option<&Value>) -> Value {
    Value::from(if earlier.is_some_and(|earlier| earlier != value) { CHANGED } else { HIDDEN })
}

fn opaque(value: &Value, earlier: Option<&Value>) -> Value {
    let Value::Object(fields) = value else { return hidden(value, earlier) };
    let fields = fields.iter().map(|(key, value)| (key.clone(), hidden(value, earlier.and_then(|it| it.get(key)))));
    Value::Object(fields.collect())
}

fn mask(value: &Value, earlier: Option<&Value>, is_shown: bool) -> Value {
    match value {
        Value::Object(fields) => {
            let field = |(key, value): (&String, &Value)| {
                let earlier = earlier.and_then(|it| it.get(key));
                let is_shown = is_shown || SHOWN.contains(&key.as_str()) || key.ends_with("Ref");
                let masked = if OPAQUE.contains(&key.as_str()) {
                    opaque(value, earlier)
                } else {
                    mask(value, earlier, is_shown)
                };
                (key.clone(), masked)
            };
            Value::Object(fields.iter().map(field).collect())
        }
        Value::Array(items) => {
            let before = earlier.and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
            // Items with names, such as steps, are compared by name, so that one more does not change all after it.
            let item = |(index, item): (usize, &Value)| match item.get("name") {
                Some(name) => mask(item, before.iter().find(|it| it.get("name") == Some(name)), is_shown),
                None => mask(item, before.get(index), is_shown),
            };
            Value::Array(items.iter().enumerate().map(item).collect())
        }
        Value::String(_) if !is_shown => hidden(value, earlier),
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_may_hold_a_password_is_hidden_at_any_depth_and_says_whether_it_changed() {
        let before = json!({"steps": [{"name": "a", "env": {"A": "1", "B": "2"}}], "health": {"url": "http://a/?1"}});
        let after = json!({
            "steps": [{"name": "new", "script": "id", "input": {"pin": 1234}}, {"name": "a", "env": {"A": "1", "B": "3"}}],
            "health": {"url": "http://a/?2", "timeout": "1s"}, "unknown": ["x"], "capacity": 2
        });
        let expected = json!({
            "steps": [{"name": "new", "script": "id", "input": {"pin": HIDDEN}}, {"name": "a", "env": {"A": HIDDEN, "B": CHANGED}}],
            "health": {"url": CHANGED, "timeout": "1s"}, "unknown": [HIDDEN], "capacity": 2
        });
        assert_eq!(spec(&after, Some(&before), false), expected);
        assert_eq!(spec(&json!({"script": {"a": 1}}), None, true), json!({"script": HIDDEN}));
    }
}
