//! The REST API.

use std::process::Command;

use outrigger_client::Kind;
use outrigger_e2e::{Process, Stack, eventually, send};
use serde_json::{Value, json};

const NONE: Value = Value::Null;

fn job(name: &str, team: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"team": team}}, "spec": {"command": ["echo", "<b>\u{1b}[1m"]}})
}

fn names(page: &Value) -> Vec<&str> {
    page["items"].as_array().unwrap().iter().map(|item| item["metadata"]["name"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_resource_is_made_listed_in_pages_changed_by_revision_and_deleted() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for (name, team) in [("a", "web"), ("b", "db"), ("c", "web"), ("d", "web")] {
        stack.rest("POST jobs", job(name, team)).await.json(201);
    }
    stack.rest("POST jobs", job("a", "web")).await.problem(409, "ALREADY_EXISTS");
    let first = stack.rest("GET jobs?labelSelector=team%3Dweb&limit=2", NONE).await.json(200);
    let next =
        format!("GET jobs?labelSelector=team%3Dweb&limit=2&pageToken={}", first["nextPageToken"].as_str().unwrap());
    let second = stack.rest(&next, NONE).await.json(200);
    assert_eq!([names(&first), names(&second)].concat(), ["a", "c", "d"]);
    assert_eq!(second["nextPageToken"], NONE);

    let mut old = stack.rest("GET jobs/a", NONE).await.json(200);
    assert_eq!(old, stack.cli(&["get", "job", "a", "-o", "json"]).await.json());
    let patched = stack.rest("PATCH jobs/a", json!({"spec": {"priority": 3}})).await.json(200);
    assert_eq!((&patched["spec"]["priority"], &patched["spec"]["command"]), (&json!(3), &old["spec"]["command"]));
    old["spec"]["priority"] = json!(4);
    stack.rest("PUT jobs/a", old.clone()).await.problem(409, "CONFLICT");
    let gone = json!({"metadata": {"revision": old["metadata"]["revision"]}, "spec": old["spec"]});
    stack.rest("PUT jobs/gone", gone).await.problem(404, "NOT_FOUND");
    old["metadata"]["revision"] = patched["metadata"]["revision"].clone();
    assert_eq!(stack.rest("PUT jobs/a", old).await.json(200)["spec"]["priority"], 4);
    stack.rest("DELETE jobs/a", NONE).await.json(200);
    stack.rest("GET jobs/a", NONE).await.problem(404, "NOT_FOUND");

    stack.rest("PUT clusters/paris/namespaces/n/objects/o", json!({"spec": {"a": 1}})).await.json(201);
    assert_eq!(names(&stack.rest("GET objects", NONE).await.json(200)), ["o"]);
    assert_eq!(names(&stack.rest("GET clusters/rome/namespaces/n/objects", NONE).await.json(200)), [""; 0]);
}

#[tokio::test]
async fn bad_input_gets_a_problem_that_names_its_cause() {
    let stack = crate::limits::Capped::start(&["--no-agent"], &[]).await;
    let raw = async |route, body: String| {
        send(stack.rest_as(&stack.fact("/token"), route).header("content-type", "application/json"), body)
            .await
            .unwrap()
    };
    for route in ["POST jobs", "POST apply", "PATCH jobs/a", "POST tokens"] {
        raw(route, r#"{"spec": "#.into()).await.problem(400, "MALFORMED");
        raw(route, "[".repeat(100_000)).await.problem(400, "MALFORMED");
    }
    let declared = stack
        .rest_as(&stack.fact("/token"), "POST jobs")
        .header("content-length", 3 << 20)
        .header("expect", "100-continue");
    let silent = axum::body::Body::from_stream(futures::stream::pending::<std::io::Result<Vec<u8>>>());
    send(declared, silent).await.unwrap().problem(413, "TOO_LARGE");
    for (route, body, field) in [
        ("PUT jobs/a", json!({"spec": {"command": ["true", {}]}}), "spec.command[1]"),
        ("PUT jobs/a", json!({"spec": {"command": ["true"], "timeout": "soon"}}), "spec.timeout"),
        ("PUT jobs/a", job("b", "web"), "metadata.name"),
        ("POST jobs", job("<b>", "web"), "metadata.name"),
        ("POST tokens", json!({"role": "viewer", "ttl": 3}), "ttl"),
    ] {
        assert_eq!(stack.rest(route, body).await.problem(422, "INVALID")["errors"][0]["field"], field);
    }
    stack.rest("GET jobs?labelSelector=a%20in", NONE).await.problem(400, "SELECTOR_INVALID");
    stack.rest("GET jobs?limit=many", NONE).await.problem(400, "MALFORMED");
    stack.rest("GET nothings", NONE).await.problem(404, "NOT_FOUND");
    stack.rest("PUT tokens", NONE).await.problem(405, "METHOD_NOT_ALLOWED");
    assert_eq!(names(&stack.rest("GET jobs", NONE).await.json(200)), [""; 0]);

    let page = send(http::Request::get(stack.fact("/web")), "").await.unwrap();
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");
}

#[tokio::test]
async fn a_key_starts_one_run_whose_log_is_plain_text() {
    let stack = Stack::start().await;
    stack.rest("POST jobs", job("a", "web")).await.json(201);
    let keyed = async |route: &str, key: &str, body: Value| {
        send(stack.rest_as(&stack.fact("/token"), route).header("idempotency-key", key), body.to_string())
            .await
            .unwrap()
    };
    let run = keyed("POST jobs/a/start", "one", json!({})).await.json(201);
    let name = run["metadata"]["name"].as_str().unwrap();
    assert_eq!(keyed("POST jobs/a/start", "one", json!({})).await.json(200)["metadata"]["name"], name);
    keyed("POST jobs/a/start", "one", json!({"spec": {"command": ["false"]}}))
        .await
        .problem(422, "IDEMPOTENCY_KEY_REUSED");
    let log = stack.rest(&format!("GET runs/{name}/logs?follow=true"), NONE).await;
    assert_eq!(
        (log.text().as_str(), &log.headers["content-type"]),
        ("<b>\u{1b}[1m\n", &"text/plain; charset=utf-8".parse().unwrap())
    );
    assert_eq!(stack.rest(&format!("GET runs/{name}/logs?attempt=1&offset=3"), NONE).await.text(), "\u{1b}[1m\n");

    stack.reaches(Kind::Run, name, "Succeeded").await;
    let again = keyed(&format!("POST runs/{name}/retry"), "two", json!({})).await.json(201)["metadata"]["name"].take();
    assert_eq!(keyed(&format!("POST runs/{name}/retry"), "two", json!({})).await.json(200)["metadata"]["name"], again);
    stack.reaches(Kind::Run, again.as_str().unwrap(), "Succeeded").await;
    let queued =
        stack.rest("POST runs", json!({"spec": {"handler": "nobody-has-it"}})).await.json(201)["metadata"]["name"]
            .take();
    stack.rest("GET runs?phase=bogus", NONE).await.problem(400, "MALFORMED");
    assert_eq!(names(&stack.rest("GET runs?phase=Queued", NONE).await.json(200)), [queued.as_str().unwrap()]);
    assert_eq!(
        stack.rest(&format!("POST runs/{}/cancel", queued.as_str().unwrap()), NONE).await.json(200)["status"]["phase"],
        "Cancelled"
    );

    let history = stack.rest("GET overview/runs?since=1h", NONE).await.json(200);
    let sum = |field| {
        history["periods"].as_array().unwrap().iter().map(|period| period[field].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!([sum("runs"), sum("succeeded"), sum("failed")], [3, 2, 0]);
    assert_eq!(stack.rest("GET overview/jobs?names=a", NONE).await.json(200)["items"][0]["runs"][0]["run"], again);
}

#[tokio::test]
async fn a_watch_resumes_after_its_last_event_id() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let watch = |last: &str| {
        let url = stack.fact("/web") + "/api/v1/projects/default/jobs?watch=true";
        let headers = [format!("@{}", stack.path("console.header").display()), format!("Last-Event-ID: {last}")];
        Process::start(Command::new("curl").args(["-sN", "--noproxy", "*", "-H", &headers[0], "-H", &headers[1], &url]))
    };
    // Each change up to the one of this name, and that one's id.
    let read = async |curl: &Process, name: &str| {
        eventually("the event comes", async || {
            let (text, mut seen) = (curl.stdout(), Vec::new());
            for block in text.split_inclusive("\n\n").filter(|block| block.ends_with("\n\n")) {
                let (head, data) = block.split_once("data: ").unwrap();
                let event: Value = data.parse().unwrap();
                let Some(own) = event["object"]["metadata"]["name"].as_str() else { continue };
                seen.push(format!("{} {own}", event["type"].as_str().unwrap()));
                if own == name {
                    return Some((seen, head.trim_start_matches("id: ").trim().to_owned()));
                }
            }
            None
        })
        .await
    };
    stack.rest("POST jobs", job("a", "web")).await.json(201);
    let curl = watch("");
    read(&curl, "a").await;
    stack.rest("POST jobs", job("b", "web")).await.json(201);
    let (seen, id) = read(&curl, "b").await;
    assert_eq!(seen, ["ADDED a", "ADDED b"]);
    drop(curl);
    stack.rest("DELETE jobs/a", NONE).await.json(200);
    stack.rest("POST jobs", job("c", "web")).await.json(201);
    assert_eq!(read(&watch(&id), "c").await.0, ["DELETED a", "ADDED c"]);
    stack.rest("GET jobs?watch=true&since=nonsense", NONE).await.problem(400, "CURSOR_INVALID");
}

/// No agent runs, so nothing that it makes up is ever executed or dialled. Alert rules are not tested, for the same reason.
#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_reply_that_breaks_its_schema() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let examples = std::env::var("SCHEMATHESIS_EXAMPLES").unwrap_or("3".into());
    let config = format!(
        r#"seed = {examples}
        headers = {{ Authorization = "Bearer ${{TOKEN}}" }}
        generation = {{ max-examples = {examples}, database = "none" }}
        parameters = {{ "path.project" = "default", "query.watch" = false, "query.follow" = false }}"#
    );
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    let mut command =
        Command::new(std::path::Path::new(&std::env::var("WORKER_PYTHON").unwrap()).with_file_name("schemathesis"));
    command.current_dir(stack.scratch("")).env("TOKEN", stack.fact("/token")).env("NO_PROXY", "*");
    command.args([
        "--config-file",
        &stack.write("schemathesis.toml", config),
        "run",
        &(stack.fact("/web") + "/api/v1/openapi.json"),
    ]);
    command.args([
        "--checks",
        checks,
        "--phases",
        "fuzzing",
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "60",
    ]);
    command.args(["--exclude-operation-id-regex", "^(watchChanges|testAlertRule|revokeToken)$"]);
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}");
    assert!(output.status.success() && report.contains("generated"), "{}", String::from_utf8_lossy(&output.stderr));
}
