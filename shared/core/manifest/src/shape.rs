//! Turns a tree into JSON under a schema, which says what each name and scalar was meant to be.
//!
//! So `Command` is `command`, `Preserve` is `preserve`, the `5` of `[sleep, 5]` is text, and the `yes` of
//! `suspend: yes` is true.

use outrigger_model::{Invalid, names::quoted, unknown_name};
use serde_json::{Map, Value};

use crate::tree::{Content, Node};

pub fn to_json(node: &Node, schema: &Value) -> Result<Value, Invalid> {
    value(node, schema, &Path::Root)
}

/// Where a node is. It is written out only for an error.
enum Path<'a> {
    Root,
    Field(&'a Self, &'a str),
    Item(&'a Self, usize),
}

impl std::fmt::Display for Path<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Field(Self::Root, key) => out.write_str(key),
            Self::Field(parent, key) => write!(out, "{parent}.{key}"),
            Self::Item(parent, index) => write!(out, "{parent}[{index}]"),
        }
    }
}

fn value(node: &Node, schema: &Value, path: &Path<'_>) -> Result<Value, Invalid> {
    let schema = without_null(schema);
    let wanted = wanted_type(schema);
    let mismatch = |found: &str| {
        let wanted = match wanted {
            Some("object") => "fields, as in {name: value}",
            Some("array") => "a list, as in [a, b]",
            Some("string") => "text",
            Some("boolean") => "true or false",
            Some("integer") => "a whole number",
            _ => "a number",
        };
        Err(Invalid::new(path.to_string(), format!("expected {wanted}, but found {found}")))
    };
    match (&node.content, wanted) {
        (Content::Map(entries), None | Some("object")) => fields(entries, schema, path),
        (Content::List(items), None | Some("array")) => items
            .iter()
            .enumerate()
            .map(|(index, item)| value(item, &schema["items"], &Path::Item(path, index)))
            .collect(),
        (Content::Map(_), _) => mismatch("fields"),
        (Content::List(_), _) => mismatch("a list"),
        (Content::Scalar { value: Value::Null, .. }, Some(_)) => mismatch("nothing"),
        (Content::Scalar { value, spelling }, Some("string")) => {
            let text = value.as_str().unwrap_or(spelling);
            let mut choices = schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
            Ok(choices.find(|choice| choice.eq_ignore_ascii_case(text)).unwrap_or(text).into())
        }
        (Content::Scalar { .. }, Some("object" | "array")) => mismatch("a single value"),
        (Content::Scalar { value: Value::String(text), .. }, Some("boolean")) => {
            match text.trim().to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" => Ok(true.into()),
                "false" | "no" | "off" => Ok(false.into()),
                _ => mismatch(&quoted(text)),
            }
        }
        (Content::Scalar { value: Value::String(text), .. }, Some("integer")) => {
            text.trim().parse::<i64>().map_or_else(|_| mismatch(&quoted(text)), |number| Ok(number.into()))
        }
        (Content::Scalar { value: Value::Number(number), .. }, Some("integer")) if number.is_f64() => {
            let whole = number.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 9e15);
            whole.map_or_else(|| mismatch(&number.to_string()), |number| Ok((number as i64).into()))
        }
        (Content::Scalar { value, .. }, _) => Ok(value.clone()),
    }
}

fn fields(entries: &[(String, Node)], schema: &Value, path: &Path<'_>) -> Result<Value, Invalid> {
    let known: Vec<&str> =
        schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect();
    let below = |key: &str| Path::Field(path, key).to_string();
    let mut object = Map::new();
    for (key, node) in entries {
        let (key, schema) = match known.iter().find(|name| name.eq_ignore_ascii_case(key)) {
            // A template that has left one of these empty must not widen where work goes, or what is allowed.
            Some(name) if node.is_null() && narrows(&below(name)) => {
                return Err(Invalid::new(below(name), "is empty; give it a value, or leave it out"));
            }
            // An empty section counts as left out. Missing text does not: `machine:` must not mean any machine.
            Some(name)
                if node.is_null() && wanted_type(without_null(&schema["properties"][name])) != Some("string") =>
            {
                continue;
            }
            Some(name) => (*name, &schema["properties"][name]),
            None if schema["additionalProperties"] == false => {
                return Err(Invalid::new(below(key), unknown_name("field", key, &known)));
            }
            // It would be another variable or label than the one that it looks like.
            None if schema["additionalProperties"].is_object() && key.trim() != key.trim_ascii() => {
                return Err(Invalid::new(below(key), "its name begins or ends with a special space"));
            }
            None => (key.as_str(), &schema["additionalProperties"]),
        };
        if object.insert(key.to_owned(), value(node, schema, &Path::Field(path, key))?).is_some() {
            return Err(Invalid::new(below(key), "is given twice"));
        }
    }
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    match required.find(|name| !object.contains_key(*name)) {
        Some(name) => Err(Invalid::new(below(name), "is required")),
        None => Ok(object.into()),
    }
}

fn narrows(path: &str) -> bool {
    let field = path.strip_prefix("spec.").unwrap_or(path);
    ["placement", "placement.labels", "rollout", "rollout.machines"].contains(&field)
        || field.starts_with("rules[")
        || (field.starts_with("parameters.") && field.ends_with(".choices"))
}

/// An optional field's schema is "this, or null".
pub fn without_null(schema: &Value) -> &Value {
    match schema["anyOf"].as_array().map(Vec::as_slice) {
        Some([this, other]) if other["type"] == "null" => this,
        _ => schema,
    }
}

pub fn wanted_type(schema: &Value) -> Option<&str> {
    schema["type"].as_str().or_else(|| schema["type"][0].as_str())
}
