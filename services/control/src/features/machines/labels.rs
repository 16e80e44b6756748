//! Labels choose where work goes, and its secrets go with it.

use outrigger_db::{parse_stored, resources::Filter};
use outrigger_model::{Kind, Labels, kinds::Placement};
use outrigger_proto::Reason;
use serde::Deserialize;
use tonic::Status;

use crate::features::resources::{Draft, Request, authorise_secrets, secrets_of};

#[derive(Deserialize)]
struct Placed {
    #[serde(default)]
    placement: Placement,
}

/// Refuses labels that would bring a machine a secret which the subject may not use.
pub async fn check_secrets_drawn(request: &Request<'_>, machine: &Draft) -> Result<(), Status> {
    let Some(before) = machine.old_labels.as_ref().filter(|before| **before != machine.item.labels) else {
        return Ok(());
    };
    for kind in [Kind::Job, Kind::Daemon, Kind::Provider, Kind::Architecture] {
        for stored in request.context.db.list_all(&Filter::all(request.project, kind)).await? {
            let Placed { placement } = parse_stored(&stored.spec, || format!("the spec of a {}", kind.singular()))?;
            let fits = |labels: &Labels| placement.labels.iter().all(|(key, value)| labels.get(key) == Some(value));
            if fits(&machine.item.labels) && !fits(before) {
                authorise_secrets(request.subject, secrets_of(kind, &stored)?).map_err(|status| {
                    let (name, what) = (&machine.item.name, kind.singular());
                    Reason::Forbidden.status(format!(
                        "these labels would bring machine {name} a {what} with a secret: {}",
                        status.message()
                    ))
                })?;
            }
        }
    }
    Ok(())
}
