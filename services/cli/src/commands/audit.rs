//! `audit`.

use std::time::SystemTime;

use clap::Args;
use outrigger_client::{AuditEntry, AuditSearch};
use outrigger_model::views::{self, Items};

use super::search::moment;
use crate::{
    Scope,
    output::{Output, listing, note, timestamp},
};

const DEFAULT_LIMIT: usize = 500;
const TARGETS_SHOWN: usize = 3;
/// `-o json` has the rest.
const DETAIL_CHARS: usize = 400;

/// Shows who did what in the project, oldest first: changes, refusals, deliveries of secrets, and control's own starts and stops.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger audit --actor ana@example.com --since 7d\n  outrigger audit --target job/backup\n  outrigger audit --limit 0 -o json > audit.json"
)]
pub struct Audit {
    /// How many of the newest entries to show; 0 for all.
    #[arg(long, value_name = "N", default_value_t = DEFAULT_LIMIT)]
    limit: usize,
    /// Only what this one did: an email address, a token's id or name, or `schedule`.
    #[arg(long, value_name = "A")]
    actor: Option<String>,
    /// Only what concerns this, such as job/backup, machine/berlin-1 or person/ana@example.com.
    #[arg(long, value_name = "KIND/NAME")]
    target: Option<String>,
    /// Only from then: a duration ago such as 2h or 7d, yesterday, a date or a time.
    #[arg(long, value_name = "T", value_parser = moment)]
    since: Option<SystemTime>,
    /// The same, before then. A date means the start of that day.
    #[arg(long, value_name = "T", value_parser = moment)]
    until: Option<SystemTime>,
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
        match &*entry.action {
            _ if entry.refused => "refused",
            // The cluster has the last word.
            "kubectl" => "sent",
            _ => "ok",
        }
        .into(),
        targets,
        entry.detail.chars().take(DETAIL_CHARS).chain(entry.detail.chars().nth(DETAIL_CHARS).map(|_| '…')).collect(),
    ]
}

impl Audit {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (client, limit, mut entries) =
            (scope.client()?, if self.limit == 0 { usize::MAX } else { self.limit }, Vec::<AuditEntry>::new());
        let mut search = AuditSearch::default();
        (search.actor, search.target) = (self.actor.unwrap_or_default(), self.target.unwrap_or_default());
        (search.since, search.until) = (self.since, self.until);
        while entries.len() < limit {
            let page = client
                .search_audit(&search, entries.last().map(|entry| entry.id), (limit - entries.len()).min(1000) as u32)
                .await?;
            if page.is_empty() {
                break;
            }
            entries.extend(page);
        }
        if entries.len() == limit && self.limit == DEFAULT_LIMIT {
            note(format_args!("These are the newest {limit}; --limit 0 shows all."));
        }
        entries.reverse();
        self.output.print(&Items::<views::AuditEntry>::from_iter(entries.clone()), || {
            listing("entries", "TIME ACTOR ACTION RESULT TARGETS DETAIL", entries.iter().map(row))
        })
    }
}
