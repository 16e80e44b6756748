//! Giving a machine another name.

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Kind, names};
use outrigger_proto::Reason;
use serde_json::Value;
use tonic::Status;

const SHOWN: usize = 10;

/// What would lose its machine, each as `KIND/NAME`.
async fn tied_to(db: &Db, project: &str, machine: &str) -> outrigger_db::Result<Vec<String>> {
    let mut all = db.first_of_lanes(project).await?;
    for kind in [Kind::Job, Kind::Workflow, Kind::Daemon, Kind::Provider, Kind::Architecture] {
        all.extend(db.list_all(&Filter::all(project, kind)).await?);
    }
    let names_it = |stored: &&Stored| {
        serde_json::from_str::<Value>(&stored.spec).is_ok_and(|spec| {
            spec["steps"].as_array().into_iter().flatten().chain([&spec]).any(|work| {
                let listed = work["rollout"]["machines"].as_array().into_iter().flatten();
                listed.chain([&work["placement"]["machine"]]).any(|name| name == machine)
            })
        })
    };
    Ok(all.iter().filter(names_it).map(|stored| format!("{}/{}", stored.kind.to_lowercase(), stored.name)).collect())
}

pub async fn rename(
    db: &Db,
    project: &str,
    machine: &Stored,
    name: &str,
    force: bool,
    actor: &str,
) -> Result<(), Status> {
    names::check_name(name).map_err(|why| Reason::Invalid.status(why))?;
    let mut tied = if force { Vec::new() } else { tied_to(db, project, &machine.name).await? };
    if !tied.is_empty() {
        let more = tied.split_off(tied.len().min(SHOWN)).len();
        tied.extend((more > 0).then(|| format!("and {more} more")));
        return Err(Reason::Refused.status(format!(
            "these name machine {}, and would then match none: {}; give --force, and then change their placements",
            machine.name,
            tied.join(", ")
        )));
    }
    let is_done = db.rename_machine(project, machine.uid, name, actor).await?;
    is_done.then_some(()).ok_or_else(|| Reason::AlreadyExists.status(format!("a machine is named {name} already")))
}
