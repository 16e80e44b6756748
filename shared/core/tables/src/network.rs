//! Services, and the kinds that route to them.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::cells::{
    AGE, BuiltIn, NONE, Row, UNKNOWN, UNSET, column, commas, field, int, items, labels, more, or, selector, text,
};

/// Of a long list.
const SHOWN: usize = 3;

pub const SERVICES: &[BuiltIn] = &[
    field("Type", "/spec/type", ""),
    field("Cluster-IP", "/spec/clusterIPs/0", NONE),
    column("External-IP", external_addresses),
    column("Port(s)", |it| or(commas(items(&it.spec["ports"]).iter().map(service_port)), NONE)),
    AGE,
    column("Selector", |it| labels(&it.spec["selector"])).wide(),
];

pub const ENDPOINTS: &[BuiltIn] = &[column("Endpoints", |it| endpoints(items(&it.object["subsets"]))), AGE];

pub const ENDPOINT_SLICES: &[BuiltIn] = &[
    field("AddressType", "/addressType", ""),
    column("Ports", |it| first_few(items(&it.object["ports"]).iter().map(slice_port))),
    column("Endpoints", |it| {
        first_few(items(&it.object["endpoints"]).iter().flat_map(|it| items(&it["addresses"])).map(text))
    }),
    AGE,
];

pub const INGRESSES: &[BuiltIn] = &[
    field("Class", "/spec/ingressClassName", NONE),
    column("Hosts", |it| hosts(items(&it.spec["rules"]))),
    column("Address", |it| commas(balancers(it.status))),
    column("Ports", |it| String::from(if items(&it.spec["tls"]).is_empty() { "80" } else { "80, 443" })),
    AGE,
];

pub const POLICIES: &[BuiltIn] = &[column("Pod-Selector", |it| selector(&it.spec["podSelector"])), AGE];

fn balancers(status: &Value) -> BTreeSet<String> {
    let all = items(&status["loadBalancer"]["ingress"]).iter();
    all.map(|it| or(text(&it["ip"]), &text(&it["hostname"]))).filter(|it| !it.is_empty()).collect()
}

fn external_addresses(Row { spec, status, .. }: &Row<'_>) -> String {
    let given = items(&spec["externalIPs"]).iter().map(text);
    match spec["type"].as_str() {
        Some("ClusterIP" | "NodePort") => or(commas(given), NONE),
        Some("LoadBalancer") => or(commas(balancers(status).into_iter().chain(given)), "<pending>"),
        Some("ExternalName") => text(&spec["externalName"]),
        _ => UNKNOWN.into(),
    }
}

fn service_port(port: &Value) -> String {
    match int(&port["nodePort"]) {
        0 => format!("{}/{}", int(&port["port"]), text(&port["protocol"])),
        on_node => format!("{}:{on_node}/{}", int(&port["port"]), text(&port["protocol"])),
    }
}

fn slice_port(port: &Value) -> String {
    port.get("port").or(port.get("name")).map_or_else(|| "*".into(), text)
}

fn first_few(all: impl Iterator<Item = String>) -> String {
    let all: Vec<_> = all.collect();
    or(commas(all.iter().take(SHOWN).cloned()), UNSET) + &more(all.len(), SHOWN)
}

/// Each address with each port. The pairs are counted and not made, since there can be millions.
fn endpoints(subsets: &[Value]) -> String {
    if subsets.is_empty() {
        return NONE.into();
    }
    let mut shown = Vec::new();
    let mut total = 0_usize;
    for subset in subsets {
        let (addresses, ports) = (items(&subset["addresses"]), items(&subset["ports"]));
        let pairs = addresses.len().saturating_mul(ports.len().max(1));
        for at in 0..pairs.min(SHOWN - shown.len()) {
            let ip = text(&addresses[at % addresses.len()]["ip"]);
            shown.push(match ports.get(at / addresses.len()) {
                Some(port) if ip.contains(':') => format!("[{ip}]:{}", int(&port["port"])),
                Some(port) => format!("{ip}:{}", int(&port["port"])),
                None => ip,
            });
        }
        total = total.saturating_add(pairs);
    }
    commas(shown) + &more(total, SHOWN)
}

fn hosts(rules: &[Value]) -> String {
    let named = rules.iter().map(|it| text(&it["host"])).enumerate().filter(|(_, host)| !host.is_empty());
    let (places, shown): (Vec<usize>, Vec<String>) = named.take(SHOWN).unzip();
    // Kubernetes counts the rules that have no host among the rest.
    let is_cut = places.get(SHOWN - 1).is_some_and(|last| last + 1 < rules.len());
    or(commas(shown), "*") + &more(if is_cut { rules.len() } else { 0 }, SHOWN)
}
