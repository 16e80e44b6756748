//! The jobs that an earlier import of a crontab made, and that the manifests no longer have.

use std::collections::BTreeSet;

use anyhow::bail;
use outrigger_client::{Client, Filter, Kind, Resource};

use crate::{import::LABEL, output::note};

async fn stored_of(client: &Client, crontab: &str) -> anyhow::Result<Vec<Resource>> {
    Ok(client.list(&Filter::new(Kind::Job).selector(format!("{LABEL}={crontab}"))).await?.items)
}

pub async fn find(client: &Client, wanted: &[Resource]) -> anyhow::Result<Vec<Resource>> {
    let jobs = || wanted.iter().filter(|resource| resource.kind == Kind::Job.as_str());
    let mut stored = Vec::new();
    for crontab in jobs().filter_map(|job| job.metadata.labels.get(LABEL)).collect::<BTreeSet<_>>() {
        stored.extend(stored_of(client, crontab).await?);
    }
    stored.retain(|old| jobs().all(|job| job.metadata.name != old.metadata.name));
    Ok(stored)
}

/// For leftovers that are to stay: refuses a new job of their crontab, since it may be the edited form of one.
/// With `keeps`, it refuses only one that would run the very same task a second time.
pub async fn check(client: &Client, wanted: &[Resource], leftovers: &[Resource], keeps: bool) -> anyhow::Result<()> {
    for crontab in leftovers.iter().filter_map(|job| job.metadata.labels.get(LABEL)).collect::<BTreeSet<_>>() {
        let is_own =
            |job: &&Resource| job.kind == Kind::Job.as_str() && job.metadata.labels.get(LABEL) == Some(crontab);
        let stored: BTreeSet<_> = stored_of(client, crontab).await?.into_iter().map(|job| job.metadata.name).collect();
        let added: Vec<_> = wanted.iter().filter(is_own).filter(|job| !stored.contains(&job.metadata.name)).collect();
        let pairs = || leftovers.iter().filter(is_own).flat_map(|old| added.iter().map(move |new| (old, *new)));
        let are_twins = |(old, new): &(&Resource, &Resource)| {
            ["command", "script", "user"].iter().all(|field| new.spec[field] == old.spec[field])
        };
        if let Some((old, new)) = pairs().find(are_twins) {
            bail!(
                "job {} would run the task of job {}, from an earlier import; --prune deletes that one, if no --set is given. Nothing was stored",
                new.metadata.name,
                old.metadata.name
            );
        }
        if !keeps && let Some((old, new)) = pairs().next() {
            bail!(
                "job {} would run beside job {}, which its crontab no longer has; --prune deletes that one, if no --set is given, and --keep-leftovers keeps both. If they are of two crontabs, import each with its own --name. Nothing was stored",
                new.metadata.name,
                old.metadata.name
            );
        }
    }
    for old in leftovers.iter().map(|job| &job.metadata.name) {
        note(format_args!(
            "warning: job {old}, from an earlier import of this crontab, goes on; --prune deletes it, if no --set is given"
        ));
    }
    Ok(())
}
