//! Deleting many resources, for `apply --prune` and `delete -f`. It approves no destroy, however often it is repeated.

use std::fmt;

use outrigger_client::{Client, Filter, Kind, Reason, Reference, Resource};

use super::architecture::wait_until_gone;
use crate::{Exit, output::note};

/// Each of these goes before those after it, which it may use. Any other kind goes before them all.
const USERS: [Kind; 4] = [Kind::Provider, Kind::Job, Kind::Daemon, Kind::Architecture];
/// These come next, and stay while anything before them does: a held destroy still needs its secrets and its dependencies.
const USED: [Kind; 8] = [
    Kind::Dependency,
    Kind::RemediationPolicy,
    Kind::Module,
    Kind::Gate,
    Kind::Secret,
    Kind::Machine,
    Kind::Cluster,
    Kind::Project,
];
/// These come last, since the caller's own rights may come from them. No failure keeps a right from being taken away.
const RIGHTS: [Kind; 2] = [Kind::RoleBinding, Kind::Role];

/// A resource that is to go.
pub struct Doomed {
    pub kind: Kind,
    pub name: String,
    pub reference: Reference,
    client: Client,
}

impl Doomed {
    /// The one that `apply` would write for this manifest.
    pub fn new(client: &Client, resource: &Resource) -> anyhow::Result<Self> {
        let kind: Kind = resource.kind.parse().map_err(|why: String| anyhow::anyhow!(why))?;
        let mut metadata = resource.metadata.clone();
        metadata.complete(kind).map_err(|invalid| anyhow::anyhow!("{invalid}"))?;
        let client =
            if metadata.project.is_empty() { client.clone() } else { client.clone().in_project(&metadata.project) };
        let reference =
            Filter::new(kind).cluster(&metadata.cluster).namespace(&metadata.namespace).named(&metadata.name);
        Ok(Self { kind, name: metadata.name, reference, client })
    }
}

impl fmt::Display for Doomed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.kind.singular(), self.name)
    }
}

pub fn in_order(mut doomed: Vec<Doomed>) -> Vec<Doomed> {
    doomed.sort_by_key(|it| (USERS.iter().chain(&USED).chain(&RIGHTS).position(|kind| *kind == it.kind), it.kind));
    doomed
}

/// Waits for architectures that are being deleted, and says whether all have gone. One may wait for another of them.
async fn all_go(mut waiting: Vec<(&Doomed, Resource)>, say: &impl Fn(&Doomed)) -> bool {
    loop {
        let (count, mut errors) = (waiting.len(), Vec::new());
        for (it, last) in std::mem::take(&mut waiting) {
            match wait_until_gone(&it.client, &it.reference, &last).await {
                Ok(()) => say(it),
                Err(error) => {
                    errors.push(error);
                    waiting.push((it, last));
                }
            }
        }
        if waiting.is_empty() || waiting.len() == count {
            errors.iter().for_each(|error| note(format_args!("error: {error:#}")));
            return errors.is_empty();
        }
    }
}

/// Deletes all that can be, calls `say` for each that has gone, and fails if any has not. With a set, only its members go.
pub async fn remove(
    doomed: Vec<Doomed>,
    set: Option<&str>,
    may_be_missing: bool,
    say: impl Fn(&Doomed),
) -> anyhow::Result<()> {
    let doomed = in_order(doomed);
    let (mut some_stay, mut some_lack) = (false, false);
    for of_kind in doomed.chunk_by(|one, other| one.kind == other.kind) {
        if some_stay && USED.contains(&of_kind[0].kind) {
            of_kind
                .iter()
                .for_each(|it| note(format_args!("warning: {it} is kept, since what has not gone may use it")));
            continue;
        }
        let mut finalizing = Vec::new();
        for it in of_kind {
            match it.client.withdraw(&it.reference, set).await {
                Ok(last) if it.kind == Kind::Architecture => finalizing.push((it, last)),
                Ok(_) => say(it),
                Err(error) if error.is_unreachable() => return Err(error.into()),
                Err(error) if error.reason() == Some(Reason::NotFound) => {
                    if !may_be_missing {
                        note(format_args!("error: {error}"));
                        some_lack = true;
                    }
                }
                Err(error) => {
                    note(format_args!("error: {it} is not deleted: {error}"));
                    some_stay = true;
                }
            }
        }
        some_stay |= !all_go(finalizing, &say).await;
    }
    if some_stay || some_lack { Err(Exit(1).into()) } else { Ok(()) }
}
