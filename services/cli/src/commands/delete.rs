//! `delete`.

use std::path::PathBuf;

use clap::Args;
use outrigger_client::{Client, Filter, Kind, RunSearch};
use outrigger_model::kinds::{PLACED_KINDS, Phase, machines_named};

use super::{
    Target,
    manifests::Manifests,
    removal::{self, Doomed},
};
use crate::{
    Scope, Usage,
    output::{note, print},
};

const SHOWN: usize = 10;

/// Deletes a resource, or those of some manifests. Deleting a machine revokes it, deleting a job cancels its runs that wait, and a run must have ended first.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger delete object flag-a --cluster berlin\n  outrigger delete -f fleet/ -R --ignore-not-found"
)]
pub struct Delete {
    /// Such as Run, Job, Daemon, Machine, Provider, Object, Cluster or Architecture, in any letter case, singular or plural. Or KIND/NAME.
    #[arg(required_unless_present = "sources")]
    kind: Option<String>,
    /// The resource's name.
    name: Option<String>,
    /// Deletes what these manifests name, but for machines. It never approves destroying an architecture.
    #[arg(short = 'f', long = "filename", value_name = "FILE|DIR|-", conflicts_with = "kind")]
    sources: Vec<PathBuf>,
    /// With -f: also reads the folders within a directory, but for hidden ones.
    #[arg(short = 'R', long, conflicts_with = "kind")]
    recursive: bool,
    /// With -f: one that does not exist is no error.
    #[arg(long, conflicts_with = "kind")]
    ignore_not_found: bool,
    /// For an architecture: returns while it is still Finalizing.
    #[arg(long, conflicts_with = "sources")]
    no_wait: bool,
}

impl Delete {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let Self { kind, name, sources, recursive, ignore_not_found, no_wait } = self;
        match kind {
            Some(kind) => one(scope, &Target { kind, name }, no_wait).await,
            None => all(scope, &Manifests { sources, recursive }, ignore_not_found).await,
        }
    }
}

async fn one(scope: &Scope, target: &Target, no_wait: bool) -> anyhow::Result<()> {
    let (kind, name) = target.one()?;
    if no_wait && kind != Kind::Architecture {
        return Err(Usage("--no-wait is only for an architecture".into()).into());
    }
    let client = scope.client()?;
    let reference = scope.to_write(&client, kind, name).await?;
    let last = client.delete(&reference).await?;
    if kind == Kind::Architecture {
        if no_wait {
            return Ok(print(format!("architecture/{name} is being deleted\n"))?);
        }
        super::architecture::wait_until_gone(&client, &reference, &last).await?;
    }
    print(format!("{}/{name} deleted\n", kind.singular()))?;
    if kind == Kind::Machine {
        warn_of_placed(&client, name).await;
    }
    Ok(())
}

/// Tells what is still placed on a deleted machine's name, as far as the caller can read that.
async fn warn_of_placed(client: &Client, machine: &str) {
    let mut placed = Vec::new();
    for kind in PLACED_KINDS {
        let mut all = client.list(&Filter::new(kind)).await.map(|page| page.items).unwrap_or_default();
        all.retain(|it| machines_named(&it.spec).iter().any(|(name, _)| *name == machine));
        placed.extend(all.iter().map(|it| format!("{}/{}", kind.singular(), it.metadata.name)));
    }
    let mut queued = RunSearch::default();
    (queued.phases, queued.machine) = (vec![Phase::Queued], machine.to_owned());
    if let Ok(runs) = client.search(&Filter::new(Kind::Run), &queued, SHOWN as u32 + 1, None).await {
        placed.extend(runs.items.iter().map(|run| format!("run/{}", run.metadata.name)));
    }
    if !placed.is_empty() {
        let more = if placed.len() > SHOWN { ", and more" } else { "" };
        placed.truncate(SHOWN);
        note(format_args!(
            "warning: the next machine named {machine} gets what is still placed on that name: {}{more}; move, delete or cancel what it should not get",
            placed.join(", ")
        ));
    }
}

async fn all(scope: &Scope, manifests: &Manifests, may_be_missing: bool) -> anyhow::Result<()> {
    let (documents, client) = (manifests.read(scope, false)?, scope.client()?);
    let mut doomed = Vec::new();
    for document in &documents {
        let mut it = Doomed::new(&client, &document.resource)?;
        // Its manifest did not make it, and applying that again would not bring it back.
        if it.kind == Kind::Machine {
            note(format_args!("warning: {it} is kept, since deleting revokes it; `outrigger delete {it}` does that"));
            continue;
        }
        if let Some(cluster) = scope.cluster.as_ref().filter(|_| it.kind.has_cluster() && !it.kind.is_namespaced()) {
            it.reference = outrigger_client::Filter::new(it.kind).cluster(cluster).named(&it.name);
        }
        doomed.push(it);
    }
    // A closed pipe must not stop it halfway.
    removal::remove(doomed, None, may_be_missing, |it: &Doomed| _ = print(format!("{it} deleted\n"))).await
}
