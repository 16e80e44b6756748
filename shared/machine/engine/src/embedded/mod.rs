//! The engine that needs nothing installed. Every value is known at the plan, so an apply only carries out its steps.

mod apply;
mod evaluate;
mod inputs;
mod plan;
mod resource;

use std::collections::HashMap;

use anyhow::{Context, bail, ensure};
use outrigger_identity::{files, random_hex};
use outrigger_model::kinds::to_json;
use outrigger_orders::{
    module::{self, Module},
    state::EmbeddedState,
};

use self::{evaluate::Desired, resource::Resource};
use crate::{
    Applied, Engine, Order, Planned, Seen, Standing, check_bindings, keeper::read_if_there, state::Position,
    workspace::Workspace,
};

pub struct Embedded<'a> {
    pub workspace: &'a Workspace,
    pub order: &'a Order,
}

pub type State = EmbeddedState<Resource>;

pub fn parse_state(bytes: &[u8]) -> Option<State> {
    serde_json::from_slice(bytes).ok()
}

/// Whether a plan can see all that an apply which was cut off has done.
pub fn is_resumable(state: &State) -> bool {
    !state.resources.iter().any(|resource| resource.is_unfinished && resource.leaves_no_trace())
}

/// For the fuzzer: works out a module's values as the embedded engine would, and makes nothing.
pub fn evaluate_text(text: &str) -> anyhow::Result<()> {
    let module = Module::read(&[crate::syntax::File::parse("main.tf", text)?])?;
    evaluate::desired(&module, &Default::default(), &Default::default()).map(drop)
}

impl Embedded<'_> {
    fn state(&self) -> anyhow::Result<State> {
        let Some(bytes) = read_if_there(&self.workspace.state())? else { return Ok(State::default()) };
        let state = parse_state(&bytes).context("its state is damaged, or is another engine's")?;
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
        let module = Module::read(&inputs::sources()?)?;
        check_bindings(&self.order.bindings, |name| module.0.iter().any(|own| own.root == "var" && own.name == name))?;
        let mut desired = evaluate::desired(&module, self.order, &inputs::variables()?)?;
        desired.resources.iter_mut().for_each(|resource| resource.real_path = resource.resolved());
        let mut paths = HashMap::new();
        for resource in &desired.resources {
            if let Some(other) = resource.real_path.as_ref().and_then(|path| paths.insert(path, &resource.address)) {
                bail!("{other} and {} have the same path", resource.address);
            }
        }
        Ok(desired)
    }
}

impl Engine for Embedded<'_> {
    fn plan(&self) -> anyhow::Result<Planned> {
        let (state, desired) = (self.state()?, self.desired()?);
        let (saved, planned) = plan::make(&state, desired)?;
        if !planned.changes.is_empty() {
            files::write_private(&self.workspace.plan(), to_json(&saved))?;
        }
        Ok(planned)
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
