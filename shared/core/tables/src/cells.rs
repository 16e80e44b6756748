//! The parts that the columns of built-in kinds are made from.
//!
//! A cell reads JSON and not a typed object, so that it can show whatever a cluster of any version has stored.

use jiff::Timestamp;
use serde_json::Value;

use crate::time;
pub use crate::time::UNKNOWN;

pub const NONE: &str = "<none>";
pub const UNSET: &str = "<unset>";
pub const CREATED: &str = "/metadata/creationTimestamp";
pub const AGE: BuiltIn = BuiltIn::new("Age", Read::Age);

pub struct Row<'a> {
    pub object: &'a Value,
    pub metadata: &'a Value,
    pub spec: &'a Value,
    pub status: &'a Value,
    pub now: Timestamp,
}

impl Row<'_> {
    pub fn age(&self, time: &Value) -> String {
        time::age(time::parse(time), self.now)
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata["deletionTimestamp"].is_string()
    }

    /// The status of the first condition of this type.
    pub fn condition(&self, name: &str) -> Option<bool> {
        items(&self.status["conditions"]).iter().find(|it| it["type"] == name).map(|it| it["status"] == "True")
    }
}

#[derive(Clone, Copy)]
pub struct BuiltIn {
    pub name: &'static str,
    pub r#type: &'static str,
    pub priority: i32,
    read: Read,
}

#[derive(Clone, Copy)]
enum Read {
    Age,
    Field { pointer: &'static str, absent: &'static str },
    Number { pointer: &'static str },
    Text(fn(&Row<'_>) -> String),
    Json(fn(&Row<'_>) -> Value),
}

/// The text at a JSON pointer.
pub const fn field(name: &'static str, pointer: &'static str, absent: &'static str) -> BuiltIn {
    BuiltIn::new(name, Read::Field { pointer, absent })
}

/// The number at a JSON pointer. Kubernetes gives many such columns the type `string`.
pub const fn number(name: &'static str, pointer: &'static str) -> BuiltIn {
    BuiltIn::new(name, Read::Number { pointer })
}

pub const fn integer(name: &'static str, pointer: &'static str) -> BuiltIn {
    number(name, pointer).typed("integer")
}

pub const fn column(name: &'static str, cell: fn(&Row<'_>) -> String) -> BuiltIn {
    BuiltIn::new(name, Read::Text(cell))
}

/// For a cell that is not text.
pub const fn json_column(name: &'static str, cell: fn(&Row<'_>) -> Value) -> BuiltIn {
    BuiltIn::new(name, Read::Json(cell))
}

impl BuiltIn {
    const fn new(name: &'static str, read: Read) -> Self {
        Self { name, r#type: "string", priority: 0, read }
    }

    pub const fn wide(self) -> Self {
        Self { priority: 1, ..self }
    }

    pub const fn typed(self, r#type: &'static str) -> Self {
        Self { r#type, ..self }
    }

    pub fn is_age(&self) -> bool {
        matches!(self.read, Read::Age | Read::Field { pointer: CREATED, .. })
    }

    pub fn cell(&self, row: &Row<'_>) -> Value {
        match self.read {
            Read::Age => row.age(&row.metadata["creationTimestamp"]).into(),
            Read::Field { pointer, absent } => {
                or(row.object.pointer(pointer).map(text).unwrap_or_default(), absent).into()
            }
            Read::Number { pointer } => row.object.pointer(pointer).map_or(0, int).into(),
            Read::Text(cell) => cell(row).into(),
            Read::Json(cell) => cell(row),
        }
    }
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Kubernetes leaves out a zero.
pub fn int(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0)
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

pub fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

pub fn or(text: String, absent: &str) -> String {
    if text.is_empty() { absent.to_owned() } else { text }
}

pub fn commas(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().collect::<Vec<_>>().join(",")
}

/// What follows a list of which only `shown` items are given.
pub fn more(total: usize, shown: usize) -> String {
    if total > shown { format!(" + {} more...", total - shown) } else { String::new() }
}

/// A map of labels, as a selector.
pub fn labels(map: &Value) -> String {
    requirements(map, &[])
}

pub fn selector(selector: &Value) -> String {
    requirements(&selector["matchLabels"], items(&selector["matchExpressions"]))
}

fn requirements(labels: &Value, expressions: &[Value]) -> String {
    let mut all: Vec<_> = entries(labels).map(|(key, value)| (key.clone(), format!("{key}={}", text(value)))).collect();
    for expression in expressions {
        let key = text(&expression["key"]);
        let mut values: Vec<_> = items(&expression["values"]).iter().map(text).collect();
        values.sort();
        let written = match expression["operator"].as_str() {
            Some("Exists") => key.clone(),
            Some("DoesNotExist") => format!("!{key}"),
            Some("In") => format!("{key} in ({})", commas(values)),
            Some("NotIn") => format!("{key} notin ({})", commas(values)),
            _ => return time::INVALID.into(),
        };
        all.push((key, written));
    }
    all.sort_by(|one, other| one.0.cmp(&other.0));
    or(commas(all.into_iter().map(|(_, written)| written)), NONE)
}
