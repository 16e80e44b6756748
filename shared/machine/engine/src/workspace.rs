//! An architecture's working directory on its machine, and one order in it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use outrigger_identity::files;
use outrigger_model::kinds::{Change, Engine as EngineName, to_json};

use crate::{
    Engine, Order, Planned, Reply, Standing, Task, classify, diff, embedded::Embedded, keeper::Keeper, program::say,
    source, syntax::with_stack, tofu::Tofu,
};

pub struct Workspace(PathBuf);

/// A reply, and the states that it names.
#[derive(Default)]
pub struct Outcome {
    pub reply: Reply,
    pub written: Vec<u8>,
    pub fork: Vec<u8>,
}

impl Outcome {
    fn show(&mut self, standing: Standing) {
        (self.reply.outputs, self.reply.seen) = (Some(standing.outputs), Some(standing.seen));
    }
}

impl Workspace {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// For a module that has no backend.
    pub fn state(&self) -> PathBuf {
        self.path("state.json")
    }

    pub fn plan(&self) -> PathBuf {
        self.path("plan")
    }

    /// It names the module's folder of the last apply.
    pub fn applied_in(&self) -> PathBuf {
        self.path("applied-in")
    }

    /// The saved plan's hash and its module's folder. It is there only while that plan may be applied.
    fn ticket(&self) -> PathBuf {
        self.path("plan.id")
    }

    fn take_ticket(&self) -> anyhow::Result<String> {
        let Ok(ticket) = fs::read_to_string(self.ticket()) else { return Ok(String::new()) };
        fs::remove_file(self.ticket())?;
        Ok(ticket)
    }

    /// An apply whose agent has died may still be ending here.
    fn lock(&self) -> anyhow::Result<File> {
        let lock = File::open(&self.0)?;
        if lock.try_lock().is_err() {
            say("Waiting for an earlier apply to end.");
            lock.lock()?;
        }
        Ok(lock)
    }

    fn engine<'a>(&'a self, order: &'a Order) -> anyhow::Result<Box<dyn Engine + 'a>> {
        Ok(match order.engine {
            EngineName::Embedded => Box::new(Embedded { workspace: self, order }),
            _ => Box::new(Tofu::new(self, order)?),
        })
    }

    fn make_plan(&self, order: &Order, outcome: &mut Outcome) -> anyhow::Result<Planned> {
        self.take_ticket()?;
        // The embedded engine destroys by its state alone, so a broken source cannot keep it from that.
        let source = if order.destroy && order.engine == EngineName::Embedded {
            source::Fetched::nothing(self)
        } else {
            source::fetch(self, &order.source)?
        };
        ensure!(
            source.folder.is_dir(),
            "commit {} has no folder {}",
            source.commit,
            order.source.path.clone().unwrap_or_default()
        );
        std::env::set_current_dir(&source.folder)?;
        (outcome.reply.source_hash, outcome.reply.commit) = (source.hash, source.commit);
        let engine = self.engine(order)?;
        let (planned, mut standing) = (engine.plan()?, engine.standing()?);
        standing.seen.has_resources &= !planned.is_all_gone;
        if !order.secrets_in_state.is_empty() && order.engine != EngineName::Embedded {
            diff::hide_changing(&mut standing.outputs, &planned.changes);
        }
        if !self.applied_in().exists() {
            fs::write(self.applied_in(), source.folder.as_os_str().as_encoded_bytes())?;
        }
        let setting = (&order.salt, &order.machine, &order.declared, &order.bindings);
        let inputs = (setting, &outcome.reply.source_hash, &standing.seen, &planned.exact);
        outcome.reply.plan_hash = blake3::hash(to_json(&inputs).as_bytes()).to_string();
        if !planned.changes.is_empty() {
            fs::write(self.ticket(), format!("{}\n{}", outcome.reply.plan_hash, source.folder.display()))?;
        }
        outcome.show(standing);
        Ok(planned)
    }

    fn apply(&self, keeper: &Keeper<'_>, plan: &str, outcome: &mut Outcome) -> anyhow::Result<()> {
        // Nothing has been done yet.
        outcome.reply.is_complete = Some(true);
        let ticket = self.take_ticket()?;
        let folder = ticket.strip_prefix(plan).and_then(|rest| rest.strip_prefix('\n'));
        let folder = folder.context("the plan that was decided on is no longer on the machine")?;
        std::env::set_current_dir(folder)?;
        if fs::read_to_string(self.applied_in()).ok().as_deref() != Some(folder) {
            files::write_private(&self.applied_in(), folder)?;
        }
        let engine = self.engine(keeper.order)?;
        keeper.begin()?;
        outcome.reply.is_complete = None;
        let mut applied = engine.apply();
        keeper.end(&mut applied, engine.keeps_state_here(), outcome);
        let standing = engine.standing().map(|mut standing| {
            standing.copy.take().map(|copy| keeper.offer(outcome, copy));
            let has_resources = standing.seen.has_resources;
            outcome.show(standing);
            has_resources
        });
        if applied.result.is_err() && !keeper.order.secrets_in_state.is_empty() {
            // Those that it did not get to may still hold a Secret's earlier value.
            outcome.reply.outputs = None;
        }
        applied.result?;
        ensure!(!(standing? && keeper.order.destroy), "the state still has resources after the destroy");
        Ok(())
    }

    fn work(&self, order: &Order, copy: &Path, outcome: &mut Outcome) -> anyhow::Result<Planned> {
        let (_lock, keeper) = (self.lock()?, Keeper { workspace: self, order });
        match &order.task {
            Task::Apply(plan) => self.apply(&keeper, plan, outcome).map(|()| Planned::default()),
            Task::Collect => keeper.adopt(copy, outcome).map(|()| Planned::default()),
            Task::Plan => keeper.adopt(copy, outcome).and_then(|()| self.make_plan(order, outcome)),
        }
    }
}

/// It changes this process's directory. `dir` is absolute, and `copy` is a file with the state that the order names.
pub fn carry_out(dir: &Path, order: &Order, copy: &Path) -> Outcome {
    let (workspace, mut outcome) = (Workspace(dir.to_owned()), Outcome::default());
    let worked = with_stack(|| workspace.work(order, copy, &mut outcome));
    let reply = &mut outcome.reply;
    let Planned { mut changes, claims, contested, is_logged, .. } = worked.unwrap_or_else(|error| {
        reply.error = Some(format!("{error:#}"));
        Planned::default()
    });
    (reply.claims, reply.contested) = (claims, contested);
    diff::conceal(
        reply,
        &mut changes,
        &order.secrets.iter().filter_map(|name| std::env::var(name).ok()).collect::<Vec<_>>(),
    );
    reply.outputs.iter_mut().for_each(diff::bound);
    reply.fingerprint = classify::fingerprint(&changes);
    reply.changes_shown = (!changes.is_empty()).then(|| classify::plan(changes));
    if let Some(plan) = reply.changes_shown.as_ref().filter(|_| !is_logged) {
        plan.changes.iter().flat_map(Change::lines).for_each(|line| say(&line));
    }
    reply.error.iter().for_each(|error| say(&format!("error: {error}")));
    outcome
}
