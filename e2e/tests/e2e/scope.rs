//! A command acts where it was told to, and an empty value never means "all".

use std::fs::{self, File};

use outrigger_client::{Kind, Role};
use outrigger_e2e::{Process, Stack, outrigger};
use serde_json::{Value, json};

use crate::{architectures::architecture, manifest};

async fn start() -> Stack {
    Stack::start_with(&["--no-agent"], &[]).await
}

#[tokio::test]
async fn a_write_never_finds_its_target_in_another_cluster() {
    let stack = start().await;
    let site = architecture("site", "locals {}", "").replace("name: site", "name: site, cluster: paris");
    stack.apply(&site).await.ok();
    stack.cli(&["delete", "architecture", "site"]).await.failed(1, "--cluster paris");
    stack.cli(&["label", "architecture", "site", "a=b"]).await.failed(1, "--cluster paris");
    stack.cli(&["delete", "architecture", "site", "--cluster", "paris"]).await.ok();
}

#[tokio::test]
async fn a_job_is_in_the_cluster_that_it_is_placed_in() {
    let stack = start().await;
    stack.apply(&manifest("Job", "name: x", "command: ['true'], placement: {cluster: berlin}")).await.ok();
    stack.cli(&["delete", "job", "x", "--cluster", "paris"]).await.failed(1, "no job named \"x\" in cluster paris");
    let unplaced = stack.write("x.yaml", manifest("Job", "name: x", "command: ['false']"));
    stack.cli(&["apply", "-f", &unplaced, "--cluster", "paris"]).await.failed(1, "job x is in cluster berlin");
    assert_eq!(stack.cli(&["get", "jobs", "--cluster", "paris", "-o", "json"]).await.json()["items"], json!([]));
    stack.cli(&["get", "jobs", "--namespace", "n"]).await.failed(1, "namespace");
    stack.cli(&["delete", "job", "x", "--cluster", "berlin"]).await.ok();
}

#[tokio::test]
async fn an_empty_value_is_refused() {
    let stack = start().await;
    for arguments in [
        &["token", "create", "--role", "owner", "--cluster", ""][..],
        &["token", "create", "--role", "caller", "--model", ""],
        &["get", "runs", "--project", ""],
        &["get", "runs", "-l", " "],
        &["run", "--all", "--machine", "", "--", "true"],
        &["run", "--key", "", "--", "true"],
    ] {
        stack.cli(arguments).await.failed(2, "is empty");
    }
    for variable in ["OUTRIGGER_TOKEN", "OUTRIGGER_CONFIG"] {
        Process::start(stack.command(&["get", "runs"]).env(variable, "")).finish().await.failed(1, "is empty");
    }
    for field in ["placement: ", "placement: {labels: }", "rollout: ", "rollout: {machines: }"] {
        stack.apply(&manifest("Job", "name: a", &format!("command: [id], {field}"))).await.failed(1, "is empty");
    }
    stack.rest("POST tokens", json!({"role": "owner", "cluster": ""})).await.problem(422, "INVALID");
    stack.rest("POST tokens", json!({"role": "caller", "providers": []})).await.problem(422, "INVALID");
    assert_eq!(stack.rest("GET runs?cluster=", Value::Null).await.status, 400);
}

#[tokio::test]
async fn manifests_in_subfolders_are_applied_or_named() {
    let stack = start().await;
    fs::create_dir_all(stack.scratch("all/deeper")).unwrap();
    stack.write("all/a.yaml", manifest("Object", "name: a", ""));
    stack.write("all/deeper/b.yaml", manifest("Object", "name: b", ""));
    stack.cli(&["apply", "-f", &stack.scratch("all")]).await.failed(0, "deeper/b.yaml; -R applies them");
    assert!(stack.cli(&["apply", "-R", "-f", &stack.scratch("all")]).await.ok().contains("object/b created"));
}

#[tokio::test]
async fn an_apply_keeps_what_no_manifest_set_and_removes_what_one_dropped() {
    let stack = Stack::start().await;
    let machine = manifest("Machine", "name: local, labels: {rack: a, floor: b}", "description: old");
    stack.apply(&machine).await.ok();
    stack.cli(&["drain", "local"]).await.ok();
    stack.cli(&["label", "machine", "local", "own=c"]).await.ok();
    assert_eq!(stack.apply(&machine).await.ok(), "machine/local unchanged\n");
    stack.apply(&manifest("Machine", "name: local, labels: {rack: a}", "")).await.ok();
    let found = stack.get(Kind::Machine, "local").await;
    assert_eq!(
        (json!(found.metadata.labels), found.spec),
        (json!({"rack": "a", "own": "c"}), json!({"drained": true}))
    );
    stack.apply(&manifest("Machine", "name: local", "drained: false")).await.ok();
    stack.cli(&["run", "--", "true"]).await.ok();
}

#[tokio::test]
async fn a_second_login_keeps_the_first() {
    let stack = start().await;
    stack.apply(&(manifest("Project", "name: shop", "") + &manifest("Object", "name: of-default", ""))).await.ok();
    let user = async |arguments: &[&str], input: &str| {
        let mut command = outrigger();
        command.env("XDG_CONFIG_HOME", stack.scratch("config")).stdin(File::open(stack.write("input", input)).unwrap());
        Process::start(command.args(arguments)).finish().await
    };
    let tokens = [stack.token(Role::Viewer, "", "").await, stack.token(Role::Viewer, "shop", "").await];
    for token in &tokens {
        user(&["login", &stack.fact("/web")], token).await.ok();
    }
    let sees_default =
        async |flags: &[&str]| user(&[&["get", "objects"], flags].concat(), "").await.ok().contains("of-default");
    assert!(!sees_default(&[]).await && sees_default(&["--context", "default"]).await);
    user(&["context", "use", "default"], "").await.ok();
    assert!(sees_default(&[]).await);
    let listed = user(&["context", "list", "-o", "json"], "").await.json();
    let listed: Vec<_> =
        listed["items"].as_array().unwrap().iter().map(|it| json!([it["name"], it["current"]])).collect();
    assert_eq!(listed, [json!(["default", true]), json!(["shop", false])]);
    user(&["get", "objects", "--context", "typo"], "").await.failed(1, "no context named typo");
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused() {
    let stack = start().await;
    stack.cli(&["run", "--on", "role=db", "--on", "role=web", "--", "id"]).await.failed(2, "gives role two values");
    stack.cli(&["run", "--label", "outrigger.dev/job=other", "--", "id"]).await.failed(1, "only for that job's runs");
    let put = stack.rest_as(&stack.fact("/token"), "PUT jobs/a").header("if-none-match", "*");
    outrigger_e2e::send(put, r#"{"spec": {"command": ["id"]}}"#).await.unwrap().problem(400, "MALFORMED");
    let parent = stack.detach(&["--all"], "id").await;
    stack.rest(&format!("GET runs/{parent}/logs"), Value::Null).await.problem(409, "REFUSED");
}
