//! `run`, `logs` and `cancel`.

use std::io::{self, IsTerminal, Write};

use anyhow::Context;
use clap::Args;
use futures::TryStreamExt;
use outrigger_agent::parse_label;
use outrigger_client::{
    Client, LogEvent, NewRun, Resource,
    kinds::{Phase, RunStatus},
};
use outrigger_model::{Duration, parse_spec};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    Exit, Scope, Usage,
    output::{note, print},
};

/// Runs a command or a stored job on a machine, streams its output, and exits with its code. Ctrl-C cancels it.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger run -- uname -a\n  outrigger run --on gpu=true --timeout 10m -- nvidia-smi\n  outrigger run job/backup --detach"
)]
pub struct Run {
    /// A stored job to start, in place of a command.
    #[arg(value_name = "job/NAME", required_unless_present = "command")]
    job: Option<String>,
    /// The machine to run on.
    #[arg(long, value_name = "NAME")]
    machine: Option<String>,
    /// A label that the machine must have.
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    on: Vec<(String, String)>,
    /// A variable to set.
    #[arg(long, value_name = "K=V", value_parser = pair)]
    env: Vec<(String, String)>,
    /// A variable to set to the value of a secret. The output shows *** in place of that.
    #[arg(long = "secret", value_name = "VAR=NAME", value_parser = pair)]
    secrets: Vec<(String, String)>,
    /// The user to run as, whom the agent's --run-as must name.
    #[arg(long)]
    user: Option<String>,
    /// A label to give the run.
    #[arg(long = "label", value_name = "K=V", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// The directory to run in [default: the home of the job's user]
    #[arg(long, value_name = "DIR")]
    working_dir: Option<String>,
    /// How long each attempt may take, like 90s or 1h30m.
    #[arg(long, value_name = "D")]
    timeout: Option<Duration>,
    /// How many attempts to make at most.
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// The same key gives the same run, and starts no second one.
    #[arg(long)]
    key: Option<String>,
    /// Prints the run's name, and does not wait.
    #[arg(long)]
    detach: bool,
    /// The program and its arguments. No shell reads them.
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}

/// Takes `NAME` or `run/NAME`.
fn run_name(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text
        .split_once('/')
        .filter(|(kind, _)| kind.parse() == Ok(outrigger_client::Kind::Run))
        .map_or(text, |(_, name)| name)
        .to_owned())
}

impl Run {
    /// What the flags say, as a spec or as a patch for a job's.
    fn patch(&self, scope: &Scope) -> Value {
        let mut spec = json!({});
        let mut set = |path: &[&str], value: Value| {
            if !value.is_null() {
                *path.iter().fold(&mut spec, |parent, key| &mut parent[*key]) = value;
            }
        };
        set(&["placement", "machine"], json!(self.machine));
        set(&["placement", "cluster"], json!(scope.cluster));
        self.on.iter().for_each(|(key, value)| set(&["placement", "labels", key], json!(value)));
        self.env.iter().for_each(|(key, value)| set(&["env", key], json!(value)));
        self.secrets.iter().for_each(|(key, value)| set(&["secrets", key], json!(value)));
        set(&["user"], json!(self.user));
        set(&["workingDir"], json!(self.working_dir));
        set(&["timeout"], json!(self.timeout));
        set(&["retry", "attempts"], json!(self.attempts));
        spec
    }

