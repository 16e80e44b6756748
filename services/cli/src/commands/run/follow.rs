//! Following a run that was just started, as if it ran here.

use std::io::{self, IsTerminal};

use anyhow::Context;
use clap::Args;
use futures::TryStreamExt;
use outrigger_client::{
    Client, LogEvent, Resource, Submitted,
    kinds::{Phase, RunStatus},
};
use tokio::signal::unix::{SignalKind, signal};

use super::rollout;
use crate::{
    Exit,
    output::{note, print, relay::Relay},
};

#[derive(Args)]
pub struct Attendance {
    /// Prints the run's name, and does not wait.
    #[arg(long)]
    detach: bool,
}

impl Attendance {
    pub async fn attend(
        &self,
        client: &Client,
        submit: impl Future<Output = outrigger_client::Result<Submitted>>,
    ) -> anyhow::Result<()> {
        let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let submitted = submit.await?;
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
            run = async { if submitted.rollout { rollout::show(client, name, true).await } else { show(client, name, true).await } } => run,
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
pub async fn show(client: &Client, name: &str, follow: bool) -> anyhow::Result<Resource> {
    let (mut events, mut stdout, mut stderr) = (client.logs(name, follow), Relay::stdout(), Relay::stderr());
    loop {
        match events.try_next().await?.context("the output ended early")? {
            LogEvent::Stdout(data) => stdout.pass(&data)?,
            LogEvent::Result(value) => stdout.pass(format!("{value}\n").as_bytes())?,
            LogEvent::Stderr(data) => stderr.pass(&data)?,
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
