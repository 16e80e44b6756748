//! The names of mirrored Kubernetes kinds.

use std::fmt;

const MAX_BYTES: usize = 127;
/// The group of kinds whose `apiVersion` is `v1`.
const CORE: &str = "core";
/// These need no group: each plural, with its group and kubectl's short names. Our own kinds keep their bare names, so
/// Kubernetes's are `secrets.core`, `jobs.batch` and `roles.rbac.authorization.k8s.io`.
const WELL_KNOWN: &[(&str, &str, &[&str])] = &[
    ("clusterrolebindings", "rbac.authorization.k8s.io", &[]),
    ("clusterroles", "rbac.authorization.k8s.io", &[]),
    ("configmaps", CORE, &["cm"]),
    ("cronjobs", "batch", &["cj"]),
    ("customresourcedefinitions", "apiextensions.k8s.io", &["crd", "crds"]),
    ("daemonsets", "apps", &["ds"]),
    ("deployments", "apps", &["deploy"]),
    ("endpoints", CORE, &["ep"]),
    ("endpointslices", "discovery.k8s.io", &[]),
    ("events", CORE, &["ev"]),
    ("horizontalpodautoscalers", "autoscaling", &["hpa"]),
    ("ingressclasses", "networking.k8s.io", &[]),
    ("ingresses", "networking.k8s.io", &["ing"]),
    ("leases", "coordination.k8s.io", &[]),
    ("limitranges", CORE, &["limits"]),
    ("namespaces", CORE, &["ns"]),
    ("networkpolicies", "networking.k8s.io", &["netpol"]),
    ("nodes", CORE, &["no"]),
    ("persistentvolumeclaims", CORE, &["pvc"]),
    ("persistentvolumes", CORE, &["pv"]),
    ("poddisruptionbudgets", "policy", &["pdb"]),
    ("pods", CORE, &["po"]),
    ("priorityclasses", "scheduling.k8s.io", &["pc"]),
    ("replicasets", "apps", &["rs"]),
    ("replicationcontrollers", CORE, &["rc"]),
    ("resourcequotas", CORE, &["quota"]),
    ("serviceaccounts", CORE, &["sa"]),
    ("services", CORE, &["svc"]),
    ("statefulsets", "apps", &["sts"]),
    ("storageclasses", "storage.k8s.io", &["sc"]),
];

/// A Kubernetes kind by its plural and its group, such as `deployments.apps`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MirroredKind {
    text: [u8; MAX_BYTES],
    length: u8,
}

/// As Kubernetes guesses it. A plural stays as it is, so a name needs no cluster to be understood.
pub fn plural(word: &str) -> String {
    let word = word.to_ascii_lowercase();
    match word.as_bytes() {
        [.., b's' | b'u', b's'] | [.., b'x' | b'z'] | [.., b'c' | b's', b'h'] => word + "es",
        [.., b's'] => word,
        [.., before, b'y'] if !b"aeiou".contains(before) => format!("{}ies", &word[..word.len() - 1]),
        _ => word + "s",
    }
}

impl MirroredKind {
    /// `resource` may be singular. The core group may be empty.
    pub fn new(resource: &str, group: &str) -> Option<Self> {
        // "gpus" looks like a singular, so "gpu" must come to the name that it does.
        let name = format!("{}.{}", plural(&plural(resource)), if group.is_empty() { CORE } else { group })
            .to_ascii_lowercase();
        let mut text = [0; MAX_BYTES];
        text.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        (!resource.is_empty() && name.split('.').all(crate::names::is_dns_label))
            .then_some(Self { text, length: name.len() as u8 })
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        match text.split_once('.') {
            Some((resource, group)) => Self::new(resource, group),
            None => {
                let (word, many) = (text.to_ascii_lowercase(), plural(text));
                let (resource, group, _) = WELL_KNOWN
                    .iter()
                    .find(|(resource, _, short)| *resource == many || short.contains(&word.as_str()))?;
                Self::new(resource, group)
            }
        }
    }

    /// Its name.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.text[..self.length.into()]).unwrap_or_default()
    }
}

impl fmt::Debug for MirroredKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(out)
    }
}

/// Of a mirrored object's JSON. Kubernetes's own limits count bytes before they are escaped, and this counts them after.
pub const MAX_OBJECT_BYTES: usize = 3 * 1024 * 1024;

pub fn too_large(bytes: usize) -> String {
    format!("its {bytes} bytes are more than the limit of 3 MiB")
}

/// What stands for an object that cannot be mirrored, so that it does not pass for deleted. It works at any size and depth.
pub fn stub(json: &str, why: &str) -> Option<serde_json::Value> {
    #[derive(serde::Deserialize, serde::Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Head {
        api_version: Option<String>,
        kind: Option<String>,
        metadata: std::collections::BTreeMap<String, Box<serde_json::value::RawValue>>,
    }
    const KEPT: [&str; 9] = [
        "name",
        "namespace",
        "uid",
        "labels",
        "generation",
        "resourceVersion",
        "creationTimestamp",
        "deletionTimestamp",
        "finalizers",
    ];
    let mut head: Head = serde_json::from_str(json).ok()?;
    head.metadata.retain(|key, value| KEPT.contains(&key.as_str()) && value.get().len() <= 256 * 1024);
    let mut stub = serde_json::to_value(head).ok()?;
    stub["status"] = serde_json::json!({"stub": true, "reason": format!("only this stub is mirrored: {why}")});
    Some(stub)
}

#[cfg(test)]
mod tests {
    use crate::Kind;

    #[test]
    fn each_bare_name_means_its_own_kind() {
        for (resource, group, short) in super::WELL_KNOWN {
            for word in short.iter().chain([resource]) {
                assert_eq!(word.parse::<Kind>().unwrap().as_str(), format!("{resource}.{group}"));
            }
        }
    }

    #[test]
    fn singular_and_plural_name_one_kind() {
        for (spellings, name) in [
            ("Deployment.apps deployments.APPS deployments Deployment DEPLOY", "deployments.apps"),
            ("Ingress.networking.k8s.io ingresses.networking.k8s.io ingress ing", "ingresses.networking.k8s.io"),
            ("NetworkPolicy.x networkpolicies.x", "networkpolicies.x"),
            ("Gateway.x gateways.x", "gateways.x"),
            ("Prometheus.x prometheuses.x", "prometheuses.x"),
            ("GPU.x gpus.x gpuses.x", "gpuses.x"),
            ("Pod pods pod.core pods. po", "pods.core"),
            ("secret.core", "secrets.core"),
            ("secrets", "Secret"),
            ("jobs", "Job"),
            ("roles", "Role"),
        ] {
            assert!(spellings.split(' ').all(|text| text.parse::<Kind>().unwrap().as_str() == name), "{name}");
        }
        for wrong in ["widgets", "", ".apps", "a..b", "a b.c", "é.x", &format!("a.{}", "b.".repeat(70))] {
            assert!(wrong.parse::<Kind>().is_err(), "{wrong}");
        }
    }
}