    fn submission(&self, scope: &Scope) -> Result<NewRun, Usage> {
        let mut spec = self.patch(scope);
        let run = match self
            .job
            .as_deref()
            .map(|job| job.split_once('/').filter(|(kind, _)| kind.parse() == Ok(outrigger_client::Kind::Job)))
        {
            None => {
                spec["command"] = json!(self.command);
                NewRun::new(&parse_spec(&spec.to_string()).map_err(|invalid| Usage(invalid.to_string()))?)
            }
            Some(Some((_, job))) if self.command.is_empty() && !job.is_empty() => NewRun::of_job(job, &spec),
            Some(_) => {
                return Err(Usage(
                    "give either job/NAME, or a command after \"--\", as in `outrigger run -- uname -a`".into(),
                ));
            }
        };
        Ok(run.labels(self.labels.iter().cloned().collect()).key(self.key.clone().unwrap_or_default()))
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (submission, client) = (self.submission(scope)?, scope.client()?);
        let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let submitted = client.submit(submission).await?;
        let name = &submitted.name;
        if !submitted.created {
            note(format_args!("run {name} has this key already; no new one was started"));
        }
        if self.detach {
            return Ok(print(format!("{name}\n"))?);
        }
        if io::stderr().is_terminal() && submitted.created {
            note(format_args!("run {name}"));
        }
        let cancel = async {
            interrupts.recv().await;
            note(format_args!("cancelling run {name}; Ctrl-C again leaves without waiting"));
            tokio::select! {
                Err(error) = client.cancel(name) => note(format_args!("cannot cancel it: {error}")),
                _ = interrupts.recv() => {}
            }
        };
        let run = tokio::select! {
            run = show(&client, name, true) => run,
            () = cancel => return Err(Exit(130).into()),
            _ = terminations.recv() => {
                note(format_args!("run {name} goes on; `outrigger cancel {name}` ends it"));
                return Err(Exit(143).into());
            }
        };
        // As SIGPIPE would end the command if it ran here.
        if submitted.created && run.as_ref().is_err_and(crate::is_closed_pipe) {
            client.cancel(name).await?;
        }
        conclude(&run?)
    }
}

/// Prints a run's output, each stream on its own, and gives the run.
async fn show(client: &Client, name: &str, follow: bool) -> anyhow::Result<Resource> {
    let mut events = client.logs(name, follow);
    loop {
        match events.try_next().await?.context("the output ended early")? {
            LogEvent::Stdout(data) => print(data)?,
            LogEvent::Stderr(data) => io::stderr().write_all(&data)?,
            LogEvent::Attempt(number) => note(format_args!("--- attempt {number} of run {name} ---")),
            LogEvent::Waiting(reason) => note(format_args!("run {name} is still queued: {reason}")),
            LogEvent::Interrupted(error) => note(format_args!("lost the connection, and will resume: {error}")),
            LogEvent::Ended(run) => return Ok(*run),
            _ => {}
        }
    }
}

/// A command that exited by itself has said all there is to say. Anything else gets a line.
fn conclude(run: &Resource) -> anyhow::Result<()> {
    let RunStatus { phase, reason, exit_code, .. } = run.status_as()?;
    if phase == Phase::Succeeded {
        return Ok(());
    }
    if phase != Phase::Failed || !reason.starts_with("it exited with code") {
        note(format_args!("error: run {} ended {phase}: {reason}", run.metadata.name));
    }
    let own =
        exit_code.filter(|_| phase == Phase::Failed).and_then(|code| u8::try_from(code).ok()).filter(|code| *code != 0);
    Err(Exit(own.unwrap_or(1)).into())
}

/// Prints a run's output: its stdout on stdout, and its stderr on stderr.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger logs -f \"$(outrigger run --detach -- ping -c 5 localhost)\"")]
pub struct Logs {
    /// The run's name.
    #[arg(value_parser = run_name)]
    run: String,
    /// Goes on until the run has ended.
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let status: RunStatus = show(&scope.client()?, &self.run, self.follow).await?.status_as()?;
        if status.phase == Phase::Queued {
            note(format_args!("run {} is still queued: {}", self.run, status.reason));
        }
        Ok(())
    }
}

/// Cancels a run. A running command gets SIGTERM, and SIGKILL 10 seconds later.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger cancel \"$(outrigger run --detach -- sleep 600)\"")]
pub struct Cancel {
    /// The run's name.
    #[arg(value_parser = run_name)]
    run: String,
}

impl Cancel {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let outcome = match scope.client()?.cancel(&self.run).await?.status_as::<RunStatus>()?.phase {
            Phase::Cancelled => "cancelled".to_owned(),
            Phase::Running => "is being stopped".to_owned(),
            phase => format!("had already ended {phase}"),
        };
        Ok(print(format!("run/{} {outcome}\n", self.run))?)
    }
}
