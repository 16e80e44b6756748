//! The agent's supervisors. Starting one costs more than most jobs, so one that is done waits a little for the next.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    os::{
        fd::OwnedFd,
        unix::{fs::fchown, net::UnixStream},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    net::unix::pipe::Receiver,
    process::{Child, Command},
};

use super::accounts::Account;
use crate::supervisor::{self, Link};

const IDLE: Duration = Duration::from_secs(5);

/// Dropping it closes the link, upon which the supervisor kills its job and exits.
pub struct Supervisor {
    pub process: Child,
    pub link: Link,
    /// Its jobs inherit its own stdout and stderr. No process of one job is left when the next begins.
    pub stdout: Receiver,
    pub stderr: Receiver,
}

pub struct Pool {
    /// What stands between this program and `supervise` on a command line.
    words: Vec<String>,
    /// By user, who owns the pipes; each with when it became idle.
    idle: Mutex<HashMap<String, Vec<(Supervisor, Instant)>>>,
}

impl Pool {
    /// What stands between this program and the agent's own subcommands.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.words.iter().map(String::as_str)
    }
    pub fn new(words: &[&str]) -> Self {
        Self { words: words.iter().map(|word| (*word).to_owned()).collect(), idle: Mutex::default() }
    }

    pub fn take(&self, account: &Account) -> io::Result<Supervisor> {
        while let Some((mut idle, _)) = self.idle.lock().get_mut(&account.name).and_then(Vec::pop) {
            if idle.process.try_wait()?.is_none() {
                return Ok(idle);
            }
        }
        let ((own, theirs), stdout, stderr) = (UnixStream::pair()?, io::pipe()?, io::pipe()?);
        // Otherwise a job could not open /dev/stdout.
        for (_, writer) in [&stdout, &stderr] {
            fchown(writer, account.other.as_ref().map(|user| user.uid), None)?;
        }
        // This is the running program even after an upgrade has replaced its file, so both ends speak alike.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(supervisor::NAME).args(&self.words).arg("supervise");
        command.env_clear().envs(std::env::var_os("TMPDIR").map(|dir| ("TMPDIR", dir)));
        Ok(Supervisor {
            process: command.stdin(OwnedFd::from(theirs)).stdout(stdout.1).stderr(stderr.1).spawn()?,
            link: Link::new(own)?,
            stdout: Receiver::from_owned_fd(stdout.0.into())?,
            stderr: Receiver::from_owned_fd(stderr.0.into())?,
        })
    }

    pub fn put_back(&self, account: &Account, supervisor: Supervisor) {
        self.idle.lock().entry(account.name.clone()).or_default().push((supervisor, Instant::now()));
    }

    pub async fn dismiss_idle(&self) -> Infallible {
        loop {
            tokio::time::sleep(IDLE).await;
            self.idle.lock().values_mut().for_each(|idle| idle.retain(|(_, since)| since.elapsed() < IDLE));
        }
    }
}
