//! Why a queued run waits, and how many runs a machine holds. These change too often for the feed, so they are worked out
//! when they are read.

use outrigger_db::{
    Db,
    resources::{Filter, Stored},
};
use outrigger_model::{
    Kind,
    kinds::{MachineStatus, Phase, RunSpec, RunStatus, SideState, Site, Work, to_json},
    names::PARENT_LABEL,
};
use outrigger_proto::v1;

/// Resources as the API gives them: as they are stored, but with those two.
pub async fn present(db: &Db, filter: &Filter, mut found: Vec<Stored>) -> outrigger_db::Result<Vec<v1::Resource>> {
    if filter.kind == Kind::Machine {
        let counts = db.runs_on(&found.iter().map(|machine| machine.uid).collect::<Vec<_>>()).await?;
        for machine in &mut found {
            if let Some(count) = counts.get(&machine.uid)
                && let Ok(mut status) = serde_json::from_str::<serde_json::Value>(&machine.status)
            {
                status["worker"]["runs"] = (*count).into();
                machine.status = status.to_string();
            }
        }
    }
    if filter.kind == Kind::Run {
        explain(db, filter, &mut found).await?;
    }
    Ok(found.into_iter().map(|stored| stored.into_wire(&filter.project)).collect())
}

async fn explain(db: &Db, filter: &Filter, runs: &mut [Stored]) -> outrigger_db::Result<()> {
    let queued = runs.iter_mut().filter_map(|run| {
        let status = serde_json::from_str::<RunStatus>(&run.status).ok().filter(|it| it.phase == Phase::Queued)?;
        Some((serde_json::from_str::<RunSpec>(&run.spec).ok()?, status, run))
    });
    let queued: Vec<_> = queued.collect();
    // A rollout's children each name their machine, and need no look at the rest of a large fleet.
    let placed = queued.iter().filter(|(spec, ..)| spec.rollout.is_none());
    let names: Option<Vec<_>> = placed.map(|(spec, ..)| spec.placement.machine.clone()).collect();
    let machines = match names {
        Some(names) if names.is_empty() => Vec::new(),
        names => {
            let confined_to = filter.confined_to.clone();
            db.list_all(&Filter { confined_to, names, ..Filter::all(&filter.project, Kind::Machine) }).await?
        }
    };
    let fleet: Vec<_> = machines.into_iter().map(Stored::into_machine).collect();
    for (spec, mut status, run) in queued {
        status.reason = match (obstacle(&spec, &fleet), status.reason) {
            (Some(obstacle), _) => obstacle,
            (None, reason) if reason.is_empty() => awaited(&spec, run.labels.0.contains_key(PARENT_LABEL)),
            (None, stored) => stored,
        };
        run.status = to_json(&status);
    }
    Ok(())
}

fn awaited(spec: &RunSpec, is_child: bool) -> String {
    let turn = is_child.then(|| "its turn in the rollout".to_owned());
    let key = spec.concurrency.as_ref().map(|concurrency| format!("the concurrency key {}", concurrency.key));
    let last = if spec.rollout.is_some() { "its rollout to begin" } else { "a free slot" };
    format!("it waits for {}", turn.into_iter().chain(key).chain([last.into()]).collect::<Vec<_>>().join(", or "))
}

/// Why no worker could take a run, even if all were idle.
fn obstacle(spec: &RunSpec, fleet: &[(Site, MachineStatus)]) -> Option<String> {
    if spec.rollout.is_some() {
        return None;
    }
    let is_online = |status: &MachineStatus| status.worker.state == SideState::Online;
    if let Some(name) = &spec.placement.machine {
        match fleet.iter().find(|(site, _)| site.name == *name) {
            None => return Some(format!("no machine is named {name}")),
            Some((_, status)) if !is_online(status) => return Some(format!("the worker of machine {name} is offline")),
            Some((site, _)) if site.drained => return Some(format!("machine {name} is drained")),
            Some(_) => {}
        }
    }
    let online = fleet.iter().filter(|(_, status)| is_online(status));
    let matching = online.clone().filter(|(site, _)| spec.placement.matches(site));
    let work = spec.work();
    let mut able = matching.clone().filter(|(_, status)| status.worker.can(&work));
    if able.clone().any(|(site, _)| !site.drained) {
        return None;
    }
    let obstacle = match work {
        _ if matching.clone().next().is_none() => spec.placement.unmatched("worker"),
        _ if able.next().is_some() => "every matching machine is drained".into(),
        Work::Handler(name) => format!("no matching worker has the handler {name}"),
        _ => "no matching worker runs commands".into(),
    };
    Some(match online.count() {
        count if count == 0 || spec.placement.machine.is_some() => obstacle,
        1 => format!("{obstacle} (1 is online)"),
        count => format!("{obstacle} ({count} are online)"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_run_that_waits_says_why() {
        let machine = |name: &str, state: &str| {
            let site = Site { name: name.into(), cluster: "berlin".into(), ..Site::default() };
            (site, from_value(json!({"worker": {"state": state, "commands": true}})).unwrap())
        };
        let fleet = [machine("a", "Online"), machine("b", "Online"), machine("c", "Offline")];
        for (spec, expected) in [
            (json!({"placement": {"machine": "a"}}), None),
            (json!({"placement": {"machine": "c"}}), Some("the worker of machine c is offline")),
            (json!({"placement": {"machine": "d"}}), Some("no machine is named d")),
            (json!({"placement": {"cluster": "paris"}}), Some("no worker in cluster paris is online (2 are online)")),
            (
                json!({"placement": {"cluster": "berlin", "labels": {"gpu": "true"}}}),
                Some("no worker in cluster berlin has gpu=true (2 are online)"),
            ),
            (json!({"handler": "resize"}), Some("no matching worker has the handler resize (2 are online)")),
        ] {
            assert_eq!(obstacle(&from_value(spec).unwrap(), &fleet).as_deref(), expected);
        }
    }
}
