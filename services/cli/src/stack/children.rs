//! The processes that a stack starts, restarts and stops.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use outrigger_agent::users::User;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::until;
use crate::output::note;

/// A child that keeps dying is started no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);
const STOP_TIMEOUT: Duration = Duration::from_secs(25);
/// A log that is larger is moved to `NAME.log.1`, in place of the one before.
const MAX_LOG_BYTES: u64 = 64 * 1024 * 1024;

/// This program, even after a new build has replaced its file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

fn end_of(log: &Path) -> String {
    let mut end = Vec::new();
    if let Ok(mut file) = File::open(log) {
        let _ = file.seek(SeekFrom::End(-8192));
        let _ = file.read_to_end(&mut end);
    }
    String::from_utf8_lossy(&end).into_owned()
}

/// The error with which a child last ended, if it has logged nothing since.
pub fn last_error(log: &Path) -> Option<String> {
    end_of(log).lines().last()?.strip_prefix("error: ").map(str::to_owned)
}

struct Process {
    name: &'static str,
    /// For [`super::Exec`].
    arguments: Vec<OsString>,
    stop: Signal,
    stdin: Option<OwnedFd>,
    child: Option<Child>,
    started: Instant,
}

pub struct Children {
    logs: PathBuf,
    processes: RefCell<Vec<Process>>,
    pids: watch::Sender<BTreeMap<&'static str, u32>>,
    /// Until all is ready, a child that dies has failed to start.
    restarting: Cell<bool>,
}

impl Children {
    pub fn new(logs: PathBuf) -> Self {
        Self { logs, processes: RefCell::default(), pids: watch::Sender::default(), restarting: Cell::new(false) }
    }

    fn log(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    /// A command for [`super::Exec`], which logs as `name`. It gets a process group of its own, so that Ctrl-C
    /// reaches only this process, which then stops the children in order.
    pub fn command(&self, name: &str, arguments: &[OsString]) -> std::io::Result<Command> {
        let log = File::options().create(true).append(true).open(self.log(name))?;
        let mut command = Command::new(OWN_PROGRAM);
        command
            .arg("stack-exec")
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0);
        command.env_remove("OUTRIGGER_DATABASE_URL").env_remove("OUTRIGGER_TOKEN").env_remove("NOTIFY_SOCKET");
        Ok(command)
    }

    /// Says that a child failed, with the end of its log.
    pub fn failure(&self, name: &str, how: impl std::fmt::Display) -> anyhow::Error {
        if let Some(error) = last_error(&self.log(name)) {
            return anyhow!("{name} did not start: {error}");
        }
        let log = end_of(&self.log(name));
        let mut tail: Vec<_> = log.lines().rev().take(6).collect();
        tail.reverse();
        anyhow!("{name} did not start ({how}). The end of {}:\n{}", self.log(name).display(), tail.join("\n"))
    }

    fn spawn(&self, process: &mut Process) -> anyhow::Result<()> {
        let child = self.command(process.name, &process.arguments).and_then(|mut command| {
            if let Some(stdin) = &process.stdin {
                command.stdin(stdin.try_clone()?);
            }
            command.spawn()
        });
        let child = child.with_context(|| format!("cannot start {}", process.name))?;
        self.pids.send_modify(|pids| _ = pids.insert(process.name, child.id()));
        (process.child, process.started) = (Some(child), Instant::now());
        Ok(())
    }

    pub fn start(
        &self,
        name: &'static str,
        arguments: Vec<OsString>,
        stop: Signal,
        stdin: Option<OwnedFd>,
    ) -> anyhow::Result<()> {
        let mut process = Process { name, arguments, stop, stdin, child: None, started: Instant::now() };
        self.spawn(&mut process)?;
        self.processes.borrow_mut().push(process);
        Ok(())
    }

    /// Starts a command of this program.
    pub fn start_own(
        &self,
        name: &'static str,
        arguments: Vec<OsString>,
        user: Option<&User>,
        stdin: Option<OwnedFd>,
    ) -> anyhow::Result<()> {
        let all = super::exec::as_user(user).chain(["--".into(), OWN_PROGRAM.into()]).chain(arguments);
        self.start(name, all.collect(), Signal::SIGTERM, stdin)
    }

    /// A child keeps its log open, so that is copied and emptied rather than moved.
    pub fn rotate_logs(&self) {
        for log in self.processes.borrow().iter().map(|process| self.log(process.name)) {
            if log.metadata().is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
                let _ = fs::copy(&log, log.with_extension("log.1"));
                let _ = File::create(log);
            }
        }
    }

    /// From now on a child that dies is started again. Gives the pids.
    pub fn keep_alive(&self) -> watch::Receiver<BTreeMap<&'static str, u32>> {
        self.restarting.set(true);
        self.pids.subscribe()
    }

    /// Returns only when it cannot go on.
    pub async fn supervise(&self) -> anyhow::Error {
        let supervise = async {
            let mut deaths = signal(SignalKind::child())?;
            loop {
                let pause = if self.revive()? { Duration::from_millis(100) } else { Duration::MAX };
                let _ = tokio::time::timeout(pause, deaths.recv()).await;
            }
        };
        let Err::<std::convert::Infallible, _>(error) = supervise.await;
        error
    }

    /// Says whether some child still waits to be started again.
    fn revive(&self) -> anyhow::Result<bool> {
        let mut processes = self.processes.borrow_mut();
        for process in processes.iter_mut() {
            if let Some(status) = process.child.as_mut().map(Child::try_wait).transpose()?.flatten() {
                process.child = None;
                if !self.restarting.get() {
                    return Err(self.failure(process.name, status));
                }
                note(format_args!(
                    "{} ended ({status}); starting it again. See {}.",
                    process.name,
                    self.log(process.name).display()
                ));
            }
            if process.child.is_none() && process.started.elapsed() >= RESTART_INTERVAL {
                self.spawn(process)?;
            }
        }
        Ok(processes.iter().any(|process| process.child.is_none()))
    }

    /// The last started goes first, so the agent can still report, and the database goes last.
    pub async fn stop(&self) {
        for Process { child, stop, .. } in self.processes.take().into_iter().rev() {
            let Some(mut child) = child else { continue };
            let pid = Pid::from_raw(child.id() as i32);
            let _ = kill(pid, stop).and_then(|()| kill(pid, Signal::SIGCONT));
            if tokio::time::timeout(STOP_TIMEOUT, until(async || child.try_wait().transpose())).await.is_err() {
                let _ = killpg(pid, Signal::SIGKILL);
                let _ = child.wait();
            }
        }
    }
}
