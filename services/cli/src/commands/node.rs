//! `ping` and `refresh`.

use clap::Args;
use futures::TryStreamExt;
use outrigger_client::{Kind, RefreshOutcome, Refreshed};
use serde_json::json;

use crate::{
    Exit, Scope,
    output::{Output, note, plain, print},
};

/// Has a machine's node answer, and prints the time from the edge to it and back.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger ping berlin-1")]
pub struct Ping {
    /// The machine's name.
    #[arg(value_parser = super::name_of(Kind::Machine))]
    machine: String,
    #[command(flatten)]
    output: Output,
}

impl Ping {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (millis, machine) = (scope.client()?.ping(&self.machine).await?.as_micros() as f64 / 1000.0, &self.machine);
        self.output.print(&json!({"machine": machine, "roundTripMs": millis}), || {
            format!("machine/{machine} answered in {millis:.1} ms\n")
        })
    }
}

/// Sends nodes their configs anew, and prints each one's result. It exits 1 if any fails.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger refresh\n  outrigger refresh berlin-1")]
pub struct Refresh {
    /// The machine's name [default: all]
    #[arg(value_parser = super::name_of(Kind::Machine))]
    machine: Option<String>,
    #[command(flatten)]
    output: Output,
}

/// For programs, and for people.
fn result(refreshed: &Refreshed) -> (&'static str, String) {
    let Refreshed { paths, reason, .. } = refreshed;
    match refreshed.outcome() {
        RefreshOutcome::Applied => ("Applied", "applied".into()),
        RefreshOutcome::RestartRequired => ("RestartRequired", format!("restart required: {}", paths.join(", "))),
        RefreshOutcome::Skipped => ("Skipped", format!("skipped: {reason}")),
        _ => ("Failed", format!("failed: {reason}")),
    }
}

impl Refresh {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (machine, cluster) = (self.machine.unwrap_or_default(), scope.cluster.clone().unwrap_or_default());
        let (mut results, mut items) = (scope.client()?.refresh(&machine, &cluster).await?, Vec::new());
        while let Some(refreshed) = results.try_next().await? {
            let (word, text) = result(&refreshed);
            if self.output.is_table() {
                print(plain(&format!("machine/{} {text}", refreshed.machine)) + "\n")?;
            }
            items.push(json!({"machine": refreshed.machine, "result": word, "paths": refreshed.paths, "reason": refreshed.reason}));
        }
        if items.is_empty() {
            note("No machines found.");
        }
        self.output.print(&json!({"items": items}), String::new)?;
        if items.iter().any(|item| item["result"] == "Failed") { Err(Exit(1).into()) } else { Ok(()) }
    }
}
