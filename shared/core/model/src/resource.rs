//! A resource as users read and write it, and its way to and from the wire.

use jiff::Timestamp;
use outrigger_proto::{time, v1};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{DEFAULT_CLUSTER, DEFAULT_NAMESPACE, Invalid, Kind, Labels, kinds::is_default, names};

pub const API_VERSION: &str = "outrigger.dev/v1";

/// A resource of any kind, in the shape of a manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Resource {
    pub api_version: String,
    pub kind: String,
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: Value,
    /// Written by Outrigger; `apply` ignores it.
    #[serde(default)]
    pub status: Value,
    /// For a mirrored kind: all of the Kubernetes object but its spec and its status.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub kubernetes: Value,
}

/// What every kind has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Metadata {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub project: String,
    /// Only for kinds that have a cluster in their key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster: String,
    /// Only for kinds that have a cluster in their key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub uid: String,
    #[serde(default)]
    pub labels: Labels,
    /// Counts the changes of the spec.
    #[serde(default, skip_serializing_if = "is_default")]
    pub generation: i64,
    /// The project's revision at the last change. If `apply` is given one, it must be current.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub created_at: Option<Timestamp>,
}

impl Resource {
    /// A resource to apply.
    pub fn new(kind: Kind, name: impl Into<String>, spec: Value) -> Self {
        let metadata = Metadata { name: name.into(), ..Metadata::default() };
        Self {
            api_version: API_VERSION.into(),
            kind: kind.to_string(),
            metadata,
            spec,
            status: Value::Null,
            kubernetes: Value::Null,
        }
    }

    /// The JSON Schema of a manifest of any kind.
    pub fn schema() -> schemars::Schema {
        crate::spec::schema_of::<Self>()
    }

    /// Its `status.phase`, or nothing if its kind has none.
    pub fn phase(&self) -> &str {
        self.status["phase"].as_str().unwrap_or_default()
    }

    /// Its status, as the type that its kind has.
    pub fn status_as<S: DeserializeOwned>(&self) -> serde_json::Result<S> {
        S::deserialize(&self.status)
    }
}

impl Metadata {
    /// Checks the name, the key and the labels, and fills in the key's defaults.
    pub fn complete(&mut self, kind: Kind) -> Result<(), Invalid> {
        kind.check_name(&self.name).map_err(Invalid::at("metadata.name"))?;
        if !self.project.is_empty() {
            names::check_name(&self.project).map_err(Invalid::at("metadata.project"))?;
        }
        if kind.is_namespaced() {
            for (part, default) in [(&mut self.cluster, DEFAULT_CLUSTER), (&mut self.namespace, DEFAULT_NAMESPACE)] {
                if part.is_empty() {
                    default.clone_into(part);
                }
            }
            names::check_name(&self.cluster).map_err(Invalid::at("metadata.cluster"))?;
            names::check_namespace(&self.namespace).map_err(Invalid::at("metadata.namespace"))?;
        } else if !self.cluster.is_empty() {
            let hint = if kind.scope() == crate::Scope::Placement { "; use spec.placement.cluster" } else { "" };
            return Err(Invalid::new("metadata.cluster", format!("a {kind} has no cluster in its key{hint}")));
        } else if !self.namespace.is_empty() {
            return Err(Invalid::new("metadata.namespace", format!("a {kind} has no namespace")));
        }
        names::check_labels("metadata.labels", &self.labels)
    }
}

impl From<v1::Metadata> for Metadata {
    fn from(wire: v1::Metadata) -> Self {
        let v1::Metadata { name, project, cluster, namespace, uid, labels, generation, revision, created_at } = wire;
        let created_at = time::from_wire(created_at).and_then(|time| time.try_into().ok());
        Self { name, project, cluster, namespace, uid, labels, generation, revision, created_at }
    }
}

impl TryFrom<v1::Resource> for Resource {
    type Error = serde_json::Error;

    fn try_from(wire: v1::Resource) -> serde_json::Result<Self> {
        Ok(Self {
            api_version: API_VERSION.into(),
            kind: wire.kind,
            metadata: wire.metadata.unwrap_or_default().into(),
            spec: serde_json::from_str(&wire.spec)?,
            status: serde_json::from_str(&wire.status)?,
            kubernetes: if wire.kubernetes.is_empty() { Value::Null } else { serde_json::from_str(&wire.kubernetes)? },
        })
    }
}

impl From<&Resource> for v1::Resource {
    /// Keeps what `apply` reads.
    fn from(resource: &Resource) -> Self {
        let Metadata { name, project, cluster, namespace, labels, revision, .. } = resource.metadata.clone();
        Self {
            kind: resource.kind.clone(),
            metadata: Some(v1::Metadata { name, project, cluster, namespace, labels, revision, ..Default::default() }),
            spec: if resource.spec.is_null() { String::new() } else { resource.spec.to_string() },
            ..Self::default()
        }
    }
}
