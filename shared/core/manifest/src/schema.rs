//! The JSON Schema of manifests, for editors and linters.
//!
//! A kind's own schema describes what is stored. This one also allows every spelling that `shape` reads, so that an editor
//! never marks what `apply` takes. It offers the usual spelling for completion.

use outrigger_model::{API_VERSION, Kind, Resource};
use serde_json::{Map, Value, json};

use crate::shape::{wanted_type, without_null};

const MANIFEST: &str = "#/definitions/manifest";

/// The schema of one document: a manifest of any kind, a list of them, or a page that `get` printed.
pub fn schema() -> Value {
    let mut envelope = Resource::schema().to_value();
    let names: Vec<_> = Kind::ALL.iter().map(Kind::as_str).collect();
    envelope["properties"]["kind"] = json!({"type": "string", "enum": names});
    envelope["properties"]["apiVersion"] = json!({"type": "string", "enum": [API_VERSION]});
    envelope["required"] = json!(["kind", "metadata"]);
    let mut manifest = loosen(&envelope, MANIFEST, false);
    let spellings: Vec<_> = Kind::ALL.iter().flat_map(|kind| [kind.as_str(), kind.plural()]).collect();
    manifest["properties"]["kind"] = choice(&names, &spellings);

    let (mut definitions, mut rules) = (Map::new(), vec![has("kind"), has("metadata")]);
    for kind in Kind::ALL {
        let at = format!("#/definitions/{kind}");
        definitions.insert(kind.to_string(), loosen(&kind.spec_schema().to_value(), &at, true));
        let mut is_this =
            field("kind", &json!({"type": "string", "pattern": any_case(&[kind.as_str(), kind.plural()])}));
        is_this["allOf"] = json!([has("kind")]);
        rules.push(json!({"if": is_this, "then": field("spec", &json!({"$ref": at}))}));
    }
    manifest["allOf"] = rules.into();
    definitions.insert("manifest".into(), manifest);
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Outrigger manifests",
        "type": ["object", "array", "null"],
        "if": {"type": "object", "not": {"required": ["items"]}},
        "then": {"$ref": MANIFEST},
        "else": {
            "items": {"$ref": MANIFEST},
            "properties": {"items": {"$ref": "#"}, "cursor": true},
            "additionalProperties": false
        },
        "definitions": definitions
    })
}

/// A pattern for any of these words in any letter case. JSON Schema's patterns have no flags.
fn any_case(words: &[&str]) -> String {
    format!("^({})$", alternatives(words))
}

fn alternatives(words: &[&str]) -> String {
    let letter = |letter: char| match letter {
        _ if letter.is_ascii_alphabetic() => {
            format!("[{}{}]", letter.to_ascii_lowercase(), letter.to_ascii_uppercase())
        }
        _ if r"\.+*?()|[]{}^$".contains(letter) => format!(r"\{letter}"),
        _ => letter.to_string(),
    };
    words.iter().map(|word| word.chars().map(letter).collect::<String>()).collect::<Vec<_>>().join("|")
}

fn choice(offered: &[&str], accepted: &[&str]) -> Value {
    json!({"anyOf": [{"enum": offered}, {"type": "string", "pattern": any_case(accepted)}]})
}

/// Holds if a field of this name, however it is spelled, fits a schema.
fn field(name: &str, schema: &Value) -> Value {
    let pattern = any_case(&[name]);
    json!({"properties": {name: schema}, "patternProperties": {pattern: schema}})
}

/// Holds if there is a field of this name, however it is spelled.
fn has(name: &str) -> Value {
    json!({"anyOf": [{"required": [name]}, {"not": {"propertyNames": {"not": {"pattern": any_case(&[name])}}}}]})
}

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// `at` is where the result will be in the document. An empty field counts as left out, unless it is text.
fn loosen(whole: &Value, at: &str, is_field: bool) -> Value {
    let schema = without_null(whole);
    let types = |names: &[&str]| -> Value { names.iter().copied().chain(is_field.then_some("null")).collect() };
    let items = || loosen(&schema["items"], &format!("{at}/items"), false);
    let mut loose = match wanted_type(schema) {
        Some("string") if schema["enum"].is_array() => choice(&texts(&schema["enum"]), &texts(&schema["enum"])),
        Some("string") => json!({"type": ["string", "number", "boolean"]}),
        Some("boolean") => {
            let pattern = format!(r"^\s*({})\s*$", alternatives(&["true", "yes", "on", "false", "no", "off"]));
            json!({"type": types(&["boolean", "string"]), "pattern": pattern})
        }
        Some("integer") => json!({"type": types(&["integer", "string"]), "pattern": r"^\s*[+-]?[0-9]+\s*$"}),
        Some("array") => json!({"type": types(&["array"]), "items": items()}),
        Some("object") => object(schema, at, types(&["object"])),
        Some(other) => json!({"type": types(&[other])}),
        None => {
            let mut loose = json!({});
            if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
                loose["anyOf"] = choices.iter().cloned().chain(is_field.then(|| json!({"type": "null"}))).collect();
            }
            if schema["items"].is_object() {
                loose["items"] = items();
            }
            loose
        }
    };
    for key in ["description", "default", "examples", "minimum", "maximum"] {
        if let Some(value) = [&whole[key], &schema[key]].into_iter().find(|value| !value.is_null()) {
            loose[key] = value.clone();
        }
    }
    loose
}

fn object(schema: &Value, at: &str, types: Value) -> Value {
    let mut loose = json!({"type": types});
    for (name, own) in schema["properties"].as_object().into_iter().flatten() {
        let at = format!("{at}/properties/{name}");
        loose["properties"][name] = loosen(own, &at, true);
        loose["patternProperties"][any_case(&[name.as_str()])] = json!({"$ref": at});
    }
    match &schema["additionalProperties"] {
        Value::Bool(false) => loose["additionalProperties"] = false.into(),
        rest @ Value::Object(_) => {
            loose["additionalProperties"] = loosen(rest, &format!("{at}/additionalProperties"), false);
        }
        _ => {}
    }
    let required = texts(&schema["required"]);
    if !required.is_empty() {
        loose["allOf"] = required.into_iter().map(has).collect();
    }
    loose
}
