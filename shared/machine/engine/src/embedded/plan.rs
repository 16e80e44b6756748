//! Comparing what should be with the state and with the machine.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use outrigger_model::kinds::{Change, ChangeAction, Difference, to_json};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    State,
    evaluate::Desired,
    resource::{OTHER_KIND, Resource},
};
use crate::{
    Planned,
    diff::{Side, differences},
};

/// The steps of a plan.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved {
    pub serial: u64,
    /// In the order in which to do so.
    pub remove: Vec<Resource>,
    /// For each address whose path stays, the resource that has that path now.
    pub heirs: BTreeMap<String, String>,
    /// Each with where the plan found something at its path.
    pub make: Vec<(Resource, Option<PathBuf>)>,
    pub desired: Desired,
}

fn change(address: &str, action: ChangeAction, values: [&Value; 2], sensitive: &Value) -> Change {
    let [before, after] = values.map(|value| Side { value, sensitive, unknown: &Value::Null });
    let mut attributes = Vec::new();
    differences("", before, after, &mut attributes);
    Change::new(address, action, attributes)
}

/// What is to be done about a resource that should be, and how it is now.
fn compare(new: &Resource, old: Option<&Resource>) -> anyhow::Result<Option<(ChangeAction, Value)>> {
    // A path that is new to the state may be taken, and the plan then shows what is there.
    let actual = old.or(new.path().map(|_| new)).map(|old| new.observe(old)).transpose()?.flatten();
    let action = match (old, &actual) {
        (Some(old), _) if old.path() != new.path() => ChangeAction::Replace,
        (_, None) => ChangeAction::Create,
        (None, Some(_)) => ChangeAction::Import,
        (Some(old), Some(_)) if old.address != new.address && actual.as_ref() == Some(&new.attributes) => {
            ChangeAction::Move
        }
        (_, Some(actual)) if *actual == new.attributes => return Ok(None),
        (_, Some(actual)) if actual.get(OTHER_KIND).is_some() => ChangeAction::Replace,
        _ => ChangeAction::Update,
    };
    let mut actual = actual.unwrap_or_default();
    if old.is_some_and(|old| old.path() != new.path()) && new.is_taken() {
        actual[OTHER_KIND] = "something is at the new path already".into();
    }
    Ok(Some((action, actual)))
}

/// Every viewer reads a plan, so it quotes nothing that someone else has put into a private file or link.
fn shown(new: &Resource, old: Option<&Resource>, mut actual: Value) -> Value {
    for key in ["content", "target"] {
        let is_declared = old.into_iter().chain([new]).any(|own| own.attributes[key] == actual[key]);
        if actual.get(key).is_some() && !is_declared && new.is_private() {
            actual[key] = format!("(other {key}, which not everyone may read)").into();
        }
    }
    actual
}

/// A directory is removed only once it is empty, so it cannot make way while it holds something that is to stay.
fn check_room(resources: &[Resource]) -> anyhow::Result<()> {
    let is_directory = |path: &&Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    for own in resources.iter().filter(|own| own.r#type() != "directory") {
        let Some(dir) = own.path().filter(is_directory) else { continue };
        let is_within = |other: &&Resource| {
            other.is_taken() && other.path().is_some_and(|path| path != dir && path.starts_with(dir))
        };
        if let Some(inner) = resources.iter().find(is_within) {
            bail!(
                "a directory with {} in it is in the way of {}; first apply the module without that",
                inner.address,
                own.address
            );
        }
    }
    Ok(())
}

fn deletion(old: &Resource) -> Change {
    let path = json!({"path": old.real_path.as_deref().or(old.path()).map(Path::to_string_lossy)});
    change(&old.address, ChangeAction::Delete, [&path, &json!({})], &json!(old.sensitive))
}

pub fn make(state: &State, desired: Desired) -> anyhow::Result<(Saved, Planned)> {
    check_room(&desired.resources)?;
    let by_address = |all| -> HashMap<_, _> { <[Resource]>::iter(all).map(|own| (&own.address, own)).collect() };
    let by_path =
        |all| -> HashMap<&Path, _> { <[Resource]>::iter(all).filter_map(|own| Some((own.path()?, own))).collect() };
    let (known, known_at) = (by_address(&state.resources), by_path(&state.resources));
    let (wanted, wanted_at) = (by_address(&desired.resources), by_path(&desired.resources));

    let mut saved = Saved { serial: state.serial, ..Saved::default() };
    let (mut changes, mut seen, mut renamed) = (Vec::new(), Vec::new(), HashMap::new());
    for old in state.resources.iter().rev() {
        let new = wanted.get(&old.address);
        if old.is_left_behind() && !desired.resources.iter().any(|own| own.real_path == old.real_path) {
            saved.remove.push(old.clone());
            changes.push(deletion(old));
            continue;
        } else if new.is_some_and(|new| new.path() == old.path()) {
            continue;
        }
        let heir = old.path().and_then(|path| wanted_at.get(path)).filter(|heir| heir.r#type() == old.r#type());
        match heir {
            Some(heir) => _ = saved.heirs.insert(old.address.clone(), heir.address.clone()),
            None => saved.remove.push(old.clone()),
        }
        match heir.filter(|heir| old.is_at(heir) && !known.contains_key(&heir.address)) {
            _ if new.is_some() => {}
            Some(heir) => _ = renamed.insert(&heir.address, old),
            None => changes.push(deletion(old)),
        }
    }
    for new in &desired.resources {
        let recorded = known.get(&new.address).or(renamed.get(&new.address)).copied();
        let old = recorded.filter(|old| new.path().is_none() || old.path() != new.path() || old.is_at(new));
        let Some((action, actual)) = compare(new, old).with_context(|| new.address.clone())? else { continue };
        let predecessor = new.path().and_then(|path| known_at.get(path)).copied();
        let marks = recorded.into_iter().chain(predecessor).chain([new]).flat_map(|own| &own.sensitive);
        let sensitive: Map<_, _> = marks.map(|(name, is)| (name.clone(), json!(is))).collect();
        let mut own =
            change(&new.address, action, [&shown(new, old, actual.clone()), &new.attributes], &sensitive.into());
        if let Some(old) = renamed.get(&new.address) {
            own.attributes.insert(0, Difference::new("address", Some(old.address.clone()), Some(new.address.clone())));
        }
        changes.push(own);
        seen.push(actual);
        saved.make.push((new.clone(), new.real_path.clone().filter(|_| new.is_taken())));
    }
    for name in state.outputs.keys().chain(desired.outputs.keys()).collect::<BTreeSet<_>>() {
        let [before, after] = [&state.outputs, &desired.outputs].map(|outputs| outputs.get(name));
        if before != after {
            let values = [before, after].map(|value| value.unwrap_or(&Value::Null));
            changes.push(change(&format!("output.{name}"), ChangeAction::Output, values, &Value::Null));
        }
    }

    let claims = desired.resources.iter().filter_map(claim).collect();
    let taken = wanted_at.iter().filter(|(path, new)| known_at.get(*path).is_none_or(|old| !old.is_at(new)));
    let contested = taken.map(|(_, new)| *new).chain(&saved.remove).filter_map(claim).collect();
    saved.desired = desired;
    let exact = blake3::hash(to_json(&(&saved, seen)).as_bytes()).to_string();
    Ok((saved, Planned { changes, exact, claims, contested, ..Planned::default() }))
}

/// A path may be sensitive, and control needs only to compare it.
fn claim(resource: &Resource) -> Option<String> {
    let path = resource.real_path.as_deref().or(resource.path())?;
    Some(blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..16].to_owned())
}
