//! The jobs that an earlier import of a crontab made, and that the manifests no longer have.

use std::collections::BTreeSet;

use anyhow::bail;
use outrigger_client::{Client, Filter, Kind, Resource};

use crate::{import::LABEL, output::note};

pub async fn find(client: &Client, wanted: &[Resource]) -> anyhow::Result<Vec<Resource>> {
    let jobs = || wanted.iter().filter(|resource| resource.kind == Kind::Job.as_str());
    let mut stored = Vec::new();
    for crontab in jobs().filter_map(|job| job.metadata.labels.get(LABEL)).collect::<BTreeSet<_>>() {
        stored.extend(client.list(&Filter::new(Kind::Job).selector(format!("{LABEL}={crontab}"))).await?.items);
    }
    stored.retain(|old| jobs().all(|job| job.metadata.name != old.metadata.name));
    Ok(stored)
}

/// For leftovers that are to stay: refuses a new job that would run the task of one a second time.
pub async fn check(client: &Client, wanted: &[Resource], leftovers: &[Resource]) -> anyhow::Result<()> {
    for old in leftovers {
        let is_twin = |job: &&Resource| {
            job.metadata.labels.get(LABEL) == old.metadata.labels.get(LABEL)
                && ["command", "script", "user"].iter().all(|field| job.spec[field] == old.spec[field])
        };
        let old = &old.metadata.name;
        for new in wanted.iter().filter(is_twin).map(|job| &job.metadata.name) {
            if client.get(&Filter::new(Kind::Job).named(new)).await.is_err() {
                bail!(
                    "job {new} would run the task of job {old}, from an earlier import; --prune deletes that one, if no --set is given. Nothing was stored"
                );
            }
        }
        note(format_args!(
            "warning: job {old}, from an earlier import of this crontab, goes on; --prune deletes it, if no --set is given"
        ));
    }
    Ok(())
}
