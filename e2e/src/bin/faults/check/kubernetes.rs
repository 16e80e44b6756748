//! kubectl, and the fleet's view of a cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Context, ensure};
use outrigger_model::kubernetes::EVERYONE;

use crate::{
    history::{FleetEvent, History, Stage},
    world::cluster::GROUP,
};

/// At the end, whoever followed the fleet has what the cluster has.
pub fn state(history: &History) -> anyhow::Result<()> {
    let (shown, held) = (history.kubernetes.fleet_state(), &history.kubernetes.held);
    for name in shown.keys().chain(held.keys()) {
        let (shown, held) = (shown.get(name), held.get(name));
        ensure!(shown == held, "the fleet shows {name} as {shown:?}, and the cluster has {held:?}");
    }
    Ok(())
}

/// Each ConfigMap only moves forward through its stages. It may skip some, since an operator that was away lists.
pub fn order(history: &History) -> anyhow::Result<()> {
    let mut latest = BTreeMap::<&str, Stage>::new();
    for event in &history.kubernetes.fleet {
        let (name, stage) = match event {
            FleetEvent::Added(name, map) | FleetEvent::Modified(name, map) => (name, map.stage),
            FleetEvent::Deleted(name) => (name, Stage::Deleted),
            FleetEvent::Listed(listed) => {
                for (name, stage) in &mut latest {
                    if !listed.contains_key(*name) {
                        *stage = Stage::Deleted;
                    }
                }
                for (name, map) in listed {
                    let before = latest.insert(name, map.stage);
                    ensure!(before <= Some(map.stage), "a list is out of order: {name} is {map:?} after {before:?}");
                }
                continue;
            }
        };
        let before = latest.insert(name, stage);
        ensure!(before != Some(stage), "{event:?} came twice");
        ensure!(before < Some(stage), "{event:?} is out of order, after {before:?}");
        ensure!(before.is_none() == matches!(event, FleetEvent::Added(..)), "{name} was not added once, and first");
    }
    Ok(())
}

/// Each write that was acknowledged, or that left a trace, is in the audit log under its caller. One that failed may be too.
pub fn audit(history: &History) -> anyhow::Result<()> {
    let seen = &history.kubernetes;
    let mut traces: HashSet<_> = seen.held.iter().map(|(name, map)| (name, map.stage)).collect();
    for event in &seen.fleet {
        match event {
            FleetEvent::Added(name, map) | FleetEvent::Modified(name, map) => traces.extend([(name, map.stage)]),
            FleetEvent::Deleted(name) => traces.extend([(name, Stage::Deleted)]),
            FleetEvent::Listed(listed) => traces.extend(listed.iter().map(|(name, map)| (name, map.stage))),
        }
    }
    let acknowledged = seen.writes.iter().filter(|(_, is_acknowledged)| *is_acknowledged);
    traces.extend(acknowledged.map(|(write, _)| (&write.name, write.stage)));
    // Whatever existed was created, and was deleted if it is gone.
    for name in traces.iter().map(|(name, _)| *name).collect::<Vec<_>>() {
        traces.insert((name, Stage::Created));
        traces.extend((!seen.held.contains_key(name)).then_some((name, Stage::Deleted)));
    }

    let sent: HashMap<_, _> = seen.writes.iter().map(|(write, _)| ((&write.name, write.stage), write)).collect();
    let actors: HashMap<_, _> = seen.audit.iter().map(|entry| (&entry.detail, &entry.actor)).collect();
    for trace in traces {
        let write = sent.get(&trace).with_context(|| format!("nobody asked for {trace:?}"))?;
        let actor = actors.get(&write.detail()).with_context(|| format!("{write:?} is not in the audit log"))?;
        ensure!(actor.contains(&write.token_id), "the audit log has {write:?} under another actor, {actor}");
    }
    Ok(())
}

/// The cluster takes each caller for that caller, and never for the operator or another.
pub fn identity(history: &History) -> anyhow::Result<()> {
    let groups = BTreeSet::from([GROUP, EVERYONE].map(String::from));
    for review in &history.kubernetes.reviews {
        ensure!(review.user == review.caller, "the cluster saw another user: {review:?}");
        ensure!(review.groups == groups, "the cluster saw other groups: {review:?}");
    }
    Ok(())
}
