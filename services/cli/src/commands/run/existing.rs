//! `logs` and `retry`.

use std::io::{self, IsTerminal};

use clap::Args;
use outrigger_client::{
    Kind,
    kinds::{Phase, RunStatus},
};

use super::{
    exact::{Exact, Loss},
    follow::{Attendance, Reading, Shown, show},
    rollout,
};
use crate::{Scope, commands::name_of, output::note};

/// Prints a run's output as it is stored, of all its attempts: its stdout on stdout, and its stderr on stderr.
/// Of a daemon, it prints the last MiB from each machine.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger logs -f \"$(outrigger run --detach -- ping -c 5 localhost)\"\n  outrigger logs -f daemon/llama --machine gpu-1"
)]
pub struct Logs {
    /// The run's name, or daemon/NAME.
    #[arg(value_parser = name_of(Kind::Run))]
    run: String,
    /// Goes on until the run has ended, or for a daemon until Ctrl-C.
    #[arg(short, long)]
    follow: bool,
    /// Of a daemon, only this machine's.
    #[arg(long, value_name = "NAME")]
    machine: Option<String>,
    /// Begins each line with the time at which it was written, in UTC, by its machine's clock.
    #[arg(long)]
    timestamps: bool,
}

impl Logs {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        if let Some((_, daemon)) = self.run.split_once('/').filter(|(kind, _)| kind.parse() == Ok(Kind::Daemon)) {
            return crate::commands::daemon::logs(scope, daemon, self.machine, self.follow, self.timestamps).await;
        }
        if self.machine.is_some() {
            return Err(crate::Usage("--machine is only for daemon/NAME".into()).into());
        }
        let (client, reading) = (scope.client()?, Reading { follow: self.follow, has_times: self.timestamps });
        let Shown { run, losses } =
            match client.get(&scope.filter(Kind::Run).named(&self.run)).await?.spec.get("rollout") {
                Some(_) => rollout::show(&client, &self.run, reading, false).await?,
                None => show(&client, &self.run, reading, Exact::default()).await?,
            };
        // A terminal shows a mask for what it is.
        for (_, what) in losses.iter().filter(|(loss, _)| *loss != Loss::Masked || !io::stdout().is_terminal()) {
            note(format_args!("warning: {what}"));
        }
        let status: RunStatus = run.status_as()?;
        if status.phase == Phase::Queued {
            note(format_args!("run {} is still queued: {}", self.run, status.reason));
        }
        Ok(())
    }
}

/// Starts a new run with the spec and labels of one that has ended, and follows it as `run` does.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger retry backup-7f3k --failed")]
pub struct Retry {
    /// The run's name.
    #[arg(value_parser = name_of(Kind::Run))]
    run: String,
    /// Of a rollout, only the machines on which it did not succeed.
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    attendance: Attendance,
}

impl Retry {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client_for(Kind::Run, &self.run).await?;
        self.attendance.attend(&client, client.retry(&self.run, self.failed)).await
    }
}
