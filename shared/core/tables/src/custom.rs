//! The columns that a CustomResourceDefinition gives.

use jiff::Timestamp;
use outrigger_model::kinds::PrinterColumn;
use serde_json::Value;

use crate::{
    cells::{UNKNOWN, text},
    path::Path,
    time,
};

/// Each of many columns could otherwise hold a copy of the whole object.
const MAX_CELL_CHARACTERS: usize = 4096;

pub struct Custom {
    path: Option<Path>,
    r#type: String,
    pub is_age: bool,
}

impl Custom {
    pub fn new(column: &PrinterColumn) -> Self {
        let is_age = column.json_path == ".metadata.creationTimestamp";
        Self { path: Path::parse(&column.json_path), r#type: column.r#type.clone(), is_age }
    }

    /// Null if the path finds nothing of the column's type.
    pub fn cell(&self, object: &Value, now: Timestamp) -> Value {
        let Some(found) = self.path.as_ref().and_then(|path| path.first(object)) else { return Value::Null };
        match (self.r#type.as_str(), found) {
            ("string", Value::Null) => "<no value>".into(),
            ("string", _) => shortened(text(found)).into(),
            ("integer", _) => found.as_i64().or(found.as_f64().map(|it| it as i64)).into(),
            ("number", Value::Number(_)) | ("boolean", Value::Bool(_)) => found.clone(),
            ("date", Value::String(date)) => match time::parse(found) {
                None if date.is_empty() => UNKNOWN.into(),
                None => time::INVALID.into(),
                parsed => time::age(parsed, now).into(),
            },
            _ => Value::Null,
        }
    }
}

fn shortened(text: String) -> String {
    match text.char_indices().nth(MAX_CELL_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
