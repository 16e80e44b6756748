//! What a table shows of each kind.

use outrigger_client::{Kind, Resource};
use serde_json::Value;

use super::age;

const WIDEST: usize = 48;

pub fn headings(kind: Kind) -> &'static str {
    match kind {
        Kind::Run => "NAME PHASE MACHINE EXIT AGE RUNS REASON",
        Kind::Job => "NAME SCHEDULE NEXT RUNS PLACEMENT AGE",
        Kind::AlertRule => "NAME EVENTS TARGETS AGE",
        Kind::Machine => "NAME CLUSTER PHASE WORKER NODE VERSION AGE LABELS",
        Kind::Provider => "NAME PHASE NODES URL PLACEMENT AGE",
        Kind::Cluster => "NAME PHASE SYNCED MIRROR AGE LABELS",
        Kind::Architecture => "CLUSTER NAMESPACE NAME PHASE ENGINE MACHINE APPLIED AGE REASON",
        Kind::RemediationPolicy => "CLUSTER NAMESPACE NAME COSMETIC FUNCTIONAL CRITICAL AGE",
        Kind::Dependency => "CLUSTER NAMESPACE NAME FROM KIND TO AGE",
        _ if kind.is_namespaced() => "CLUSTER NAMESPACE NAME AGE LABELS",
        _ => "NAME AGE LABELS",
    }
}

pub fn row(kind: Kind, resource: &Resource) -> Vec<String> {
    let Resource { metadata, spec, status, .. } = resource;
    let cell = |heading: &str| match heading {
        "NAME" => metadata.name.clone(),
        "CLUSTER" if kind == Kind::Machine => text(&status["cluster"]),
        "CLUSTER" => metadata.cluster.clone(),
        "NAMESPACE" => metadata.namespace.clone(),
        "AGE" => metadata.created_at.map(age).unwrap_or_default(),
        "LABELS" => labels(resource),
        "EXIT" => text(&status["exitCode"]),
        "MACHINE" => match (&status["rollout"], &status["machine"]) {
            (Value::Null, Value::Null) => text(&spec["placement"]["machine"]),
            (Value::Null, machine) => text(machine),
            (progress, _) => format!("{} of {} succeeded", progress["succeeded"], progress["total"]),
        },
        "SCHEDULE" => {
            format!("{} {}", text(&spec["schedule"]["cron"]), text(&spec["schedule"]["timeZone"])).trim().into()
        }
        "NEXT" if spec["schedule"]["suspend"] == true => "suspended".into(),
        "NEXT" => text(&status["nextDueAt"])
            .parse()
            .map(|due| format!("in {}", age(due)))
            .unwrap_or_else(|_| text(&status["reason"])),
        "SYNCED" => text(&status["lastSyncedAt"]).parse().map(|at| format!("{} ago", age(at))).unwrap_or_default(),
        "MIRROR" => shortened(joined(&spec["mirror"], |source| &source["kind"])),
        "APPLIED" => text(&status["lastAppliedAt"]).parse().map(|at| format!("{} ago", age(at))).unwrap_or_default(),
        "ENGINE" | "COSMETIC" | "FUNCTIONAL" | "CRITICAL" | "KIND" => text(&spec[heading.to_lowercase()]),
        "FROM" | "TO" => ["cluster", "namespace", "name"]
            .iter()
            .filter_map(|part| spec[heading.to_lowercase()][part].as_str())
            .collect::<Vec<_>>()
            .join("/"),
        "EVENTS" => joined(&spec["events"], |event| event),
        "TARGETS" => joined(&spec["targets"], |target| &target["kind"]),
        "WORKER" => {
            let seen = text(&status["worker"]["cloneSeenAt"]).parse::<jiff::Timestamp>();
            let is_cloned = seen.is_ok_and(|seen| jiff::Timestamp::now().duration_since(seen).as_mins() < 5);
            let marks =
                [(spec["drained"] == true, ",Drained"), (status["held"] == true, ",Held"), (is_cloned, ",Cloned")];
            marks
                .iter()
                .filter(|(holds, _)| *holds)
                .fold(text(&status["worker"]["state"]), |state, (_, mark)| state + mark)
        }
        "NODE" => text(&status["node"]["state"]),
        "URL" => text(&spec["url"]),
        "RUNS" => shortened(work(spec)),
        "PLACEMENT" => placement(&spec["placement"]),
        other => text(&status[other.to_lowercase()]),
    };
    headings(kind).split(' ').map(cell).map(|cell| if cell.is_empty() { "-".into() } else { cell }).collect()
}

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn joined(list: &Value, part: fn(&Value) -> &Value) -> String {
    list.as_array().into_iter().flatten().map(part).map(text).collect::<Vec<_>>().join(",")
}

pub fn labels(resource: &Resource) -> String {
    resource.metadata.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

fn work(spec: &Value) -> String {
    match (spec["command"].as_array(), spec["handler"].as_str()) {
        (Some(argv), _) => shlex::try_join(argv.iter().filter_map(Value::as_str)).unwrap_or_default(),
        (None, Some(handler)) => format!("handler {handler}"),
        (None, None) => "a script".into(),
    }
}

fn placement(placement: &Value) -> String {
    let named =
        ["machine", "cluster"].into_iter().filter_map(|key| Some(format!("{key} {}", placement[key].as_str()?)));
    let labels =
        placement["labels"].as_object().into_iter().flatten().map(|(key, value)| format!("{key}={}", text(value)));
    Some(named.chain(labels).collect::<Vec<_>>().join(", ")).filter(|parts| !parts.is_empty()).unwrap_or("any".into())
}

fn shortened(text: String) -> String {
    if text.chars().count() > WIDEST { text.chars().take(WIDEST - 1).chain(['…']).collect() } else { text }
}
