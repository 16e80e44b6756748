//! Running another program. What it says goes to the run's log, since stdout is for the reply; a state never does.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    process::{Command, ExitStatus, Stdio},
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;

use crate::state;

/// How much of the end of its stderr an error has.
const LAST_WORDS: usize = 1500;
/// Something that it left running may hold its output open.
const LINGER: Duration = Duration::from_secs(2);

/// What `interrupt` is to stop.
enum Stoppable {
    Nothing,
    Process(Pid),
    Stopped,
}

static STOPPABLE: Mutex<Stoppable> = Mutex::new(Stoppable::Nothing);

/// Has the apply that runs stop in good order, as Ctrl-C would, and lets no other begin. A second signal would end it at once.
pub fn interrupt() {
    if let Stoppable::Process(pid) = std::mem::replace(&mut *STOPPABLE.lock(), Stoppable::Stopped) {
        let _ = kill(pid, Signal::SIGINT);
    }
}

pub fn ensure_not_stopped() -> anyhow::Result<()> {
    ensure!(!is_stopped(), "it was stopped");
    Ok(())
}

fn is_stopped() -> bool {
    matches!(*STOPPABLE.lock(), Stoppable::Stopped)
}

/// A program was stopped part of the way, so nobody knows how much of its work it has done.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CutOff(String);

pub fn check(status: ExitStatus, what: &str, last_words: &str) -> anyhow::Result<()> {
    let failure = match last_words {
        _ if status.success() => return Ok(()),
        "" => format!("{what} failed with {status}"),
        said => format!("{what} failed: {said}"),
    };
    Err(if status.code().is_none() || is_stopped() { CutOff(failure).into() } else { anyhow!(failure) })
}

/// Nobody reads the log once the agent has died, and the work must go on then.
pub fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

#[derive(Default)]
pub struct Heard {
    last_words: Vec<u8>,
    /// What OpenTofu prints when it can save its state nowhere.
    pub state: Option<Vec<u8>>,
    /// A provider may have made something, and died before it could say so.
    pub has_lost_provider: bool,
    /// The program ends its stdout with its outputs. Those belong in the status, where they can be hidden.
    skips_outputs: bool,
    is_in_outputs: bool,
}

impl Heard {
    fn hear(&mut self, text: Vec<u8>, is_stderr: bool) {
        let has = |word: &str| text.windows(word.len()).any(|window| window == word.as_bytes());
        if text.starts_with(b"{") && has("\"lineage\"") {
            say("(Here it printed its state, which is not shown.)");
            return self.state = Some(text);
        }
        self.has_lost_provider |= has("Error: Plugin did not respond");
        self.is_in_outputs |= self.skips_outputs && text == b"Outputs:\n";
        if is_stderr || !self.is_in_outputs {
            let _ = io::stderr().write_all(&text);
        }
        if is_stderr {
            self.last_words.extend(text);
            self.last_words.drain(..self.last_words.len().saturating_sub(LAST_WORDS));
        }
    }
}

/// Passes on each line, or for a JSON object that has a line to itself, all of it together.
fn listen(stream: impl Read, heard: &Mutex<Heard>, is_stderr: bool) {
    let (mut stream, mut text) = (BufReader::new(stream), Vec::new());
    while let Ok(1..) = stream.by_ref().take(state::MAX_BYTES).read_until(b'\n', &mut text) {
        if !text.starts_with(b"{\n") || text.ends_with(b"\n}\n") || text.len() as u64 >= state::MAX_BYTES {
            heard.lock().hear(std::mem::take(&mut text), is_stderr);
        }
    }
    heard.lock().hear(text, is_stderr);
}

pub struct Ended {
    pub status: ExitStatus,
    stdout: Vec<u8>,
    pub heard: Heard,
}

impl Ended {
    pub fn check(&self, what: &str) -> anyhow::Result<()> {
        check(self.status, what, String::from_utf8_lossy(&self.heard.last_words).trim())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Logged,
    Read,
    Interruptible,
}

fn finish(command: &mut Command, mode: Mode) -> anyhow::Result<Ended> {
    let program = command.get_program().to_string_lossy().into_owned();
    let mut stoppable = (mode == Mode::Interruptible).then(|| STOPPABLE.lock());
    ensure!(!matches!(stoppable.as_deref(), Some(Stoppable::Stopped)), "it was stopped before it began");
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {program} on this machine"))?;
    if let Some(mut stoppable) = stoppable.take() {
        *stoppable = Stoppable::Process(Pid::from_raw(child.id() as i32));
    }

    let heard = Arc::new(Mutex::new(Heard { skips_outputs: mode == Mode::Interruptible, ..Heard::default() }));
    let (listening, all_ended) = mpsc::channel::<()>();
    let start = |stream: Box<dyn Read + Send>, is_stderr| {
        let (heard, listening) = (heard.clone(), listening.clone());
        std::thread::spawn(move || {
            listen(stream, &heard, is_stderr);
            drop(listening);
        })
    };
    child.stderr.take().map(|stderr| start(Box::new(stderr), true));
    child.stdout.take_if(|_| mode != Mode::Read).map(|stdout| start(Box::new(stdout), false));
    drop(listening);
    let output = child.wait_with_output()?;
    if mode == Mode::Interruptible {
        *STOPPABLE.lock() = Stoppable::Stopped;
    }
    let _ = all_ended.recv_timeout(LINGER);
    Ok(Ended { status: output.status, stdout: output.stdout, heard: std::mem::take(&mut *heard.lock()) })
}

pub fn run(command: &mut Command, what: &str) -> anyhow::Result<()> {
    finish(command, Mode::Logged)?.check(what)
}

/// For an apply, which [`interrupt`] stops.
pub fn run_interruptibly(command: &mut Command) -> anyhow::Result<Ended> {
    finish(command, Mode::Interruptible)
}

/// Gives its stdout, which is not logged.
pub fn read(command: &mut Command, what: &str) -> anyhow::Result<String> {
    let ended = finish(command, Mode::Read)?;
    ended.check(what)?;
    Ok(String::from_utf8(ended.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_is_caught_on_one_line_or_on_many_and_nothing_else_is() {
        for state in ["{\"lineage\":\"a\"}\n", "{\n  \"lineage\": {\n  }\n}\n"] {
            let heard = Mutex::default();
            listen(format!("before\n{state}{{\n}}\nafter").as_bytes(), &heard, true);
            let Heard { last_words, state: caught, .. } = heard.into_inner();
            assert_eq!((&*last_words, caught.as_deref()), (&b"before\n{\n}\nafter"[..], Some(state.as_bytes())));
        }
    }
}
