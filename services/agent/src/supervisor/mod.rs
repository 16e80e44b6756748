//! The process between an agent and a job. It has one job at a time, and adopts that job's orphans, so every process of
//! the job is its descendant. It owns the job's output, its end and its deadlines, so the job goes on when the agent dies.
//! The next agent finds it by its socket in `supervisors/`.

mod charge;
mod identity;
mod job;
pub mod link;
mod output;
mod start;
pub mod tree;

use std::{
    ffi::CString,
    fs,
    future::pending,
    io,
    os::{fd::AsFd, unix::fs::fchown},
    time::Duration,
};

use bytes::{Buf, Bytes};
pub use identity::{Identity, boot_id};
pub use job::{ending, spoil};
pub use link::{Greeting, Launch, News, Order, Outcome, SAFE_STEP_BYTES, Stop, User, Variable};
use nix::{
    sys::{prctl, signal::Signal},
    unistd::{dup2_stderr, dup2_stdout, getpid, setsid},
};
use outrigger_proto::v1::Stream;
use outrigger_worker::clock;
pub use start::enter;
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixListener, UnixStream,
        unix::{OwnedWriteHalf, pipe::Receiver},
    },
    signal::unix::{SignalKind, signal},
};

use self::{charge::Job, job::TICK};

/// Without "outrigger", so that killing the agent by its name spares those that clean up after it.
pub const NAME: &str = "job-supervisor";
/// The variable that names the directory of the sockets.
pub const DIR: &str = "OUTRIGGER_SUPERVISORS";
/// What follows a supervisor's identity in the name of the file that it leaves.
pub const ENDED: &str = ".ended";
/// It has the supervisor kill its job, keep nothing of it, and exit.
pub const DISMISSAL: Signal = Signal::SIGUSR1;
const READ_BYTES: usize = 64 * 1024;

struct Agent {
    orders: link::Frames,
    socket: OwnedWriteHalf,
    unwritten: Bytes,
    has_outcome: bool,
}

impl Agent {
    fn new(socket: UnixStream, unwritten: Bytes) -> Self {
        let (orders, socket) = socket.into_split();
        Self { orders: link::frames(orders), socket, unwritten, has_outcome: false }
    }

    /// Passes on the job's news, and gives the next order; or nothing, once the agent has gone. It is safe to cancel.
    async fn converse(&mut self, mut job: Option<&mut Job>) -> Option<Order> {
        loop {
            if let Some(job) = job.as_mut().filter(|_| self.unwritten.is_empty()) {
                let output = job.output.unsent();
                let outcome = job.outcome.clone().filter(|_| job.output.is_all_sent() && !self.has_outcome);
                self.has_outcome |= outcome.is_some();
                if !output.is_empty() || outcome.is_some() {
                    self.unwritten = link::framed(&News { greeting: None, output, outcome });
                }
            }
            tokio::select! {
                biased;
                order = link::receive(&mut self.orders) => return order,
                written = self.socket.write(&self.unwritten), if !self.unwritten.is_empty() => self.unwritten.advance(written.ok()?),
            }
        }
    }
}

/// Its jobs inherit its own stdout and stderr. No process of one job is left when the next begins.
fn own_pipes() -> io::Result<[(Stream, Receiver); 2]> {
    let (stdout, stderr) = (io::pipe()?, io::pipe()?);
    dup2_stdout(&stdout.1).and(dup2_stderr(&stderr.1))?;
    let [stdout, stderr] = [stdout.0, stderr.0].map(|pipe| Receiver::from_owned_fd(pipe.into()));
    Ok([(Stream::Stdout, stdout?), (Stream::Stderr, stderr?)])
}

/// The first agent is at the other end of stdin.
pub async fn serve() -> io::Result<()> {
    setsid().and(prctl::set_name(&CString::new(NAME)?))?;
    let pipes = own_pipes()?;
    match prctl::set_child_subreaper(true) {
        // Every Linux has it, but qemu-user 7.2 does not pass it on.
        Err(nix::Error::EINVAL) => eprintln!("warning: under this emulator, a job's orphaned processes outlive it"),
        result => result?,
    }
    // These are handled rather than ignored, since a job would inherit that.
    let _unheeded = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let (mut deaths, mut dismissal) = (signal(SignalKind::child())?, signal(SignalKind::from_raw(DISMISSAL as i32))?);
    let first = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    first.set_nonblocking(true)?;
    let mut agent = Some(Agent::new(UnixStream::from_std(first)?, Bytes::new()));
    // Where there can be no socket, as on a full disk, its jobs end with its agent.
    let name = Identity::of(getpid().as_raw()).map(|own| own.to_string()).unwrap_or_default();
    let entered = std::env::var_os(DIR).and_then(|dir| std::env::set_current_dir(dir).ok());
    let listener = entered.and_then(|()| UnixListener::bind(&name).ok());

    let (mut job, mut buffer) = (None::<Job>, vec![0; READ_BYTES]);
    let (mut is_dismissed, mut alone_since, mut has_owner) = (false, Duration::ZERO, false);
    loop {
        let mut pause = job.as_mut().and_then(|job| job.advance(&pipes, &mut buffer));
        if agent.is_none() {
            if job.as_mut().is_none_or(|job| job.fend(&name, is_dismissed, &mut alone_since)) {
                break;
            }
            pause = job.as_mut().and_then(|job| job.advance(&pipes, &mut buffer)).or(Some(TICK));
        }
        let has_room = job.as_ref().is_some_and(|job| job.is_running() && (job.output.has_room() || is_dismissed));
        let readable = async |index: usize| pipes[index].1.readable().await.map(|()| &pipes[index]);
        let pipe = tokio::select! {
            _ = dismissal.recv() => {
                (is_dismissed, agent) = (true, None);
                continue;
            }
            order = async { agent.as_mut()?.converse(job.as_mut()).await }, if agent.is_some() => {
                match (order, &mut agent) {
                    (Some(Order { launch: Some(launch), deadline_ms, .. }), Some(agent)) => {
                        // Otherwise a job could not open /dev/stdout. A supervisor's jobs all have one user.
                        if let Some(user) = launch.user.as_ref().filter(|_| !std::mem::replace(&mut has_owner, true)) {
                            fchown(io::stdout(), Some(user.uid), None).and(fchown(io::stderr(), Some(user.uid), None))?;
                        }
                        agent.has_outcome = false;
                        job = Some(Job::start(launch, Duration::from_millis(deadline_ms)));
                    }
                    (Some(order), _) => job.iter_mut().for_each(|job| job.obey(&order)),
                    (None, _) => (agent, alone_since) = (None, clock::now()),
                }
                continue;
            }
            accepted = async { match &listener { Some(listener) => listener.accept().await, None => pending().await } }, if agent.is_none() && !is_dismissed => {
                if let Some(((socket, _), job)) = accepted.ok().zip(job.as_mut()) {
                    job.output.rewind();
                    agent = Some(Agent::new(socket, link::framed(&News { greeting: Some(job.greeting()), ..News::default() })));
                }
                continue;
            }
            Ok(pipe) = readable(0), if has_room => pipe,
            Ok(pipe) = readable(1), if has_room => pipe,
            _ = deaths.recv() => continue,
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => continue,
        };
        if let (Ok(bytes), Some(job), false) = (pipe.1.try_read(&mut buffer), &mut job, is_dismissed) {
            job.output.write(pipe.0, &buffer[..bytes], false);
        }
    }
    listener.inspect(|_| _ = fs::remove_file(&name));
    Ok(())
}
