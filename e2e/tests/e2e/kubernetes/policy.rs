//! What NetworkPolicies allow. A form that this does not know fails the test, rather than be misread.

use serde_json::{Value, json};

use super::{items, text};

/// One end of a connection.
#[derive(Clone)]
pub struct Peer {
    /// None outside the cluster.
    pub namespace: Option<&'static str>,
    pub labels: Value,
    /// The TCP ports that it listens on.
    pub ports: Vec<u64>,
}

impl Peer {
    /// A pod of Outrigger's, or a template for one.
    pub fn of(pod: &Value) -> Self {
        let ports = items(&pod["spec"]["containers"][0]["ports"]).iter();
        Self {
            namespace: Some("outrigger"),
            labels: pod["metadata"]["labels"].clone(),
            ports: ports.map(|port| port["containerPort"].as_u64().unwrap()).collect(),
        }
    }

    pub fn other(namespace: Option<&'static str>, ports: &[u64]) -> Self {
        Self { namespace, labels: json!({}), ports: ports.to_vec() }
    }
}

pub fn selects(selector: &Value, labels: &Value) -> bool {
    assert!(selector["matchExpressions"].is_null(), "{selector}");
    selector["matchLabels"].as_object().into_iter().flatten().all(|(name, value)| labels[name] == *value)
}

fn names(entry: &Value, peer: &Peer) -> bool {
    assert!(entry["ipBlock"].is_null(), "{entry}");
    let in_namespace = |namespace| match &entry["namespaceSelector"] {
        Value::Null => namespace == "outrigger",
        selector => selects(selector, &json!({"kubernetes.io/metadata.name": namespace})),
    };
    peer.namespace.is_some_and(in_namespace) && selects(&entry["podSelector"], &peer.labels)
}

fn covers(entry: &Value, port: u64) -> bool {
    let first = entry["port"].as_u64().unwrap();
    entry["protocol"] == "TCP" && (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(&port)
}

/// The ports of `to` that `from` may dial.
pub fn open_ports(policies: &[Value], from: &Peer, to: &Peer) -> Vec<u64> {
    let lets = |own: &Peer, direction: &str, side: &str, other: &Peer, port| {
        let applies = |spec: &&Value| {
            own.namespace == Some("outrigger")
                && selects(&spec["podSelector"], &own.labels)
                && items(&spec["policyTypes"]).iter().any(|kind| text(kind).eq_ignore_ascii_case(direction))
        };
        let allows = |rule: &Value| {
            let (peers, ports) = (items(&rule[side]), items(&rule["ports"]));
            (peers.is_empty() || peers.iter().any(|entry| names(entry, other)))
                && (ports.is_empty() || ports.iter().any(|entry| covers(entry, port)))
        };
        let specs: Vec<_> = policies.iter().map(|policy| &policy["spec"]).filter(applies).collect();
        specs.is_empty() || specs.iter().flat_map(|spec| items(&spec[direction])).any(allows)
    };
    let open = |port: &u64| lets(from, "egress", "to", to, *port) && lets(to, "ingress", "from", from, *port);
    to.ports.iter().copied().filter(open).collect()
}
