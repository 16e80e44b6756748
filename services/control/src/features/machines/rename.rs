//! Giving a machine another name, and what is tied to a name.

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{ArchitectureSpec, PLACED_KINDS, machines_named},
    names,
};
use outrigger_proto::Reason;
use serde_json::Value;
use tonic::Status;

use crate::features::resources::{secrets_of, some_of};

/// What names a machine, among these runs and all else that has a placement.
async fn naming(db: &Db, project: &str, machine: &str, runs: Vec<Stored>) -> outrigger_db::Result<Vec<(Kind, Stored)>> {
    let mut all: Vec<_> = runs.into_iter().map(|run| (Kind::Run, run)).collect();
    for kind in PLACED_KINDS {
        all.extend(db.list_all(&Filter::all(project, kind)).await?.into_iter().map(|stored| (kind, stored)));
    }
    all.retain(|(_, stored)| {
        serde_json::from_str::<Value>(&stored.spec)
            .is_ok_and(|spec| machines_named(&spec).iter().any(|(name, _)| *name == machine))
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
    let taken = || Reason::AlreadyExists.status(format!("a machine is named {name} already"));
    if !db.find(&Filter::all(project, Kind::Machine), name).await?.is_empty() {
        return Err(taken());
    }
    if !force {
        // Both are told at once, since --force overrides both.
        let mut objections = Vec::new();
        if is_reserved(db, project, name).await? {
            objections.push(format!(
                "machine {name} was deleted, and secrets or providers are still placed on that name; choose another, or give --force to hand them to this machine"
            ));
        }
        let tied = tied_to(db, project, &machine.name).await?;
        if !tied.is_empty() {
            objections.push(format!(
                "these name machine {}, and would then match none: {}; give --force, and then change their placements",
                machine.name,
                some_of(tied)
            ));
        }
        if !objections.is_empty() {
            return Err(Reason::Refused.status(objections.join(". Also, ")));
        }
    }
    db.rename_machine(project, machine.uid, name, actor).await?.then_some(()).ok_or_else(taken)
}
