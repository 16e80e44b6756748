//! Following a run that was just started, as if it ran here.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Context;
use clap::Args;
use futures::{TryStreamExt, stream::BoxStream};
use outrigger_client::{
    Client, Kind, LogEvent, Reference, Resource, Submitted,
    kinds::{Phase, RunStatus},
};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    exact::{Exact, Loss},
    rollout, stdin, workflow,
};
use crate::{
    Exit, Usage,
    output::{note, print, relay::Relay},
};

/// The program before the pipe has only just started too.
const STDIN_PATIENCE: Duration = Duration::from_millis(100);
/// What a shell gives for a command that SIGPIPE ended.
const PIPE_CLOSED: u8 = 141;

#[derive(Args)]
pub struct Attendance {
    /// Prints the run's name, and does not wait.
    #[arg(long)]
    detach: bool,
    /// Ignores stdin. Without it, data there is an error, since a job gets none.
    #[arg(short = 'n', long)]
    no_stdin: bool,
    /// Accepts output that was masked or cut, and passes on that of failed attempts too.
    #[arg(long, conflicts_with = "detach")]
    lossy: bool,
}

#[derive(Clone, Copy)]
pub struct Reading {
    pub follow: bool,
    pub has_times: bool,
}

impl Reading {
    const LIVE: Self = Self { follow: true, has_times: false };

    pub fn events(self, client: &Client, run: &str) -> BoxStream<'static, outrigger_client::Result<LogEvent>> {
        if self.has_times { client.logs_with_times(run, self.follow) } else { client.logs(run, self.follow) }
    }
}

/// A run that was shown, and each of its runs whose output was not what it wrote.
pub struct Shown {
    pub run: Resource,
    pub losses: Vec<(Loss, String)>,
}

/// A person at a terminal sees a mask, and the line between two attempts.
pub fn is_exact(lossy: bool) -> bool {
    !lossy && !io::stdout().is_terminal()
}

/// Names each loss that is not accepted, and fails if there is one.
pub fn refuse_losses(mut losses: Vec<(Loss, String)>, lossy: bool) -> anyhow::Result<()> {
    losses.retain(|(loss, _)| !lossy && (is_exact(lossy) || *loss != Loss::Masked));
    losses.iter().for_each(|(_, what)| note(format_args!("error: {what}; --lossy accepts that")));
    if losses.is_empty() { Ok(()) } else { Err(Exit(1).into()) }
}

impl Attendance {
    pub fn follows(&self) -> bool {
        !self.detach
    }

    pub async fn attend(
        &self,
        client: &Client,
        submit: impl Future<Output = outrigger_client::Result<Submitted>>,
    ) -> anyhow::Result<()> {
        if !self.no_stdin && stdin::has_data(STDIN_PATIENCE) {
            return Err(Usage(
                "there is data on stdin, and a job gets none; nothing was started. Give -n to ignore it, or pipe it to `outrigger ssh MACHINE COMMAND`".into(),
            )
            .into());
        }
        let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut signalled = async || tokio::select! { _ = interrupts.recv() => 130, _ = terminations.recv() => 143 };
        let submitted = submit.await?;
        let name = &submitted.name;
        if !submitted.created {
            note(format_args!("run {name} has this key already; no new one was started"));
        }
        if self.detach {
            print(format!("{name}\n"))?;
            return self.check_late_stdin(name);
        }
        if io::stderr().is_terminal() && submitted.created {
            note(format_args!("run {name}"));
        }
        let cancel = async {
            let code = signalled().await;
            note(format_args!("cancelling run {name}; Ctrl-C again leaves without waiting"));
            tokio::select! {
                Err(error) = client.cancel(name) => note(format_args!("cannot cancel it: {error}")),
                _ = signalled() => {}
            }
            code
        };
        let is_exact = is_exact(self.lossy);
        let follow = async {
            if submitted.workflow {
                return workflow::show(client, name, None, Reading::LIVE, is_exact).await;
            }
            if submitted.rollout {
                return rollout::show(client, name, Reading::LIVE, is_exact).await;
            }
            let exact = match is_exact {
                true => Exact::of(&serde_json::from_value(client.get(&Reference::new(Kind::Run, name)).await?.spec)?),
                false => Exact::default(),
            };
            show(client, name, Reading::LIVE, exact).await
        };
        let shown = tokio::select! {
            shown = follow => shown,
            code = cancel => return Err(Exit(code).into()),
        };
        // As SIGPIPE would end the command if it ran here.
        if shown.as_ref().is_err_and(crate::is_closed_pipe) {
            if submitted.created {
                client.cancel(name).await?;
            }
            return Err(Exit(PIPE_CLOSED).into());
        }
        let Shown { run, losses } = shown?;
        let whole = refuse_losses(losses, self.lossy);
        let late_stdin = self.check_late_stdin(name);
        conclude(&run)?;
        whole.and(late_stdin)
    }

    fn check_late_stdin(&self, run: &str) -> anyhow::Result<()> {
        if !self.no_stdin && stdin::has_data(Duration::ZERO) {
            note(format_args!(
                "error: data came on stdin after run {run} was started, and it got none; -n ignores stdin, and `outrigger ssh` passes it on"
            ));
            return Err(Exit(1).into());
        }
        Ok(())
    }
}

/// Prints a run's output, each stream on its own.
pub async fn show(client: &Client, name: &str, reading: Reading, mut exact: Exact) -> anyhow::Result<Shown> {
    let (mut events, mut stdout, mut stderr) = (reading.events(client, name), Relay::stdout(), Relay::stderr());
    let mut ended = None;
    loop {
        exact.pass(events.try_next().await?.context("the output ended early")?, |event| {
            match event {
                LogEvent::Stdout(data) => stdout.pass(&data)?,
                LogEvent::Result(value) => stdout.pass(format!("{value}\n").as_bytes())?,
                LogEvent::Stderr(data) => stderr.pass(&data)?,
                LogEvent::Attempt(number) => note(format_args!("--- attempt {number} of run {name} ---")),
                LogEvent::Waiting(reason) => note(format_args!("run {name} is still queued: {reason}")),
                LogEvent::Interrupted(error) => note(format_args!("lost the connection, and will resume: {error}")),
                LogEvent::Ended(run) => ended = Some(*run),
                _ => {}
            }
            Ok(())
        })?;
        if let Some(run) = ended {
            let losses = exact.loss(&run).map(|loss| (loss, loss.describe(&run))).into_iter().collect();
            return Ok(Shown { run, losses });
        }
    }
}

/// A command that exited by itself has said all there is to say. Anything else gets a line.
fn conclude(run: &Resource) -> anyhow::Result<()> {
    let (RunStatus { phase, reason, exit_code, .. }, name) = (run.status_as()?, &run.metadata.name);
    if phase == Phase::Succeeded {
        return Ok(());
    }
    if phase != Phase::Failed || !reason.starts_with("it exited with code") {
        note(format_args!("error: run {name} ended {phase}: {reason}"));
    }
    let own =
        exit_code.filter(|_| phase == Phase::Failed).and_then(|code| u8::try_from(code).ok()).filter(|code| *code != 0);
    Err(Exit(own.unwrap_or(1)).into())
}
