//! Roles and bindings. `authorisation::helpdesk` walks every method and route with one.

mod escalation;

use std::sync::Arc;

use axum::{Router, body::Body, routing::get};
use http_body_util::BodyExt;
use outrigger_client::Kind;
use outrigger_e2e::{Origin, Stack, in_time, status_of};

use crate::{
    gated,
    gateway::{endless, open, provide},
    manifest,
};

pub const HELPDESK: &str = "restart-till";
pub const ANA: &str = "ana@example.com";

pub fn role(name: &str, rules: &str) -> String {
    manifest("Role", &format!("name: {name}"), &format!("rules: [{rules}]"))
}

pub fn binding(name: &str, role: &str, whom: &str) -> String {
    manifest("RoleBinding", &format!("name: {name}"), &format!("role: {role}, {whom}"))
}

/// Applies the job, the role and the binding of docs/people.md, and gives a token that acts as one of its people.
pub async fn helpdesk(stack: &Stack) -> String {
    let job = r#"description: Restarts one till, script: 'echo restarted "$TILL" "$MODE"', placement: {machine: local},
        parameters: {TILL: {type: string, pattern: "^till-[0-9]+$"}, MODE: {choices: [soft, hard], default: soft}}"#;
    let rules = "{verbs: [get, start], kinds: [jobs], names: [restart-till]},
        {verbs: [get, logs], kinds: [runs], labels: {outrigger.dev/job: restart-till}},
        {verbs: [ssh], kinds: [machines], labels: {role: till}, users: [kiosk]},
        {verbs: [call], kinds: [providers], names: [wiki]}";
    let all = [
        manifest("Job", &format!("name: {HELPDESK}"), job),
        role("helpdesk", rules),
        binding("helpdesk", "helpdesk", &format!("groups: [it-helpdesk], users: [{ANA}]")),
    ];
    stack.apply(&all.concat()).await.ok();
    stack.token_with(&["--user", ANA]).await
}

#[tokio::test]
async fn a_role_that_says_what_cannot_be_meant_is_refused() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for (wrong, saying) in [
        (role("r", "{verbs: [strat], kinds: [jobs]}"), "start"),
        (role("r", "{verbs: [list], kinds: [jobs]}"), "get covers lists"),
        (role("r", "{verbs: [get], kinds: [jbos]}"), "did you mean \"Job\""),
        (role("r", "{verbs: [start], kinds: [machines]}"), "start goes with none of its kinds"),
        (role("r", "{verbs: [get], kinds: [jobs], names: []}"), "it is empty"),
        (role("r", "{verbs: [get], kinds: [jobs], labels: }"), "is empty"),
        (role("r", "{verbs: [get], kinds: [jobs], name: [a]}"), "names"),
        (role("r", "{verbs: [get], kinds: [jobs], names: ['till-*']}"), "is a pattern"),
        (role("owner", "{verbs: [get], kinds: [jobs]}"), "built-in"),
        (binding("b", "veiwer", "groups: [g]"), "viewer"),
        (binding("b", "viewer", "users: [ana]"), "spec.users"),
    ] {
        let refused = stack.apply(&wrong).await;
        assert!(refused.code != Some(0) && refused.stderr.contains(saying), "{wrong}{}", refused.stderr);
    }
    stack.cli(&["token", "create", "--role", "r"]).await.failed(1, "unknown role");
}

