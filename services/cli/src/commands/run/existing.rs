//! `logs`, `cancel` and `retry`.

use std::io::{self, IsTerminal};

use clap::Args;
use outrigger_client::{
    Kind,
    kinds::{Phase, RunStatus},
};

use super::{
    exact::{Exact, Loss},
    follow::{Attendance, Shown, show},
    rollout,
};
use crate::{
    Scope,
    commands::name_of,
    output::{note, print},
};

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
}

impl Logs {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        if let Some((_, daemon)) = self.run.split_once('/').filter(|(kind, _)| kind.parse() == Ok(Kind::Daemon)) {
            return crate::commands::daemon::logs(scope, daemon, self.machine, self.follow).await;
        }
        if self.machine.is_some() {
            return Err(crate::Usage("--machine is only for daemon/NAME".into()).into());
        }
        let client = scope.client()?;
        let Shown { run, losses } =
            match client.get(&scope.filter(Kind::Run).named(&self.run)).await?.spec.get("rollout") {
                Some(_) => rollout::show(&client, &self.run, self.follow, false).await?,
                None => show(&client, &self.run, self.follow, Exact::default()).await?,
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

/// Cancels a run. A running command gets SIGTERM, and SIGKILL 10 seconds later.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger cancel \"$(outrigger run --detach -- sleep 600)\"")]
pub struct Cancel {
    /// The run's name.
    #[arg(value_parser = name_of(Kind::Run))]
    run: String,
}

impl Cancel {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let outcome = match scope
            .client_for(Kind::Run, &self.run)
            .await?
            .cancel(&self.run)
            .await?
            .status_as::<RunStatus>()?
            .phase
        {
            Phase::Cancelled => "cancelled".to_owned(),
            Phase::Running => "is being stopped".to_owned(),
            phase => format!("had already ended {phase}"),
        };
        Ok(print(format!("run/{} {outcome}\n", self.run))?)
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
