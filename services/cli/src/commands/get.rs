//! `get` and `delete`.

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
    output::{Output, listing, note, print},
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

/// Deletes a resource. Deleting a machine revokes it, deleting a job cancels its runs that wait, and a run must have ended first.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger delete object flag-a --cluster berlin")]
pub struct Delete {
    #[command(flatten)]
    target: Target,
    /// For an architecture: returns while it is still Finalizing.
    #[arg(long)]
    no_wait: bool,
}

impl Delete {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (kind, name) = self.target.one()?;
        if self.no_wait && kind != Kind::Architecture {
            return Err(Usage("--no-wait is only for an architecture".into()).into());
        }
        let client = scope.client()?;
        let reference = scope.to_write(&client, kind, name).await?;
        let last = client.delete(&reference).await?;
        if kind == Kind::Architecture {
            if self.no_wait {
                return Ok(print(format!("architecture/{name} is being deleted\n"))?);
            }
            super::architecture::wait_until_gone(&client, &reference, &last).await?;
        }
        Ok(print(format!("{}/{name} deleted\n", kind.singular()))?)
    }
}
