//! Differences as people read them, with nothing sensitive in them.

use std::collections::BTreeSet;

use outrigger_model::kinds::{Change, Difference};
use serde_json::Value;

use crate::{Outputs, Reply};

pub const SENSITIVE: &str = "(sensitive)";
const UNKNOWN: &str = "(known after apply)";
/// A shorter text is part of too many others.
const MIN_HIDDEN_BYTES: usize = 6;
const MAX_SHOWN_BYTES: usize = 2000;
const MAX_OUTPUT_BYTES: usize = 256 * 1024;

/// One side of a difference. `sensitive` and `unknown` have the value's shape, with `true` where they hold.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub value: &'a Value,
    pub sensitive: &'a Value,
    pub unknown: &'a Value,
}

fn holds_somewhere(marks: &Value) -> bool {
    match marks {
        Value::Array(items) => items.iter().any(holds_somewhere),
        Value::Object(fields) => fields.values().any(holds_somewhere),
        mark => *mark == true,
    }
}

impl Side<'_> {
    fn child(self, key: &str) -> Self {
        let [value, sensitive, unknown] =
            [self.value, self.sensitive, self.unknown].map(|parent| match (parent, key.parse::<usize>()) {
                (Value::Array(_), Ok(index)) => &parent[index],
                _ => &parent[key],
            });
        Self { value, sensitive, unknown }
    }

    fn keys(self) -> Vec<String> {
        let of = |value: &Value| match value {
            Value::Object(fields) => fields.keys().cloned().collect(),
            Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
            _ => Vec::new(),
        };
        [of(self.value), of(self.unknown)].concat()
    }

    fn shown(self, is_sensitive: bool) -> Option<String> {
        match self.value {
            _ if *self.unknown == true => Some(UNKNOWN.into()),
            Value::Null => None,
            _ if is_sensitive => Some(SENSITIVE.into()),
            Value::String(text) => Some(text.clone()),
            other => Some(other.to_string()),
        }
    }
}

/// Adds each leaf that differs. What is sensitive on either side is hidden on both.
pub fn differences(path: &str, before: Side<'_>, after: Side<'_>, found: &mut Vec<Difference>) {
    if before.value == after.value && !holds_somewhere(after.unknown) {
        return;
    }
    let keys: BTreeSet<_> = [before.keys(), after.keys()].concat().into_iter().collect();
    let is_scalar = |side: Side<'_>| side.value.is_string() || side.value.is_number() || side.value.is_boolean();
    if keys.is_empty()
        || is_scalar(before)
        || is_scalar(after)
        || [before.sensitive, after.sensitive, after.unknown].contains(&&Value::Bool(true))
    {
        let is_sensitive = holds_somewhere(before.sensitive) || holds_somewhere(after.sensitive);
        return found.push(Difference::new(path, before.shown(is_sensitive), after.shown(is_sensitive)));
    }
    for key in keys {
        differences(
            &if path.is_empty() { key.clone() } else { format!("{path}.{key}") },
            before.child(&key),
            after.child(&key),
            found,
        );
    }
}

/// Leaves out the lines that two texts begin and end with, and cuts the rest.
fn shorten(Difference { before, after, .. }: &mut Difference) {
    if let (Some(before), Some(after)) = (&mut *before, &mut *after)
        && before != after
    {
        let (old, new): (Vec<_>, Vec<_>) =
            (before.split_inclusive('\n').collect(), after.split_inclusive('\n').collect());
        let start = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
        let end = old[start..].iter().rev().zip(new[start..].iter().rev()).take_while(|(old, new)| old == new).count();
        let mark = |count: usize| if count > 0 { "…\n" } else { "" };
        [*before, *after] =
            [&old, &new].map(|lines| [mark(start), &lines[start..lines.len() - end].concat(), mark(end)].concat());
    }
    for text in [before, after].into_iter().flatten().filter(|text| text.len() > MAX_SHOWN_BYTES) {
        text.replace_range(text.floor_char_boundary(MAX_SHOWN_BYTES).., "…");
    }
}

