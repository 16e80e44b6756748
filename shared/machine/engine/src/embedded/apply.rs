//! Carrying out a saved plan. Each step is recorded before it is taken.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use outrigger_identity::files;

use super::{Embedded, State, plan::Saved, resource::Resource};
use crate::program::{self, CutOff, say};

/// An earlier step may have put something at its path, or pointed a link on the way there somewhere else.
fn check_path(new: &Resource, planned_over: Option<&Path>) -> anyhow::Result<()> {
    ensure!(
        !new.is_taken() || new.resolved().as_deref() == planned_over || new.loses_nothing()?,
        "{}: something has come to its path since the plan was made; the next plan shows it",
        new.address
    );
    Ok(())
}

impl Embedded<'_> {
    fn make(&self, state: &mut State, mut new: Resource, is_recorded: &mut bool) -> anyhow::Result<()> {
        new.real_path = new.resolved();
        let found = state.resources.iter().position(|own| own.address == new.address);
        let old = found.map(|index| state.resources.remove(index));
        let (index, was_there) = (found.unwrap_or(state.resources.len()), new.is_taken());
        // A file is replaced in one step, so one that is ours already stays ours however this ends.
        let begun = match old.clone().filter(|old| new.path().is_some() && old.is_at(&new)) {
            Some(mut ours) => {
                ours.sensitive.extend(new.sensitive.clone());
                ours
            }
            None => Resource { is_unfinished: true, ..new.clone() },
        };
        state.resources.insert(index, begun);
        self.store(state)?;
        if let Err(error) = new.make(old.as_ref()) {
            *is_recorded &= !(error.is::<CutOff>() && new.leaves_no_trace());
            // Neither what was in its way, nor what comes to its path later, is ours to destroy.
            if new.path().is_some() && (was_there || !new.is_taken()) && state.resources[index].is_unfinished {
                state.resources.splice(index..=index, old);
                self.store(state)?;
            }
            return Err(error.context(new.address));
        }
        say(&format!("{}: made", new.address));
        state.resources[index] = Resource { real_path: new.resolved(), ..new.clone() };
        if new.leaves_no_trace() {
            self.store(state).inspect_err(|_| *is_recorded = false)?;
        }
        Ok(())
    }

    /// A directory that is not empty yet gets a second turn, after what was in it.
    fn remove(&self, state: &mut State, all: Vec<Resource>) -> anyhow::Result<()> {
        let mut turn = |old: &Resource, is_last: bool| {
            program::ensure_not_stopped()?;
            let is_gone = old.remove().with_context(|| old.address.clone())?;
            if is_gone || is_last {
                let outcome = if is_gone { "removed" } else { "left, since it is not empty or has been replaced" };
                say(&format!("{}: {outcome}", old.address));
                state.resources.retain(|own| own.address != old.address);
                self.store(state)?;
            }
            anyhow::Ok(is_gone)
        };
        let mut left = Vec::new();
        for old in all {
            if !turn(&old, false)? {
                left.push(old);
            }
        }
        left.sort_by(|one, other| other.path().cmp(&one.path()));
        left.iter().try_for_each(|old| turn(old, true).map(drop))
    }

    fn take_steps(&self, state: &mut State, saved: Saved, is_recorded: &mut bool) -> anyhow::Result<()> {
        let Saved { remove, mut heirs, make, mut desired, .. } = saved;
        self.remove(state, remove)?;
        for own in &mut state.resources {
            if let Some(heir) = heirs.remove(&own.address) {
                own.address = heir;
            }
        }
        for (new, planned_over) in make {
            program::ensure_not_stopped()?;
            check_path(&new, planned_over.as_deref())?;
            let is_stranded =
                |old: &Resource| old.address == new.address && old.real_path == new.real_path && old.is_left_behind();
            ensure!(
                !state.resources.iter().any(is_stranded),
                "{}: its path leads somewhere else now; the next plan shows it",
                new.address
            );
            let index = desired.resources.iter().position(|own| own.address == new.address);
            self.make(state, new, is_recorded)?;
            if let Some(made) = index.map(|index| &mut desired.resources[index]) {
                made.real_path = made.resolved();
            }
        }
        (state.resources, state.outputs) = (desired.resources, desired.outputs);
        Ok(())
    }

    pub(super) fn run_apply(&self, is_recorded: &mut bool) -> anyhow::Result<()> {
        let (mut state, saved) = (self.state()?, files::read(&self.workspace.plan())?);
        fs::remove_file(self.workspace.plan())?;
        let saved: Saved = serde_json::from_str(&saved).ok().context("the saved plan is damaged")?;
        ensure!(saved.serial == state.serial, "the state has changed since the plan was made");
        saved.make.iter().try_for_each(|(new, planned_over)| check_path(new, planned_over.as_deref()))?;
        let taken = self.take_steps(&mut state, saved, is_recorded);
        taken.and(self.store(&mut state))
    }
}
