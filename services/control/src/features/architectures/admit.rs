//! What `apply` can know of architectures and their parts only by looking at other resources, or by reading HCL.

use std::collections::{BTreeMap, HashMap};

use outrigger_db::apply::Item;
use outrigger_model::{
    Invalid, Kind,
    kinds::{ArchitecturePhase, ArchitectureRef, ArchitectureSpec, ArchitectureStatus, DependencySpec, ModuleSpec},
    parse_spec,
};
use petgraph::{
    algo::{astar, kosaraju_scc},
    graphmap::DiGraphMap,
};
use tonic::Status;

use super::{
    hosts::Hosts,
    surroundings::{Key, Surroundings},
};
use crate::{
    authz::{Target, Verb, allows},
    features::resources::{Draft, Request, invalid_at},
};

pub(super) fn key(item: &Item) -> Key {
    (item.kind, item.cluster.clone(), item.namespace.clone(), item.name.clone())
}

/// Many architectures may name one large Module. What one call has beyond this is left to the machines.
const HCL_BYTES_A_CALL: usize = 4 * 1024 * 1024;

async fn hcl(text: Option<&str>, spec: Option<ArchitectureSpec>, checked: &mut usize) -> Result<(), Invalid> {
    let Some(text) = text.filter(|_| *checked < HCL_BYTES_A_CALL).map(str::to_owned) else { return Ok(()) };
    *checked += text.len();
    let checked = tokio::task::spawn_blocking(move || outrigger_orders::check(&text, spec.as_ref())).await;
    checked.map_err(anyhow::Error::from).flatten().map_err(|error| Invalid::new("spec.source", format!("{error:#}")))
}

/// Why it must say where it goes. One that has a machine stays there, and one that is being deleted goes nowhere.
async fn ambiguity(
    around: &mut Surroundings<'_>,
    item: &Item,
    spec: &ArchitectureSpec,
) -> outrigger_db::Result<Option<String>> {
    let hosts = Hosts::new(around.machines().await?, spec, &item.cluster);
    let Err((_, why)) = hosts.check_clear() else { return Ok(None) };
    let names: Vec<_> = hosts.matching().iter().map(|machine| machine.site.name.clone()).collect();
    let stored = around.find(Kind::Architecture, &item.cluster, &item.namespace, &item.name).await?;
    let status = stored.map(|stored| stored.parse_status::<ArchitectureStatus>()).transpose()?;
    let is_settled =
        status.is_some_and(|status| names.contains(&status.machine) || status.phase == ArchitecturePhase::Finalizing);
    Ok((!is_settled).then_some(why))
}

async fn architecture(
    around: &mut Surroundings<'_>,
    item: &Item,
    spec: ArchitectureSpec,
    hcl_bytes: &mut usize,
) -> outrigger_db::Result<Result<(), Invalid>> {
    let own = ArchitectureRef::new(&item.cluster, &item.namespace, &item.name);
    let (source, gate, policy) =
        (around.source(&spec).await?, around.pass_gate(&spec).await?, around.policy(&spec, &own).await?);
    let faults = [
        (
            "spec.placement.cluster",
            spec.placement
                .cluster
                .clone()
                .filter(|other| *other != own.cluster)
                .map(|_| format!("it cannot leave its own cluster, {}", own.cluster)),
        ),
        ("spec.placement", ambiguity(around, item, &spec).await?),
        ("spec.source.name", source.clone().err().map(|fault| fault.1)),
        ("spec.gate", gate.err().map(|fault| fault.1)),
        ("spec.remediationPolicyRef", policy.err().map(|fault| fault.1)),
    ];
    Ok(match faults.into_iter().find_map(|(field, why)| Some(Invalid::new(field, why?))) {
        Some(invalid) => Err(invalid),
        None => hcl(source.unwrap_or_default().text(), Some(spec), hcl_bytes).await,
    })
}

