//! Which clusters a kubeconfig gets a context for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use outrigger_client::{Client, Identity, Kind, Question, Reason, Resource};
use outrigger_model::{
    kubernetes,
    rights::{Subset, Verb},
    views,
};

use crate::{commands::mirrored::readable_clusters, output::note};

const IS_OFF: &str = "no operator there carries kubectl yet; one from `outrigger operator manifests --kubectl` does";

fn carries_kubectl(cluster: &Resource) -> bool {
    cluster.status["kubectl"].is_object()
}

/// The clusters that the caller's roles give a verb on.
fn subsets(identity: &Identity, verb: Verb) -> Vec<Subset> {
    let verb = verb.to_string();
    match identity.rights.iter().find(|right| right.verb == verb && right.on == Kind::Cluster.plural()) {
        None => Vec::new(),
        Some(right) if right.only.is_empty() => vec![Subset::default()],
        Some(right) => views::Right::from(right.clone()).only,
    }
}

/// Refuses a cluster that does not exist, or that the caller may not use.
pub async fn check_named(client: &Client, identity: &Identity, names: &[String]) -> anyhow::Result<()> {
    for name in names {
        let token = client.token_for(&kubernetes::target(name)).await;
        token.with_context(|| format!("cannot give a context for cluster {name}"))?;
    }
    for cluster in readable_clusters(client, identity).await?.unwrap_or_default() {
        if names.contains(&cluster.metadata.name) && !carries_kubectl(&cluster) {
            note(format_args!("warning: cluster {}: {IS_OFF}", cluster.metadata.name));
        }
    }
    Ok(())
}

/// Says on stderr which clusters it leaves out. One that the caller may use but not get is kept, whatever its status.
pub async fn reachable(client: &Client, identity: &Identity) -> anyhow::Result<Vec<String>> {
    let (allowed, own) = (subsets(identity, Verb::Kubectl), &identity.token.cluster);
    let mut unseen: BTreeSet<_> = allowed.iter().flat_map(|subset| subset.names.iter().cloned()).collect();
    if !own.is_empty() && allowed.iter().any(|subset| subset.has_name(own)) {
        unseen.insert(own.clone());
    }
    let (mut kept, mut off) = (Vec::new(), Vec::new());
    let mut left_out = BTreeMap::<String, Vec<String>>::new();
    for cluster in readable_clusters(client, identity).await?.unwrap_or_default() {
        let name = cluster.metadata.name.clone();
        unseen.remove(&name);
        let is_within_token = own.is_empty() || *own == name;
        if !(is_within_token && allowed.iter().any(|subset| subset.has(&name, &cluster.metadata.labels))) {
            left_out.entry("you may not use kubectl there".into()).or_default().push(name);
        } else if cluster.phase().is_empty() {
            left_out.entry("no operator has joined from there".into()).or_default().push(name);
        } else {
            // A kubeconfig lasts, and kubectl may be turned on later.
            off.extend((!carries_kubectl(&cluster)).then(|| name.clone()));
            kept.push(name);
        }
    }
    for name in unseen {
        match client.token_for(&kubernetes::target(&name)).await {
            Ok(_) => kept.push(name),
            Err(error) if matches!(error.reason(), Some(Reason::Forbidden | Reason::NotFound | Reason::Invalid)) => {
                left_out.entry(error.to_string()).or_default().push(name);
            }
            Err(error) => return Err(error.into()),
        }
    }
    for (why, names) in left_out {
        note(format_args!("Left out {}: {why}.", names.join(", ")));
    }
    if !off.is_empty() {
        note(format_args!("warning: {}: {IS_OFF}", off.join(", ")));
    }
    let readable = subsets(identity, Verb::Get);
    let is_listed = |subset: &Subset| readable.iter().any(|it| it.has_all(None, &subset.labels, None));
    if own.is_empty() && allowed.iter().any(|subset| subset.names.is_empty() && !is_listed(subset)) {
        note("You may use kubectl on clusters that you may not list. Name those: `outrigger kubeconfig CLUSTER`.");
    }
    kept.sort();
    Ok(kept)
}

/// Whether the caller may get some mirrored kind.
pub async fn may_read_fleet(client: &Client, identity: &Identity) -> anyhow::Result<bool> {
    let get = Verb::Get.to_string();
    let kinds: Vec<Kind> =
        identity.rights.iter().filter(|right| right.verb == get).filter_map(|right| right.on.parse().ok()).collect();
    // A rule for `*` shows as one right for each of our own kinds.
    let has_every_kind = Kind::ALL.iter().all(|kind| kinds.contains(kind));
    if has_every_kind || kinds.iter().any(|kind| matches!(kind, Kind::Mirrored(_))) {
        return Ok(true);
    }
    // A built-in role has all mirrored kinds or none, and its rights name none of them.
    let mut question = Question::default();
    (question.verb, question.on) = (get, "pods".into());
    Ok(client.why_not(question).await?.is_none())
}
