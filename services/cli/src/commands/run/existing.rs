//! `logs` and `retry`.

use clap::Args;
use outrigger_client::{
    Kind,
    kinds::{Phase, RunStatus},
};
use serde_json::json;

use super::{
    exact::Exact,
    follow::{Attendance, Reading, Shown, is_exact, refuse_losses, show},
    rollout, steps, workflow,
};
use crate::{
    Scope, Usage,
    commands::name_of,
    output::{Format, Output, note},
};

/// Prints a run's output as `run` does: its stdout on stdout, and its stderr on stderr. It exits 1 if stdout is not what the run wrote.
/// Of a workflow's run, each line comes after its step's name. Of a daemon, it prints the last MiB from each machine.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger logs -f \"$(outrigger run --detach -- ping -c 5 localhost)\"\n  outrigger logs backup-7f3k --step dump --outputs\n  outrigger logs -f daemon/llama --machine gpu-1"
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
    /// Accepts output that was masked, cut or removed, and keeps that of failed attempts on stdout.
    #[arg(long)]
    lossy: bool,
    /// Of a workflow's run, only this step's.
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
    /// Prints what steps wrote to $OUTRIGGER_OUTPUT instead, as STEP.NAME=VALUE. Only JSON and YAML keep a value's line breaks.
    #[arg(long, conflicts_with_all = ["follow", "timestamps", "lossy"])]
    outputs: bool,
    /// With --outputs: how to print [default: table]
    #[arg(short = 'o', long = "output", value_name = "FORMAT", ignore_case = true)]
    format: Option<Format>,
}

impl Logs {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        if self.format.is_some() && !self.outputs {
            return Err(Usage("-o goes with --outputs".into()).into());
        }
        if let Some((_, daemon)) = self.run.split_once('/').filter(|(kind, _)| kind.parse() == Ok(Kind::Daemon)) {
            if self.step.is_some() || self.outputs {
                return Err(Usage("--step and --outputs are only for a workflow's run".into()).into());
            }
            return crate::commands::daemon::logs(scope, daemon, self.machine, self.follow, self.timestamps).await;
        }
        if self.machine.is_some() {
            return Err(Usage("--machine is only for daemon/NAME".into()).into());
        }
        if self.outputs {
            return self.print_outputs(scope).await;
        }
        let (client, reading) = (scope.client()?, Reading { follow: self.follow, has_times: self.timestamps });
        let spec = client.get(&scope.filter(Kind::Run).named(&self.run)).await?.spec;
        let is_exact = is_exact(self.lossy);
        let Shown { run, losses } = if spec.get("workflow").is_some() {
            workflow::show(&client, &self.run, self.step.as_deref(), reading, is_exact).await?
        } else if self.step.is_some() {
            return Err(Usage(format!("--step is only for a workflow's run, and {} is none", self.run)).into());
        } else if spec.get("rollout").is_some() {
            rollout::show(&client, &self.run, reading, is_exact).await?
        } else {
            let exact = if is_exact { Exact::of(&serde_json::from_value(spec)?) } else { Exact::default() };
            show(&client, &self.run, reading, exact).await?
        };
        let status: RunStatus = run.status_as()?;
        if status.phase == Phase::Queued {
            note(format_args!("run {} is still queued: {}", self.run, status.reason));
        }
        refuse_losses(losses, self.lossy)
    }

    async fn print_outputs(&self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client_for(Kind::Run, &self.run).await?;
        let all = client.outputs(&self.run, self.step.as_deref()).await?;
        let output = Output { format: self.format.unwrap_or(Format::Table) };
        if output.is_table() && all.iter().all(|outputs| outputs.values.is_empty()) {
            note("No outputs found.");
        }
        output.print(&json!({"items": all}), || steps::outputs(&all))
    }
}

/// Starts a new run with the spec and labels of one that has ended, and follows it as `run` does.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger retry backup-7f3k --failed")]
pub struct Retry {
    /// The run's name.
    #[arg(value_parser = name_of(Kind::Run))]
    run: String,
    /// Of a rollout, only the machines on which it did not succeed. Of a workflow, only the steps that did not, and those after them.
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    attendance: Attendance,
}

impl Retry {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client_for(Kind::Run, &self.run).await?;
        super::surprises::of_retry(&client, &self.run).await.into_iter().flatten().for_each(note);
        self.attendance.attend(&client, client.retry(&self.run, self.failed)).await
    }
}