type Graph<'a> = DiGraphMap<&'a ArchitectureRef, (), std::hash::RandomState>;

/// Numbers the architectures, so that those on one cycle have the same number.
fn components<'a>(graph: &Graph<'a>) -> HashMap<&'a ArchitectureRef, usize> {
    kosaraju_scc(graph)
        .into_iter()
        .zip(0..)
        .flat_map(|(all, number)| all.into_iter().zip(std::iter::repeat(number)))
        .collect()
}

/// The way from what a dependency names back to what depends, if there is one.
fn cycle<'a>(graph: &Graph<'a>, own: &'a DependencySpec) -> Result<(), Invalid> {
    let Some((_, path)) = astar(graph, &own.to, |end| *end == own.from, |_| 1, |_| 0) else { return Ok(()) };
    let path: Vec<_> = [&own.from].into_iter().chain(path).map(ToString::to_string).collect();
    Err(Invalid::new(
        "spec.to",
        format!("it makes a cycle: {}", path.join(" -> ").chars().take(1000).collect::<String>()),
    ))
}

/// The items of one kind, each with its place in the call.
fn items(drafts: &[Draft], kind: Kind) -> impl Iterator<Item = (usize, &Item)> {
    drafts.iter().map(|draft| &draft.item).enumerate().filter(move |(_, item)| item.kind == kind)
}

pub async fn modules(drafts: &[Draft]) -> Result<(), Status> {
    let mut hcl_bytes = 0;
    for (index, item) in items(drafts, Kind::Module) {
        let module: ModuleSpec = parse_spec(&item.spec)?;
        hcl(module.source.text(), None, &mut hcl_bytes).await.map_err(|invalid| invalid_at(index, invalid))?;
    }
    Ok(())
}

/// A Module, a Gate or a policy that is applied in the same call counts as there.
pub async fn architectures(request: &Request<'_>, drafts: &[Draft]) -> Result<(), Status> {
    let mut around = Surroundings::new(&request.context.db, request.project);
    let named = [Kind::Module, Kind::Gate, Kind::RemediationPolicy].into_iter().flat_map(|kind| items(drafts, kind));
    around.specs.extend(named.map(|(_, item)| (key(item), Some(item.spec.clone()))));
    let mut hcl_bytes = 0;
    for (index, item) in items(drafts, Kind::Architecture) {
        let checked = architecture(&mut around, item, parse_spec(&item.spec)?, &mut hcl_bytes).await?;
        checked.map_err(|invalid| invalid_at(index, invalid))?;
    }
    Ok(())
}

pub async fn dependencies(request: &Request<'_>, drafts: &[Draft]) -> Result<(), Status> {
    let mut around = Surroundings::new(&request.context.db, request.project);
    // Those that this call replaces are not read, so that an apply can mend one that cannot be.
    around.specs.extend(items(drafts, Kind::Dependency).map(|(_, item)| (key(item), None)));
    let mut all: BTreeMap<_, _> = around.dependencies().await?.into_iter().map(|(key, spec, _)| (key, spec)).collect();
    for (_, item) in items(drafts, Kind::Dependency) {
        all.insert(key(item), parse_spec::<DependencySpec>(&item.spec)?.completed(&item.cluster, &item.namespace));
    }
    let graph: Graph<'_> = all.values().map(|one| (&one.from, &one.to)).collect();
    let components = components(&graph);
    for (index, item) in items(drafts, Kind::Dependency) {
        let own = &all[&key(item)];
        if !allows(request.subject, Verb::Apply, Target::Kind(Kind::Dependency).within(&own.from.cluster).some()) {
            let why = format!("this token may hold up only what is in cluster {}", request.subject.cluster());
            return Err(invalid_at(index, Invalid::new("spec.from.cluster", why)));
        }
        if components[&own.from] == components[&own.to] {
            cycle(&graph, own).map_err(|invalid| invalid_at(index, invalid))?;
        }
    }
    Ok(())
}
