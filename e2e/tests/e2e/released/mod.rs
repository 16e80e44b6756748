//! The two promises: what was written against a release keeps working, and what was stored with one opens whole.

mod data;
mod interfaces;

use std::path::{Path, PathBuf};

use serde_json::Value;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// What `scripts/freeze` stored, for each release.
fn releases() -> Vec<PathBuf> {
    let all: Vec<_> = root().join("e2e/released").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!all.is_empty());
    all
}

/// The first place at which `new` lacks something of `old`. It may have more.
fn lacks(old: &Value, new: &Value) -> Option<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(_)) => {
            old.iter().find_map(|(key, old)| Some(format!("/{key}{}", lacks(old, &new[key])?)))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.iter().find(|old| new.iter().all(|new| lacks(old, new).is_some())).map(|old| format!(" has no {old}"))
        }
        _ => (old != new).then(|| format!(" was {old}, and is {new}")),
    }
}
