//! The kinds that one caller finds in the fleet, and the documents of Kubernetes's discovery.

use std::{collections::BTreeMap, sync::Arc};

use outrigger_model::{MirroredKind, copies, kinds::ServedKind, names::quoted};
use outrigger_proto::Reason;
use serde_json::{Value, json};
use tonic::Status;

use super::{
    catalogue::{Catalogue, Mirrored, Variant},
    request::Objects,
};

const MAX_WARNINGS: usize = 10;
/// The release of Kubernetes whose tables and watches the fleet follows.
const MINOR: &str = "34";

pub struct Discovery<'a> {
    pub catalogue: Arc<Catalogue>,
    /// The only cluster that the caller may see, unless it is empty.
    pub confined_to: &'a str,
}

fn not_mirrored(what: &str) -> Status {
    Reason::NotFound.status(format!("no cluster mirrors {}; a Cluster's spec.mirror says what it does", quoted(what)))
}

fn group_version(group: &str, version: &str) -> String {
    format!("{group}/{version}").trim_start_matches('/').to_owned()
}

fn group((name, versions): (&str, Vec<&str>)) -> Value {
    let versions =
        versions.iter().map(|version| json!({"groupVersion": group_version(name, version), "version": version}));
    let versions: Vec<_> = versions.collect();
    json!({"kind": "APIGroup", "apiVersion": "v1", "name": name, "preferredVersion": versions.first(), "versions": versions})
}

pub fn version() -> Value {
    let git_version = format!("v1.{MINOR}.0+outrigger-{}", env!("CARGO_PKG_VERSION"));
    json!({
        "major": "1", "minor": MINOR, "gitVersion": git_version,
        "gitCommit": "", "gitTreeState": "", "buildDate": "", "goVersion": "", "compiler": "", "platform": "",
    })
}

pub fn core_versions() -> Value {
    json!({"kind": "APIVersions", "apiVersion": "v1", "versions": ["v1"], "serverAddressByClientCIDRs": []})
}

impl Discovery<'_> {
    fn sees(&self, cluster: &str) -> bool {
        ["", cluster].contains(&self.confined_to)
    }

    fn variants<'a>(&self, kind: &'a Mirrored) -> impl Iterator<Item = &'a Variant> {
        kind.variants.iter().filter(|variant| variant.clusters.iter().any(|cluster| self.sees(cluster)))
    }

    /// The versions of each group but the core one.
    fn versions(&self) -> BTreeMap<&str, Vec<&str>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for Variant { served, .. } in self.catalogue.values().flat_map(|kind| self.variants(kind)) {
            let versions = groups.entry(&*served.group).or_default();
            if !versions.contains(&&*served.version) {
                versions.push(&served.version);
            }
        }
        groups.remove("");
        groups
    }

    pub fn groups(&self) -> Value {
        json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": self.versions().into_iter().map(group).collect::<Vec<_>>()})
    }

    pub fn group(&self, name: &str) -> Result<Value, Status> {
        self.versions().remove_entry(name).map(group).ok_or_else(|| not_mirrored(name))
    }

    pub fn resources(&self, group: &str, version: &str) -> Result<Value, Status> {
        let served = self.catalogue.values().filter_map(|kind| {
            self.variants(kind).map(|it| &it.served).find(|it| it.group == group && it.version == version)
        });
        let resource = |it: &ServedKind| {
            json!({
                "name": it.plural, "singularName": it.kind.to_ascii_lowercase(), "namespaced": it.namespaced, "kind": it.kind,
                "verbs": ["get", "list", "watch"], "shortNames": it.short_names, "categories": it.categories,
            })
        };
        let (resources, name): (Vec<_>, _) = (served.map(resource).collect(), group_version(group, version));
        if resources.is_empty() && name != "v1" {
            return Err(not_mirrored(&name));
        }
        Ok(json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": name, "resources": resources}))
    }

    /// The kind that a path names, and what its caller must be warned of.
    pub fn find(&self, asked: &Objects) -> Result<(MirroredKind, ServedKind, Vec<String>), Status> {
        let unknown = || not_mirrored(&format!("{} of {}", asked.plural, group_version(&asked.group, &asked.version)));
        let name = MirroredKind::new(&asked.plural, &asked.group).ok_or_else(unknown)?;
        let kind = self.catalogue.get(&name).ok_or_else(unknown)?;
        let is_asked = |it: &&ServedKind| it.version == asked.version && it.plural == asked.plural;
        let served = self.variants(kind).map(|it| &it.served).find(is_asked).ok_or_else(unknown)?;
        if asked.namespace.is_some() && !served.namespaced {
            return Err(Reason::NotFound.status(format!("{} have no namespace", served.plural)));
        }

        // A 404 would say that it is not in its cluster, which `kubectl wait --for=delete` takes for success.
        let is_mirrored = |(cluster, _): (&str, _)| kind.clusters.contains(cluster) || !self.sees(cluster);
        if let Some(wrong) = asked.choice.name().filter(|name| !name.split_once('.').is_some_and(is_mirrored)) {
            return Err(Reason::Invalid.status(format!(
                "a name in the fleet is CLUSTER.NAME, for a cluster that mirrors {}, and {} is not; for a cluster's own names, use --context CLUSTER",
                served.plural,
                quoted(wrong)
            )));
        }

        let concerns = |cluster: &str| self.sees(cluster) && asked.choice.has_cluster(cluster);
        let troubles = kind.troubles.iter().filter(|(cluster, _)| concerns(cluster)).map(|(_, why)| why.clone());
        let unlike = kind.variants.iter().filter(|it| it.served.version != served.version).flat_map(|other| {
            let clusters = other.clusters.iter().filter(|cluster| concerns(cluster));
            clusters
                .map(|cluster| format!("the {} of cluster {cluster} are {}", served.plural, other.served.api_version()))
        });
        let unknown = asked.choice.clusters().filter(|it| !kind.clusters.contains(*it) && !kind.left_out.contains(*it));
        let others = kind.left_out.iter().map(String::as_str).chain(unknown).filter(|cluster| concerns(cluster));
        let mut all = copies::left_out(name, others).into_iter().chain(troubles).chain(unlike);
        let mut warnings: Vec<_> = all.by_ref().take(MAX_WARNINGS).collect();
        let more = Some(all.count()).filter(|more| *more > 0);
        warnings.extend(more.map(|more| format!("there are {more} more such warnings; see `outrigger get clusters`")));
        if name.as_str() == "secrets.core" {
            warnings.push("the data of a Secret never leaves its cluster, so the fleet has none".into());
        }
        Ok((name, served.clone(), warnings))
    }
}
