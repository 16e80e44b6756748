//! Cluster: a site, or a Kubernetes cluster whose objects an operator mirrors.

use std::collections::HashSet;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::{Invalid, MirroredKind, Scope, Spec, columns::*, names::quoted};

/// The most kinds that one cluster mirrors.
const MAX_MIRRORED: usize = 64;

/// A site or a Kubernetes cluster. It is made on first use, if it was not applied.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct ClusterSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// The kinds of which its operator keeps a copy.
    #[serde(skip_serializing_if = "is_default")]
    pub mirror: Vec<KubernetesKind>,
}

/// As in a Kubernetes manifest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct KubernetesKind {
    pub api_version: String,
    pub kind: String,
    /// For the operator's role, where it is not regular.
    #[serde(default, skip_serializing_if = "is_default")]
    pub plural: Option<String>,
}

impl KubernetesKind {
    /// Empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }
}

impl Spec for ClusterSpec {
    type Status = ClusterStatus;

    const PLURAL: &str = "clusters";
    const SCOPE: Scope = Scope::Cluster;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &["Pending", "Syncing", "Ready", "Degraded", "Offline"];
    const COLUMNS: &[Column] = &[
        NAME,
        PHASE,
        Column::new("SYNCED", |it| ago(&it.status["lastSyncedAt"])),
        Column::new("MIRROR", |it| shortened(joined(&it.spec["mirror"], |source| &source["kind"]))),
        Column::new("KUBECTL", |it| shortened(joined(&it.status["kubectl"]["groups"], |group| group))),
        AGE,
        LABELS,
    ];

    fn check(&self) -> Result<(), Invalid> {
        if self.mirror.len() > MAX_MIRRORED {
            return Err(Invalid::new(
                "spec.mirror",
                format!("{} kinds are more than the limit of {MAX_MIRRORED}", self.mirror.len()),
            ));
        }
        let mut seen = HashSet::new();
        for (index, source) in self.mirror.iter().enumerate() {
            let wrong = |field: &str, why: String| Invalid::new(format!("spec.mirror[{index}].{field}"), why);
            let version = source.api_version.split_once('/').map_or(&*source.api_version, |(_, version)| version);
            let is_word = |text: &str| {
                !text.is_empty() && text.len() <= 63 && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
            };
            if !is_word(version) || (source.group().is_empty() && !source.api_version.eq_ignore_ascii_case("v1")) {
                return Err(wrong("apiVersion", format!("{} is not like v1 or apps/v1", quoted(&source.api_version))));
            }
            let name = MirroredKind::new(&source.kind, source.group()).filter(|_| !source.kind.contains('.'));
            let name = name.ok_or_else(|| {
                wrong("kind", "write it like {apiVersion: apps/v1, kind: Deployment}, in 127 bytes at most".into())
            })?;
            source
                .plural
                .as_deref()
                .map_or(Ok(()), crate::names::check_namespace)
                .map_err(|_| wrong("plural", "write it like mice".into()))?;
            if !seen.insert(name) {
                return Err(wrong("kind", format!("{} is given twice", name.as_str())));
            }
        }
        Ok(())
    }
}

/// A cluster with no operator and nothing to mirror has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Pending, Syncing, Ready, Degraded or Offline.
    pub phase: String,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// When the mirror was last known to be current, in every kind that can be read.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub last_synced_at: Option<Timestamp>,
    pub operator_version: String,
    /// The id of its operator's token. The gateway sends kubectl to no other operator.
    #[serde(skip_serializing_if = "is_default")]
    pub operator_token: String,
    /// That of the namespace kube-system. An operator that finds another is refused, until that token is revoked.
    #[serde(skip_serializing_if = "is_default")]
    pub kubernetes_uid: String,
    pub kinds: Vec<MirrorStatus>,
    /// Absent unless its operator carries kubectl.
    #[serde(skip_serializing_if = "is_default")]
    pub kubectl: Option<KubectlStatus>,
}

/// How an operator carries kubectl.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct KubectlStatus {
    /// The only Kubernetes groups that a caller can be in.
    pub groups: Vec<String>,
}

/// How one kind of the spec is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct MirrorStatus {
    pub api_version: String,
    pub kind: String,
    /// What to watch it by.
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    /// Syncing, Synced, Forbidden, NotServed or Failed.
    pub state: String,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    /// Some of the objects that are not mirrored, each with why.
    #[serde(skip_serializing_if = "is_default")]
    pub refused: Vec<String>,
    /// What the cluster last said of the kind.
    #[serde(skip_serializing_if = "is_default")]
    pub served: Option<ServedKind>,
}

impl MirrorStatus {
    /// Whether it is about this item of the spec.
    pub fn is_of(&self, source: &KubernetesKind) -> bool {
        self.api_version == source.api_version && self.kind == source.kind
    }
}

/// A kind, as Kubernetes's discovery has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ServedKind {
    /// Empty for the core group.
    pub group: String,
    pub version: String,
    pub kind: String,
    pub plural: String,
    pub namespaced: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub short_names: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub categories: Vec<String>,
    /// The `additionalPrinterColumns` of a custom kind.
    #[serde(skip_serializing_if = "is_default")]
    pub columns: Vec<PrinterColumn>,
}

impl ServedKind {
    /// What to watch it by.
    pub fn name(&self) -> Option<MirroredKind> {
        MirroredKind::new(&self.plural, &self.group)
    }

    /// As its objects have it.
    pub fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version).trim_start_matches('/').to_owned()
    }
}

/// A column of `kubectl get`, as a CustomResourceDefinition gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct PrinterColumn {
    pub name: String,
    /// integer, number, string, boolean or date.
    pub r#type: String,
    pub json_path: String,
    /// Above 0, it is shown only with `-o wide`.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
}
