//! `ping` and `refresh`.

use clap::Args;
use futures::TryStreamExt;
use outrigger_client::Kind;
use outrigger_model::views::{Items, Pinged, Refreshed};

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
        let (client, machine) = (scope.client_for(Kind::Machine, &self.machine).await?, &self.machine);
        let millis = client.ping(machine).await?.as_micros() as f64 / 1000.0;
        self.output.print(&Pinged { machine: machine.clone(), round_trip_ms: millis }, || {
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

fn in_words(Refreshed { result, paths, reason, .. }: &Refreshed) -> String {
    match *result {
        "Applied" => "applied".into(),
        "RestartRequired" => format!("restart required: {}", paths.join(", ")),
        other => format!("{}: {reason}", other.to_lowercase()),
    }
}

impl Refresh {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (machine, cluster) = (self.machine.unwrap_or_default(), scope.cluster.clone().unwrap_or_default());
        let (mut results, mut items) = (scope.client()?.refresh(&machine, &cluster).await?, Vec::new());
        while let Some(refreshed) = results.try_next().await?.map(Refreshed::from) {
            if self.output.is_table() {
                print(plain(&format!("machine/{} {}", refreshed.machine, in_words(&refreshed))) + "\n")?;
            }
            items.push(refreshed);
        }
        if items.is_empty() {
            note("No machines found.");
        }
        let has_failed = items.iter().any(|item| item.result == "Failed");
        self.output.print(&Items { items }, String::new)?;
        if has_failed { Err(Exit(1).into()) } else { Ok(()) }
    }
}
