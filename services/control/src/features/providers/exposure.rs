//! What opens a provider to the world: `public`, its hosts and its port. Each host and port is one provider's.

use std::{collections::HashMap, time::Duration};

use outrigger_db::{apply::Seen, hooks::Hook, resources::Filter};
use outrigger_dial::explain;
use outrigger_model::{
    Invalid, Kind,
    kinds::{ProviderSpec, to_json},
};
use outrigger_proto::{
    Reason,
    internal::v1::{CheckPortRequest, replica_service_client::ReplicaServiceClient},
};
use tonic::Status;

use crate::{
    authz::{Target, Verb, authorise},
    features::{
        certificates::Hosts,
        context::Context,
        resources::{Draft, Request, invalid_at, of_kind},
    },
};

pub const HOOK: Hook = Hook::new("on_provider_changed");
const EDGE_TIMEOUT: Duration = Duration::from_secs(5);

/// Each with its field.
fn claims(spec: &ProviderSpec) -> Vec<(String, String)> {
    let hosts = spec.hosts.iter().enumerate().map(|(at, host)| (format!("host {host}"), format!("spec.hosts[{at}]")));
    let protocol = if spec.is_udp() { "UDP" } else { "TCP" };
    hosts.chain(spec.public_port.map(|port| (format!("{protocol} port {port}"), "spec.publicPort".into()))).collect()
}

pub fn is_open(spec: &ProviderSpec) -> bool {
    spec.public || spec.public_port.is_some()
}

/// Any change to one that is open could lead the public elsewhere.
fn exposes_more(old: Option<&ProviderSpec>, new: &ProviderSpec) -> bool {
    let is_new = |host| old.is_none_or(|old| !old.hosts.contains(host));
    (is_open(new) && old != Some(new)) || new.hosts.iter().any(is_new)
}

pub fn admit(spec: &ProviderSpec, context: &Context, draft: &mut Draft) -> Result<(), Invalid> {
    if spec.public && !spec.is_http() && spec.public_port.is_none() {
        return Err(Invalid::new(
            "spec.public",
            "the public has no way in to a tcp:// or udp:// provider; give it a publicPort",
        ));
    }
    for (index, host) in spec.hosts.iter().enumerate() {
        if context.config.advertise.endpoints().is_ok_and(|endpoints| Hosts::of(&endpoints).is_reserved(host)) {
            let why = format!("{host} is taken: the server's own names, and all below its domain, are its own to give");
            return Err(Invalid::new(format!("spec.hosts[{index}]"), why));
        }
    }
    let claims: Vec<_> = claims(spec).into_iter().map(|(claim, _)| claim).collect();
    draft.item.hook = Some(HOOK.with_argument(to_json(&claims)).only_for_new_spec());
    Ok(())
}

async fn port_trouble(context: &Context, spec: &ProviderSpec, port: u16) -> Result<String, Status> {
    let mut edge = ReplicaServiceClient::new(context.edge.clone());
    let asked = edge.check_port(CheckPortRequest { port: port.into(), udp: spec.is_udp() });
    let why = match tokio::time::timeout(EDGE_TIMEOUT, asked).await {
        Ok(Ok(answer)) => return Ok(answer.into_inner().trouble),
        Ok(Err(status)) => explain(&status),
        Err(_) => "it does not answer".into(),
    };
    Err(Reason::ServiceUnavailable.status(format!("cannot ask the edge whether port {port} is free: {why}")))
}

pub async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
    let Request { context, subject, project } = *request;
    let own = of_kind::<ProviderSpec>(drafts, Kind::Provider)?;
    let (mut taken, mut seen) = (HashMap::new(), Vec::new());
    for (index, Draft { item, .. }, spec) in own.iter().filter(|(.., spec)| is_open(spec) || !spec.hosts.is_empty()) {
        let stored = context.db.find(&Filter::all(project, Kind::Provider), &item.name).await?.pop();
        let old = stored.as_ref().and_then(|stored| stored.parse_spec::<ProviderSpec>().ok());
        if exposes_more(old.as_ref(), spec) {
            authorise(subject, Verb::Expose, Target::Kind(Kind::Provider).of("").one(&item.name, &item.labels))?;
        }
        seen.push((
            *index,
            stored.map(|it| Seen { generation: it.generation, labels: it.labels.0 }).unwrap_or_default(),
        ));

        let (claims, refuse) =
            (claims(spec), |field: &str, why: String| Err(invalid_at(*index, Invalid::new(field, why))));
        let holders = context.db.claimants(&claims.iter().map(|(claim, _)| claim).collect::<Vec<_>>()).await?;
        for (claim, field) in &claims {
            if let Some(other) = taken.insert(claim.clone(), &item.name) {
                return refuse(field, format!("{claim} is taken, by provider {other}"));
            }
            match (holders.get(claim), spec.public_port) {
                (Some((other, _)), _) if other != project => {
                    return refuse(field, format!("{claim} is taken, in another project"));
                }
                // One that this call applies too has its say above.
                (Some((_, other)), _) if !own.iter().any(|(_, draft, _)| draft.item.name == *other) => {
                    return refuse(field, format!("{claim} is taken, by provider {other}"));
                }
                (None, Some(port)) => match port_trouble(context, spec, port).await? {
                    none if none.is_empty() => {}
                    trouble => return refuse(field, trouble),
                },
                _ => {}
            }
        }
    }
    // The right was judged by what is stored, so that must not have changed by the commit.
    seen.into_iter().for_each(|(index, seen)| _ = drafts[index].item.seen.get_or_insert(seen));
    Ok(())
}
