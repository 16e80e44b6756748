//! The agent's supervisors. Starting one costs more than most jobs, so one that is done waits a little for the next.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::process::Command;

use super::handle::{Process, Supervisor};
use crate::supervisor::{self, Launch, Order};

const IDLE: Duration = Duration::from_secs(5);

/// What all of an agent's supervisors have in common.
#[derive(Clone)]
pub struct Terms {
    /// What stands between this program and its own subcommands on a command line.
    pub words: Vec<String>,
    /// Where their sockets are.
    pub dir: PathBuf,
    /// These two are as in a `Launch`.
    pub orphan_timeout: Duration,
    pub ends_with: String,
}

pub struct Pool {
    pub terms: Terms,
    /// By user, who owns the pipes; each with when it became idle.
    idle: Mutex<HashMap<String, Vec<(Supervisor, Instant)>>>,
}

impl Pool {
    pub fn new(terms: Terms) -> Self {
        Self { terms, idle: Mutex::default() }
    }

    fn take(&self, user: &str) -> io::Result<Supervisor> {
        while let Some((mut idle, _)) = self.idle.lock().get_mut(user).and_then(Vec::pop) {
            if let Process::Child(child) = &mut idle.orders.process
                && child.try_wait()?.is_none()
            {
                idle.orders.is_settled = false;
                return Ok(idle);
            }
        }
        let (own, theirs) = UnixStream::pair()?;
        // This is the running program even after an upgrade has replaced its file, so both ends speak alike.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(supervisor::NAME).args(&self.terms.words).arg("supervise");
        command
            .env_clear()
            .envs(std::env::var_os("TMPDIR").map(|dir| ("TMPDIR", dir)))
            .env(supervisor::DIR, &self.terms.dir);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Supervisor::connected(Process::Child(child), own)
    }

    /// `deadline` is when its lease runs out, if it has one.
    pub async fn launch(&self, user: &str, launch: Launch, deadline: Option<Duration>) -> Result<Supervisor, String> {
        let mut supervisor = self.take(user).map_err(|error| format!("cannot start a supervisor: {error}"))?;
        let Terms { orphan_timeout, ends_with, .. } = &self.terms;
        let launch =
            Launch { orphan_timeout_ms: orphan_timeout.as_millis() as u64, ends_with: ends_with.clone(), ..launch };
        let deadline_ms = deadline.map_or(u64::MAX, |deadline| deadline.as_millis() as u64);
        supervisor.orders.send(&Order { launch: Some(launch), deadline_ms, ..Order::default() }).await;
        Ok(supervisor)
    }

    /// For one whose job has ended, once nothing of that can be lost. It is used again if its job left nothing behind.
    pub fn release(&self, user: &str, mut supervisor: Supervisor, left_nothing: bool) {
        supervisor.orders.is_settled = true;
        if left_nothing && matches!(supervisor.orders.process, Process::Child(_)) {
            self.idle.lock().entry(user.to_owned()).or_default().push((supervisor, Instant::now()));
        }
    }

    pub fn dismiss_all(&self) {
        self.idle.lock().clear();
    }

    pub async fn dismiss_idle(&self) -> Infallible {
        loop {
            tokio::time::sleep(IDLE).await;
            self.idle.lock().values_mut().for_each(|idle| idle.retain(|(_, since)| since.elapsed() < IDLE));
        }
    }
}
