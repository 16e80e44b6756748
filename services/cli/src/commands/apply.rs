//! `apply`.

use anyhow::bail;
use clap::Args;
use outrigger_client::{ApplyOptions, ApplyReport, Client, Filter, Kind, Reason, Resource};
use outrigger_manifest::{Document, locate_in};
use outrigger_model::views::{Applied, Items};

use super::{
    leftovers,
    manifests::{Manifests, refuse},
    removal::{self, Doomed},
};
use crate::{
    Scope, Usage,
    import::LABEL,
    output::{Output, note},
};

/// Creates or updates resources from manifests. All are checked before any is stored. What `label`, `drain` or the console has set is kept, unless a manifest names it.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger apply -f examples/\n  outrigger apply -f fleet/ -R --set fleet --prune\n  outrigger get job hello -o yaml | outrigger apply -f - --dry-run"
)]
pub struct Apply {
    #[command(flatten)]
    manifests: Manifests,
    #[command(flatten)]
    set: Set,
    /// Then deletes the members of the set that these manifests no longer have. For an imported crontab it needs no set, and deletes the jobs of an earlier import.
    #[arg(long)]
    prune: bool,
    /// For an imported crontab: adds its new jobs though those that it no longer has go on.
    #[arg(long, conflicts_with = "prune")]
    keep_leftovers: bool,
    /// Checks everything and says what would happen, but stores nothing.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Set {
    /// Records what an apply creates as members of a set, which --prune can delete later.
    #[arg(long, value_name = "NAME", value_parser = set_name)]
    set: Option<String>,
    /// Moves the members of other sets that these manifests name to this one.
    #[arg(long, requires = "set")]
    take_over: bool,
}

impl Set {
    pub fn options(&self, prunes: bool) -> ApplyOptions {
        let mut options = ApplyOptions::default();
        options.set.clone_from(&self.set);
        (options.take_over, options.find_absent) = (self.take_over, prunes && self.set.is_some());
        options
    }
}

fn set_name(text: &str) -> Result<String, String> {
    outrigger_model::names::check_name(text).map(|()| text.to_owned())
}

/// The names of these kinds are the whole project's, so `--cluster` must not take one from another cluster.
async fn check_none_is_elsewhere(client: &Client, documents: &[Document], cluster: &str) -> anyhow::Result<()> {
    for Document { kind, resource, .. } in documents {
        let name = &resource.metadata.name;
        match kind {
            Kind::Machine => _ = client.get(&Filter::new(*kind).cluster(cluster).named(name)).await?,
            Kind::Job | Kind::Provider | Kind::Workflow => {
                let stored = match client.get(&Filter::new(*kind).named(name)).await {
                    Err(error) if error.reason() == Some(Reason::NotFound) => continue,
                    stored => stored?,
                };
                let work = stored.spec["steps"].as_array().into_iter().flatten().chain([&stored.spec]);
                if let Some(other) =
                    work.filter_map(|it| it["placement"]["cluster"].as_str()).find(|own| *own != cluster)
                {
                    bail!(
                        "{} {name} is in cluster {other}; give this one another name, or move it by its placement",
                        kind.singular()
                    );
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// A set is the whole project's. So one name for two clusters would have each apply prune what the other made.
async fn check_absent_are_here(client: &Client, scope: &Scope, absent: &[Resource]) -> anyhow::Result<()> {
    let differs = |flag: &Option<String>, own: &str| flag.as_deref().is_some_and(|flag| flag != own);
    for member in absent {
        let Doomed { kind, name, .. } = Doomed::new(client, member)?;
        let is_elsewhere = match &scope.cluster {
            _ if kind.is_namespaced() => {
                differs(&scope.cluster, &member.metadata.cluster)
                    || differs(&scope.namespace, &member.metadata.namespace)
            }
            Some(cluster) if kind.has_cluster() => {
                match client.get(&Filter::new(kind).cluster(cluster).named(&name)).await {
                    Err(error) if error.reason() == Some(Reason::NotFound) => true,
                    found => found.map(|_| false)?,
                }
            }
            _ => false,
        };
        if is_elsewhere {
            bail!(
                "{} {name} would be pruned, but is outside of --cluster or --namespace; give each place a set of its own. Nothing was stored",
                kind.singular()
            );
        }
    }
    Ok(())
}

/// Sends manifests with every check of `apply`. `replaced` has the jobs of an earlier import that the caller will delete.
pub async fn submit(
    client: &Client,
    scope: &Scope,
    documents: &[Document],
    options: &ApplyOptions,
    replaced: &[Resource],
    keeps_leftovers: bool,
) -> anyhow::Result<ApplyReport> {
    if let Some(cluster) = &scope.cluster {
        check_none_is_elsewhere(client, documents, cluster).await?;
    }
    let resources = resources_of(documents);
    let locate = |error: outrigger_client::Error| {
        let located: Vec<_> =
            error.fields().iter().filter_map(|(field, why)| locate_in(documents, field, why)).collect();
        if located.is_empty() { anyhow::Error::from(error) } else { refuse(located) }
    };
    let mut going = replaced.to_vec();
    if options.find_absent {
        let mut rehearsal = options.clone();
        (rehearsal.dry_run, rehearsal.preview) = (true, false);
        going.extend(client.apply_with(&resources, &rehearsal).await.map_err(locate)?.absent);
        check_absent_are_here(client, scope, &going).await?;
    }
    let mut staying = leftovers::find(client, &resources).await?;
    staying.retain(|job| !going.iter().any(|it| it.kind == job.kind && it.metadata.name == job.metadata.name));
    leftovers::check(client, &resources, &staying, keeps_leftovers).await?;
    client.apply_with(&resources, options).await.map_err(locate)
}

fn resources_of(documents: &[Document]) -> Vec<Resource> {
    documents.iter().map(|document| document.resource.clone()).collect()
}

impl Apply {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let documents = self.manifests.read(scope, self.prune)?;
        let mut options = self.set.options(self.prune);
        options.dry_run = self.dry_run;
        let prunes_import = self.prune && options.set.is_none();
        if prunes_import && !documents.iter().any(|document| document.resource.metadata.labels.contains_key(LABEL)) {
            bail!(Usage("--prune needs --set NAME, and deletes only what an earlier apply of that set made".into()));
        }
        let client = scope.client()?;
        let replaced =
            if prunes_import { leftovers::find(&client, &resources_of(&documents)).await? } else { Vec::new() };
        let report = submit(&client, scope, &documents, &options, &replaced, self.keep_leftovers).await?;

        let results: Items<Applied> = documents
            .iter()
            .zip(&report.results)
            .map(|(Document { resource, .. }, applied)| Applied {
                kind: resource.kind.clone(),
                name: resource.metadata.name.clone(),
                outcome: applied.outcome,
                revision: applied.revision,
            })
            .collect();
        let suffix = if self.dry_run { " (dry run)" } else { "" };
        let line = |Applied { kind, name, outcome, .. }: &Applied| {
            format!("{}/{name} {outcome}{suffix}\n", kind.to_lowercase())
        };
        // A closed pipe must not keep it from pruning.
        let printed = self.output.print(&results, || results.items.iter().map(line).collect());
        report.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));

        let doomed = replaced.iter().chain(&report.absent).map(|resource| Doomed::new(&client, resource));
        let doomed = doomed.collect::<anyhow::Result<Vec<_>>>()?;
        let say = |it: &Doomed| note(format_args!("{it} pruned{suffix}"));
        if self.dry_run {
            removal::in_order(doomed).iter().for_each(say);
        } else {
            removal::remove(doomed, options.set.as_deref(), true, say).await?;
        }
        printed
    }
}
