//! What an apply does to a resource that has been edited since the last one. As with kubectl, a field or a label that no
//! manifest set is kept, and one that the manifest has dropped is removed.

use outrigger_db::{Stored, apply::Declared};
use outrigger_model::{Kind, Labels};
use serde_json::Value;

/// The parts of these only make sense together, so a manifest that has one says all of it.
const WHOLE: [&str; 2] = ["placement", "source"];

pub fn merge(kind: Kind, stored: &Stored, last: &Declared, wanted: &Declared) -> outrigger_db::Result<Declared> {
    let mut labels: Labels = stored.labels.0.clone();
    labels.retain(|key, _| !last.labels.contains_key(key));
    labels.extend(wanted.labels.clone());

    let json = |text: &str| {
        let what = || format!("the spec of {} {}", kind.singular(), stored.name);
        outrigger_db::parse_stored::<Value>(if text.is_empty() { "{}" } else { text }, what)
    };
    let mut present = json(&stored.spec)?;
    let last_spec = json(&last.spec)?;
    let mut spec = json(&wanted.spec)?;
    if let (Some(present), Some(spec), false) = (present.as_object_mut(), spec.as_object_mut(), kind.is_free_form()) {
        // An empty placement chooses nothing, and must not undo a choice.
        spec.retain(|key, value| !WHOLE.contains(&&**key) || value.as_object().is_none_or(|parts| !parts.is_empty()));
        present.retain(|key, _| !(WHOLE.contains(&&**key) && spec.contains_key(key)));
    }
    keep_edits(&mut spec, present, &last_spec);
    Ok(Declared { labels, spec: spec.to_string() })
}

fn keep_edits(wanted: &mut Value, present: Value, last: &Value) {
    let (Value::Object(wanted), Value::Object(present)) = (wanted, present) else { return };
    for (key, value) in present {
        let was_applied = last.get(&key).is_some_and(|last| last.as_object().is_none_or(|parts| !parts.is_empty()));
        match wanted.get_mut(&key) {
            Some(own) => keep_edits(own, value, &last[&key]),
            None if was_applied => {}
            None => _ = wanted.insert(key, value),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_no_manifest_set_is_kept_and_what_one_dropped_is_removed() {
        for (present, last, wanted, expected) in [
            (json!({"a": 1, "drained": true}), json!({"a": 1}), json!({"a": 2}), json!({"a": 2, "drained": true})),
            (json!({"a": 1, "drained": true}), json!({"a": 1}), json!({"drained": false}), json!({"drained": false})),
            (json!({"e": {"A": 1, "B": 2}}), json!({"e": {"A": 1}}), json!({"e": {}}), json!({"e": {"B": 2}})),
            (json!({"e": {"A": 1}}), json!({"e": {"A": 1}}), json!({}), json!({})),
            (json!({"l": [1, 2]}), json!({"l": [1]}), json!({"l": [3], "n": null}), json!({"l": [3], "n": null})),
        ] {
            let mut merged = wanted;
            keep_edits(&mut merged, present, &last);
            assert_eq!(merged, expected);
        }
    }
}
