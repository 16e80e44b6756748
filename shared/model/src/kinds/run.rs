//! Run and Job: work on a machine, and a stored description of it.

use std::{collections::BTreeMap, fmt, str::FromStr};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Placement, is_default};
use crate::{Duration, Invalid, Spec, names, unknown_name};

/// Linux's limit for one argument or variable, with its closing zero.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;
const MAX_ATTEMPTS: u32 = 100;
const MAX_SECRETS: usize = 64;

/// What to run, where, and for how long. A Run's spec never changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct RunSpec {
    /// A program and its arguments. No shell reads them.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// Text for the interpreter of its `#!` line, else for `/bin/sh`.
    #[serde(skip_serializing_if = "is_default")]
    pub script: Option<String>,
    /// The name of a function that a worker of the user's own has registered.
    #[serde(skip_serializing_if = "is_default")]
    pub handler: Option<String>,
    /// What the handler is given.
    #[serde(skip_serializing_if = "is_default")]
    pub input: Value,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Variables, each with the name of the Secret whose value it gets.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, String>,
    /// One that the agent's `--run-as` names. By default the first of those.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub working_dir: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// For each attempt. There is no limit by default.
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Duration>,
    /// How long it may run cut off: 5s at least; by default 5m, or 24h if it is tied to a machine.
    #[serde(skip_serializing_if = "is_default")]
    pub lost_after: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    pub retry: Retry,
    /// Higher runs first.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
}

/// A Job's spec is what each of its runs gets.
pub type JobSpec = RunSpec;

/// When an attempt that did not succeed is followed by another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Retry {
    /// How many there may be, the first included.
    pub attempts: u32,
    /// The wait before the second attempt. It doubles for each later one, up to an hour.
    pub backoff: Duration,
    /// Whether a lost attempt, which may have done its work, is safe to make again.
    pub on_lost: bool,
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 1, backoff: Duration::from_secs(10), on_lost: false }
    }
}

/// What a worker must be able to do to take a run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Work {
    Commands,
    Handler(String),
}

impl RunSpec {
    /// Runs a program with its arguments.
    pub fn command(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Calls a handler.
    pub fn handler(name: impl Into<String>, input: Value) -> Self {
        Self { handler: Some(name.into()), input, ..Self::default() }
    }

    pub fn work(&self) -> Work {
        self.handler.clone().map_or(Work::Commands, Work::Handler)
    }

    /// `lostAfter`, or its default. No other machine can take over a run that is tied to one, so that waits longer.
    pub fn lost_after(&self) -> Duration {
        self.lost_after.unwrap_or(Duration::from_secs(if self.placement.machine.is_some() { 86_400 } else { 300 }))
    }

    fn check_work(&self) -> Result<(), Invalid> {
        let given = [!self.command.is_empty(), self.script.is_some(), self.handler.is_some()];
        if given.into_iter().filter(|given| *given).count() != 1 {
            return Err(Invalid::new("spec", "give exactly one of command, script and handler"));
        }
        if self.command.first().is_some_and(String::is_empty) {
            return Err(Invalid::new("spec.command[0]", "the program's name is empty"));
        }
        if self.handler.is_none() && !self.input.is_null() {
            return Err(Invalid::new("spec.input", "only a handler takes input"));
        }
        self.handler.as_deref().map_or(Ok(()), names::check_label_key).map_err(|_| {
            Invalid::new("spec.handler", "a handler's name has 1 to 63 letters, digits, \"-\", \"_\" and \".\"")
        })
    }

    fn check_process(&self) -> Result<(), Invalid> {
        for (index, argument) in self.command.iter().enumerate() {
            passable(argument, 0).map_err(|message| Invalid::new(format!("spec.command[{index}]"), message))?;
        }
        for (name, value) in &self.env {
            let checked = variable(name).and_then(|()| passable(value, name.len() + 1));
            checked.map_err(|message| Invalid::new(format!("spec.env.{name}"), message))?;
        }
        self.user.as_deref().map_or(Ok(()), |user| passable(user, 0)).map_err(Invalid::at("spec.user"))?;
        self.working_dir.as_deref().map_or(Ok(()), |dir| passable(dir, 0)).map_err(Invalid::at("spec.workingDir"))
    }

    fn check_secrets(&self) -> Result<(), Invalid> {
        if self.secrets.len() > MAX_SECRETS {
            return Err(Invalid::new(
                "spec.secrets",
                format!("{} secrets are more than the limit of {MAX_SECRETS}", self.secrets.len()),
            ));
        }
        for (name, secret) in &self.secrets {
            let wrong = |message: &str| Err(Invalid::new(format!("spec.secrets.{name}"), message));
            variable(name).or_else(|message| wrong(&message))?;
            // It is not quoted, since it may be the value itself, given by mistake.
            if names::check_name(secret).is_err() {
                return wrong("give the name of a Secret, in lower-case letters, digits and hyphens");
            }
            if self.env.contains_key(name) {
                return wrong("env sets this variable too");
            }
        }
        Ok(())
    }
}

fn passable(text: &str, prefix: usize) -> Result<(), String> {
    if text.contains('\0') {
        Err("a zero byte cannot be passed to a process".into())
    } else if prefix + text.len() >= MAX_ARGUMENT_BYTES {
        Err("128 KiB or more cannot be passed to a process in one piece".into())
    } else {
        Ok(())
    }
}

fn variable(name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err("a variable's name may not be empty, or hold \"=\" or a zero byte".into());
    }
    Ok(())
}

impl Spec for RunSpec {
    fn check(&self) -> Result<(), Invalid> {
        self.check_work()?;
        self.check_process()?;
        self.check_secrets()?;
        if self.timeout.is_some_and(|timeout| timeout.get().is_zero()) {
            return Err(Invalid::new("spec.timeout", "must be more than 0s; leave it out for no limit"));
        }
        if self.lost_after() < Duration::from_secs(5) {
            return Err(Invalid::new("spec.lostAfter", "must be 5s at least"));
        }
        if !(1..=MAX_ATTEMPTS).contains(&self.retry.attempts) {
            return Err(Invalid::new("spec.retry.attempts", format!("must be from 1 to {MAX_ATTEMPTS}")));
        }
        self.placement.check()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Phase {
    #[default]
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    Lost,
    Skipped,
}

impl Phase {
    const ALL: [Self; 8] = [
        Self::Queued,
        Self::Running,
        Self::Succeeded,
        Self::Failed,
        Self::Cancelled,
        Self::TimedOut,
        Self::Lost,
        Self::Skipped,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "Queued",
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
            Self::Cancelled => "Cancelled",
            Self::TimedOut => "TimedOut",
            Self::Lost => "Lost",
            Self::Skipped => "Skipped",
        }
    }

    /// A final phase never changes.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

impl FromStr for Phase {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|phase| phase.as_str().eq_ignore_ascii_case(text));
        found.ok_or_else(|| unknown_name("phase", text, &Self::ALL.map(Self::as_str)))
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct RunStatus {
    pub phase: Phase,
    /// Why it waits, or why it ended as it did.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// Its current machine.
    #[serde(skip_serializing_if = "is_default")]
    pub machine: String,
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: Option<Timestamp>,
    /// Those that have started, oldest first.
    pub attempts: Vec<Attempt>,
}

/// One try of a run on one machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Attempt {
    pub number: u32,
    pub machine: String,
    pub phase: Phase,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    pub started_at: Timestamp,
    #[serde(skip_serializing_if = "is_default")]
    pub finished_at: Option<Timestamp>,
}
