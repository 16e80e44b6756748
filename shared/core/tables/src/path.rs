//! Kubernetes's JSONPath, translated into that of RFC 9535.
//!
//! A cluster chooses the path, so only steps whose cost is linear in the object's size are translated. That leaves out
//! recursive descent, unions, functions, and filters that nest or look outside their item.

use jsonpath_rust::{
    parser::{model::JpQuery, parse_json_path},
    query::js_path_process,
};
use serde_json::Value;

const MAX_BYTES: usize = 512;
const MAX_STEPS: usize = 32;
const OPERATOR: [char; 4] = ['=', '!', '<', '>'];

/// A query for each step. One query for them all would copy the keys above each match, which is quadratic.
pub struct Path(Vec<JpQuery>);

impl Path {
    pub fn parse(path: &str) -> Option<Self> {
        if path.is_empty() || path.len() > MAX_BYTES {
            return None;
        }
        let queries = selectors(path.trim())?.into_iter().map(|it| parse_json_path(&format!("$[{it}]")).ok());
        queries.collect::<Option<_>>().map(Self)
    }

    /// A cell shows only the first match.
    pub fn first<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        first(&self.0, object)
    }
}

fn first<'a>(steps: &[JpQuery], value: &'a Value) -> Option<&'a Value> {
    let Some((step, rest)) = steps.split_first() else { return Some(value) };
    js_path_process(step, value).ok()?.into_iter().find_map(|found| first(rest, found.val))
}

/// What goes between the brackets of each step.
fn selectors(mut path: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    while !path.is_empty() {
        let (selector, rest) = step(path)?;
        all.push(selector);
        path = rest;
    }
    (all.len() <= MAX_STEPS).then_some(all)
}

/// The first selector of a path, and the rest of the path.
fn step(path: &str) -> Option<(String, &str)> {
    if let Some(path) = path.strip_prefix("[?(") {
        // A filter ends at the first chance, so it cannot hold another.
        let (test, rest) = path.split_once(")]")?;
        return Some((filter(test)?, rest));
    }
    if let Some(path) = path.strip_prefix('[') {
        let (inside, rest) = path.split_once(']')?;
        let is_range = inside.chars().all(|it| it.is_ascii_digit() || "-:*".contains(it));
        return Some((if is_range { inside.to_owned() } else { string(unquoted(inside)?) }, rest));
    }
    let path = path.strip_prefix('.')?;
    let ends_key = |at: &usize| !path[..*at].ends_with('\\');
    let end = path.match_indices(['.', '[', ']', ',', ' ']).map(|(at, _)| at).find(ends_key);
    match path.split_at(end.unwrap_or(path.len())) {
        ("", _) => None,
        ("*", rest) => Some(("*".into(), rest)),
        (key, rest) => Some((string(key), rest)),
    }
}

fn filter(test: &str) -> Option<String> {
    let (left, rest) = test.split_at(test.find(OPERATOR).unwrap_or(test.len()));
    let left = relative(left.trim())?;
    if rest.is_empty() {
        return Some(format!("?{left}"));
    }
    let right = rest.trim_start_matches(OPERATOR);
    let operator = rest.strip_suffix(right)?;
    let right = right.trim();
    let right = match right.parse::<Value>() {
        Ok(literal @ (Value::Number(_) | Value::Bool(_))) => literal.to_string(),
        _ => unquoted(right).map(string).or_else(|| relative(right))?,
    };
    // In Kubernetes an item that lacks the field passes no comparison, not even `!=`.
    Some(format!("?{left} && {left} {operator} {right}"))
}

/// A path from a filter's item to at most one value.
fn relative(path: &str) -> Option<String> {
    selectors(path.strip_prefix('@')?)?.into_iter().try_fold(String::from("@"), |path, selector| {
        (selector.starts_with('"') || selector.parse::<i64>().is_ok()).then(|| format!("{path}[{selector}]"))
    })
}

fn unquoted(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn string(escaped: &str) -> String {
    Value::from(escaped.replace('\\', "")).to_string()
}
