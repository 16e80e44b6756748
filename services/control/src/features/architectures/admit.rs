//! What `apply` can know of architectures and their parts only by looking at other resources, or by reading HCL.

use std::collections::{BTreeMap, HashMap};

use outrigger_db::{Db, writes::Item};
use outrigger_model::{
    Invalid, Kind,
    kinds::{ArchitecturePhase, ArchitectureRef, ArchitectureSpec, ArchitectureStatus, DependencySpec, ModuleSpec},
    parse_spec,
};
use outrigger_proto::Reason;
use petgraph::{
    algo::{astar, kosaraju_scc},
    graphmap::DiGraphMap,
};
use tonic::Status;

use super::{
    gate::validator,
    hosts::Hosts,
    surroundings::{Key, Surroundings},
};
use crate::resources::admit::Admitted;

pub(super) fn key(item: &Item) -> Key {
    (item.kind, item.cluster.clone(), item.namespace.clone(), item.name.clone())
}

/// Many architectures may name one large Module. What one call has beyond this is left to the machines.
const HCL_BYTES_A_CALL: usize = 4 * 1024 * 1024;

async fn hcl(text: Option<&str>, spec: Option<ArchitectureSpec>, checked: &mut usize) -> Result<(), Invalid> {
    let Some(text) = text.filter(|_| *checked < HCL_BYTES_A_CALL).map(str::to_owned) else { return Ok(()) };
    *checked += text.len();
    let checked = tokio::task::spawn_blocking(move || outrigger_engine::check(&text, spec.as_ref())).await;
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
    let status: ArchitectureStatus =
        stored.and_then(|stored| serde_json::from_str(&stored.status).ok()).unwrap_or_default();
    Ok((!names.contains(&status.machine) && status.phase != ArchitecturePhase::Finalizing).then_some(why))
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

/// What is applied in the same call counts as there.
pub async fn check(db: &Db, project: &str, confined_to: &str, admitted: &[Admitted]) -> Result<(), Status> {
    let items = |kinds: &'static [Kind]| admitted.iter().map(|one| &one.item).filter(|item| kinds.contains(&item.kind));
    let (mut around, mut dependencies) = (Surroundings::new(db, project), BTreeMap::new());
    around.specs.extend(
        items(&[Kind::Module, Kind::Gate, Kind::RemediationPolicy]).map(|item| (key(item), Some(item.spec.clone()))),
    );
    if items(&[Kind::Dependency]).next().is_some() {
        dependencies.extend(around.dependencies().await?.into_iter().map(|(key, spec, _)| (key, spec)));
        let read = |item: &Item| {
            Some((key(item), parse_spec::<DependencySpec>(&item.spec).ok()?.completed(&item.cluster, &item.namespace)))
        };
        dependencies.extend(items(&[Kind::Dependency]).filter_map(read));
    }
    let graph: Graph<'_> = dependencies.values().map(|one| (&one.from, &one.to)).collect();
    let (components, mut hcl_bytes) = (components(&graph), 0);
    for (index, Admitted { item, .. }) in admitted.iter().enumerate() {
        let checked = match item.kind {
            Kind::Architecture => {
                architecture(&mut around, item, serde_json::from_str(&item.spec).unwrap_or_default(), &mut hcl_bytes)
                    .await?
            }
            Kind::Module => {
                hcl(
                    serde_json::from_str::<ModuleSpec>(&item.spec).unwrap_or_default().source.text(),
                    None,
                    &mut hcl_bytes,
                )
                .await
            }
            Kind::Gate => {
                parse_spec(&item.spec).and_then(|gate| validator(&gate).map(drop).map_err(Invalid::at("spec.schema")))
            }
            Kind::Dependency => dependencies.get(&key(item)).map_or(Ok(()), |own| {
                match ["", &own.from.cluster].contains(&confined_to) {
                    true if components[&own.from] != components[&own.to] => Ok(()),
                    true => cycle(&graph, own),
                    false => Err(Invalid::new(
                        "spec.from.cluster",
                        format!("this token may hold up only what is in cluster {confined_to}"),
                    )),
                }
            }),
            _ => Ok(()),
        };
        if let Err(Invalid { field, message, .. }) = checked {
            let (field, message) =
                (format!("resources[{index}].{field}"), message.chars().take(1200).collect::<String>());
            return Err(Reason::Invalid.with_fields(format!("{field}: {message}"), [(field, message)]));
        }
    }
    Ok(())
}
