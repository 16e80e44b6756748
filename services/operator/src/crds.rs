//! The kinds that can also be applied to Kubernetes, and their definitions there.

use kube::api::{ApiResource, GroupVersionKind};
use outrigger_model::Kind;
use serde_json::{Map, Value, json};

pub const GROUP: &str = "outrigger.dev";
pub const KINDS: [Kind; 3] = [Kind::Architecture, Kind::RemediationPolicy, Kind::Dependency];

pub fn resource(kind: Kind) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, "v1", kind.as_str()), kind.plural())
}

fn anything() -> Value {
    json!({"x-kubernetes-preserve-unknown-fields": true})
}

/// Kubernetes takes only schemas in which each node has one type.
fn structural(schema: &Value) -> Value {
    let not_null = |choices: &Value| {
        choices
            .as_array()
            .map(|all| all.iter().filter(|one| **one != "null" && one["type"] != "null").cloned().collect::<Vec<_>>())
    };
    let mut node = match (not_null(&schema["anyOf"]).as_deref(), not_null(&schema["type"]).as_deref(), &schema["type"])
    {
        (Some([only]), ..) => structural(only),
        (_, Some([only]), _) | (.., only @ Value::String(_)) => json!({"type": only}),
        _ => anything(),
    };
    for (key, value) in schema.as_object().into_iter().flatten() {
        node[key] = match (key.as_str(), value) {
            ("description" | "required" | "enum", _) => value.clone(),
            ("properties", Value::Object(fields)) => {
                fields.iter().map(|(name, field)| (name.clone(), structural(field))).collect::<Map<_, _>>().into()
            }
            ("items" | "additionalProperties", Value::Object(_) | Value::Bool(true)) => structural(value),
            _ => continue,
        };
    }
    node
}

pub fn definition(kind: Kind) -> Value {
    let columns: &[_] = match kind {
        Kind::Architecture => &[
            ("Phase", ".status.phase"),
            ("Engine", ".spec.engine"),
            ("Machine", ".status.machine"),
            ("Plan", ".status.pendingPlan.id"),
        ],
        Kind::RemediationPolicy => {
            &[("Cosmetic", ".spec.cosmetic"), ("Functional", ".spec.functional"), ("Critical", ".spec.critical")]
        }
        _ => &[("From", ".spec.from.name"), ("To", ".spec.to.name"), ("Kind", ".spec.kind")],
    };
    let columns = columns
        .iter()
        .chain(&[("Ready", ".status.conditions[?(@.type==\"Ready\")].status"), ("Age", ".metadata.creationTimestamp")]);
    let columns: Vec<_> = columns.map(|(name, path)| json!({"name": name, "jsonPath": path, "type": if *name == "Age" { "date" } else { "string" }})).collect();
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"type": "object", "required": ["spec"], "properties": {"spec": structural(&kind.schema().as_value()["properties"]["spec"]), "status": status}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{}.{GROUP}", kind.plural())},
        "spec": {
            "group": GROUP, "scope": "Namespaced",
            "names": {"kind": kind.as_str(), "plural": kind.plural(), "singular": kind.singular(), "categories": ["outrigger"]},
            "versions": [{
                "name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
                "additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}
