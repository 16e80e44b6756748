//! `alert test`.

use clap::Subcommand;
use outrigger_client::Kind;
use outrigger_model::views::{Items, TestedTarget};

use super::name_of;
use crate::{
    Exit, Scope,
    output::{Output, listing},
};

/// Tries alert rules. They are made with `apply`.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger alert test backups")]
pub enum Alert {
    /// Sends a test alert to each target of a rule, and exits 1 if any does not take it.
    #[command(after_help = "Example:\n  outrigger alert test backups")]
    Test {
        /// The AlertRule's name.
        #[arg(value_parser = name_of(Kind::AlertRule))]
        name: String,
        #[command(flatten)]
        output: Output,
    },
}

impl Alert {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let Self::Test { name, output } = self;
        let targets = scope.client()?.test_alert_rule(&name).await?;

        let rows = targets.iter().enumerate().map(|(index, it)| {
            [
                index.to_string(),
                it.kind.clone(),
                if it.error.is_empty() { "delivered".into() } else { format!("failed: {}", it.error) },
            ]
        });
        output.print(&Items::<TestedTarget>::from_iter(targets.clone()), || {
            listing("targets", "TARGET KIND RESULT", rows)
        })?;
        if targets.iter().all(|target| target.error.is_empty()) { Ok(()) } else { Err(Exit(1).into()) }
    }
}
