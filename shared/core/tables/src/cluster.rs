//! Nodes, events, access, and the other kinds that describe a cluster itself.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::cells::{
    AGE, BuiltIn, CREATED, NONE, Row, UNKNOWN, column, commas, entries, field, int, items, json_column, or, text,
};

pub const NODES: &[BuiltIn] = &[
    column("Status", node_status),
    column("Roles", roles),
    AGE,
    field("Version", "/status/nodeInfo/kubeletVersion", ""),
    column("Internal-IP", |it| address(it, "InternalIP")).wide(),
    column("External-IP", |it| address(it, "ExternalIP")).wide(),
    field("OS-Image", "/status/nodeInfo/osImage", UNKNOWN).wide(),
    field("Kernel-Version", "/status/nodeInfo/kernelVersion", UNKNOWN).wide(),
    field("Container-Runtime", "/status/nodeInfo/containerRuntimeVersion", UNKNOWN).wide(),
];

pub const NAMESPACES: &[BuiltIn] = &[field("Status", "/status/phase", ""), AGE];

pub const EVENTS: &[BuiltIn] = &[
    column("Last Seen", |it| {
        seen(it, &["/series/lastObservedTime", "/lastTimestamp", "/firstTimestamp", "/eventTime"])
    }),
    field("Type", "/type", ""),
    field("Reason", "/reason", ""),
    column("Object", |it| {
        let object = &it.object["involvedObject"];
        with_detail(text(&object["kind"]).to_lowercase(), "/", &text(&object["name"]))
    }),
    field("Subobject", "/involvedObject/fieldPath", "").wide(),
    column("Source", |it| source(it.object)).wide(),
    column("Message", |it| text(&it.object["message"]).trim().to_owned()),
    column("First Seen", |it| seen(it, &["/firstTimestamp", "/eventTime"])).wide(),
    json_column("Count", |it| it.object["series"]["count"].as_i64().unwrap_or(int(&it.object["count"]).max(1)).into())
        .wide(),
];

pub const SERVICE_ACCOUNTS: &[BuiltIn] = &[json_column("Secrets", |it| items(&it.object["secrets"]).len().into()), AGE];

pub const BINDINGS: &[BuiltIn] = &[
    column("Role", |it| ["kind", "name"].map(|key| text(&it.object["roleRef"][key])).join("/")),
    AGE,
    column("Users", |it| subjects(it, "User")).wide(),
    column("Groups", |it| subjects(it, "Group")).wide(),
    column("ServiceAccounts", |it| subjects(it, "ServiceAccount")).wide(),
];

pub const LEASES: &[BuiltIn] = &[field("Holder", "/spec/holderIdentity", ""), AGE];

pub const DEFINITIONS: &[BuiltIn] = &[field("Created At", CREATED, UNKNOWN).typed("date")];

fn node_status(node: &Row<'_>) -> String {
    let health = node.condition("Ready").map_or("Unknown", |is_ready| if is_ready { "Ready" } else { "NotReady" });
    if node.spec["unschedulable"] == true { format!("{health},SchedulingDisabled") } else { health.into() }
}

fn roles(node: &Row<'_>) -> String {
    let labels = &node.metadata["labels"];
    let in_keys = entries(labels).filter_map(|(key, _)| key.strip_prefix("node-role.kubernetes.io/"));
    let all: BTreeSet<_> = in_keys.chain(labels["kubernetes.io/role"].as_str()).filter(|it| !it.is_empty()).collect();
    or(commas(all.into_iter().map(str::to_owned)), NONE)
}

fn address(node: &Row<'_>, kind: &str) -> String {
    let found = items(&node.status["addresses"]).iter().find(|it| it["type"] == kind);
    found.map_or_else(|| NONE.into(), |it| text(&it["address"]))
}

/// The age of the first of these times that the event has.
fn seen(event: &Row<'_>, pointers: &[&str]) -> String {
    let time = pointers.iter().filter_map(|pointer| event.object.pointer(pointer)).find(|time| time.is_string());
    time.map_or_else(|| UNKNOWN.into(), |time| event.age(time))
}

fn source(event: &Value) -> String {
    let component = or(text(&event["source"]["component"]), &text(&event["reportingComponent"]));
    with_detail(component, ", ", &or(text(&event["source"]["host"]), &text(&event["reportingInstance"])))
}

fn with_detail(main: String, separator: &str, detail: &str) -> String {
    if detail.is_empty() { main } else { main + separator + detail }
}

fn subjects(binding: &Row<'_>, kind: &str) -> String {
    let name = |it: &Value| match kind {
        "ServiceAccount" => format!("{}/{}", text(&it["namespace"]), text(&it["name"])),
        _ => text(&it["name"]),
    };
    items(&binding.object["subjects"]).iter().filter(|it| it["kind"] == kind).map(name).collect::<Vec<_>>().join(", ")
}
