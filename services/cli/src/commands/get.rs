//! `get`.

use std::num::NonZeroUsize;

use clap::{Args, ValueEnum};
use outrigger_client::{Kind, Resource};
use serde_json::json;

use super::{
    Target,
    mirrored::Mirrors,
    search::{self, RunFlags},
};
use crate::{
    Scope, Usage,
    output::{Format, Output, listing, listing_under, note},
    scope::Namespaces,
};

/// Lists the resources of a kind, in all clusters unless one is named; or prints one.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger get machines\n  outrigger get runs --phase Failed --machine berlin-1 --since 7d\n  outrigger get provider llama -o yaml\n  outrigger get deployments -n shop -o wide"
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
    /// How to print. For a mirrored kind, wide adds the columns that it does in kubectl.
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "table", ignore_case = true)]
    format: ListFormat,
    #[command(flatten)]
    namespaces: Namespaces,
    #[command(flatten)]
    runs: RunFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ListFormat {
    Table,
    Json,
    Yaml,
    Wide,
}

impl Get {
    fn output(&self) -> Output {
        let format = match self.format {
            ListFormat::Table | ListFormat::Wide => Format::Table,
            ListFormat::Json => Format::Json,
            ListFormat::Yaml => Format::Yaml,
        };
        Output { format }
    }

    fn table(&self, kind: Kind, mirrors: Option<&Mirrors>, items: &[Resource]) -> String {
        if let Some(mirrors) = mirrors {
            let layout = mirrors.layout(self.format == ListFormat::Wide);
            return listing_under(kind.plural(), &layout.headings(), items.iter().map(|item| layout.row(item)));
        }
        let headings: Vec<_> = kind.columns().iter().map(|column| column.heading).collect();
        let row = |item: &Resource| {
            let cells = kind.columns().iter().map(|column| (column.cell)(item));
            cells.map(|cell| if cell.is_empty() { "-".into() } else { cell }).collect::<Vec<_>>()
        };
        listing(kind.plural(), &headings.join(" "), items.iter().map(row))
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        self.namespaces.check()?;
        let (kind, name) = self.target.parse()?;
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
                let client = scope.client()?;
                let resource = client.get(&scope.filter(kind).named(name)).await?;
                let mirrors = Mirrors::find(&client, kind, Some(resource.metadata.cluster.as_str())).await;
                if let Some(mirrors) = &mirrors {
                    mirrors.warn_of_stale();
                }
                self.output().print(&resource, || self.table(kind, mirrors.as_ref(), std::slice::from_ref(&resource)))
            }
            (None, selector) => {
                let client = scope.client()?;
                let filter = scope.filter(kind).selector(self.runs.selector(selector.as_deref()));
                let limit = self.limit.map_or(usize::MAX, NonZeroUsize::get);
                let (items, cursor, has_more) = search::list(&client, &filter, &self.runs.search(), limit).await?;
                let mirrors = Mirrors::find(&client, kind, scope.cluster.as_deref()).await;
                if let Some(mirrors) = &mirrors {
                    mirrors.warn_of_stale();
                    if items.is_empty() {
                        mirrors.note_if_unmirrored();
                    }
                }
                if items.is_empty() {
                    self.runs.unknown_name(&client).await.inspect(|error| note(format_args!("warning: {error}")));
                }
                let table = || self.table(kind, mirrors.as_ref(), &items);
                self.output().print(&json!({"items": items, "cursor": cursor}), table)?;
                if has_more {
                    note(format_args!("There are more than these {limit}."));
                }
                Ok(())
            }
        }
    }
}
