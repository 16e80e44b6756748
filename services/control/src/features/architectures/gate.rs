//! A Gate's schema. It is run by the loop that ticks every project, so its depth and its time are bounded.

use jsonschema::{PatternOptions, Validator};
use outrigger_model::kinds::GateSpec;
use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Both count with each `$ref` written out.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 20_000;
const MAX_PATTERN_BYTES: usize = 256 * 1024;

fn measure(root: &Value, value: &Value, depth: usize, values: &mut usize) -> Result<(), String> {
    *values += 1;
    if depth > MAX_DEPTH || *values > MAX_VALUES {
        return Err(format!(
            "with each $ref written out, it is deeper than {MAX_DEPTH} or has more than {MAX_VALUES} values; it may not refer to itself"
        ));
    }
    let text = |key| value.get(key).and_then(Value::as_str);
    // Draft 4 spells it without the dollar sign.
    let id = if root["$schema"].as_str().is_some_and(|draft| draft.contains("draft-04")) { "id" } else { "$id" };
    if (depth > 0 && text(id).is_some()) || text("$dynamicRef").or(text("$recursiveRef")).is_some() {
        return Err("it may not have a $dynamicRef, a $recursiveRef or an inner $id".into());
    }
    let follow = |reference: &str| root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy());
    let target = text("$ref").map(|reference| follow(reference).ok_or("a $ref must point into it, as in #/$defs/name"));
    let inner =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|map| map.values()));
    inner.chain(target.transpose()?).try_for_each(|inner| measure(root, inner, depth + 1, values))
}

pub fn validator(gate: &GateSpec) -> Result<Validator, String> {
    measure(&gate.schema, &gate.schema, 0, &mut 0)?;
    // These patterns never backtrack.
    let options = jsonschema::options().with_pattern_options(PatternOptions::regex().size_limit(MAX_PATTERN_BYTES));
    options.build(&gate.schema).map_err(|error| format!("it is not a JSON Schema: {error}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(schema: Value) -> Result<Validator, String> {
        validator(&serde_json::from_value(json!({"schema": schema})).expect("a gate"))
    }

    /// Each of so many definitions refers to the next, so many times.
    fn chain(length: usize, width: usize) -> Value {
        let link = |index: usize| {
            (format!("d{index}"), json!({"allOf": vec![json!({"$ref": format!("#/$defs/d{}", index + 1)}); width]}))
        };
        let defs: serde_json::Map<_, _> =
            (0..length).map(link).chain([(format!("d{length}"), json!({"required": ["a"]}))]).collect();
        json!({"$ref": "#/$defs/d0", "$defs": defs})
    }

    #[test]
    fn references_work_unless_they_are_endless_deep_or_explosive() {
        let short = of(chain(5, 2)).expect("a validator");
        assert!(short.is_valid(&json!({"a": 1})) && !short.is_valid(&json!({})));
        for schema in [chain(4000, 1), chain(15, 4), json!({"items": {"$ref": "#"}})] {
            assert!(of(schema).is_err_and(|why| why.contains("written out")));
        }
        for schema in [
            json!({"$ref": "#a"}),
            json!({"items": {"$id": "urn:a"}}),
            json!({"$dynamicRef": "#a"}),
            json!({"pattern": "(a*)*\\1"}),
        ] {
            assert!(of(schema.clone()).is_err(), "{schema}");
        }
    }
}
