//! `get`.

use std::num::NonZeroUsize;

use clap::Args;
use outrigger_client::Kind;
use serde_json::json;

use super::{
    Target,
    search::{self, RunFlags},
};
use crate::{
    Scope, Usage,
    output::{Output, listing, note},
};

/// Lists the resources of a kind, in all clusters unless one is named; or prints one.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger get machines\n  outrigger get runs --phase Failed --machine berlin-1 --since 7d\n  outrigger get provider llama -o yaml"
)]
pub struct Get {
    #[command(flatten)]
    target: Target,
    /// Only those whose labels match, like team=web,tier!=db or 'tier in (a,b)'.
    #[arg(short = 'l', long, value_parser = super::selector)]
    selector: Option<String>,
    /// At most this many. Runs come newest first. [default: all]
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    runs: RunFlags,
}

impl Get {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (kind, name) = self.target.parse()?;
        let table = |items: &[_]| {
            let headings: Vec<_> = kind.columns().iter().map(|column| column.heading).collect();
            let row = |item| {
                let cells = kind.columns().iter().map(|column| (column.cell)(item));
                cells.map(|cell| if cell.is_empty() { "-".into() } else { cell }).collect::<Vec<_>>()
            };
            listing(kind.plural(), &headings.join(" "), items.iter().map(row))
        };
        if self.runs.narrow() && (kind != Kind::Run || name.is_some()) {
            return Err(Usage(
                "--since, --until, --phase, --machine, --job and --workflow are only for a list of runs".into(),
            )
            .into());
        }
        match (name, &self.selector) {
            (Some(_), _) if self.limit.is_some() => Err(Usage("give a name or --limit, not both".into()).into()),
            (Some(_), Some(_)) => Err(Usage("give a name or a selector, not both".into()).into()),
            (Some(name), None) => {
                let resource = scope.client()?.get(&scope.filter(kind).named(name)).await?;
                self.output.print(&resource, || table(std::slice::from_ref(&resource)))
            }
            (None, selector) => {
                let client = scope.client()?;
                let filter = scope.filter(kind).selector(self.runs.selector(selector.as_deref()));
                let limit = self.limit.map_or(usize::MAX, NonZeroUsize::get);
                let (items, cursor, has_more) = search::list(&client, &filter, &self.runs.search(), limit).await?;
                if items.is_empty() {
                    super::note_if_unmirrored(&client, kind).await;
                    self.runs.unknown_name(&client).await.inspect(|error| note(format_args!("warning: {error}")));
                }
                self.output.print(&json!({"items": items, "cursor": cursor}), || table(&items))?;
                if has_more {
                    note(format_args!("There are more than these {limit}."));
                }
                Ok(())
            }
        }
    }
}
