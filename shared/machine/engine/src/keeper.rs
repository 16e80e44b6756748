//! The state on its machine: which copy counts, and how each apply has ended.
//!
//! An empty file `applying.ID` is made before an apply. It is renamed to `applied.ID` once all that the apply did is in a
//! state on the disk. A rename needs no room, so that works on a full disk too.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use outrigger_identity::files;
use outrigger_model::kinds::Engine;

use crate::{
    Applied, Fork, Order, Outcome, embedded,
    state::{Version, digest},
    workspace::Workspace,
};

const BEGUN: &str = "applying.";
const ENDED: &str = "applied.";

pub struct Keeper<'a> {
    pub workspace: &'a Workspace,
    pub order: &'a Order,
}

pub fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(files::naming(path)),
    }
}

impl Keeper<'_> {
    fn mark(&self, prefix: &str, apply: &str) -> PathBuf {
        self.workspace.path(&format!("{prefix}{apply}"))
    }

    fn marks(&self, prefix: &str) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.workspace.path(""))?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries
            .iter()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(fs::DirEntry::path)
            .collect())
    }

    fn has_begun(&self, apply: &str) -> bool {
        [BEGUN, ENDED].iter().any(|prefix| self.mark(prefix, apply).exists())
    }

    fn sync(&self) -> io::Result<()> {
        File::open(self.workspace.path(""))?.sync_all()
    }

    /// A state that may take the place of control's copy.
    fn successor(&self, bytes: Vec<u8>) -> Option<(Version, Vec<u8>)> {
        let follows =
            |version: &Version| self.order.state.as_ref().is_none_or(|own| version.position.follows(&own.position));
        Some((Version::of(&bytes).ok().filter(follows)?, bytes))
    }

    /// Says whether it may take the place of control's copy.
    pub fn offer(&self, outcome: &mut Outcome, bytes: Vec<u8>) -> bool {
        let Some((version, bytes)) = self.successor(bytes) else { return false };
        if self.order.state.as_ref().is_none_or(|own| own.digest != version.digest) {
            (outcome.reply.written, outcome.written) = (Some(version), bytes);
        }
        true
    }

    fn report_fork(outcome: &mut Outcome, apply: &str, bytes: Vec<u8>) {
        if let Ok(version) = Version::of(&bytes) {
            (outcome.reply.fork, outcome.fork) = (Some(Fork { apply: apply.to_owned(), version }), bytes);
        }
    }

    /// Puts aside the state of an apply that control has gone on without. It is sent until control has it.
    fn put_fork_aside(&self, outcome: &mut Outcome) -> anyhow::Result<()> {
        let Some(apply) = self.order.abandoned.iter().find(|apply| self.has_begun(apply)) else { return Ok(()) };
        let (state, aside) = (self.workspace.state(), self.mark("fork.", apply));
        if state.exists() && !aside.exists() {
            fs::rename(state, &aside)?;
        }
        let differs = |bytes: &Vec<u8>| self.order.state.as_ref().is_none_or(|own| own.digest != digest(bytes));
        if let Some(bytes) = read_if_there(&aside)?.filter(differs) {
            Self::report_fork(outcome, apply, bytes);
        }
        Ok(())
    }

    /// Before a plan. Leaves the state that counts in the workspace's file. `copy` has control's.
    pub fn adopt(&self, copy: &Path, outcome: &mut Outcome) -> anyhow::Result<()> {
        self.put_fork_aside(outcome)?;
        let (path, local) = (self.workspace.state(), read_if_there(&self.workspace.state())?);
        let is_controls = local.as_deref().map(digest) == self.order.state.as_ref().map(|own| own.digest.clone());
        let mut is_good = is_controls;
        if let Some(apply) = &self.order.awaited {
            // Control awaits only an apply that has started. So the folder is new, or an earlier copy has come back.
            let is_unknown = !apply.is_empty() && !self.has_begun(apply);
            is_good = is_controls || local.is_some_and(|local| self.offer(outcome, local));
            // The embedded engine records each step before it takes it, so only a command can be in doubt.
            let is_resumable = is_good
                && self.order.engine == Engine::Embedded
                && read_if_there(&path)?
                    .and_then(|state| embedded::parse_state(&state))
                    .is_some_and(|state| embedded::is_resumable(&state));
            let was_cut = !is_resumable && !self.marks(&format!("{BEGUN}{apply}"))?.is_empty();
            outcome.reply.is_complete = Some(!is_unknown && !was_cut && (is_good || apply.is_empty()));
        }
        if is_good {
            return Ok(());
        }
        if path.exists() {
            fs::rename(&path, self.workspace.path("state.replaced.json"))?;
        }
        if let Some(own) = &self.order.state {
            let bytes = fs::read(copy).context("control's copy of the state is not on the machine")?;
            ensure!(digest(&bytes) == own.digest, "control's copy of the state is damaged on the machine");
            files::write_private(&path, bytes)?;
        }
        Ok(())
    }

    fn apply(&self) -> &str {
        self.order.awaited.as_deref().unwrap_or_default()
    }

    pub fn begin(&self) -> io::Result<()> {
        [self.marks(BEGUN)?, self.marks(ENDED)?].concat().iter().try_for_each(fs::remove_file)?;
        File::create(self.mark(BEGUN, self.apply()))?;
        self.sync()
    }

    /// After an apply, whose state is in the workspace's file or in a backend.
    pub fn end(&self, applied: &mut Applied, is_here: bool, outcome: &mut Outcome) {
        let (path, mut is_on_disk) = (self.workspace.state(), true);
        let is_saved = match (applied.rescued.take(), is_here) {
            (None, false) => true,
            (Some(rescued), false) => {
                Self::report_fork(outcome, self.apply(), rescued);
                false
            }
            (Some(rescued), true) if self.offer(outcome, rescued.clone()) => {
                is_on_disk = files::write_private(&path, &rescued).is_ok();
                true
            }
            (rescued, true) => match read_if_there(&path) {
                Ok(Some(local)) => self.offer(outcome, local) && rescued.is_none(),
                Ok(None) => self.order.state.is_none() && rescued.is_none(),
                Err(_) => false,
            },
        };
        outcome.reply.is_complete = Some(applied.is_recorded && is_saved);
        if applied.is_recorded && is_saved && is_on_disk {
            // If this fails and the reply is lost too, a person is asked.
            let _ =
                fs::rename(self.mark(BEGUN, self.apply()), self.mark(ENDED, self.apply())).and_then(|()| self.sync());
        }
    }
}
