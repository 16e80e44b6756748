//! Field selectors.

use std::cell::LazyCell;

use outrigger_db::Stored;
use outrigger_model::{columns::text, kubernetes, names::quoted};
use outrigger_proto::Reason;
use serde_json::Value;
use tonic::Status;

pub const NAME: &str = "metadata.name";
pub const NAMESPACE: &str = "metadata.namespace";
const INVOLVED_NAME: &str = "involvedObject.name";
const NODE_NAME: &str = "spec.nodeName";

/// Beside those two, by kinds of the core group: the fields that never change, and those that do. The feed does not say what
/// such a one was before, so a watch could not tell an object that leaves its selector.
const FIELDS: [(&str, &[&str], &[&str]); 5] = [
    ("pods", &["spec.serviceAccountName", "spec.restartPolicy"], &[NODE_NAME, "status.phase", "status.podIP"]),
    (
        "events",
        &[
            INVOLVED_NAME,
            "involvedObject.namespace",
            "involvedObject.kind",
            "involvedObject.apiVersion",
            "involvedObject.uid",
        ],
        &["type", "reason"],
    ),
    ("services", &[], &["spec.type", "spec.clusterIP"]),
    ("namespaces", &[], &["status.phase"]),
    ("secrets", &["type"], &[]),
];

#[derive(Clone, Debug)]
pub struct Field {
    pub path: &'static str,
    pub value: String,
    pub is_equal: bool,
}

impl Field {
    /// `kind` is a plural of the core group, or empty.
    pub fn parse(term: &str, kind: &str, is_watch: bool) -> Result<Self, Status> {
        let (_, fixed, changing) = FIELDS.into_iter().find(|(own, ..)| *own == kind).unwrap_or_default();
        let known = [&[NAME, NAMESPACE][..], fixed, if is_watch { &[] } else { changing }].concat();
        let unequal = term.split_once("!=");
        let (path, value) =
            unequal.or_else(|| term.split_once("==")).or_else(|| term.split_once('=')).unwrap_or_default();
        let path = known.iter().find(|own| **own == path.trim()).ok_or_else(|| {
            let (verb, known) = (if is_watch { "watches" } else { "lists" }, known.join(", "));
            Reason::Invalid.status(format!(
                "fieldSelector {}: the fleet {verb} this kind only by {known}, with = or !=",
                quoted(term)
            ))
        })?;
        Ok(Self { path, value: value.to_owned(), is_equal: unequal.is_none() })
    }
}

pub fn hold(fields: &[Field], object: &Stored) -> bool {
    let whole = LazyCell::new(|| {
        let (spec, rest) = object.spec.split_once('\n')?;
        let [spec, status] = [spec, &object.status].map(|json| serde_json::from_str::<Value>(json).ok());
        Some(kubernetes::whole(serde_json::from_str(rest).ok()?, spec?, status?))
    });
    fields.iter().all(|Field { path, value, is_equal }| {
        let at_path = || whole.as_ref().map(|whole| text(path.split('.').fold(whole, |part, key| &part[key])));
        let is_it = match *path {
            NAME => value.split_once('.') == Some((&object.cluster, &object.name)),
            NAMESPACE => *value == object.namespace,
            // One that has left the caller's rights has no fields, and its watcher must hear that it is gone.
            _ if whole.is_none() => return true,
            INVOLVED_NAME => at_path().is_some_and(|name| value.split_once('.') == Some((&object.cluster, &name))),
            // A caller has it from the fleet's Node, as `kubectl describe node` does, or from a pod's own field.
            NODE_NAME => {
                at_path().is_some_and(|name| *value == name || value.split_once('.') == Some((&object.cluster, &name)))
            }
            _ => at_path().as_ref() == Some(value),
        };
        is_it == *is_equal
    })
}
