//! Pods, whose first three columns sum up the states of their containers.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    cells::{AGE, BuiltIn, NONE, Row, column, field, int, items, or, text},
    time,
};

pub const PODS: &[BuiltIn] = &[
    column("Ready", ready),
    column("Status", status),
    column("Restarts", restarts),
    AGE,
    field("IP", "/status/podIPs/0/ip", NONE).wide(),
    field("Node", "/spec/nodeName", NONE).wide(),
    field("Nominated Node", "/status/nominatedNodeName", NONE).wide(),
    column("Readiness Gates", readiness_gates).wide(),
];

/// The statuses of a pod's containers, by how far it has come.
struct Progress<'a> {
    sidecar_names: BTreeSet<&'a str>,
    /// The init containers that have succeeded, or have started as sidecars.
    passed: &'a [Value],
    /// The init container that the pod waits for.
    blocking: Option<&'a Value>,
    /// The ordinary containers, once they count.
    main: Option<&'a [Value]>,
}

impl<'a> Progress<'a> {
    fn of(pod: &Row<'a>) -> Self {
        let (spec, status) = (pod.spec, pod.status);
        let sidecars = items(&spec["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
        let sidecar_names: BTreeSet<_> = sidecars.map(name).collect();
        let init = items(&status["initContainerStatuses"]);
        let has_passed = |it: &&Value| has_succeeded(it) || (it["started"] == true && sidecar_names.contains(name(it)));
        let passed = init.iter().take_while(has_passed).count();
        let blocking = init.get(passed);
        let is_initialised = blocking.is_none() || pod.condition("Initialized") == Some(true);
        let main = is_initialised.then_some(items(&status["containerStatuses"]));
        Self { sidecar_names, passed: &init[..passed], blocking, main }
    }
}

fn name(container: &Value) -> &str {
    container["name"].as_str().unwrap_or_default()
}

fn has_succeeded(container: &Value) -> bool {
    let end = &container["state"]["terminated"];
    end.is_object() && int(&end["exitCode"]) == 0
}

fn is_serving(container: &Value) -> bool {
    container["ready"] == true && container["state"]["running"].is_object()
}

/// Why a container is not running, if it says.
fn stopped_reason(container: &Value) -> Option<String> {
    let end = &container["state"]["terminated"];
    let reason = match int(&end["signal"]) {
        _ if !end.is_object() => text(&container["state"]["waiting"]["reason"]),
        0 => or(text(&end["reason"]), &format!("ExitCode:{}", int(&end["exitCode"]))),
        signal => or(text(&end["reason"]), &format!("Signal:{signal}")),
    };
    (!reason.is_empty()).then_some(reason)
}

fn ready(pod: &Row<'_>) -> String {
    let progress = Progress::of(pod);
    let sidecars = progress.passed.iter().filter(|it| !has_succeeded(it) && it["ready"] == true).count();
    let main = progress.main.unwrap_or_default().iter().filter(|it| is_serving(it)).count();
    format!("{}/{}", sidecars + main, progress.sidecar_names.len() + items(&pod.spec["containers"]).len())
}

fn status(pod: &Row<'_>) -> String {
    let phase = text(&pod.status["phase"]);
    if pod.is_deleted() && pod.status["reason"] == "NodeLost" {
        return "Unknown".into();
    }
    if pod.is_deleted() && phase != "Succeeded" && phase != "Failed" {
        return "Terminating".into();
    }
    let progress = Progress::of(pod);
    let main = progress.main.unwrap_or_default();
    let init_reason = progress.blocking.map(|it| match stopped_reason(it) {
        Some(reason) if reason != "PodInitializing" => format!("Init:{reason}"),
        _ => format!("Init:{}/{}", progress.passed.len(), items(&pod.spec["initContainers"]).len()),
    });
    let is_gate = |it: &Value| it["type"] == "PodScheduled" && it["reason"] == "SchedulingGated";
    match main.iter().find_map(stopped_reason).or(init_reason) {
        Some(reason) if reason == "Completed" && main.iter().any(is_serving) => {
            String::from(if pod.condition("Ready") == Some(true) { "Running" } else { "NotReady" })
        }
        Some(reason) => reason,
        None if items(&pod.status["conditions"]).iter().any(is_gate) => "SchedulingGated".into(),
        None => or(text(&pod.status["reason"]), &phase),
    }
}

fn restarts(pod: &Row<'_>) -> String {
    let Progress { sidecar_names, passed, blocking, main } = Progress::of(pod);
    // Once a pod is initialised, only the containers that go on running count.
    let init = passed.iter().chain(blocking).filter(|it| main.is_none() || sidecar_names.contains(name(it)));
    let counted: Vec<_> = init.chain(main.unwrap_or_default()).collect();
    let count = counted.iter().map(|it| int(&it["restartCount"])).fold(0, i64::saturating_add);
    match counted.iter().filter_map(|it| time::parse(&it["lastState"]["terminated"]["finishedAt"])).max() {
        Some(last) if count != 0 => format!("{count} ({} ago)", time::age(Some(last), pod.now)),
        _ => count.to_string(),
    }
}

fn readiness_gates(pod: &Row<'_>) -> String {
    let gates = items(&pod.spec["readinessGates"]);
    if gates.is_empty() {
        return NONE.into();
    }
    let met = items(&pod.status["conditions"]).iter().filter(|it| it["status"] == "True");
    let met: BTreeSet<_> = met.map(|it| it["type"].as_str()).collect();
    format!("{}/{}", gates.iter().filter(|it| met.contains(&it["conditionType"].as_str())).count(), gates.len())
}
