//! Work that an apply places on a machine that cannot take it. That is no error, since the machine may yet join or change.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use outrigger_db::resources::Filter;
use outrigger_model::{
    Kind,
    kinds::{MachinePhase, MachineStatus, PLACED_KINDS, machines_named},
};
use serde_json::Value;
use tonic::Status;

use super::{Draft, Request};
use crate::authz::{Target, Verb, allows};

const MAX_WARNINGS: usize = 20;
const SHOWN: usize = 10;

/// The first of these, and how many more there are.
pub fn some_of(mut all: Vec<String>) -> String {
    let more = all.split_off(all.len().min(SHOWN)).len();
    all.extend((more > 0).then(|| format!("and {more} more")));
    all.join(", ")
}

/// By machine and then by user, what names those, each as `KIND/NAME`.
type Wanted = BTreeMap<String, BTreeMap<Option<String>, BTreeSet<String>>>;

fn wanted_by(drafts: &[Draft]) -> Wanted {
    let mut wanted = Wanted::new();
    for Draft { item, .. } in drafts.iter().filter(|draft| PLACED_KINDS.contains(&draft.item.kind)) {
        let spec: Value = serde_json::from_str(&item.spec).unwrap_or_default();
        for (machine, user) in machines_named(&spec) {
            let naming = wanted.entry(machine.to_owned()).or_default().entry(user.map(str::to_owned)).or_default();
            naming.insert(format!("{}/{}", item.kind.singular(), item.name));
        }
    }
    wanted
}

/// One for each cause. A caller that may not list machines gets none.
pub async fn placement_warnings(request: &Request<'_>, drafts: &[Draft]) -> Result<Vec<String>, Status> {
    let (db, wanted) = (&request.context.db, wanted_by(drafts));
    if wanted.is_empty() || !allows(request.subject, Verb::Get, Target::Kind(Kind::Machine).of(request.project)) {
        return Ok(Vec::new());
    }
    let filter = Filter {
        names: Some(wanted.keys().cloned().collect()),
        confined_to: request.subject.cluster().to_owned(),
        ..Filter::all(request.project, Kind::Machine)
    };
    let mut present = HashMap::new();
    for machine in db.list_all(&filter).await? {
        if machine.parse_status::<MachineStatus>()?.phase != MachinePhase::Revoked {
            present.insert(machine.name, machine.uid);
        }
    }
    let mut warnings = Vec::new();
    for (machine, by_user) in wanted {
        let Some(uid) = present.get(&machine).copied() else {
            let naming: BTreeSet<String> = by_user.into_values().flatten().collect();
            warnings.push(format!(
                "no machine named {machine} has joined, or it is revoked, so nothing of {} runs there; `outrigger get machines` has the names",
                some_of(Vec::from_iter(naming))
            ));
            continue;
        };
        if by_user.keys().all(Option::is_none) {
            continue;
        }
        // Empty if its agent has not said.
        let allowed = db.standing(uid).await?.and_then(|standing| standing.report).unwrap_or_default().users;
        for (user, naming) in by_user {
            if let Some(user) = user.filter(|user| !allowed.is_empty() && !allowed.contains(user)) {
                warnings.push(format!(
                    "machine {machine} cannot run {}: its agent's --run-as does not name the user {user}; add that user there, or choose another",
                    some_of(Vec::from_iter(naming))
                ));
            }
        }
    }
    let more = warnings.split_off(warnings.len().min(MAX_WARNINGS)).len();
    warnings.extend((more > 0).then(|| format!("there are {more} more warnings like these")));
    Ok(warnings)
}
