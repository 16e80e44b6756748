//! What the fuzzer gives its input to. Each target panics if one of our parsers does, or breaks a property.

use std::{
    collections::BTreeMap,
    path::{Component, Path},
};

use bytes::Bytes;
use futures::FutureExt;
use http_body_util::BodyExt;
use jiff::Timestamp;
use outrigger_db::feed::Cursor;
use outrigger_identity::{
    Peer,
    authority::ProvenKey,
    join::JoinToken,
    token::{FirstOwner, Peppers, Token},
};
use outrigger_model::{
    Duration, Kind, Selector, artifacts, cron,
    kinds::{Graph, PrinterColumn, WorkflowSpec},
    parse_spec,
    views::Rate,
};
use outrigger_node_edge::parsers::{Meter, Prompt, Route};
use outrigger_proto::v1::Frame;
use outrigger_tunnel::Link;
use prost::Message;
use serde_json::Value;

pub type Target = fn(&[u8]);

/// Each has a folder of inputs in `e2e/fuzz`.
pub const ALL: &[(&str, Target)] = &[
    ("manifest", |input| as_text(input, manifest)),
    ("spec", |input| as_text(input, spec)),
    ("workflow", |input| as_text(input, workflow)),
    ("outputs", |input| as_text(input, outputs)),
    ("path", |input| as_text(input, artifact_path)),
    ("cron", |input| as_text(input, cron_rule)),
    ("words", |input| as_text(input, words)),
    ("crontab", |input| as_text(input, crontab)),
    ("hcl", |input| as_text(input, hcl)),
    ("route", |input| as_text(input, route)),
    ("fleet", |input| as_text(input, |target| drop(outrigger_watch::Asked::parse(target)))),
    ("columns", |input| as_text(input, columns)),
    ("certificate", |input| drop((Peer::claimed_by(input), ProvenKey::from_request(input)))),
    ("receipts", receipts),
    ("prompt", prompt),
    ("meter", meter),
    ("frames", frames),
    ("spool", spool),
];

fn as_text(input: &[u8], target: fn(&str)) {
    target(&String::from_utf8_lossy(input));
}

/// What `get` would print of it reads back as the same.
fn manifest(text: &str) {
    for document in outrigger_manifest::read("", text).unwrap_or_default() {
        let printed = serde_json::to_string(&document.resource).expect("JSON");
        let again = outrigger_manifest::read("", &printed).expect("it reads again");
        assert_eq!(again[0].resource, document.resource);
    }
}

/// What is stored is accepted again, and does not change then.
fn spec(text: &str) {
    for kind in Kind::ALL {
        if let Ok(stored) = kind.canonical_spec(text) {
            assert_eq!(kind.canonical_spec(&stored).as_ref(), Ok(&stored), "{kind}");
        }
    }
}

