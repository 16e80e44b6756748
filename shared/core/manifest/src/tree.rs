//! YAML as a tree that remembers lines, and how each number was spelled.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::{Spanned, UserMessageFormatter};

#[derive(Debug)]
pub struct Node {
    pub line: u64,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    /// `spelling` is the source of a number or a boolean, for fields that want text: `1.10` is not `1.1`.
    Scalar {
        value: Value,
        spelling: String,
    },
    List(Vec<Node>),
    /// A value's line is that of its key.
    Map(Vec<(String, Node)>),
}

/// Parses every document, or gives the line and the fault.
pub fn parse(text: &str) -> Result<Vec<Node>, (u64, String)> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
        budget: serde_saphyr::budget! { max_documents: 100_000,
            // What aliases repeat counts too, so a small file cannot grow by much.
            max_nodes: (text.len() + 100_000).min(1_000_000),
            max_events: 2_000_000,
            enforce_alias_anchor_ratio: false,
            max_total_scalar_bytes: crate::MAX_FILE_BYTES,
        },
    };
    let documents: Vec<Spanned<Raw>> = serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        (error.location().map_or(1, |at| at.line().max(1)), error.render_with_formatter(&UserMessageFormatter))
    })?;
    Ok(documents.into_iter().map(|raw| Node::new(raw, text)).collect())
}

impl Node {
    fn new(raw: Spanned<Raw>, source: &str) -> Self {
        let content = match raw.value {
            Raw::Scalar(value) => {
                let span = raw.defined.span();
                let range = span.byte_offset().zip(span.byte_len()).map(|(at, len)| at as usize..(at + len) as usize);
                let spelled = range.filter(|_| value.is_number() || value.is_boolean()).and_then(|at| source.get(at));
                Content::Scalar { spelling: spelled.unwrap_or_default().to_owned(), value }
            }
            Raw::List(items) => Content::List(items.into_iter().map(|item| Self::new(item, source)).collect()),
            Raw::Map(entries) => Content::Map(
                entries
                    .into_iter()
                    .map(|(key, value)| (key.value, Self { line: key.referenced.line(), ..Self::new(value, source) }))
                    .collect(),
            ),
        };
        Self { line: raw.referenced.line(), content }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Scalar { value: Value::Null, .. })
    }

    /// The resources of a document: itself, the members of a list, or the `items` that `get` prints.
    pub fn into_documents(self) -> Vec<Self> {
        let is_page = |entries: &[(String, Self)]| entries.iter().all(|(key, _)| key == "items" || key == "cursor");
        match self.content {
            Content::List(items) => items,
            Content::Map(entries) if is_page(&entries) => entries
                .into_iter()
                .filter(|(key, _)| key == "items")
                .flat_map(|(_, node)| node.into_documents())
                .collect(),
            _ if self.is_null() => Vec::new(),
            _ => vec![self],
        }
    }

    /// The line of a path such as `spec.command[1]`, or of as much of it as exists.
    pub fn line_of(&self, path: &str) -> u64 {
        let path = path.strip_prefix('.').unwrap_or(path);
        let step = match &self.content {
            Content::Scalar { .. } => None,
            Content::List(items) => path
                .strip_prefix('[')
                .and_then(|path| path.split_once(']'))
                .and_then(|(index, rest)| Some((items.get(index.parse::<usize>().ok()?)?, rest))),
            // Keys may hold dots, so take the longest that fits.
            Content::Map(entries) => entries
                .iter()
                .filter_map(|(key, node)| {
                    let (head, rest) = path.split_at_checked(key.len())?;
                    (head.eq_ignore_ascii_case(key) && (rest.is_empty() || rest.starts_with(['.', '['])))
                        .then_some((node, rest))
                })
                .min_by_key(|(_, rest)| rest.len()),
        };
        step.map_or(self.line, |(node, rest)| node.line_of(rest))
    }
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        let content = match value {
            Value::Array(items) => Content::List(items.into_iter().map(Self::from).collect()),
            Value::Object(fields) => Content::Map(fields.into_iter().map(|(key, value)| (key, value.into())).collect()),
            Value::String(_) => Content::Scalar { value, spelling: String::new() },
            value => Content::Scalar { spelling: value.to_string(), value },
        };
        Self { line: 1, content }
    }
}

enum Raw {
    Scalar(Value),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! scalars {
    ($($visit:ident($type:ty)),*) => {
        $(fn $visit<E>(self, value: $type) -> Result<Raw, E> {
            Ok(Raw::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a value that JSON can hold")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}