fn mask_value(value: &mut Value, mask: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => mask(text),
        Value::Array(items) => items.iter_mut().for_each(|item| mask_value(item, mask)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                mask(&mut key);
                mask_value(&mut field, mask);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}

/// Hides the run's secrets in all that viewers will see. That comes before any cut, which could leave part of one.
pub fn conceal(reply: &mut Reply, changes: &mut [Change], secrets: &[String]) {
    // Also as they stand within JSON.
    let forms = secrets.iter().map(|secret| secret.trim()).filter(|secret| !secret.is_empty()).flat_map(|secret| {
        let json = Value::from(secret).to_string();
        [json[1..json.len() - 1].to_owned(), secret.to_owned()]
    });
    let forms: Vec<_> = forms.collect();
    let mask = |text: &mut String| forms.iter().for_each(|form| *text = text.replace(form, "***"));
    reply.error.iter_mut().for_each(mask);
    reply.outputs.iter_mut().flatten().for_each(|(_, value)| mask_value(value, &mask));
    for change in changes {
        mask(&mut change.address);
        for difference in &mut change.attributes {
            difference.before.iter_mut().chain(&mut difference.after).chain([&mut difference.path]).for_each(mask);
            shorten(difference);
        }
    }
}

/// Adds each text that is marked as sensitive.
pub fn sensitive_texts(side: Side<'_>, is_within: bool, found: &mut BTreeSet<String>) {
    let is_sensitive = is_within || *side.sensitive == true;
    match side.value {
        Value::String(text) if is_sensitive && text.len() >= MIN_HIDDEN_BYTES => _ = found.insert(text.clone()),
        _ if is_sensitive || holds_somewhere(side.sensitive) => {
            side.keys().iter().for_each(|key| sensitive_texts(side.child(key), is_sensitive, found));
        }
        _ => {}
    }
}

/// Shows what changes, but no value for which `is_hidden` holds.
pub fn hide_values(changes: &mut [Change], placeholder: &str, is_hidden: impl Fn(&str) -> bool) {
    let differences = changes.iter_mut().flat_map(|change| &mut change.attributes);
    let values = differences.flat_map(|difference| difference.before.iter_mut().chain(&mut difference.after));
    values.filter(|value| *value != UNKNOWN && is_hidden(value)).for_each(|value| *value = placeholder.into());
}

/// An output that is about to change may hold a Secret's earlier value, which nobody here knows any more.
pub fn hide_changing(outputs: &mut Outputs, changes: &[Change]) {
    for name in changes.iter().filter_map(|change| change.address.strip_prefix("output.")) {
        outputs.entry(name.into()).and_modify(|value| *value = UNKNOWN.into());
    }
}

/// Leaves out the largest outputs, until the rest fit in a status.
pub fn bound(outputs: &mut Outputs) {
    let mut sized: Vec<_> = outputs.values_mut().map(|value| (value.to_string().len(), value)).collect();
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut total = 0;
    for (bytes, value) in sized {
        total += bytes;
        if total > MAX_OUTPUT_BYTES {
            *value = "(too large to show)".into();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn leaves_that_differ_are_named_and_no_sensitive_one_is_shown() {
        let old =
            json!({"same": 1, "tags": {"a": "x"}, "key": "hunter2", "list": ["p"], "was": {"k": "hunter2"}, "id": "1"});
        let new = json!({"same": 1, "tags": {"a": "y"}, "key": "hunter3", "list": ["p", "q"], "was": "plain"});
        let before = Side { value: &old, sensitive: &json!({"was": {"k": true}}), unknown: &Value::Null };
        let (after, mut found) = (
            Side { value: &new, sensitive: &json!({"key": true}), unknown: &json!({"id": true, "tags": {}}) },
            Vec::new(),
        );
        differences("", before, after, &mut found);
        let lines: Vec<_> = found
            .into_iter()
            .map(|it| format!("{} {} {}", it.path, it.before.unwrap_or_default(), it.after.unwrap_or_default()))
            .collect();
        assert_eq!(
            lines,
            [
                "id 1 (known after apply)",
                "key (sensitive) (sensitive)",
                "list.1  q",
                "tags.a x y",
                "was (sensitive) (sensitive)"
            ]
        );
    }

    #[test]
    fn a_secret_is_hidden_in_keys_and_within_json() {
        let output = json!({"a\"b": [json!({"k": "a\"b"}).to_string()]});
        let mut reply = Reply { outputs: Some([("o".into(), output)].into()), ..Reply::default() };
        conceal(&mut reply, &mut [], &["a\"b\n".into()]);
        assert_eq!(reply.outputs.unwrap()["o"], json!({"***": ["{\"k\":\"***\"}"]}));
    }

    #[test]
    fn only_the_lines_that_differ_are_kept() {
        let mut difference = Difference::new("", Some("a\nb\nc\n".into()), Some("a\nc\n".into()));
        shorten(&mut difference);
        assert_eq!([difference.before.unwrap(), difference.after.unwrap()], ["…\nb\n…\n", "…\n…\n"]);
    }
}
