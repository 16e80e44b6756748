//! Why a queued run waits. That changes with every machine that comes or goes, so it is worked out when it is read.

use outrigger_db::{
    Db,
    resources::{Filter, Stored},
};
use outrigger_model::{
    Kind,
    kinds::{MachineStatus, Phase, RunSpec, RunStatus, SideState, Site, Work, to_json},
};
use outrigger_proto::v1;

/// Resources as the API gives them: as they are stored, but each queued run with its reason.
pub async fn present(db: &Db, filter: &Filter, mut found: Vec<Stored>) -> outrigger_db::Result<Vec<v1::Resource>> {
    let mut fleet = None;
    for run in found.iter_mut().filter(|_| filter.kind == Kind::Run) {
        let Ok(mut status) = serde_json::from_str::<RunStatus>(&run.status) else { continue };
        if status.phase != Phase::Queued {
            continue;
        }
        let Ok(spec) = serde_json::from_str(&run.spec) else { continue };
        if fleet.is_none() {
            let machines = db
                .list_all(&Filter {
                    confined_to: filter.confined_to.clone(),
                    ..Filter::all(&filter.project, Kind::Machine)
                })
                .await?;
            fleet = Some(machines.into_iter().map(Stored::into_machine).collect::<Vec<_>>());
        }
        status.reason = match (obstacle(&spec, fleet.as_deref().unwrap_or_default()), status.reason) {
            (Some(obstacle), _) => obstacle,
            (None, reason) if reason.is_empty() => "it waits for a free slot".into(),
            (None, retrying) => retrying,
        };
        run.status = to_json(&status);
    }
    Ok(found.into_iter().map(|stored| stored.into_wire(&filter.project)).collect())
}

/// Why no worker could take a run, even if all were idle.
fn obstacle(spec: &RunSpec, fleet: &[(Site, MachineStatus)]) -> Option<String> {
    let is_online = |status: &MachineStatus| status.worker.state == SideState::Online;
    if let Some(name) = &spec.placement.machine {
        match fleet.iter().find(|(site, _)| site.name == *name) {
            None => return Some(format!("no machine is named {name}")),
            Some((_, status)) if !is_online(status) => return Some(format!("the worker of machine {name} is offline")),
            Some(_) => {}
        }
    }
    let online = fleet.iter().filter(|(_, status)| is_online(status));
    let matching: Vec<_> = online.clone().filter(|(site, _)| spec.placement.matches(site)).collect();
    let work = spec.work();
    if matching.iter().any(|(_, status)| status.worker.can(&work)) {
        return None;
    }
    let obstacle = match work {
        _ if matching.is_empty() => spec.placement.unmatched("worker"),
        Work::Commands => "no matching worker runs commands".into(),
        Work::Handler(name) => format!("no matching worker has the handler {name}"),
    };
    Some(match online.count() {
        0 => obstacle,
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
