//! The names of mirrored Kubernetes kinds.

use std::fmt;

const MAX_BYTES: usize = 127;
/// The group of kinds whose `apiVersion` is `v1`.
const CORE: &str = "core";
/// These need no group. Kubernetes's Secrets are `secrets.core`, since ours have the bare name.
const WELL_KNOWN: [&str; 10] = [
    "configmaps",
    "endpoints",
    "events",
    "namespaces",
    "nodes",
    "persistentvolumeclaims",
    "persistentvolumes",
    "pods",
    "serviceaccounts",
    "services",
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
            None => Self::new(text, CORE).filter(|_| WELL_KNOWN.contains(&&*plural(text))),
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
    fn singular_and_plural_name_one_kind() {
        for (spellings, name) in [
            ("Deployment.apps deployments.APPS", "deployments.apps"),
            ("Ingress.networking.k8s.io ingresses.networking.k8s.io", "ingresses.networking.k8s.io"),
            ("NetworkPolicy.x networkpolicies.x", "networkpolicies.x"),
            ("Gateway.x gateways.x", "gateways.x"),
            ("Prometheus.x prometheuses.x", "prometheuses.x"),
            ("GPU.x gpus.x gpuses.x", "gpuses.x"),
            ("Pod pods pod.core pods.", "pods.core"),
            ("secret.core", "secrets.core"),
            ("secrets", "Secret"),
        ] {
            assert!(spellings.split(' ').all(|text| text.parse::<Kind>().unwrap().as_str() == name), "{name}");
        }
        for wrong in ["deployments", ".apps", "a..b", "a b.c", "é.x", &format!("a.{}", "b.".repeat(70))] {
            assert!(wrong.parse::<Kind>().is_err(), "{wrong}");
        }
    }
}
