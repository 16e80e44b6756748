//! Not public: the names and shapes that the services, the operator and the CLI share for Kubernetes's own API.

use serde_json::{Map, Value, json};

use crate::{Resource, names};

/// The target of a token for the API over all mirrors, the end of its path, and its context in a kubeconfig.
pub const FLEET: &str = "fleet";
/// Every mirrored object counts as having this label, whatever it has itself. The fleet shows it.
pub const CLUSTER_LABEL: &str = "outrigger.dev/cluster";
/// Before each user that an operator acts as, so that none can pass for one that the cluster already has.
pub const USER_PREFIX: &str = "outrigger:";
/// The group that Kubernetes gives every user.
pub const EVERYONE: &str = "system:authenticated";
/// In a rule, or of an operator.
pub const MAX_GROUPS: usize = 64;

/// What a gateway token is held to, if it is for a cluster's API.
pub fn target(cluster: &str) -> String {
    format!("cluster/{cluster}")
}

pub fn cluster_of(target: &str) -> Option<&str> {
    target.strip_prefix("cluster/")
}

/// A group goes into a header, whose ends are trimmed, and into a flag with commas.
pub fn check_group(group: &str) -> Result<(), String> {
    let is_plain = group.bytes().all(|byte| (b' '..=b'~').contains(&byte) && !b",*".contains(&byte));
    if is_plain && (1..=253).contains(&group.len()) && group.trim() == group && !group.starts_with('-') {
        return Ok(());
    }
    Err(format!(
        "{} is not a Kubernetes group: use 1 to 253 bytes of ASCII, with no comma, no * and no - at the start",
        names::quoted(group)
    ))
}

/// An error, as Kubernetes's clients read it.
pub fn status(code: u16, message: &str) -> Value {
    let reason = match code {
        400 => "BadRequest",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "NotFound",
        405 => "MethodNotAllowed",
        406 => "NotAcceptable",
        410 => "Expired",
        429 => "TooManyRequests",
        502 | 503 => "ServiceUnavailable",
        _ => "InternalError",
    };
    json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "message": message, "reason": reason, "code": code})
}

/// The value of a `Warning` header, which clients print.
pub fn warning(text: &str) -> String {
    let plain = |letter: char| match letter {
        '"' => '\'',
        ' '..='~' if letter != '\\' => letter,
        _ => '?',
    };
    format!("299 - \"{}\"", text.chars().take(1000).map(plain).collect::<String>())
}

/// A mirrored object as its cluster has it. An empty spec or status that it really has is in `rest`.
pub fn whole(mut rest: Map<String, Value>, spec: Value, status: Value) -> Value {
    let parts = [("spec", spec), ("status", status)].into_iter();
    rest.extend(parts.filter(|(_, part)| !is_empty(part)).map(|(key, part)| (key.to_owned(), part)));
    rest.into()
}

/// The same, from what our own API gives.
pub fn whole_of(copy: &Resource) -> Value {
    whole(copy.kubernetes.as_object().cloned().unwrap_or_default(), copy.spec.clone(), copy.status.clone())
}

pub fn is_empty(part: &Value) -> bool {
    part.as_object().is_some_and(Map::is_empty)
}
