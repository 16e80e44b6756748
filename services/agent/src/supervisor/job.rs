//! One job's processes: when they get which signal, and how that makes its end.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use outrigger_proto::v1::{End, end::Outcome};
use outrigger_worker::add_reason;
use rustix::process::{WaitOptions, wait};

use super::{Launch, Stop, tree};

/// How long what a command leaves behind may go on: time for a `tee` to flush.
const LINGER: Duration = Duration::from_secs(2);
/// From SIGTERM to SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(10);
/// A process that outlasts SIGKILL by this is stuck in the kernel, or is not ours to kill.
const KILL_PATIENCE: Duration = Duration::from_millis(1500);
/// tokio's timers skip a suspend, so the lease's clock is read at least this often.
pub const TICK: Duration = Duration::from_millis(250);
/// How often SIGKILL is sent again, for processes that were forked meanwhile.
const KILL_TICK: Duration = Duration::from_millis(20);
const NEVER: Duration = Duration::MAX;

pub const CUT_OFF: &str = "its worker was cut off for longer than lostAfter";

/// All times are on the lease's clock.
pub struct Processes {
    first: Pid,
    status: Option<ExitStatus>,
    pub deadline: Duration,
    /// The deadline had passed when it was last looked at, and no renewal brings it back.
    is_expired: bool,
    is_lost: bool,
    /// Why it was told to end, if its command had not ended by then.
    stop: Stop,
    timeout: Duration,
    timeout_at: Duration,
    grace: Duration,
    grace_ends_at: Option<Duration>,
    term_grace: Duration,
    term_at: Duration,
    kill_at: Duration,
    /// The processes that outlived a command which had ended by itself.
    left_behind: String,
}

pub enum Progress {
    /// Look again within this time.
    Running(Duration),
    Ended {
        left_nothing: bool,
    },
}

pub fn ending(outcome: Outcome, exit_code: Option<i32>, reason: impl Into<String>) -> End {
    End { outcome: outcome.into(), exit_code, reason: reason.into(), ..End::default() }
}

/// For what goes wrong after the command. A success becomes `outcome`, and any other end only gains the reason.
pub fn spoil(end: &mut End, outcome: Outcome, why: &str) {
    add_reason(end, why);
    if end.outcome() == Outcome::Succeeded {
        (end.outcome, end.exit_code) = (outcome.into(), None);
    }
}

impl Processes {
    pub fn new(first: Pid, launch: &Launch, now: Duration, deadline: Duration) -> Self {
        let timeout = Duration::from_millis(launch.timeout_ms);
        Self {
            first,
            status: None,
            deadline,
            is_expired: false,
            is_lost: false,
            stop: Stop::None,
            timeout,
            timeout_at: if timeout.is_zero() { NEVER } else { now + timeout },
            grace: Duration::from_millis(launch.grace_ms),
            grace_ends_at: None,
            term_grace: if launch.stop_timeout_ms == 0 {
                TERM_GRACE
            } else {
                Duration::from_millis(launch.stop_timeout_ms)
            },
            term_at: NEVER,
            kill_at: NEVER,
            left_behind: String::new(),
        }
    }

    pub fn renew(&mut self, deadline: Duration) {
        if !self.is_expired {
            self.deadline = deadline;
        }
    }

    /// The first reason stands.
    pub fn stop(&mut self, why: Stop, now: Duration) {
        self.term_at = self.term_at.min(now);
        if self.stop == Stop::None && self.status.is_none() {
            self.stop = why;
        }
    }

    /// Says whether any descendant is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, ended))) if pid.as_raw_pid() == self.first.as_raw() => {
                    _ = self.status.get_or_insert(ExitStatus::from_raw(ended.as_raw()))
                }
                Ok(Some(_)) => {}
                other => return other.is_ok(),
            }
        }
    }

    /// Whether its first process still has time to end the others itself. That time begins with the first call that finds it due.
    fn is_in_grace(&mut self, now: Duration) -> bool {
        if self.grace.is_zero() || self.status.is_some() || now < self.deadline.min(self.term_at) {
            return false;
        }
        now < *self.grace_ends_at.get_or_insert_with(|| {
            let _ = kill(self.first, Signal::SIGTERM);
            now + self.grace
        })
    }

    pub fn advance(&mut self, now: Duration) -> Progress {
        if !self.reap() {
            return Progress::Ended { left_nothing: true };
        }
        if self.status.is_some() {
            self.term_at = self.term_at.min(now + LINGER);
        } else if now >= self.timeout_at {
            self.stop(Stop::TimedOut, now);
        }
        self.is_expired |= now >= self.deadline;
        self.is_lost |= self.is_expired && self.status.is_none();
        if self.is_in_grace(now) {
            return Progress::Running(TICK);
        }
        if self.is_expired {
            self.kill_at = self.kill_at.min(now);
        }
        if now >= self.kill_at {
            tree::kill_descendants();
            if now > self.kill_at + KILL_PATIENCE {
                return Progress::Ended { left_nothing: false };
            }
        } else if now >= self.term_at && self.kill_at == NEVER {
            let terminated = tree::terminate_descendants();
            if self.ended_unasked() {
                self.left_behind = terminated;
            }
            self.kill_at = now + self.term_grace;
        }
        Progress::Running(self.kill_at.min(self.deadline).saturating_sub(now).clamp(KILL_TICK, TICK))
    }

    pub fn ended_unasked(&self) -> bool {
        self.stop == Stop::None
    }

    pub fn remark(&self) -> Option<String> {
        (!self.left_behind.is_empty()).then(|| format!("what it left running was killed: {}", self.left_behind))
    }

    pub fn end(&self, left_nothing: bool) -> End {
        let status = self.status.filter(|_| !self.is_lost);
        let (code, how) = match status.map(|status| (status.code(), status.signal().unwrap_or_default())) {
            Some((Some(code), _)) => (Some(code), format!("it exited with code {code}")),
            Some((None, number)) => {
                let name = Signal::try_from(number).map_or_else(|_| number.to_string(), |signal| signal.to_string());
                (Some(128 + number), format!("it was killed by signal {name}"))
            }
            None if left_nothing => return ending(Outcome::Lost, None, CUT_OFF),
            None => (None, "a process of it could not be killed".into()),
        };
        match (self.stop, code) {
            (Stop::None, Some(0)) => ending(Outcome::Succeeded, code, ""),
            (Stop::None, Some(_)) => ending(Outcome::Failed, code, how),
            (Stop::None, None) => ending(Outcome::Lost, code, how),
            (why, _) => stopped(why, code, self.timeout),
        }
    }
}

/// The end of a job that was told to stop.
pub fn stopped(why: Stop, code: Option<i32>, timeout: Duration) -> End {
    match why {
        Stop::Cancelled | Stop::None => ending(Outcome::Cancelled, code, ""),
        Stop::TimedOut => ending(Outcome::TimedOut, code, format!("it ran for longer than its timeout of {timeout:?}")),
        Stop::Shutdown => ending(Outcome::Lost, code, "its worker was shut down"),
        Stop::Orphaned => ending(Outcome::Lost, code, "it was stopped, since its agent did not come back"),
    }
}
