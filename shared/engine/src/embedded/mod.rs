//! The engine that needs nothing installed. Every value is known at the plan, so an apply only carries out its steps.

mod evaluate;
mod inputs;
mod module;
mod resource;

use std::{
    collections::{BTreeSet, HashMap},
    fs,
};

use anyhow::{Context, bail, ensure};
use outrigger_identity::{files, random_hex};
use outrigger_model::kinds::{Change, ChangeAction, to_json};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::module::Module;
use self::{
    evaluate::Desired,
    resource::{OTHER_KIND, Resource},
};
use crate::{
    Applied, Engine, Order, Outputs, Planned, Seen, Standing,
    diff::{Side, differences},
    keeper::read_if_there,
    program::say,
    state::Position,
    workspace::Workspace,
};

pub struct Embedded<'a> {
    pub workspace: &'a Workspace,
    pub order: &'a Order,
}

/// It is kept on machines and by control, so later releases must read it.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    #[serde(default)]
    lineage: String,
    serial: u64,
    /// The uid of the one machine that it describes.
    #[serde(default)]
    machine: String,
    /// Each after those that it depends on.
    resources: Vec<Resource>,
    outputs: Outputs,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    serial: u64,
    /// In the order in which to do so.
    remove: Vec<Resource>,
    /// Each with whether something was at its path.
    make: Vec<(Resource, bool)>,
    desired: Desired,
}

impl State {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    /// Whether a plan can see all that an apply which was cut off has done.
    pub fn is_resumable(&self) -> bool {
        !self.resources.iter().any(|resource| resource.is_unfinished && resource.leaves_no_trace())
    }
}

fn change(address: &str, action: ChangeAction, values: [&Value; 2], sensitive: &Value) -> Change {
    let ([before, after], mut attributes) =
        (values.map(|value| Side { value, sensitive, unknown: &Value::Null }), Vec::new());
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

impl Embedded<'_> {
    fn state(&self) -> anyhow::Result<State> {
        let Some(bytes) = read_if_there(&self.workspace.state())? else { return Ok(State::default()) };
        let state = State::parse(&bytes).context("its state is damaged, or is another engine's")?;
        ensure!(["", &self.order.machine].contains(&&*state.machine), "its state describes another machine");
        Ok(state)
    }

    fn store(&self, state: &mut State) -> anyhow::Result<()> {
        if state.lineage.is_empty() {
            state.lineage = random_hex::<16>();
        }
        (state.serial, state.machine) = (state.serial + 1, self.order.machine.clone());
        Ok(files::write_private(&self.workspace.state(), to_json(state))?)
    }

    fn desired(&self) -> anyhow::Result<Desired> {
        if self.order.destroy {
            return Ok(Desired::default());
        }
        let desired = Module::read(&inputs::sources()?)?.evaluate(self.order, &inputs::variables()?)?;
        let mut paths = HashMap::new();
        for resource in &desired.resources {
            if let Some(other) = resource.path().and_then(|path| paths.insert(path, &resource.address)) {
                bail!("{other} and {} have the same path", resource.address);
            }
        }
        Ok(desired)
    }

    /// It is recorded first, so that it can be destroyed however this ends.
    fn make(&self, state: &mut State, new: Resource, is_recorded: &mut bool) -> anyhow::Result<()> {
        let index = state.resources.iter().position(|own| own.address == new.address).unwrap_or(state.resources.len());
        let (old, was_there) = (state.resources.get(index).cloned(), new.is_taken());
        state
            .resources
            .splice(index..index + usize::from(old.is_some()), [Resource { is_unfinished: true, ..new.clone() }]);
        self.store(state)?;
        if let Err(error) = new.make(old.as_ref()) {
            // What was in its way is not ours to destroy.
            state.resources.retain(|own| !(old.is_none() && was_there && own.address == new.address));
            self.store(state)?;
            return Err(error.context(new.address));
        }
        say(&format!("{}: made", new.address));
        state.resources[index].is_unfinished = false;
        if new.leaves_no_trace() {
            self.store(state).inspect_err(|_| *is_recorded = false)?;
        }
        Ok(())
    }

    fn run_apply(&self, is_recorded: &mut bool) -> anyhow::Result<()> {
        let (mut state, saved) = (self.state()?, files::read(&self.workspace.plan())?);
        fs::remove_file(self.workspace.plan())?;
        let Saved { serial, remove, make, desired } =
            serde_json::from_str(&saved).ok().context("the saved plan is damaged")?;
        ensure!(serial == state.serial, "the state has changed since the plan was made");
        if let Some((new, _)) = make.iter().find(|(new, was_taken)| !was_taken && new.is_taken()) {
            bail!("{}: something has come to its path since the plan was made", new.address);
        }
        for old in remove {
            old.remove().with_context(|| old.address.clone())?;
            say(&format!("{}: removed", old.address));
            state.resources.retain(|own| own.address != old.address);
            self.store(&mut state)?;
        }
        make.into_iter().try_for_each(|(new, _)| self.make(&mut state, new, is_recorded))?;
        (state.resources, state.outputs) = (desired.resources, desired.outputs);
        self.store(&mut state)
    }
}

