//! Why a queued run waits. That changes too often for the feed, so it is worked out when the run is read.

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{MachineStatus, Phase, RunSpec, RunStatus, SideState, Site, Work, to_json},
    names::PARENT_LABEL,
};

pub async fn explain(db: &Db, filter: &Filter, runs: &mut [Stored]) -> outrigger_db::Result<()> {
    let mut queued = Vec::new();
    for run in runs {
        let mut status: RunStatus = run.parse_status()?;
        if status.phase != Phase::Queued {
            continue;
        }
        match run.parse_spec::<RunSpec>() {
            Ok(spec) => queued.push((spec, status, run)),
            Err(error) => {
                status.reason = error.to_string();
                run.status = to_json(&status);
            }
        }
    }
    // A rollout's children each name their machine, and need no look at the rest of a large fleet.
    let placed = queued.iter().filter(|(spec, ..)| !spec.is_machineless());
    let names: Option<Vec<_>> = placed.map(|(spec, ..)| spec.placement.machine.clone()).collect();
    let machines = match names {
        Some(names) if names.is_empty() => Vec::new(),
        names => {
            let confined_to = filter.confined_to.clone();
            db.list_all(&Filter { confined_to, names, ..Filter::all(&filter.project, Kind::Machine) }).await?
        }
    };
    let fleet: outrigger_db::Result<Vec<_>> = machines.into_iter().map(Stored::into_machine).collect();
    for (spec, mut status, run) in queued {
        let obstacle = fleet.as_ref().map_or_else(|error| Some(error.to_string()), |fleet| obstacle(&spec, fleet));
        status.reason = match (obstacle, status.reason) {
            (Some(obstacle), _) => obstacle,
            (None, reason) if reason.is_empty() => awaited(&spec, run.labels.0.contains_key(PARENT_LABEL)),
            (None, stored) => stored,
        };
        run.status = to_json(&status);
    }
    Ok(())
}

fn awaited(spec: &RunSpec, is_child: bool) -> String {
    if let Some(approval) = spec.approval() {
        return format!("it waits for approval: {}", approval.message).trim_end_matches([' ', ':']).into();
    }
    let is_child =
        is_child && spec.step.as_ref().is_none_or(|step| spec.placement.machine.as_ref() == Some(&step.part));
    let turn = is_child.then(|| "its turn in the rollout".to_owned());
    let key = spec.concurrency.as_ref().map(|concurrency| format!("the concurrency key {}", concurrency.key));
    let last = match (&spec.rollout, &spec.workflow) {
        (Some(_), _) => "its rollout to begin",
        (_, Some(_)) => "its workflow to begin",
        _ => "a free slot",
    };
    format!("it waits for {}", turn.into_iter().chain(key).chain([last.into()]).collect::<Vec<_>>().join(", or "))
}

/// Why no worker could take a run, even if all were idle.
fn obstacle(spec: &RunSpec, fleet: &[(Site, MachineStatus)]) -> Option<String> {
    if spec.is_machineless() {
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
    let needed = spec.capabilities();
    let undrained = able.clone().filter(|(site, _)| !site.drained);
    if undrained.clone().any(|(_, status)| status.worker.lacks(&needed).is_none()) {
        return None;
    }
    if let Some(too_old) =
        { undrained }.find_map(|(site, status)| Some(status.worker.lacks(&needed)?.missing_on(&site.name)))
    {
        return Some(too_old);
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
            (
                site,
                from_value(
                    json!({"worker": {"state": state, "commands": true, "handlers": ["outrigger.dev/tofu.v2"]}}),
                )
                .unwrap(),
            )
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
            (
                json!({"handler": "outrigger.dev/tofu.v2"}),
                Some("the agent of machine a is too old to keep a state safe; upgrade it"),
            ),
            (json!({"handler": "resize"}), Some("no matching worker has the handler resize (2 are online)")),
        ] {
            assert_eq!(obstacle(&from_value(spec).unwrap(), &fleet).as_deref(), expected);
        }
    }
}
