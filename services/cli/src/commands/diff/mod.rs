//! `diff`.

mod mask;

use std::time::Duration;

use clap::Args;
use outrigger_client::{Kind, Resource};
use serde_json::{Value, json};
use similar::TextDiff;

use super::{
    apply::{Set, submit},
    manifests::Manifests,
    removal::{Doomed, in_order},
};
use crate::{
    Exit, Scope, is_closed_pipe,
    output::{plain, print, yaml},
};

/// After this, the difference of two long texts is still right, but may be longer than it must be.
const PATIENCE: Duration = Duration::from_secs(2);

/// Shows what `apply` would change, without the values that may hold a password. It exits 0 if nothing differs, 1 if something does, and 2 on an error.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger diff -f job.yaml\n  outrigger diff -f fleet/ -R --set fleet --prune")]
pub struct Diff {
    #[command(flatten)]
    manifests: Manifests,
    #[command(flatten)]
    set: Set,
    /// Also shows the members of the set that `apply --prune` would delete.
    #[arg(long, requires = "set")]
    prune: bool,
}

/// As YAML, with only what an apply can change. `earlier` is the spec that this one replaces.
fn text(resource: &Resource, earlier: Option<&Value>) -> anyhow::Result<String> {
    let is_free_form = resource.kind.parse::<Kind>().ok().is_none_or(Kind::is_free_form);
    let mut shown = json!({"kind": resource.kind, "metadata": {"name": resource.metadata.name}});
    if !resource.metadata.labels.is_empty() {
        shown["metadata"]["labels"] = json!(resource.metadata.labels);
    }
    shown["spec"] = mask::spec(&resource.spec, earlier, is_free_form);
    Ok(yaml(&shown)?.lines().map(|line| plain(line) + "\n").collect())
}

fn unified(before: Option<&Resource>, after: Option<&Resource>) -> anyhow::Result<String> {
    let path = |side: &str, resource: Option<&Resource>| {
        let Some(Resource { kind, metadata, .. }) = resource else { return "/dev/null".to_owned() };
        let kind = kind.to_lowercase();
        let parts =
            [side, kind.as_str(), metadata.cluster.as_str(), metadata.namespace.as_str(), metadata.name.as_str()];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
    };
    let old = before.map(|it| text(it, None)).transpose()?.unwrap_or_default();
    let mut new = after.map(|it| text(it, before.map(|before| &before.spec))).transpose()?.unwrap_or_default();
    if old == new {
        new += "# It changes in a way that is not shown.\n";
    }
    let lines = TextDiff::configure().timeout(PATIENCE).diff_lines(old.as_str(), new.as_str());
    let shown = lines.unified_diff().header(&path("live", before), &path("applied", after)).to_string();
    Ok(shown)
}

impl Diff {
    async fn differences(&self, scope: &Scope) -> anyhow::Result<String> {
        let (documents, client) = (self.manifests.read(scope, self.prune)?, scope.client()?);
        let mut options = self.set.options(self.prune);
        (options.dry_run, options.preview) = (true, true);
        // An edited crontab can be looked at before its old jobs are pruned or kept.
        let report = submit(&client, scope, &documents, &options, &[], true).await?;
        let mut all = String::new();
        for preview in &report.previews {
            all += &unified(preview.before.as_ref(), Some(&preview.after))?;
        }
        let absent = report.absent.iter().map(|member| Doomed::new(&client, member));
        for member in in_order(absent.collect::<anyhow::Result<_>>()?) {
            all += &unified(Some(&client.get(&member.reference).await?), None)?;
        }
        Ok(all)
    }

    /// `main` makes 2 of any error that has not been reported yet.
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let differences = match self.differences(scope).await {
            Err(error) if error.is::<Exit>() => return Err(Exit(2).into()),
            differences => differences?,
        };
        match print(&differences).map_err(anyhow::Error::from) {
            Err(error) if !is_closed_pipe(&error) => Err(error),
            _ if differences.is_empty() => Ok(()),
            _ => Err(Exit(1).into()),
        }
    }
}
