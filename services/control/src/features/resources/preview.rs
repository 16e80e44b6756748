//! What a dry run would store, for `diff`.

use outrigger_db::apply::MAX_STORED_BYTES;
use outrigger_model::Kind;
use outrigger_proto::{
    Reason,
    v1::{self, applied::Outcome},
};
use tonic::Status;

use super::{Draft, Request, resolve};
use crate::authz::{Target, Verb, authorise};

const NO_STATUS: &str = "null";

pub fn would_be(draft: &Draft) -> (Kind, v1::Resource) {
    let item = &draft.item;
    let metadata = v1::Metadata {
        name: item.name.clone(),
        project: draft.project.clone(),
        cluster: item.cluster.clone(),
        namespace: item.namespace.clone(),
        labels: item.labels.clone(),
        ..v1::Metadata::default()
    };
    let resource = v1::Resource {
        kind: item.kind.to_string(),
        metadata: Some(metadata),
        spec: item.spec.clone(),
        status: NO_STATUS.into(),
        ..v1::Resource::default()
    };
    (item.kind, resource)
}

/// What would be stored has the edits of others merged in, so it takes the right to get the resource, as the old one does.
pub async fn add(
    request: &Request<'_>,
    results: &mut [v1::Applied],
    would_be: Vec<(Kind, v1::Resource)>,
) -> Result<(), Status> {
    let mut bytes = 0;
    for (result, (kind, after)) in results.iter_mut().zip(would_be) {
        match result.outcome() {
            Outcome::Created => {
                let metadata = after.metadata.clone().unwrap_or_default();
                authorise(request.subject, Verb::Get, Target::Kind(kind).of("").one(&metadata.name, &metadata.labels))?;
            }
            Outcome::Updated => {
                let reference = result.reference.clone().unwrap_or_default();
                let (_, stored) = resolve(&request.context.db, request.subject, Verb::Get, reference).await?;
                bytes += stored.spec.len() as i64;
                result.before = Some(v1::Resource { status: NO_STATUS.into(), ..stored.into_wire(request.project) });
            }
            Outcome::Unchanged | Outcome::Unspecified => continue,
        }
        bytes += after.spec.len() as i64;
        if bytes > MAX_STORED_BYTES {
            let limit = MAX_STORED_BYTES >> 20;
            return Err(Reason::Invalid.status(format!(
                "the specs that differ are more than the limit of {limit} MiB; compare fewer at once"
            )));
        }
        result.after = Some(after);
    }
    Ok(())
}
