//! The process between an agent and a job. It has one job at a time, and adopts that job's orphans, so every process of
//! the job is its descendant. It owns the job's output, its end and its deadlines, so the job goes on when the agent dies.
//! The next agent finds it by its socket in `supervisors/`.

mod identity;
mod job;
pub mod link;
mod output;
mod start;
pub mod tree;

use std::{
    ffi::CString,
    fs::{self, File},
    future::pending,
    io,
    os::{fd::AsFd, unix::fs::fchown},
    path::Path,
    time::Duration,
};

use bytes::{Buf, Bytes};
pub use identity::{Identity, boot_id};
pub use job::ending;
pub use link::{Greeting, Launch, News, Order, Outcome, SAFE_STEP_BYTES, Stop, User, Variable};
use nix::{
    sys::{prctl, signal::Signal},
    unistd::{dup2_stderr, dup2_stdout, getpid, setsid},
};
use outrigger_identity::files;
use outrigger_proto::v1::{End, Stream, end};
use outrigger_worker::{Secrets, clock};
use prost::Message;
pub use start::enter;
use tempfile::TempPath;
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixListener, UnixStream,
        unix::{OwnedWriteHalf, pipe::Receiver},
    },
    signal::unix::{SignalKind, signal},
};

use self::{
    job::{CUT_OFF, Processes, Progress, TICK},
    output::Held,
};

/// Without "outrigger", so that killing the agent by its name spares those that clean up after it.
pub const NAME: &str = "job-supervisor";
/// The variable that names the directory of the sockets.
pub const DIR: &str = "OUTRIGGER_SUPERVISORS";
/// What follows a supervisor's identity in the name of the file that it leaves.
pub const ENDED: &str = ".ended";
/// It has the supervisor kill its job, keep nothing of it, and exit.
pub const DISMISSAL: Signal = Signal::SIGUSR1;
const READ_BYTES: usize = 64 * 1024;
/// The most that a pipe can hold, and so the most that a command can have left in one.
const PIPE_BYTES: usize = 1024 * 1024;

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

struct Job {
    /// Until it has ended; with its script's file.
    running: Option<(Processes, Option<TempPath>)>,
    output: Held,
    outcome: Option<Outcome>,
    began: Duration,
    tag: Vec<u8>,
    orphan_timeout: Duration,
    ends_with: Option<Identity>,
}

impl Job {
    fn start(launch: Launch, deadline: Duration) -> Self {
        let secrets = launch.env.iter().filter(|variable| variable.is_secret && !launch.tag.is_empty());
        let secrets: std::collections::BTreeMap<_, _> =
            secrets.map(|it| (it.name.clone(), it.value.clone().into())).collect();
        let secrets = if secrets.is_empty() { Ok(Secrets::default()) } else { Secrets::new(secrets) };
        let began = clock::now();
        let started = match &secrets {
            Err(why) => Err(ending(end::Outcome::Failed, None, format!("its secrets cannot be masked: {why}"))),
            Ok(_) if began >= deadline => Err(ending(end::Outcome::Lost, None, CUT_OFF)),
            Ok(_) => {
                start::start(&launch).map(|(first, script)| (Processes::new(first, &launch, began, deadline), script))
            }
        };
        let mut job = Self {
            running: None,
            output: Held::new(secrets.unwrap_or_default(), launch.output_limit),
            outcome: None,
            began,
            orphan_timeout: Duration::from_millis(launch.orphan_timeout_ms),
            ends_with: Identity::parse(&launch.ends_with),
            tag: launch.tag,
        };
        match started {
            Ok(running) => job.running = Some(running),
            Err(end) => job.finish(end, None, true, true),
        }
        job
    }

    fn finish(&mut self, mut end: End, remark: Option<String>, left_nothing: bool, ended_unasked: bool) {
        self.output.finish(&mut end, remark);
        let ran_for_ms = clock::now().saturating_sub(self.began).as_millis() as u64;
        self.outcome = Some(Outcome { end, left_nothing, ended_unasked, ran_for_ms });
    }

    /// Gives how soon to look again, if it still runs.
    fn advance(&mut self, pipes: &[(Stream, Receiver); 2], buffer: &mut [u8]) -> Option<Duration> {
        let left_nothing = match self.running.as_mut()?.0.advance(clock::now()) {
            Progress::Running(pause) => return Some(pause),
            Progress::Ended { left_nothing } => left_nothing,
        };
        // The pipes do not block. They are read directly, since tokio may not have heard yet that they are readable.
        for (stream, pipe) in pipes {
            let mut left = PIPE_BYTES;
            while left > 0
                && let Ok(bytes @ 1..) = nix::unistd::read(pipe.as_fd(), buffer)
            {
                left = left.saturating_sub(bytes);
                self.output.write(*stream, &buffer[..bytes], false);
            }
        }
        let (processes, _script) = self.running.take()?;
        self.finish(processes.end(left_nothing), processes.remark(), left_nothing, processes.ended_unasked());
        None
    }

    fn obey(&mut self, order: &Order) {
        self.output.forget_before(order.safe_through);
        let Some((processes, _)) = &mut self.running else { return };
        if order.deadline_ms != 0 {
            processes.renew(Duration::from_millis(order.deadline_ms));
        }
        if order.stop() != Stop::None {
            processes.stop(order.stop(), clock::now());
        }
    }

    fn greeting(&self) -> Greeting {
        Greeting {
            tag: self.tag.clone(),
            deadline_ms: self.running.as_ref().map_or(0, |(processes, _)| processes.deadline.as_millis() as u64),
            age_ms: clock::now().saturating_sub(self.began).as_millis() as u64,
            has_ended: self.outcome.is_some(),
        }
    }

    /// Leaves what an agent would have been told in a file.
    fn save(&mut self, path: &str) -> io::Result<()> {
        self.output.rewind();
        let output = std::iter::repeat_with(|| self.output.unsent()).take_while(|chunks| !chunks.is_empty()).flatten();
        let news = News { output: output.collect(), greeting: Some(self.greeting()), outcome: self.outcome.clone() };
        files::write_private(Path::new(path), news.encode_to_vec())
    }

    /// What it does with no agent, since `alone_since`. Says whether the supervisor has nothing left to do.
    fn fend(&mut self, name: &str, is_dismissed: bool, alone_since: &mut Duration) -> bool {
        let can_be_found = !is_dismissed && !self.tag.is_empty() && Path::new(name).exists();
        let Some((processes, _)) = &mut self.running else {
            // On a full disk it waits for an agent, and goes on trying.
            return !can_be_found || self.save(&format!("{name}{ENDED}")).is_ok();
        };
        let now = clock::now();
        if !can_be_found || self.ends_with.as_ref().is_some_and(|owner| !owner.is_alive()) {
            processes.renew(Duration::ZERO);
        } else if File::open(".").is_ok_and(|dir| dir.try_lock_shared().is_err()) {
            // An upgrade holds the lock, and some agent will come.
            *alone_since = now;
        } else if now >= *alone_since + self.orphan_timeout {
            processes.stop(Stop::Orphaned, now);
        }
        false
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
        let has_room = job.as_ref().is_some_and(|job| job.running.is_some() && (job.output.has_room() || is_dismissed));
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
