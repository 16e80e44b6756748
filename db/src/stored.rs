//! Stored values, and their types. One that does not parse is an error, and never a default.

use std::{borrow::Cow, time::SystemTime};

use outrigger_model::{
    Labels, Spec,
    kinds::{MachineSpec, MachineStatus, Phase, Site},
    kubernetes::CLUSTER_LABEL,
};
use outrigger_proto::v1;
use postgres_types::{FromSql, Json};
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::{Error, Result};

/// Reads stored JSON. `what` names it in the error, which leaves out serde's message because that may quote a secret.
pub fn parse_stored<T: DeserializeOwned>(json: &str, what: impl FnOnce() -> String) -> Result<T> {
    serde_json::from_str(json).map_err(|_| Error::Unreadable(what()))
}

pub(crate) fn parse_phase(text: &str) -> Result<Phase> {
    text.parse().map_err(|_| Error::Unreadable("the phase of a run".into()))
}

pub(crate) fn is_drained(machine: &str, spec: &str) -> Result<bool> {
    Ok(parse_stored::<MachineSpec>(spec, || format!("the spec of machine {machine}"))?.drained)
}

/// A resource as it is stored.
#[derive(Clone, Debug, FromSql, serde::Serialize, serde::Deserialize)]
#[postgres(name = "resource")]
pub struct Stored {
    pub kind: String,
    pub cluster: String,
    pub namespace: String,
    pub name: String,
    pub uid: Uuid,
    pub labels: Json<Labels>,
    pub generation: i64,
    pub revision: i64,
    pub created_at: SystemTime,
    pub spec: String,
    pub status: String,
    /// The cluster that its events carry.
    pub location: String,
    /// The cluster that it is confined to.
    pub scope: String,
}

impl Stored {
    /// Its spec, as the type of its kind.
    pub fn parse_spec<S: Spec>(&self) -> Result<S> {
        parse_stored(&self.spec, || format!("the spec of {} {}", self.kind.to_lowercase(), self.name))
    }

    pub fn parse_status<S: DeserializeOwned>(&self) -> Result<S> {
        parse_stored(&self.status, || format!("the status of {} {}", self.kind.to_lowercase(), self.name))
    }

    /// Its labels, of now or of before, as selectors and rules take them. A mirrored object cannot claim another cluster.
    pub fn judged_labels<'a>(&self, labels: &'a Labels) -> Cow<'a, Labels> {
        let mut labels = Cow::Borrowed(labels);
        if self.kind.contains('.') {
            labels.to_mut().insert(CLUSTER_LABEL.into(), self.cluster.clone());
        }
        labels
    }

    /// What placement asks about a Machine, and its status.
    pub fn into_machine(self) -> Result<(Site, MachineStatus)> {
        let drained = self.parse_spec::<MachineSpec>()?.drained;
        let status = self.parse_status()?;
        Ok((Site { name: self.name, cluster: self.location, labels: self.labels.0, drained }, status))
    }

    pub fn into_wire(self, project: &str) -> v1::Resource {
        let Self {
            kind,
            cluster,
            namespace,
            name,
            uid,
            labels: Json(labels),
            generation,
            revision,
            created_at,
            mut spec,
            status,
            ..
        } = self;
        let (project, uid, created_at) = (project.to_owned(), uid.to_string(), Some(created_at.into()));
        let metadata =
            v1::Metadata { name, project, cluster, namespace, uid, labels, generation, revision, created_at };
        // A mirrored object has the rest of itself after its spec.
        let kubernetes =
            kind.contains('.').then(|| spec.find('\n')).flatten().map(|end| spec.split_off(end)[1..].to_owned());
        v1::Resource { kind, metadata: Some(metadata), spec, status, kubernetes: kubernetes.unwrap_or_default() }
    }
}
