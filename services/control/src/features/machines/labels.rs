//! Labels choose where work goes, and its secrets and its public go with it.

use outrigger_db::{Stored, parse_stored, resources::Filter};
use outrigger_model::{Kind, Labels, kinds::Placement};
use outrigger_proto::Reason;
use serde::Deserialize;
use tonic::Status;

use crate::{
    authz::{Target, Verb, authorise, is_built_in},
    features::{
        providers::is_open,
        resources::{Draft, Request, authorise_secrets, secrets_of},
    },
};

#[derive(Deserialize)]
struct Placed {
    #[serde(default)]
    placement: Placement,
    #[serde(default)]
    steps: Vec<Placed>,
}

/// Those of a kind that the machine's new labels fit, and its old ones did not.
async fn drawn(request: &Request<'_>, machine: &Draft, kind: Kind) -> Result<Vec<Stored>, Status> {
    let mut drawn = Vec::new();
    let Some(before) = machine.old_labels.as_ref().filter(|before| **before != machine.item.labels) else {
        return Ok(drawn);
    };
    for stored in request.context.db.list_all(&Filter::all(request.project, kind)).await? {
        let Placed { placement, steps } = parse_stored(&stored.spec, || format!("the spec of a {}", kind.singular()))?;
        let is_drawn = |placement: &Placement| {
            let fits = |labels: &Labels| placement.labels.iter().all(|(key, value)| labels.get(key) == Some(value));
            fits(&machine.item.labels) && !fits(before)
        };
        if is_drawn(&placement) || steps.iter().any(|step| is_drawn(&step.placement)) {
            drawn.push(stored);
        }
    }
    Ok(drawn)
}

/// Refuses labels that would bring a machine a secret which the subject may not use, or the public that it may not let in.
pub async fn check_drawn(request: &Request<'_>, machine: &Draft) -> Result<(), Status> {
    let (subject, name) = (request.subject, &machine.item.name);
    let refused =
        |what: String, why: Status| Reason::Forbidden.status(format!("these labels would {what}: {}", why.message()));
    if machine.is_by_rule(subject) {
        for kind in [Kind::Job, Kind::Workflow, Kind::Daemon, Kind::Provider, Kind::Architecture] {
            for stored in drawn(request, machine, kind).await? {
                authorise_secrets(subject, secrets_of(kind, &stored)?)
                    .map_err(|why| refused(format!("bring machine {name} a {} with a secret", kind.singular()), why))?;
            }
        }
    }
    if !is_built_in(subject, Verb::Expose, Target::Kind(Kind::Provider)) {
        for stored in drawn(request, machine, Kind::Provider).await? {
            if is_open(&stored.parse_spec()?) {
                authorise(
                    subject,
                    Verb::Expose,
                    Target::Kind(Kind::Provider).of("").one(&stored.name, &stored.labels.0),
                )
                .map_err(|why| refused(format!("open machine {name} to the public"), why))?;
            }
        }
    }
    Ok(())
}