#[tokio::test]
async fn a_token_for_ci_starts_one_job_and_learns_nothing() {
    let stack = Stack::start().await;
    helpdesk(&stack).await;
    stack.apply(&role("ci", "{verbs: [start], kinds: [jobs], names: [restart-till]}")).await.ok();
    let token = stack.token_with(&["--role", "ci", "--name", "deploys"]).await;
    stack.cli_as(&token, "run job/restart-till --param TILL=till-1").await.failed(1, "may not");
    assert_eq!(stack.runs("").await.len(), 0, "it started what it could not follow");
    let name = stack.cli_as(&token, "run job/restart-till --param TILL=till-1 --detach").await.ok();
    let run = stack.reaches(Kind::Run, name.trim(), "Succeeded").await;
    assert!(run.status["startedBy"].as_str().unwrap().contains("deploys"), "{}", run.status);
    let request = stack.rest_as(&token, "POST jobs/restart-till/start").header("content-type", "application/json");
    let reply = outrigger_e2e::send(request, r#"{"parameters": {"TILL": "till-2"}}"#).await.unwrap();
    assert!(reply.status.is_success() && !reply.text().contains("restarted"), "{}", reply.text());

    assert_eq!(stack.cli_as(&token, "can-i start job/restart-till").await.ok(), "yes\n");
    stack.cli_as(&token, "can-i start jobs").await.failed(1, "may not start");
    stack.cli_as(&token, "can-i strat jobs").await.failed(2, "start");
    stack.cli_as(&token, "get jobs").await.failed(1, "may not get jobs");
    stack.cli_as(&token, "run job/other --detach").await.failed(1, "may not start");
    let refusals = async || stack.cli(&["audit", "--target", "job/other", "--actor", "deploys"]).await.ok();
    outrigger_e2e::until("the refusal is found by its job", async || refusals().await.contains("refused")).await;

    assert!(stack.cli(&["get", "roles"]).await.ok().contains("start jobs named restart-till"));
    stack.cli(&["delete", "role", "ci"]).await.failed(1, "bindings: 0, tokens: 1");
    stack.cli(&["delete", "role", "helpdesk"]).await.failed(1, "bindings: 1, tokens: 0");
    stack.cli(&["delete", "rolebinding", "helpdesk"]).await.ok();
    stack.cli(&["delete", "role", "helpdesk"]).await.ok();
}

#[tokio::test]
async fn a_rule_to_run_holds_to_its_machines_and_keeps_secrets_out_of_reach() {
    let stack = Stack::start().await;
    let _till = stack.agent("till", &["--label", "role=till"]).await;
    stack.set_secret("key", "hunter2").await;
    let rules =
        "{verbs: [run], kinds: [machines], labels: {role: till}}, {verbs: [get, logs, apply], kinds: [runs, jobs]}";
    stack.apply(&role("tills", rules)).await.ok();
    let token = stack.token_with(&["--role", "tills"]).await;
    for flags in ["--machine till", "--on role=till"] {
        assert_eq!(stack.cli_as(&token, &format!("run {flags} -- printenv OUTRIGGER_MACHINE")).await.ok(), "till\n");
    }
    for flags in ["-n", "--machine local", "--all", "--on role=db"] {
        stack.cli_as(&token, &format!("run {flags} -- id")).await.failed(1, "may not run");
    }
    stack.cli_as(&token, "run --machine till --secret KEY=key -- env").await.failed(1, "may not use secrets/key");
    let job = |more: &str| stack.write("job.yaml", manifest("Job", "name: j", &format!("command: [id], {more}")));
    stack.cli_as(&token, &format!("apply -f {}", job("placement: {machine: local}"))).await.failed(1, "may not run");
    stack.cli_as(&token, &format!("apply -f {}", job("placement: {labels: {role: till}}"))).await.ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_right_that_is_taken_away_ends_the_streams_that_rest_on_it() {
    let (stack, alive) = (Stack::start().await, Arc::new(()));
    let served = alive.clone();
    let origin = Origin::serve(Router::new().route("/", get(async move || endless(&served)))).await;
    provide(&stack, "wiki", &origin.url, "").await;
    let reads = "{verbs: [get, logs], kinds: [runs]}";
    let roles = role("reader", reads) + &role("wiki", "{verbs: [call], kinds: [providers], names: [wiki]}");
    stack.apply(&(roles + &binding("reader", "reader", &format!("users: [{ANA}]")))).await.ok();
    let (reader, caller) = (stack.token_with(&["--user", ANA]).await, stack.token_with(&["--role", "wiki"]).await);
    let run = stack.detach(&[], &gated(&stack, "echo begun", "true").0).await;

    let (mut log, mut watch) =
        (stack.spawn_as(&reader, &["logs", "-f", &run]), stack.spawn_as(&reader, &["watch", "runs"]));
    log.printed("begun").await;
    watch.printed(&run).await;
    let events = open(stack.rest_as(&reader, "GET runs?watch=true"), Body::empty()).await;
    let call =
        || http::Request::get(stack.fact("/gateway") + "/p/wiki/").header("authorization", format!("Bearer {caller}"));
    let mut download = open(call(), Body::empty()).await;

    // A change that leaves them their rights ends nothing.
    stack.apply(&role("other", reads)).await.ok();
    watch.printed(&stack.detach(&[], "true").await).await;
    assert!(log.ended().is_none());

    stack.cli(&["delete", "rolebinding", "reader"]).await.ok();
    assert!(log.finish().await.stderr.contains("may not"));
    watch.finish().await.failed(1, "may not get runs");
    _ = in_time("the events to end", events.collect()).await;
    assert!(download.frame().await.unwrap().is_ok());
    stack.apply(&role("wiki", "{verbs: [call], kinds: [providers], names: [other]}")).await.ok();
    in_time("the download to end", async { while download.frame().await.is_some_and(|frame| frame.is_ok()) {} }).await;
    assert_eq!(status_of(call(), "").await, 403);
}

#[tokio::test]
async fn a_role_holds_in_its_own_project_alone() {
    let stack = Stack::start().await;
    let token = helpdesk(&stack).await;
    stack.apply(&manifest("Project", "name: other", "")).await.ok();
    let job = stack.write("job.yaml", manifest("Job", "name: restart-till", "command: [id]"));
    stack.cli_as(&stack.token(outrigger_client::Role::Owner, "other", "").await, &format!("apply -f {job}")).await.ok();
    stack.cli_as(&token, "run job/restart-till --detach --project other").await.failed(1, "project");
    stack.cli(&["token", "create", "--user", ANA, "--project", "other"]).await.failed(1, "no binding has");
    stack.cli(&["token", "create", "--role", "helpdesk", "--project", "other"]).await.failed(1, "unknown role");
}

#[tokio::test]
async fn can_i_judges_a_name_that_is_in_several_places_by_the_one_that_is_asked_about() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let objects = ["cluster: berlin, labels: {team: a}", "cluster: berlin, namespace: other", "cluster: local"];
    let objects = objects.map(|place| manifest("Object", &format!("name: o, {place}"), "")).concat();
    stack.apply(&(objects + &role("a", "{verbs: [get], kinds: [objects], labels: {team: a}}"))).await.ok();
    let token = stack.token_with(&["--role", "a"]).await;
    for (flags, code) in
        [(" --cluster berlin --namespace default", 0), (" --cluster berlin", 1), (" --namespace default", 1), ("", 1)]
    {
        assert_eq!(stack.cli_as(&token, &format!("can-i get object/o{flags}")).await.code, Some(code), "{flags}");
    }
}

#[tokio::test]
async fn a_restore_gives_no_token_back_a_right_that_its_role_has_lost() {
    let old = Stack::start_with(&["--no-agent"], &[]).await;
    let mut tokens = vec![helpdesk(&old).await];
    for role in ["helpdesk", "viewer"] {
        tokens.push(old.token_with(&["--role", role]).await);
    }
    let (file, passphrase) = (old.scratch("backup"), old.write("passphrase", "correct horse battery"));
    old.cli(&["backup", &file, "--passphrase-file", &passphrase]).await.ok();
    for works in [[true; 3], [false, false, true]] {
        let (server, home) = (Stack::start_with(&["--no-agent"], &[]).await, Stack::new_home());
        let (url, mut restore) = (server.lend_postgres().await, outrigger_e2e::outrigger());
        restore.args(["restore", &file, "--passphrase-file", &passphrase, "--database-url", &url]);
        restore.args(["--revocations-from", &old.read("database-owner.url"), "--dir"]).arg(home.path().join("stack"));
        outrigger_e2e::Process::start(&mut restore).finish().await.ok();
        let stack = Stack::start_in(home, &["--no-agent", "--database-url", &url], &[]).await;
        for (token, works) in tokens.iter().zip(works) {
            assert_eq!(stack.cli_as(token, "get jobs").await.code == Some(0), works);
        }
        old.apply(&role("helpdesk", "")).await.ok();
    }
}
