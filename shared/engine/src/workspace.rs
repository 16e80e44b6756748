//! An architecture's working directory on its machine, and one order in it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use outrigger_identity::files;
use outrigger_model::kinds::{Engine as EngineName, to_json};
use serde_json::Value;

use crate::{Engine, Order, Reply, Standing, diff, embedded::Embedded, source, tofu::Tofu};

pub struct Workspace(PathBuf);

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

    /// The saved plan's id and its module's folder. It is there only while that plan may be applied.
    fn ticket(&self) -> PathBuf {
        self.path("plan.id")
    }

    /// The one here is newer if an apply was cut off, and control's if the architecture has moved.
    fn take_newer_state(&self, controls: Option<&str>) -> anyhow::Result<()> {
        let serial = |state: &str| serde_json::from_str::<Value>(state).ok()?["serial"].as_u64();
        if let Some(controls) = controls
            .filter(|controls| serial(controls) > fs::read_to_string(self.state()).ok().as_deref().and_then(serial))
        {
            files::write_private(&self.state(), controls)?;
        }
        Ok(())
    }

    fn work(&self, order: &Order, reply: &mut Reply) -> anyhow::Result<Standing> {
        self.take_newer_state(order.state.as_deref())?;
        let engine: Box<dyn Engine> = match order.engine {
            EngineName::Embedded => Box::new(Embedded(self)),
            other => Box::new(Tofu { program: other.name(), workspace: self }),
        };
        let ticket = fs::read_to_string(self.ticket()).ok();
        ticket.as_ref().map_or(Ok(()), |_| fs::remove_file(self.ticket()))?;
        if let Some(id) = &order.apply {
            let folder = ticket.as_deref().and_then(|ticket| ticket.strip_prefix(id.as_str())?.strip_prefix('\n'));
            std::env::set_current_dir(folder.context("the plan that was decided on is no longer on the machine")?)?;
            return engine.apply();
        }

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
        (reply.source_hash, reply.commit) = (source.hash, source.commit);
        let (planned, standing) = engine.plan(order)?;
        let id = blake3::hash(to_json(&(&order.salt, &reply.source_hash, &order.bindings, planned.exact)).as_bytes());
        (reply.plan, reply.changes) = (id.to_string(), planned.changes);
        if !reply.changes.is_empty() {
            fs::write(self.ticket(), format!("{id}\n{}", source.folder.display()))?;
        }
        Ok(standing)
    }
}

/// It changes this process's directory. `dir` is absolute.
pub fn carry_out(dir: &Path, order: &Order) -> Reply {
    let (workspace, mut reply) = (Workspace(dir.to_owned()), Reply::default());
    match workspace.work(order, &mut reply) {
        Ok(Standing { outputs, has_resources }) => {
            (reply.outputs, reply.has_resources) = (Some(outputs), Some(has_resources))
        }
        Err(error) => reply.error = Some(format!("{error:#}")),
    }
    reply.state = fs::read_to_string(workspace.state())
        .ok()
        .filter(|state| !state.is_empty() && Some(state) != order.state.as_ref());
    diff::conceal(&mut reply, &order.secrets.iter().filter_map(|name| std::env::var(name).ok()).collect::<Vec<_>>());
    reply
}
