//! Exit 0 means that stdout is exactly what the successful attempt wrote.

use std::io::{self, Read, Seek, Write};

use anyhow::Context;
use outrigger_client::{
    LogEvent, Resource,
    kinds::{RunSpec, RunStatus, Stdout},
};

use tempfile::SpooledTempFile;

const READ_BYTES: usize = 64 * 1024;
/// Only more than this needs a temporary file, which a container may have no place for.
const IN_MEMORY_BYTES: usize = 4 * 1024 * 1024;

/// Stands between a run's events and stdout. It holds back the stdout of an attempt that another may follow, and turns that
/// of one which failed into stderr.
#[derive(Default)]
pub struct Exact {
    /// How many attempts the run may make, if that matters.
    attempts: u32,
    /// Counted from 0.
    attempt: u32,
    held: Option<SpooledTempFile>,
    /// How many `*` the output has ended with, up to a mask's three.
    stars: usize,
}

impl Exact {
    pub fn of(spec: &RunSpec) -> Self {
        Self { attempts: spec.retry.attempts, ..Self::default() }
    }

    /// Gives `show` what an event comes to.
    pub fn pass(&mut self, event: LogEvent, mut show: impl FnMut(LogEvent) -> io::Result<()>) -> anyhow::Result<()> {
        match &event {
            LogEvent::Stdout(data) => {
                if self.attempts > 0 {
                    self.stars = data.iter().fold(self.stars, |stars, byte| match stars {
                        3 => 3,
                        _ if *byte == b'*' => stars + 1,
                        _ => 0,
                    });
                }
                if self.attempt + 1 < self.attempts {
                    return self.hold(data).context("cannot keep the output of an attempt that may be made again");
                }
            }
            LogEvent::Attempt(number) => {
                self.release(LogEvent::Stderr, &mut show)?;
                (self.attempt, self.stars) = (number - 1, 0);
            }
            LogEvent::Result(_) => self.release(LogEvent::Stdout, &mut show)?,
            LogEvent::Ended(run) => {
                let is_last = run.status_as::<RunStatus>()?.attempts.len() <= self.attempt as usize + 1;
                self.release(if is_last { LogEvent::Stdout } else { LogEvent::Stderr }, &mut show)?;
            }
            _ => {}
        }
        Ok(show(event)?)
    }

    fn hold(&mut self, data: &[u8]) -> io::Result<()> {
        self.held.get_or_insert_with(|| SpooledTempFile::new(IN_MEMORY_BYTES)).write_all(data)
    }

    fn release(
        &mut self,
        to: fn(Vec<u8>) -> LogEvent,
        show: &mut impl FnMut(LogEvent) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(mut file) = self.held.take() else { return Ok(()) };
        let mut buffer = vec![0; READ_BYTES];
        file.rewind()?;
        while let bytes @ 1.. = file.read(&mut buffer)? {
            show(to(buffer[..bytes].to_vec()))?;
        }
        Ok(())
    }

    /// How what was shown of a run that has ended differs from what it wrote.
    pub fn loss(&self, run: &Resource) -> Option<Loss> {
        match run.status_as::<RunStatus>().ok()?.stdout {
            Some(Stdout::Whole) => None,
            Some(Stdout::Masked) => Some(Loss::Masked),
            Some(Stdout::Removed) => Some(Loss::Removed),
            Some(_) => Some(Loss::Cut),
            // Its worker does not say, so any `***` may be a mask.
            None => (self.stars == 3 && run.spec.get("secrets").is_some()).then_some(Loss::Masked),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    Masked,
    Cut,
    Removed,
}

impl Loss {
    pub fn describe(self, run: &Resource) -> String {
        let (name, reason) = (&run.metadata.name, run.status["reason"].as_str().unwrap_or("it passed its limit"));
        match self {
            Self::Masked => format!("the output of run {name} was masked: *** stands where it wrote a secret's value"),
            Self::Cut => format!("the output of run {name} was cut: {reason}"),
            Self::Removed => format!("the output of run {name} is gone: {reason}"),
        }
    }
}
