//! `audit`.

use clap::Args;
use outrigger_client::AuditEntry;
use outrigger_model::views::{self, Items};

use crate::{
    Scope,
    output::{Output, listing, timestamp},
};

const TARGETS_SHOWN: usize = 3;

/// Shows who did what in the project, oldest first: changes, refusals, deliveries of secrets, and control's own starts and stops.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger audit --limit 20\n  outrigger audit --limit 0 -o json > audit.json")]
pub struct Audit {
    /// How many of the newest entries to show; 0 for all.
    #[arg(long, value_name = "N", default_value_t = 500)]
    limit: usize,
    #[command(flatten)]
    output: Output,
}

fn row(entry: &AuditEntry) -> [String; 6] {
    let (shown, more) = entry.targets.split_at(entry.targets.len().min(TARGETS_SHOWN));
    let targets = match (shown, more) {
        ([], _) => "-".to_owned(),
        (_, []) => shown.join(","),
        _ => format!("{} and {} more", shown.join(","), more.len()),
    };
    let time = timestamp(entry.at).map(|at| format!("{at:.0}")).unwrap_or_default();
    [
        time,
        entry.actor.clone(),
        entry.action.clone(),
        if entry.refused { "refused" } else { "ok" }.into(),
        targets,
        entry.detail.clone(),
    ]
}

impl Audit {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (client, limit, mut entries) =
            (scope.client()?, if self.limit == 0 { usize::MAX } else { self.limit }, Vec::<AuditEntry>::new());
        while entries.len() < limit {
            let page =
                client.audit(entries.last().map(|entry| entry.id), (limit - entries.len()).min(1000) as u32).await?;
            if page.is_empty() {
                break;
            }
            entries.extend(page);
        }
        entries.reverse();
        self.output.print(&Items::<views::AuditEntry>::from_iter(entries.clone()), || {
            listing("entries", "TIME ACTOR ACTION RESULT TARGETS DETAIL", entries.iter().map(row))
        })
    }
}
