//! What people and their programs write.

use std::{
    collections::BTreeMap,
    path::{Component, Path},
};

use jiff::Timestamp;
use outrigger_db::{DatabaseUrl, feed::Cursor, resources::After};
use outrigger_identity::{
    join::JoinToken,
    token::{FirstOwner, Peppers, Token},
};
use outrigger_model::{
    Duration, Kind, Selector, artifacts, cron,
    kinds::{Graph, PrinterColumn, WorkflowSpec},
    parse_spec,
    views::{Budget, Rate},
};
use outrigger_operator::is_proxied;
use serde_json::Value;

/// What `get` would print of it reads back as the same.
pub fn manifest(text: &str) {
    for document in outrigger_manifest::read("", text).unwrap_or_default() {
        let printed = serde_json::to_string(&document.resource).expect("JSON");
        let again = outrigger_manifest::read("", &printed).expect("it reads again");
        assert_eq!(again[0].resource, document.resource);
    }
}

/// What is stored is accepted again, and does not change then.
pub fn spec(text: &str) {
    for kind in Kind::ALL {
        if let Ok(stored) = kind.canonical_spec(text) {
            assert_eq!(kind.canonical_spec(&stored).as_ref(), Ok(&stored), "{kind}");
        }
    }
}

/// One that is accepted can be run: each step has one turn, after all that it needs.
pub fn workflow(text: &str) {
    let Ok(accepted) = parse_spec::<WorkflowSpec>(text) else { return };
    let (graph, mut ended) = (Graph::of(&accepted.steps).expect("a graph"), Vec::new());
    for step in graph.order {
        assert!(!ended.contains(&step));
        assert!(graph.needs[step].iter().chain(&graph.ancestors[step]).all(|need| ended.contains(need)));
        ended.push(step);
    }
    assert_eq!(ended.len(), accepted.steps.len());
}

/// Each name can be a variable's, and the values read back as the same when they are written as several lines.
pub fn outputs(text: &str) {
    let Ok(values) = artifacts::parse_outputs(text) else { return };
    assert!(values.keys().all(|name| artifacts::is_identifier(name)));
    if !text.contains('\r') && !text.contains("END") {
        let written: String = values.iter().map(|(name, value)| format!("{name}<<END\n{value}\nEND\n")).collect();
        assert_eq!(artifacts::parse_outputs(&written), Ok(values));
    }
}

/// One that is accepted stays within its folder, and is the only spelling of its file.
pub fn artifact_path(text: &str) {
    if artifacts::check_path(text).is_ok() {
        let parts: Vec<_> = Path::new(text).components().collect();
        assert!(parts.iter().all(|part| matches!(part, Component::Normal(_))));
        assert_eq!(parts.len(), text.split('/').count());
    }
}

/// Its times go forward, also where the clocks go back.
pub fn cron_rule(text: &str) {
    let Ok(rule) = cron::Rule::parse(text, cron::zone("Australia/Lord_Howe").expect("a zone")) else { return };
    let start: Timestamp = "2027-04-03T14:59:58Z".parse().expect("a time");
    let times: Vec<_> = [start].into_iter().chain(rule.after(start).take(4)).collect();
    assert!(times.is_sorted_by(|one, next| one < next), "{times:?}");
}

/// The short texts: what is printed reads back as the same.
pub fn words(text: &str) {
    if let Ok(duration) = text.parse::<Duration>() {
        assert_eq!(duration.to_string().parse(), Ok(duration));
    }
    if let Ok(selector) = text.parse::<Selector>() {
        assert_eq!(selector.to_string().parse(), Ok(selector));
    }
    if let Ok(kind) = text.parse::<Kind>() {
        assert_eq!(kind.to_string().parse(), Ok(kind));
    }
    if let Ok(allowed) = text.parse::<outrigger_agent::parsers::Allowed>() {
        let printed = allowed.to_string();
        assert_eq!(printed.parse::<outrigger_agent::parsers::Allowed>().map(|again| again.to_string()), Ok(printed));
    }
    if let Ok(cursor) = Cursor::decode(text) {
        assert_eq!(Cursor::decode(&cursor.encode()).ok(), Some(cursor));
    }
    if let Ok(url) = text.parse::<DatabaseUrl>() {
        assert!(url.expose().parse::<DatabaseUrl>().is_ok_and(|again| again == url));
    }
    if let Some((began_at, after)) = After::from_token(text) {
        let printed = after.to_token(&began_at);
        assert_eq!(After::from_token(&printed).map(|(began_at, again)| again.to_token(&began_at)), Some(printed));
    }
    if let Ok(budget) = text.parse::<Budget>() {
        let again: Budget = String::from(budget).parse().expect("it reads again");
        assert_eq!((again.tokens, again.period), (budget.tokens, budget.period));
    }
    if let Ok(version) = outrigger_watch::Version::parse(text) {
        assert_eq!(outrigger_watch::Version::parse(&version.to_string()).ok(), Some(version));
    }
    // No spelling of a path hides that it is proxied.
    let escaped: String = text.bytes().map(|byte| format!("%{byte:02x}")).collect();
    assert!(is_proxied(text) == is_proxied(&escaped) || text.contains('%'));
    drop((
        text.parse::<Rate>(),
        text.parse::<FirstOwner>(),
        Token::parse(text),
        JoinToken::decode(text),
        Peppers::parse(text),
    ));
}

/// Line ends change nothing.
pub fn crontab(text: &str) {
    let saved = text.replace('\n', "\r\n");
    for has_users in [false, true] {
        let lines: Vec<_> = outrigger::crontab::read(text, has_users).collect();
        assert!(
            text.contains('\r')
                || outrigger::crontab::read(&saved, has_users).eq(outrigger::crontab::read(text, has_users))
        );
        for (_, line) in lines {
            if let Ok(outrigger::crontab::Line::Entry(entry)) = line {
                drop((entry.program(), entry.argv(&BTreeMap::new())));
            }
        }
    }
}

pub fn hcl(text: &str) {
    // These functions read the disk.
    if !["file(", "fileexists"].iter().any(|name| text.replace(char::is_whitespace, "").contains(name)) {
        drop(outrigger_engine::evaluate(text));
    }
}

/// What is printed reads back as the same, and a number keeps its value.
pub fn json(text: &str) {
    let Ok(printed) = outrigger_hcl::Value::from_json(text).map(|value| value.to_json()) else { return };
    // A number of 512 bits has no room for many more digits, and is then rounded.
    if text.bytes().filter(u8::is_ascii_digit).count() > 150 {
        return;
    }
    if let Ok(number) = text.trim().parse::<f64>() {
        assert_eq!(printed.parse::<f64>(), Ok(number));
    }
    assert_eq!(outrigger_hcl::Value::from_json(&printed).map(|again| again.to_json()), Ok(printed));
}

/// The first line is a custom column's path, and the rest an object. Whatever they are, each column gets a cell.
pub fn columns(text: &str) {
    let (path, object) = text.split_once('\n').unwrap_or_default();
    let (Ok(object), mut custom) = (serde_json::from_str::<Value>(object), PrinterColumn::default()) else { return };
    (custom.json_path, custom.r#type) = (path.into(), "string".into());
    for kind in ["pods", "nodes", "services", "cronjobs", "jobs.batch", "hpa", "events", "widgets.example.com"] {
        let Ok(Kind::Mirrored(kind)) = kind.parse() else { unreachable!("{kind} is mirrored") };
        let table = outrigger_tables::Table::of(kind, std::slice::from_ref(&custom));
        assert_eq!(table.cells(&object, Timestamp::UNIX_EPOCH).len(), table.columns().len());
    }
}
