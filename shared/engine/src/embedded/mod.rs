//! The engine that needs nothing installed. Every value is known at the plan, so an apply only carries out its steps.

mod evaluate;
mod functions;
mod module;
mod resource;
mod types;

use std::{collections::HashMap, fs};

use anyhow::{Context, bail, ensure};
use outrigger_identity::files;
use outrigger_model::kinds::{Change, ChangeAction, to_json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::module::Module;
use self::{evaluate::Desired, resource::Resource};
use crate::{
    Engine, Order, Outputs, Planned, Standing,
    diff::{Side, differences},
    syntax::File,
    workspace::Workspace,
};

pub struct Embedded<'a>(pub &'a Workspace);

/// It is kept on machines and by control, so later releases must read it.
#[derive(Default, Serialize, Deserialize)]
struct State {
    serial: u64,
    /// Each after those that it depends on.
    resources: Vec<Resource>,
    outputs: Outputs,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    serial: u64,
    /// In the order in which to do so.
    remove: Vec<Resource>,
    make: Vec<Resource>,
    desired: Desired,
}

fn sources() -> anyhow::Result<Vec<File>> {
    let mut names: Vec<_> =
        fs::read_dir(".")?.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| name.ends_with(".tf") && !name.starts_with('.'));
    names.sort();
    let files =
        names.iter().map(|name| File::parse(name, &files::read(name.as_ref())?)).collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(
        files.iter().any(|file| file.body.blocks().next().is_some()),
        "the source is empty: it has no .tf file with a block"
    );
    Ok(files)
}

fn change(address: &str, action: ChangeAction, values: [&Value; 2], sensitive: &Value) -> Change {
    let ([before, after], mut attributes) =
        (values.map(|value| Side { value, sensitive, unknown: &Value::Null }), Vec::new());
    differences("", before, after, &mut attributes);
    Change::new(address, action, attributes)
}

impl Embedded<'_> {
    fn state(&self) -> anyhow::Result<State> {
        if !self.0.state().exists() {
            return Ok(State::default());
        }
        serde_json::from_str(&files::read(&self.0.state())?)
            .ok()
            .context("its state is damaged, or is another engine's")
    }

    fn store(&self, state: &mut State) -> anyhow::Result<()> {
        state.serial += 1;
        Ok(files::write_private(&self.0.state(), to_json(state))?)
    }
}

impl State {
    fn standing(self) -> Standing {
        Standing { has_resources: !self.resources.is_empty(), outputs: self.outputs }
    }
}

impl Engine for Embedded<'_> {
    fn plan(&self, order: &Order) -> anyhow::Result<(Planned, Standing)> {
        let (state, desired) = (
            self.state()?,
            if order.destroy { Desired::default() } else { Module::read(&sources()?)?.evaluate(order)? },
        );
        let mut paths = HashMap::new();
        for resource in &desired.resources {
            if let Some(other) = resource.path().and_then(|path| paths.insert(path, &resource.address)) {
                bail!("{other} and {} have the same path", resource.address);
            }
        }
        let (mut changes, mut exact, mut remove, mut make) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let known: HashMap<_, _> = state.resources.iter().map(|resource| (&resource.address, resource)).collect();
        let wanted: HashMap<_, _> = desired.resources.iter().map(|resource| (&resource.address, resource)).collect();
        for old in state.resources.iter().rev() {
            let new = wanted.get(&old.address);
            if new.is_none() {
                changes.push(change(
                    &old.address,
                    ChangeAction::Delete,
                    [&json!({"path": old.attributes["path"]}), &json!({})],
                    &json!(old.sensitive),
                ));
            }
            remove.extend(new.is_none_or(|new| new.path() != old.path()).then(|| old.clone()));
        }
        for new in &desired.resources {
            let old = known.get(&new.address);
            // A path that is new to the state may be taken, and the plan then shows what is there.
            let seen_as = old.copied().or(new.path().map(|_| new));
            let actual =
                seen_as.map(|old| new.observe(old)).transpose().with_context(|| new.address.clone())?.flatten();
            let actual = actual.filter(|actual| old.is_some() || *actual != new.attributes);
            let action = match (old, &actual) {
                (Some(old), _) if old.path() != new.path() => ChangeAction::Replace,
                (_, None) => ChangeAction::Create,
                (_, Some(actual)) if *actual == new.attributes => continue,
                _ => ChangeAction::Update,
            };
            let sensitive: serde_json::Map<_, _> = old
                .iter()
                .flat_map(|old| &old.sensitive)
                .chain(&new.sensitive)
                .map(|(name, is)| (name.clone(), json!(is)))
                .collect();
            changes.push(change(
                &new.address,
                action,
                [&actual.clone().unwrap_or_default(), &new.attributes],
                &sensitive.into(),
            ));
            exact.push(actual);
            make.push(new.clone());
        }
        for name in state.outputs.keys().chain(desired.outputs.keys()).collect::<std::collections::BTreeSet<_>>() {
            let [before, after] = [&state.outputs, &desired.outputs].map(|outputs| outputs.get(name));
            let values = [before, after].map(|value| value.unwrap_or(&Value::Null));
            changes.extend(
                (before != after)
                    .then(|| change(&format!("output.{name}"), ChangeAction::Output, values, &Value::Null)),
            );
        }
        let saved = Saved { serial: state.serial, remove, make, desired };
        if !changes.is_empty() {
            files::write_private(&self.0.plan(), to_json(&saved))?;
        }
        Ok((Planned { changes, exact: json!([saved, exact]) }, state.standing()))
    }

    fn apply(&self) -> anyhow::Result<Standing> {
        let (mut state, saved) = (self.state()?, files::read(&self.0.plan())?);
        fs::remove_file(self.0.plan())?;
        let Saved { serial, remove, make, desired } =
            serde_json::from_str(&saved).ok().context("the saved plan is damaged")?;
        ensure!(serial == state.serial, "the state has changed since the plan was made");
        for old in remove {
            old.remove().with_context(|| old.address.clone())?;
            eprintln!("{}: removed", old.address);
            state.resources.retain(|own| own.address != old.address);
            self.store(&mut state)?;
        }
        for new in make {
            // It is recorded first, so that it can be destroyed however this ends.
            let index =
                state.resources.iter().position(|own| own.address == new.address).unwrap_or(state.resources.len());
            let old = state.resources.get(index).cloned();
            let is_new = old.is_none();
            let was_there = new.path().is_some_and(|path| path.symlink_metadata().is_ok());
            state
                .resources
                .splice(index..index + usize::from(!is_new), [Resource { is_unfinished: true, ..new.clone() }]);
            self.store(&mut state)?;
            if let Err(error) = new.make(old.as_ref()) {
                // What was in its way is not ours to destroy.
                state.resources.retain(|own| !(is_new && was_there && own.address == new.address));
                self.store(&mut state)?;
                return Err(error.context(new.address));
            }
            eprintln!("{}: made", new.address);
            state.resources[index].is_unfinished = false;
        }
        (state.resources, state.outputs) = (desired.resources, desired.outputs);
        self.store(&mut state)?;
        Ok(state.standing())
    }
}
