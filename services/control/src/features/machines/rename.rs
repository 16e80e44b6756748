//! Giving a machine another name, and what is tied to a name.

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Kind, kinds::ArchitectureSpec, names};
use outrigger_proto::Reason;
use serde_json::Value;
use tonic::Status;

use crate::features::resources::secrets_of;

const SHOWN: usize = 10;

/// What names a machine, among these runs and all else that has a placement.
async fn naming(db: &Db, project: &str, machine: &str, runs: Vec<Stored>) -> outrigger_db::Result<Vec<(Kind, Stored)>> {
    let mut all: Vec<_> = runs.into_iter().map(|run| (Kind::Run, run)).collect();
    for kind in [Kind::Job, Kind::Workflow, Kind::Daemon, Kind::Provider, Kind::Architecture] {
        all.extend(db.list_all(&Filter::all(project, kind)).await?.into_iter().map(|stored| (kind, stored)));
    }
    all.retain(|(_, stored)| {
        serde_json::from_str::<Value>(&stored.spec).is_ok_and(|spec| {
            spec["steps"].as_array().into_iter().flatten().chain([&spec]).any(|work| {
                let listed = work["rollout"]["machines"].as_array().into_iter().flatten();
                listed.chain([&work["placement"]["machine"]]).any(|name| name == machine)
            })
        })
    });
    Ok(all)
}

/// What would lose its machine, each as `KIND/NAME`.
async fn tied_to(db: &Db, project: &str, machine: &str) -> outrigger_db::Result<Vec<String>> {
    let tied = naming(db, project, machine, db.first_of_lanes(project).await?).await?;
    Ok(tied.iter().map(|(_, stored)| format!("{}/{}", stored.kind.to_lowercase(), stored.name)).collect())
}

/// Whether the next machine of this name would get secrets or traffic that were meant for an earlier one.
pub async fn is_reserved(db: &Db, project: &str, name: &str) -> Result<bool, Status> {
    if db.last_named(project, name).await?.is_none() {
        return Ok(false);
    }
    let runs = db.runs_with_secrets_for(project, name).await?;
    for (kind, stored) in naming(db, project, name, runs).await? {
        // An architecture's Module may bring a secret of its own.
        let has_module = kind == Kind::Architecture && stored.parse_spec::<ArchitectureSpec>()?.source.name.is_some();
        if kind == Kind::Provider || has_module || !secrets_of(kind, &stored)?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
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
