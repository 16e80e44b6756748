//! `get` and `delete`.

use clap::Args;
use outrigger_client::Kind;
use serde_json::json;

use super::Target;
use crate::{
    Scope, Usage,
    output::{Output, listing, print},
};

/// Lists the resources of a kind, in all clusters unless one is named; or prints one.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger get machines\n  outrigger get runs -l outrigger.dev/job=backup\n  outrigger get provider llama -o yaml"
)]
pub struct Get {
    #[command(flatten)]
    target: Target,
    /// Only those whose labels match, like team=web,tier!=db or 'tier in (a,b)'.
    #[arg(short = 'l', long, value_parser = super::selector)]
    selector: Option<String>,
    #[command(flatten)]
    output: Output,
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
        match (name, &self.selector) {
            (Some(_), Some(_)) => Err(Usage("give a name or a selector, not both".into()).into()),
            (Some(name), None) => {
                let resource = scope.client()?.get(&scope.filter(kind).named(name)).await?;
                self.output.print(&resource, || table(std::slice::from_ref(&resource)))
            }
            (None, selector) => {
                let client = scope.client()?;
                let page = client.list(&scope.filter(kind).selector(selector.clone().unwrap_or_default())).await?;
                if page.items.is_empty() {
                    super::note_if_unmirrored(&client, kind).await;
                }
                self.output.print(&json!({"items": page.items, "cursor": page.cursor}), || table(&page.items))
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