impl Engine for Embedded<'_> {
    fn plan(&self) -> anyhow::Result<Planned> {
        let (state, desired) = (self.state()?, self.desired()?);
        let (mut changes, mut seen, mut saved) =
            (Vec::new(), Vec::new(), Saved { serial: state.serial, ..Saved::default() });
        let known: HashMap<_, _> = state.resources.iter().map(|resource| (&resource.address, resource)).collect();
        let wanted: HashMap<_, _> = desired.resources.iter().map(|resource| (&resource.address, resource)).collect();
        for old in state.resources.iter().rev() {
            let new = wanted.get(&old.address);
            if new.is_none() {
                let path = json!({"path": old.attributes["path"]});
                changes.push(change(&old.address, ChangeAction::Delete, [&path, &json!({})], &json!(old.sensitive)));
            }
            saved.remove.extend(new.is_none_or(|new| new.path() != old.path()).then(|| old.clone()));
        }
        for new in &desired.resources {
            let old = known.get(&new.address).copied();
            let Some((action, actual)) = compare(new, old).with_context(|| new.address.clone())? else { continue };
            let marks = old.iter().flat_map(|old| &old.sensitive).chain(&new.sensitive);
            let sensitive: Map<_, _> = marks.map(|(name, is)| (name.clone(), json!(is))).collect();
            changes.push(change(&new.address, action, [&actual, &new.attributes], &sensitive.into()));
            seen.push(actual);
            saved.make.push((new.clone(), new.is_taken()));
        }
        for name in state.outputs.keys().chain(desired.outputs.keys()).collect::<BTreeSet<_>>() {
            let [before, after] = [&state.outputs, &desired.outputs].map(|outputs| outputs.get(name));
            let values = [before, after].map(|value| value.unwrap_or(&Value::Null));
            changes.extend(
                (before != after)
                    .then(|| change(&format!("output.{name}"), ChangeAction::Output, values, &Value::Null)),
            );
        }
        saved.desired = desired;
        if !changes.is_empty() {
            files::write_private(&self.workspace.plan(), to_json(&saved))?;
        }
        Ok(Planned { changes, exact: blake3::hash(to_json(&(saved, seen)).as_bytes()) })
    }

    fn apply(&self) -> Applied {
        let mut is_recorded = true;
        let result = self.run_apply(&mut is_recorded);
        Applied { result, is_recorded, rescued: None }
    }

    fn standing(&self) -> anyhow::Result<Standing> {
        let State { lineage, serial, resources, outputs, .. } = self.state()?;
        let position = (serial > 0).then_some(Position { lineage, serial });
        Ok(Standing {
            outputs,
            seen: Seen { position, has_resources: !resources.is_empty(), ..Seen::default() },
            copy: None,
        })
    }

    fn keeps_state_here(&self) -> bool {
        true
    }
}
