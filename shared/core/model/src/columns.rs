//! The columns of `outrigger get` that several kinds have, and the parts to make others from.
//!
//! A cell reads JSON and not a typed spec, so that a table can still show what a newer server has stored.

use jiff::Timestamp;
use serde_json::Value;

use crate::Resource;

const WIDEST: usize = 48;

pub struct Column {
    pub heading: &'static str,
    pub cell: fn(&Resource) -> String,
}

impl Column {
    pub const fn new(heading: &'static str, cell: fn(&Resource) -> String) -> Self {
        Self { heading, cell }
    }
}

pub const NAME: Column = Column::new("NAME", |it| it.metadata.name.clone());
pub const CLUSTER: Column = Column::new("CLUSTER", |it| it.metadata.cluster.clone());
pub const NAMESPACE: Column = Column::new("NAMESPACE", |it| it.metadata.namespace.clone());
pub const AGE: Column = Column::new("AGE", |it| it.metadata.created_at.map(age).unwrap_or_default());
pub const LABELS: Column = Column::new("LABELS", labels);
pub const PHASE: Column = Column::new("PHASE", |it| text(&it.status["phase"]));
pub const REASON: Column = Column::new("REASON", |it| text(&it.status["reason"]));
pub const MACHINE: Column = Column::new("MACHINE", machine);
pub const RUNS: Column = Column::new("RUNS", |it| shortened(work(&it.spec)));
pub const PLACEMENT: Column = Column::new("PLACEMENT", |it| placement(&it.spec["placement"]));

pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// How long ago, or how long until, in its largest unit.
pub fn age(time: Timestamp) -> String {
    match Timestamp::now().duration_since(time).as_secs().abs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn ago(time: &Value) -> String {
    text(time).parse().map(|time| format!("{} ago", age(time))).unwrap_or_default()
}

/// One part of each item of a list, with commas between them.
pub fn joined(list: &Value, part: fn(&Value) -> &Value) -> String {
    list.as_array().into_iter().flatten().map(part).map(text).collect::<Vec<_>>().join(",")
}

pub fn shortened(text: String) -> String {
    if text.chars().count() > WIDEST { text.chars().take(WIDEST - 1).chain(['…']).collect() } else { text }
}

pub fn labels(resource: &Resource) -> String {
    resource.metadata.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

fn machine(Resource { spec, status, .. }: &Resource) -> String {
    match (&status["rollout"], &status["machine"]) {
        (Value::Null, Value::Null) => text(&spec["placement"]["machine"]),
        (Value::Null, machine) => text(machine),
        (progress, _) => format!("{} of {} succeeded", progress["succeeded"], progress["total"]),
    }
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
