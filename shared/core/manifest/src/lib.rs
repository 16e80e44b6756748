//! Reads manifests, in YAML or JSON, so that each fault names its file, line and field. This crate is not public.

mod schema;
mod shape;
mod tree;

use std::sync::LazyLock;

use outrigger_model::{API_VERSION, Invalid, Kind, Resource};
use serde_json::{Value, json};

pub use crate::schema::schema;
use crate::tree::Node;

/// The most that one file may hold.
pub const MAX_FILE_BYTES: usize = 16 * 1024 * 1024;

/// A fault in a manifest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub struct Error {
    pub file: String,
    pub line: u64,
    /// Absent if the text is no YAML or JSON at all.
    pub field: Option<String>,
    /// It begins with the field.
    pub message: String,
}

/// One checked resource, which remembers where it was written.
#[derive(Debug)]
pub struct Document {
    pub kind: Kind,
    pub resource: Resource,
    file: String,
    tree: Node,
}

impl Document {
    /// Places a fault that was found later, by the server for one, at its line.
    pub fn error(&self, invalid: &Invalid) -> Error {
        locate(&self.file, &self.tree, invalid)
    }
}

/// Places a fault that the server found in some documents, such as one in `resources[2].spec`.
pub fn locate_in(documents: &[Document], field: &str, message: &str) -> Option<Error> {
    let (index, field) = field.strip_prefix("resources[")?.split_once("].")?;
    Some(documents.get(index.parse::<usize>().ok()?)?.error(&Invalid::new(field, message)))
}

fn locate(file: &str, tree: &Node, invalid: &Invalid) -> Error {
    let message = if invalid.field.is_empty() { invalid.message.clone() } else { invalid.to_string() };
    Error { file: file.to_owned(), line: tree.line_of(&invalid.field), field: Some(invalid.field.clone()), message }
}

/// Reads every document of a file. If any is wrong, returns the first fault of each one that is.
pub fn read(file: &str, text: &str) -> Result<Vec<Document>, Vec<Error>> {
    read_strictly(file, text).map_err(|errors| odd_space(file, text).map_or(errors, |error| vec![error]))
}

/// Web pages and chats put these in place of a space. YAML takes one for a letter, and then fails somewhere else.
fn odd_space(file: &str, text: &str) -> Option<Error> {
    let is_odd = |letter: char| !letter.is_ascii() && letter.is_whitespace();
    // One counts if it stands in a line's indent or beside a colon, and the file is right without them.
    let (line, letter) = (1..).zip(text.lines()).find_map(|(number, line)| {
        let is_beside_syntax = |(at, letter): &(usize, char)| {
            let (before, after) = (&line[..*at], &line[at + letter.len_utf8()..]);
            is_odd(*letter)
                && (before.trim_start().is_empty() || before.ends_with([':', '-', ',']) || after.starts_with(':'))
        };
        Some((number, line.char_indices().find(is_beside_syntax)?.1))
    })?;
    read_strictly(file, &text.replace(is_odd, " ")).ok()?;
    let message =
        format!("there is a no-break or other special space here (U+{:04X}); type a plain one", u32::from(letter));
    Some(Error { file: file.to_owned(), line, field: None, message })
}

fn read_strictly(file: &str, text: &str) -> Result<Vec<Document>, Vec<Error>> {
    let trees = tree::parse(text)
        .map_err(|(line, message)| vec![Error { file: file.to_owned(), line, field: None, message }])?;
    let (mut documents, mut errors) = (Vec::new(), Vec::new());
    for tree in trees.into_iter().flat_map(Node::into_documents) {
        match resource(&tree) {
            Ok((kind, resource)) => documents.push(Document { kind, resource, file: file.to_owned(), tree }),
            Err(invalid) => errors.push(locate(file, &tree, &invalid)),
        }
    }
    if errors.is_empty() { Ok(documents) } else { Err(errors) }
}

/// Checks one manifest that has been parsed already.
pub fn from_json(manifest: Value) -> Result<Resource, Invalid> {
    resource(&manifest.into()).map(|(_, resource)| resource)
}

fn resource(tree: &Node) -> Result<(Kind, Resource), Invalid> {
    static SCHEMAS: LazyLock<Vec<(Kind, Value)>> =
        LazyLock::new(|| Kind::ALL.iter().map(|kind| (*kind, kind.schema().to_value())).collect());
    static ANY_KIND: LazyLock<Value> = LazyLock::new(|| Resource::schema().to_value());

    let envelope = shape::to_json(tree, &ANY_KIND)?;
    let kind: Kind = envelope["kind"].as_str().unwrap_or_default().parse().map_err(Invalid::at("kind"))?;
    let version = envelope["apiVersion"].as_str().unwrap_or_default();
    if !version.eq_ignore_ascii_case(API_VERSION) {
        return Err(Invalid::new("apiVersion", format!("{version:?} is not {API_VERSION}")));
    }

    let schema = SCHEMAS.iter().find(|(known, _)| *known == kind).map_or(&*ANY_KIND, |(_, schema)| schema);
    let mut value = shape::to_json(tree, schema)?;
    (value["apiVersion"], value["kind"]) = (json!(API_VERSION), json!(kind.as_str()));
    let resource: Resource = serde_path_to_error::deserialize(value)
        .map_err(|error| Invalid::new(error.path().to_string(), error.inner().to_string()))?;
    resource.metadata.clone().complete(kind)?;
    kind.canonical_spec(&if resource.spec.is_null() { String::new() } else { resource.spec.to_string() })?;
    Ok((kind, resource))
}

#[cfg(test)]
mod tests;
