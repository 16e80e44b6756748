//! The kinds that make pods, and those that scale and protect them.

use serde_json::Value;

use crate::{
    cells::{
        AGE, BuiltIn, NONE, Row, UNKNOWN, UNSET, column, commas, field, int, integer, items, json_column, labels, more,
        number, or, selector, text,
    },
    time,
};

const READY: BuiltIn =
    column("Ready", |it| format!("{}/{}", int(&it.status["readyReplicas"]), int(&it.spec["replicas"])));
const CONTAINERS: BuiltIn = column("Containers", |it| containers(it.spec, "name")).wide();
const IMAGES: BuiltIn = column("Images", |it| containers(it.spec, "image")).wide();
const SELECTOR: BuiltIn = column("Selector", |it| selector(&it.spec["selector"])).wide();

pub const DEPLOYMENTS: &[BuiltIn] = &[
    READY,
    number("Up-to-date", "/status/updatedReplicas"),
    number("Available", "/status/availableReplicas"),
    AGE,
    CONTAINERS,
    IMAGES,
    SELECTOR,
];

pub const STATEFUL_SETS: &[BuiltIn] = &[READY, AGE, CONTAINERS, IMAGES];

pub const REPLICA_SETS: &[BuiltIn] = &[
    integer("Desired", "/spec/replicas"),
    integer("Current", "/status/replicas"),
    integer("Ready", "/status/readyReplicas"),
    AGE,
    CONTAINERS,
    IMAGES,
    SELECTOR,
];

pub const DAEMON_SETS: &[BuiltIn] = &[
    integer("Desired", "/status/desiredNumberScheduled"),
    integer("Current", "/status/currentNumberScheduled"),
    integer("Ready", "/status/numberReady"),
    integer("Up-to-date", "/status/updatedNumberScheduled"),
    integer("Available", "/status/numberAvailable"),
    column("Node Selector", |it| labels(&it.spec["template"]["spec"]["nodeSelector"])),
    AGE,
    CONTAINERS,
    IMAGES,
    SELECTOR,
];

pub const JOBS: &[BuiltIn] = &[
    column("Status", job_status),
    column("Completions", completions),
    column("Duration", duration),
    AGE,
    CONTAINERS,
    IMAGES,
    SELECTOR,
];

pub const CRON_JOBS: &[BuiltIn] = &[
    field("Schedule", "/spec/schedule", ""),
    field("Timezone", "/spec/timeZone", NONE),
    column("Suspend", |it| String::from(if it.spec["suspend"] == true { "True" } else { "False" })).typed("boolean"),
    json_column("Active", |it| items(&it.status["active"]).len().into()).typed("integer"),
    column("Last Schedule", |it| match &it.status["lastScheduleTime"] {
        Value::Null => NONE.into(),
        time => it.age(time),
    }),
    AGE,
    column("Containers", |it| containers(&it.spec["jobTemplate"]["spec"], "name")).wide(),
    column("Images", |it| containers(&it.spec["jobTemplate"]["spec"], "image")).wide(),
    column("Selector", |it| selector(&it.spec["jobTemplate"]["spec"]["selector"])).wide(),
];

pub const AUTOSCALERS: &[BuiltIn] = &[
    column("Reference", |it| ["kind", "name"].map(|key| text(&it.spec["scaleTargetRef"][key])).join("/")),
    column("Targets", targets),
    field("MinPods", "/spec/minReplicas", UNSET),
    number("MaxPods", "/spec/maxReplicas"),
    number("Replicas", "/status/currentReplicas"),
    AGE,
];

pub const DISRUPTION_BUDGETS: &[BuiltIn] = &[
    field("Min Available", "/spec/minAvailable", "N/A"),
    field("Max Unavailable", "/spec/maxUnavailable", "N/A"),
    integer("Allowed Disruptions", "/status/disruptionsAllowed"),
    AGE,
];

fn containers(spec: &Value, key: &str) -> String {
    commas(items(&spec["template"]["spec"]["containers"]).iter().map(|it| text(&it[key])))
}

fn job_status(job: &Row<'_>) -> String {
    let first = |names: &[&'static str]| names.iter().copied().find(|name| job.condition(name) == Some(true));
    first(&["Complete", "Failed"])
        .or(job.is_deleted().then_some("Terminating"))
        .or_else(|| first(&["Suspended", "FailureTarget", "SuccessCriteriaMet"]))
        .unwrap_or("Running")
        .into()
}

fn completions(job: &Row<'_>) -> String {
    let succeeded = int(&job.status["succeeded"]);
    match (job.spec["completions"].as_i64(), int(&job.spec["parallelism"])) {
        (Some(wanted), _) => format!("{succeeded}/{wanted}"),
        (None, at_once @ 2..) => format!("{succeeded}/1 of {at_once}"),
        (None, _) => format!("{succeeded}/1"),
    }
}

fn duration(job: &Row<'_>) -> String {
    let end = time::parse(&job.status["completionTime"]).unwrap_or(job.now);
    time::parse(&job.status["startTime"]).map(|start| time::age(Some(start), end)).unwrap_or_default()
}

fn targets(Row { object, spec, status, .. }: &Row<'_>) -> String {
    const SHOWN: usize = 2;
    // This version has fields for one metric only.
    if object["apiVersion"] == "autoscaling/v1" {
        return match &spec["targetCPUUtilizationPercentage"] {
            Value::Null => UNKNOWN.into(),
            target => format!("cpu: {}/{}", percent(&status["currentCPUUtilizationPercentage"]), percent(target)),
        };
    }
    let metrics = items(&spec["metrics"]);
    let shown = metrics.iter().take(SHOWN).enumerate().map(|(at, it)| metric(it, &status["currentMetrics"][at]));
    or(shown.collect::<Vec<_>>().join(", "), NONE) + &more(metrics.len(), SHOWN)
}

fn metric(spec: &Value, status: &Value) -> String {
    let sources = ["resource", "containerResource", "pods", "object", "external"];
    let Some(source) = sources.into_iter().find(|source| spec[*source].is_object()) else {
        return "<unknown type>".into();
    };
    let (target, current) = (&spec[source]["target"], &status[source]["current"]);
    let pair = |key: &str| format!("{}/{}", or(text(&current[key]), UNKNOWN), text(&target[key]));
    let resource = text(&spec[source]["name"]);
    match (source, target["averageValue"].is_null()) {
        ("pods", _) => pair("averageValue"),
        ("object" | "external", true) => pair("value"),
        ("object" | "external", false) => pair("averageValue") + " (avg)",
        (_, true) => {
            format!("{resource}: {}", [current, target].map(|it| percent(&it["averageUtilization"])).join("/"))
        }
        (_, false) => format!("{resource}: {}", pair("averageValue")),
    }
}

fn percent(value: &Value) -> String {
    value.as_i64().map_or_else(|| UNKNOWN.into(), |value| format!("{value}%"))
}
