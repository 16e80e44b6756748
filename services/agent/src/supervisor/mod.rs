//! The process between an agent and a job. It has one job at a time, and adopts that job's orphans, so every process of
//! the job is its descendant. It kills them all when the agent dies or the lease runs out, whatever the agent is doing.

mod link;
mod start;
pub mod tree;

use std::{
    ffi::CString,
    io,
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    time::Duration,
};

pub use link::{Launch, Link, Order, Outcome, User, Variable};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::{Pid, setsid},
};
use outrigger_worker::clock;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{self, SignalKind, signal};

/// Without "outrigger", so that killing the agent by its name spares those that clean up after it.
pub const NAME: &str = "job-supervisor";
/// How long what a command leaves behind may go on: time for a `tee` to flush.
const LINGER: Duration = Duration::from_secs(2);
/// From SIGTERM to SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(10);
/// A process that outlasts SIGKILL by this is stuck in the kernel, or is not ours to kill.
const KILL_PATIENCE: Duration = Duration::from_millis(1500);
/// tokio's timers skip a suspend, so the lease's clock is read at least this often.
const TICK: Duration = Duration::from_millis(250);
/// How often SIGKILL is sent again, for processes that were forked meanwhile.
const KILL_TICK: Duration = Duration::from_millis(20);
const NEVER: Duration = Duration::MAX;

/// The agent is at the other end of stdin.
pub async fn serve() -> io::Result<()> {
    setsid().and(prctl::set_name(&CString::new(NAME)?))?;
    match prctl::set_child_subreaper(true) {
        // Every Linux has it, but qemu-user 7.2 does not pass it on.
        Err(nix::Error::EINVAL) => eprintln!("warning: under this emulator, a job's orphaned processes outlive it"),
        result => result?,
    }
    // Only the agent's end ends it. These are handled rather than ignored, since a job would inherit that.
    let _unheeded = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    let (mut deaths, mut link) =
        (signal(SignalKind::child())?, Link::new(io::stdin().as_fd().try_clone_to_owned()?.into())?);
    while let Ok(Order { launch, deadline_ms, .. }) = link.receive().await {
        // One with no launch crossed the last outcome.
        let Some(launch) = launch else { continue };
        let deadline = Duration::from_millis(deadline_ms);
        let outcome = match (clock::now() < deadline).then(|| start::start(&launch)) {
            Some(Ok((first, _script))) => {
                follow(first, deadline, Duration::from_millis(launch.grace_ms), &mut link, &mut deaths).await
            }
            Some(Err(outcome)) => outcome,
            None => outcome(None, true),
        };
        if link.send(&outcome).await.is_err() || !outcome.left_nothing {
            break;
        }
    }
    Ok(())
}

/// Says whether any descendant is left.
fn reap(first: Pid, status: &mut Option<ExitStatus>) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, ended))) if pid.as_raw_pid() == first.as_raw() => {
                _ = status.get_or_insert(ExitStatus::from_raw(ended.as_raw()))
            }
            Ok(Some(_)) => {}
            other => return other.is_ok(),
        }
    }
}

async fn follow(
    first: Pid,
    mut deadline: Duration,
    grace: Duration,
    link: &mut Link,
    deaths: &mut unix::Signal,
) -> Outcome {
    let (mut status, mut lost, mut term_at, mut kill_at) = (None, false, NEVER, NEVER);
    let (mut was_asked, mut left_behind, mut grace_ends_at) = (false, String::new(), None);
    let left_nothing = loop {
        if !reap(first, &mut status) {
            break true;
        }
        let now = clock::now();
        if status.is_some() {
            term_at = term_at.min(now + LINGER);
        }
        lost |= now >= deadline && status.is_none();
        let is_in_grace = !grace.is_zero() && status.is_none() && now >= deadline.min(term_at) && {
            now < *grace_ends_at.get_or_insert_with(|| {
                let _ = kill(first, Signal::SIGTERM);
                now + grace
            })
        };
        if now >= deadline && !is_in_grace {
            kill_at = kill_at.min(now);
        }
        if now >= kill_at {
            tree::kill_descendants();
            if now > kill_at + KILL_PATIENCE {
                break false;
            }
        } else if now >= term_at && kill_at == NEVER && !is_in_grace {
            let terminated = tree::terminate_descendants();
            if !was_asked {
                left_behind = terminated;
            }
            kill_at = now + TERM_GRACE;
        }
        let pause = if is_in_grace { TICK } else { kill_at.min(deadline).saturating_sub(now).clamp(KILL_TICK, TICK) };
        tokio::select! {
            biased;
            order = link.receive::<Order>(), if now < deadline => match order {
                Ok(order) if order.terminate => {
                    (deadline, term_at) = (Duration::from_millis(order.deadline_ms), now);
                    was_asked |= status.is_none();
                }
                Ok(order) => deadline = Duration::from_millis(order.deadline_ms),
                Err(_) => deadline = Duration::ZERO,
            },
            _ = deaths.recv() => {}
            () = tokio::time::sleep(pause) => {}
        }
    };
    Outcome { ended_unasked: !was_asked, left_behind, ..outcome(status.filter(|_| !lost), left_nothing) }
}

/// One with no status was given up.
fn outcome(status: Option<ExitStatus>, left_nothing: bool) -> Outcome {
    let (exit_code, reason) = match status.map(|status| (status.code(), status.signal().unwrap_or_default())) {
        Some((Some(code), _)) => (code, format!("it exited with code {code}")),
        Some((None, number)) => {
            let name = Signal::try_from(number).map_or_else(|_| number.to_string(), |signal| signal.to_string());
            (128 + number, format!("it was killed by signal {name}"))
        }
        None if left_nothing => (0, "its worker was cut off for longer than lostAfter".into()),
        None => (0, "a process of it could not be killed".into()),
    };
    Outcome { exit_code, reason, lost: status.is_none(), left_nothing, ..Outcome::default() }
}
