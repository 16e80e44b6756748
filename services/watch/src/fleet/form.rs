//! Objects in the form that a caller accepts: whole, only their metadata, or as the rows of a table.

use bytes::Bytes;
use jiff::Timestamp;
use outrigger_db::{Stored, parse_stored};
use outrigger_model::{MirroredKind, kinds::ServedKind, kubernetes};
use outrigger_tables::Table;
use serde_json::{Map, Value, json};
use tonic::Status;

use super::version::Version;

const META: &str = "meta.k8s.io/v1";
/// On the bookmark that follows the objects that a watch begins with.
const INITIAL_EVENTS_END: &str = "k8s.io/initial-events-end";

enum Shape {
    Whole,
    Metadata,
    /// With `includeObject`.
    Table(Table, String),
}

pub struct Form {
    served: ServedKind,
    shape: Shape,
}

fn only_metadata(mut object: Value) -> Value {
    json!({"kind": "PartialObjectMetadata", "apiVersion": META, "metadata": object["metadata"].take()})
}

pub fn line(r#type: &str, object: &Value) -> Bytes {
    format!("{{\"type\":\"{type}\",\"object\":{object}}}\n").into()
}

impl Form {
    /// The first that `accept` names, of those that there are.
    pub fn new(kind: MirroredKind, served: ServedKind, accept: &str, include_object: &str) -> Option<Self> {
        let shape = accept.split(',').find_map(|range| {
            let parts: Vec<_> = range.split(';').map(str::trim).collect();
            match parts.iter().find_map(|part| part.strip_prefix("as=")) {
                _ if !["", "*/*", "application/*", "application/json"].contains(&parts[0]) => None,
                None => Some(Shape::Whole),
                Some(_) if !parts.contains(&"v=v1") => None,
                Some("Table") => Some(Shape::Table(Table::of(kind, &served.columns), include_object.to_owned())),
                Some("PartialObjectMetadata" | "PartialObjectMetadataList") => Some(Shape::Metadata),
                Some(_) => None,
            }
        })?;
        Some(Self { served, shape })
    }

    /// As its cluster has it, but for its name, its version and the label of its cluster.
    fn whole(&self, stored: &Stored, version: Version) -> Result<Value, Status> {
        let what = || format!("{} {} of cluster {}", stored.kind, stored.name, stored.cluster);
        let (spec, rest) = stored.spec.split_once('\n').unwrap_or((&stored.spec, "{}"));
        let mut rest: Map<_, _> = parse_stored(rest, what)?;
        // One that has left the caller's rights has no more than its key.
        rest.entry("apiVersion").or_insert_with(|| self.served.api_version().into());
        rest.entry("kind").or_insert_with(|| self.served.kind.clone().into());
        let metadata = rest.entry("metadata").or_insert(Value::Null);
        if !metadata.is_object() {
            *metadata = json!({"uid": stored.uid});
        }
        if !stored.namespace.is_empty() {
            metadata["namespace"] = stored.namespace.clone().into();
        }
        metadata["name"] = format!("{}.{}", stored.cluster, stored.name).into();
        metadata["resourceVersion"] = version.to_string().into();
        metadata["labels"] = json!(stored.judged_labels(&stored.labels.0));
        Ok(kubernetes::whole(rest, parse_stored(spec, what)?, parse_stored(&stored.status, what)?))
    }

    /// As one of a list.
    pub fn item(&self, stored: &Stored, version: Version) -> Result<Value, Status> {
        let object = self.whole(stored, version)?;
        Ok(match &self.shape {
            Shape::Whole => object,
            Shape::Metadata => only_metadata(object),
            Shape::Table(table, include) => {
                let key = [object["metadata"]["name"].clone(), stored.cluster.clone().into()];
                let cells: Vec<_> = key.into_iter().chain(table.cells(&object, Timestamp::now())).collect();
                let object = match &**include {
                    "None" => Value::Null,
                    "Object" => object,
                    _ => only_metadata(object),
                };
                Value::from_iter([("cells", cells.into()), ("object", object)])
            }
        })
    }

    /// A list with no items. Its last field is the one for them.
    fn list(&self, metadata: Value) -> Value {
        let (kind, api_version) = match &self.shape {
            Shape::Whole => (format!("{}List", self.served.kind), self.served.api_version()),
            Shape::Metadata => ("PartialObjectMetadataList".into(), META.into()),
            Shape::Table(table, _) => {
                let define = |name: &str, r#type: &str, priority: i32| {
                    let format = if name == "Name" { "name" } else { "" };
                    json!({"name": name, "type": r#type, "format": format, "description": "", "priority": priority})
                };
                let own = table.columns().iter().map(|column| define(&column.name, &column.r#type, column.priority));
                let columns: Vec<_> =
                    ["Name", "Cluster"].map(|name| define(name, "string", 0)).into_iter().chain(own).collect();
                return json!({"kind": "Table", "apiVersion": META, "metadata": metadata, "columnDefinitions": columns, "rows": []});
            }
        };
        json!({"kind": kind, "apiVersion": api_version, "metadata": metadata, "items": []})
    }

    /// What stands before a list's items, and what after.
    pub fn around_items(&self, version: Version, continue_: Option<String>) -> [Bytes; 2] {
        let mut metadata = json!({"resourceVersion": version.to_string()});
        continue_.into_iter().for_each(|token| metadata["continue"] = token.into());
        let mut text = Bytes::from(self.list(metadata).to_string());
        let end = text.split_off(text.len() - "]}".len());
        [text, end]
    }

    /// On its own, or in an event.
    pub fn one(&self, stored: &Stored, version: Version) -> Result<Value, Status> {
        let item = self.item(stored, version)?;
        let Shape::Table(..) = self.shape else { return Ok(item) };
        let mut table = self.list(json!({"resourceVersion": version.to_string()}));
        table["rows"] = vec![item].into();
        Ok(table)
    }

    pub fn bookmark(&self, version: Version, ends_initial_events: bool) -> Bytes {
        let mut metadata = json!({"resourceVersion": version.to_string()});
        if ends_initial_events {
            metadata["annotations"] = json!({INITIAL_EVENTS_END: "true"});
        }
        let object = match self.shape {
            Shape::Whole => {
                json!({"kind": self.served.kind, "apiVersion": self.served.api_version(), "metadata": metadata})
            }
            Shape::Metadata => only_metadata(json!({"metadata": metadata})),
            Shape::Table(..) => self.list(metadata),
        };
        line("BOOKMARK", &object)
    }
}
