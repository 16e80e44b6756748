//! The agent's hold on one supervisor.

use std::{
    fs, io,
    os::unix::net,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use outrigger_proto::v1::end;
use tokio::{
    io::AsyncWriteExt,
    net::{UnixStream, unix::OwnedWriteHalf},
    process::Child,
};

use crate::supervisor::{DISMISSAL, Identity, News, Order, Outcome, ending, link, tree};

static IS_LEAVING: AtomicBool = AtomicBool::new(false);

/// From now on a supervisor that is dropped keeps its job, for the next agent.
pub fn leave_jobs() {
    IS_LEAVING.store(true, Ordering::Relaxed);
}

pub fn is_leaving() -> bool {
    IS_LEAVING.load(Ordering::Relaxed)
}

pub enum Process {
    /// Its pid is its own until it is reaped.
    Child(Child),
    /// An earlier agent started it.
    Adopted(Identity),
    /// It has exited, and left this file.
    Gone(PathBuf),
}

impl Process {
    fn pid(&self) -> Option<i32> {
        match self {
            Self::Child(child) => child.id().map(|pid| pid as i32),
            Self::Adopted(identity) => Some(identity.pid),
            Self::Gone(_) => None,
        }
    }

    fn signal(&self, signal: Signal) {
        match (self, self.pid()) {
            (Self::Adopted(identity), _) => identity.signal(signal),
            (_, pid) => pid.into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), signal)),
        }
    }
}

/// Dropping it has the supervisor kill its job and exit, unless the agent is leaving.
pub struct Orders {
    pub process: Process,
    socket: Option<OwnedWriteHalf>,
    /// Nothing that it holds is needed any more.
    pub is_settled: bool,
}

impl Orders {
    /// If the supervisor has died, its news says so.
    pub async fn send(&mut self, order: &Order) {
        // A supervisor that has been stopped would let its job outlast the lease.
        self.process.signal(Signal::SIGCONT);
        if let Some(socket) = &mut self.socket {
            let _ = socket.write_all(&link::framed(order)).await;
        }
    }
}

impl Drop for Orders {
    fn drop(&mut self) {
        if self.is_settled || !is_leaving() {
            self.process.signal(DISMISSAL);
            self.process.signal(Signal::SIGCONT);
            if let Process::Gone(file) = &self.process {
                let _ = fs::remove_file(file);
            }
        }
    }
}

pub struct Reports {
    frames: Option<link::Frames>,
    /// What a supervisor that has exited left.
    left: Option<News>,
    session: Option<i32>,
}

impl Reports {
    /// If the supervisor has died, this kills its job, and gives that as the outcome. It is safe to cancel.
    pub async fn next(&mut self) -> News {
        if let Some(news) = self.left.take() {
            return news;
        }
        if let Some(frames) = &mut self.frames
            && let Some(news) = link::receive(frames).await
        {
            return news;
        }
        if let Some(session) = self.session {
            tree::kill_session(session).await;
        }
        let end = ending(end::Outcome::Lost, None, "its supervisor died");
        News { outcome: Some(Outcome { end, ..Outcome::default() }), ..News::default() }
    }
}

pub struct Supervisor {
    pub orders: Orders,
    pub reports: Reports,
}

impl Supervisor {
    pub fn connected(process: Process, socket: net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (frames, socket) = UnixStream::from_std(socket)?.into_split();
        Ok(Self {
            reports: Reports { frames: Some(link::frames(frames)), left: None, session: process.pid() },
            orders: Orders { process, socket: Some(socket), is_settled: false },
        })
    }

    pub fn gone(file: PathBuf, news: News) -> Self {
        Self {
            reports: Reports { frames: None, left: Some(news), session: None },
            orders: Orders { process: Process::Gone(file), socket: None, is_settled: false },
        }
    }
}
