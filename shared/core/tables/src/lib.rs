//! The columns that kubectl shows for each Kubernetes kind. This crate is not public.

mod cells;
mod cluster;
mod custom;
mod network;
mod path;
mod pods;
mod storage;
#[cfg(test)]
mod tests;
mod time;
mod workloads;

use jiff::Timestamp;
use outrigger_model::{MirroredKind, kinds::PrinterColumn};
use serde_json::Value;

use crate::{
    cells::{AGE, BuiltIn, Row, UNKNOWN},
    custom::Custom,
};

/// Each custom column may walk the whole object.
const MAX_CUSTOM_COLUMNS: usize = 64;

const BUILT_IN: &[(&str, &[BuiltIn])] = &[
    ("clusterrolebindings.rbac.authorization.k8s.io", cluster::BINDINGS),
    ("configmaps.core", storage::CONFIG_MAPS),
    ("cronjobs.batch", workloads::CRON_JOBS),
    ("customresourcedefinitions.apiextensions.k8s.io", cluster::DEFINITIONS),
    ("daemonsets.apps", workloads::DAEMON_SETS),
    ("deployments.apps", workloads::DEPLOYMENTS),
    ("endpoints.core", network::ENDPOINTS),
    ("endpointslices.discovery.k8s.io", network::ENDPOINT_SLICES),
    ("events.core", cluster::EVENTS),
    ("horizontalpodautoscalers.autoscaling", workloads::AUTOSCALERS),
    ("ingresses.networking.k8s.io", network::INGRESSES),
    ("jobs.batch", workloads::JOBS),
    ("leases.coordination.k8s.io", cluster::LEASES),
    ("namespaces.core", cluster::NAMESPACES),
    ("networkpolicies.networking.k8s.io", network::POLICIES),
    ("nodes.core", cluster::NODES),
    ("persistentvolumeclaims.core", storage::CLAIMS),
    ("persistentvolumes.core", storage::VOLUMES),
    ("poddisruptionbudgets.policy", workloads::DISRUPTION_BUDGETS),
    ("pods.core", pods::PODS),
    ("replicasets.apps", workloads::REPLICA_SETS),
    ("rolebindings.rbac.authorization.k8s.io", cluster::BINDINGS),
    ("secrets.core", storage::SECRETS),
    ("serviceaccounts.core", cluster::SERVICE_ACCOUNTS),
    ("services.core", network::SERVICES),
    ("statefulsets.apps", workloads::STATEFUL_SETS),
    ("storageclasses.storage.k8s.io", storage::CLASSES),
];
const ONLY_AGE: &[BuiltIn] = &[AGE.typed("date")];

pub struct Column {
    /// As Kubernetes spells it, such as `Up-to-date`.
    pub name: String,
    /// integer, number, string, boolean or date.
    pub r#type: String,
    /// Above 0, it is shown only with `-o wide`.
    pub priority: i32,
}

/// The columns of one kind, less its name.
pub struct Table {
    columns: Vec<Column>,
    sources: Vec<Source>,
}

enum Source {
    BuiltIn(&'static BuiltIn),
    Custom(Custom),
}

impl Table {
    /// `custom` are those of its CustomResourceDefinition, if it has one.
    pub fn of(kind: MirroredKind, custom: &[PrinterColumn]) -> Self {
        let built_in = BUILT_IN.iter().find(|(name, _)| *name == kind.as_str()).map(|(_, columns)| *columns);
        let column = |name: &str, r#type: &str, priority| Column { name: name.into(), r#type: r#type.into(), priority };
        let (columns, sources) = if built_in.is_none() && !custom.is_empty() {
            let custom = custom.iter().take(MAX_CUSTOM_COLUMNS);
            custom.map(|it| (column(&it.name, &it.r#type, it.priority), Source::Custom(Custom::new(it)))).unzip()
        } else {
            let built_in = built_in.unwrap_or(ONLY_AGE).iter();
            built_in.map(|it| (column(it.name, it.r#type, it.priority), Source::BuiltIn(it))).unzip()
        };
        Self { columns, sources }
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// One for each column, from a whole object.
    pub fn cells(&self, object: &Value, now: Timestamp) -> Vec<Value> {
        let row = Row { object, metadata: &object["metadata"], spec: &object["spec"], status: &object["status"], now };
        let is_stub = row.status["stub"] == true;
        let cell = |source: &Source| match source {
            Source::BuiltIn(column) if !is_stub || column.is_age() => column.cell(&row),
            Source::Custom(column) if !is_stub || column.is_age => column.cell(object, now),
            _ => Value::from(UNKNOWN),
        };
        self.sources.iter().map(cell).collect()
    }
}