/// One that is accepted can be run: each step has one turn, after all that it needs.
fn workflow(text: &str) {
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
fn outputs(text: &str) {
    let Ok(values) = artifacts::parse_outputs(text) else { return };
    assert!(values.keys().all(|name| artifacts::is_identifier(name)));
    if !text.contains('\r') && !text.contains("END") {
        let written: String = values.iter().map(|(name, value)| format!("{name}<<END\n{value}\nEND\n")).collect();
        assert_eq!(artifacts::parse_outputs(&written), Ok(values));
    }
}

/// One that is accepted stays within its folder, and is the only spelling of its file.
fn artifact_path(text: &str) {
    if artifacts::check_path(text).is_ok() {
        let parts: Vec<_> = Path::new(text).components().collect();
        assert!(parts.iter().all(|part| matches!(part, Component::Normal(_))));
        assert_eq!(parts.len(), text.split('/').count());
    }
}

/// Its times go forward, also where the clocks go back.
fn cron_rule(text: &str) {
    let Ok(rule) = cron::Rule::parse(text, cron::zone("Australia/Lord_Howe").expect("a zone")) else { return };
    let start: Timestamp = "2027-04-03T14:59:58Z".parse().expect("a time");
    let times: Vec<_> = [start].into_iter().chain(rule.after(start).take(4)).collect();
    assert!(times.is_sorted_by(|one, next| one < next), "{times:?}");
}

/// The short texts: what is printed reads back as the same.
fn words(text: &str) {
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
    drop((
        text.parse::<Rate>(),
        text.parse::<FirstOwner>(),
        Token::parse(text),
        JoinToken::decode(text),
        Peppers::parse(text),
    ));
}

/// Line ends change nothing.
fn crontab(text: &str) {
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

fn hcl(text: &str) {
    // These functions read the disk.
    if !["file(", "fileexists"].iter().any(|name| text.replace(char::is_whitespace, "").contains(name)) {
        drop(outrigger_engine::evaluate(text));
    }
}

/// The first line is a custom column's path, and the rest an object. Whatever they are, each column gets a cell.
fn columns(text: &str) {
    let (path, object) = text.split_once('\n').unwrap_or_default();
    let (Ok(object), mut custom) = (serde_json::from_str::<Value>(object), PrinterColumn::default()) else { return };
    (custom.json_path, custom.r#type) = (path.into(), "string".into());
    for kind in ["pods", "nodes", "services", "cronjobs", "jobs.batch", "hpa", "events", "widgets.example.com"] {
        let Ok(Kind::Mirrored(kind)) = kind.parse() else { unreachable!("{kind} is mirrored") };
        let table = outrigger_tables::Table::of(kind, std::slice::from_ref(&custom));
        assert_eq!(table.cells(&object, Timestamp::UNIX_EPOCH).len(), table.columns().len());
    }
}

/// A host, a space and a URI. No request leaves the path of its provider's URL.
fn route(text: &str) {
    let Some((host, Ok(uri))) = text.split_once(' ').map(|(host, uri)| (host, uri.parse())) else { return };
    let Some(Route::Provider(to)) = Route::of(host, Some(".example.com"), |_| None, &uri) else { return };
    if let Ok(target) = outrigger_agent::parsers::target("http://127.0.0.1:1/base", &to.target) {
        let resolved = url::Url::parse(&target.to_string()).expect("a URL");
        assert!(resolved.as_str().starts_with("http://127.0.0.1:1/base/"), "{resolved}");
    }
}

/// The first line has the keys.
fn receipts(input: &[u8]) {
    let (first, export) = input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or_default());
    drop(outrigger_receipts::verify(
        export,
        &outrigger_receipts::keys(&String::from_utf8_lossy(first)).unwrap_or_default(),
    ));
}

/// The origin reads the model that the token was checked for.
fn prompt(input: &[u8]) {
    let Ok(prompt) = Prompt::parse(Bytes::copy_from_slice(input), true) else { return };
    if let Ok(sent) = serde_json::from_slice::<Value>(&prompt.body.with(&prompt.model).concat()) {
        assert_eq!(sent["model"], prompt.model);
        assert!(sent["stream"] != true || sent["stream_options"]["include_usage"] == true);
    }
}

/// How a reply is cut up changes neither its count nor what the caller gets.
fn meter(input: &[u8]) {
    for kind in ["application/json", "text/event-stream"] {
        let read = |size: usize| {
            let mut meter = Meter::new(true, 0);
            meter.begin(kind);
            let mut passed: Vec<u8> =
                input.chunks(size).flat_map(|chunk| meter.pass(Bytes::copy_from_slice(chunk))).collect();
            passed.extend(meter.rest());
            (passed, meter.tokens())
        };
        assert_eq!(read(3), read(usize::MAX));
    }
}

/// Frames, each after its length, to a node and to an edge that has a request open.
fn frames(input: &[u8]) {
    for (link, is_edge) in [(Link::for_edge(), true), (Link::for_node(), false)] {
        let (tunnel, _frames) = link.attach(outrigger_tunnel::Class::Small).expect("a first tunnel");
        let (mut rest, mut open) = (input, Vec::new());
        open.extend(is_edge.then(|| link.request(Default::default()).now_or_never()?.ok()).flatten());
        while let Ok(Ok(accepted)) = Frame::decode_length_delimited(&mut rest).map(|frame| tunnel.receive(frame)) {
            if let Some(outrigger_tunnel::Accepted { head, body, reply }) = accepted {
                drop(outrigger_tunnel::headers::from_wire(head.headers));
                open.push((reply, body));
            }
            open.iter_mut().for_each(|(_, body)| drop(body.frame().now_or_never()));
        }
        drop(open);
        assert_eq!(link.in_flight(), 0);
    }
}

/// Whatever a crash left in the file, the worker's reports of it come to an end, and each fits in a message.
fn spool(input: &[u8]) {
    let dir = tempfile::tempdir().expect("a directory");
    std::fs::write(dir.path().join("1-1"), input).expect("a file");
    let reports = outrigger_worker::spooled(dir.path(), 1024).take(input.len() + 2);
    assert!(reports.inspect(|report| assert!(report.encoded_len() <= 1024)).count() <= input.len() + 1);
}
