//! Architectures with the embedded engine: their life, their parts, and their receipts.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use outrigger_client::{
    Kind, Role,
    kinds::{ArchitecturePhase, ArchitectureStatus, Class},
};
use outrigger_e2e::{Finished, Process, Stack, eventually, until};
use serde_json::{Value, json};

use crate::{boundaries::denied, manifest};

pub fn architecture(name: &str, hcl: &str, fields: &str) -> String {
    manifest("Architecture", &format!("name: {name}"), &format!("source: {{inline: {}}}, {fields}", json!(hcl)))
}

pub fn file(name: &str, path: &str, content: &str) -> String {
    format!("resource \"file\" \"{name}\" {{\n  path = \"{path}\"\n  content = \"{content}\"\n}}\n")
}

pub async fn status_where(
    stack: &Stack,
    name: &str,
    holds: impl Fn(&ArchitectureStatus) -> bool,
) -> ArchitectureStatus {
    eventually(&format!("architecture {name} is as wanted"), async || {
        let found = stack.get(Kind::Architecture, name).await;
        let status: ArchitectureStatus = found.status_as().unwrap();
        (status.observed_generation == found.metadata.generation && holds(&status)).then_some(status)
    })
    .await
}

/// Waits until its present spec has had a whole tick that ended in this phase.
pub async fn settles(stack: &Stack, name: &str, phase: &str) -> ArchitectureStatus {
    status_where(stack, name, |status| format!("{:?}", status.phase) == phase).await
}

/// Its status after a tick that began after this call.
pub async fn tick(stack: &Stack, name: &str) -> ArchitectureStatus {
    let ticked = stack.cli(&["reconcile", name, "--wait"]).await;
    if ticked.code != Some(0) {
        ticked.failed(1, "Nothing was applied");
    }
    stack.get(Kind::Architecture, name).await.status_as().unwrap()
}

/// The id of the plan that waits for approval.
pub async fn held(stack: &Stack, name: &str) -> String {
    status_where(stack, name, |status| status.pending_plan.is_some()).await.pending_plan.unwrap().id
}

/// The plan that waits for approval, which must be critical and have this in its caution.
pub async fn cautioned(stack: &Stack, name: &str, saying: &str) -> String {
    let plan = status_where(stack, name, |status| status.pending_plan.is_some()).await.pending_plan.unwrap();
    assert!(plan.class == Some(Class::Critical) && plan.caution.contains(saying), "{plan:?}");
    plan.id
}

pub async fn fails(stack: &Stack, name: &str, saying: &str) -> ArchitectureStatus {
    let has_failed = |status: &ArchitectureStatus| {
        status.conditions.iter().any(|it| it.r#type.starts_with("Beat.") && it.status == "False")
    };
    status_where(stack, name, |status| has_failed(status) && status.reason.contains(saying)).await
}

/// Starts another agent of cluster local, or the same one again.
pub async fn machine(stack: &Stack, name: &str) -> Process {
    let token = stack.write(&format!("{name}.token"), stack.join_token("local").await);
    let mut agent = stack.spawn(&["agent", "--dir", &stack.scratch(name), "--name", name, "--join-file", &token]);
    agent.printed("the worker is connected").await;
    until("it is online", async || stack.get(Kind::Machine, name).await.status["worker"]["state"] == "Online").await;
    agent
}

pub async fn cli_as(stack: &Stack, role: Role, arguments: &[&str]) -> Finished {
    Process::start(stack.command(arguments).env("OUTRIGGER_TOKEN", stack.token(role, "", "").await)).finish().await
}

/// All that a viewer can read of it.
pub async fn in_the_open(stack: &Stack, name: &str) -> String {
    let mut seen = stack.cli(&["receipts", "export", name]).await.ok()
        + &stack.cli(&["get", "architecture", name, "-o", "json"]).await.ok();
    for (run, _) in stack.runs(&format!("outrigger.dev/architecture={name}")).await {
        let logs = stack.cli(&["logs", &run.metadata.name]).await;
        seen += &format!("{}{}{}{}", run.spec, run.status, String::from_utf8_lossy(&logs.stdout), logs.stderr);
    }
    seen
}

/// Those of ticks that found something.
pub async fn receipts(stack: &Stack, name: &str) -> Vec<Value> {
    let export = stack.cli(&["receipts", "export", name]).await.ok();
    let all = export.lines().map(|line| line.parse::<Value>().unwrap());
    all.filter(|line| line["type"] == "receipt" && line["outcome"] != "NoChanges").collect()
}

pub async fn outcomes(stack: &Stack, name: &str) -> Vec<String> {
    let mut all: Vec<_> =
        receipts(stack, name).await.iter().map(|it| it["outcome"].as_str().unwrap().to_owned()).collect();
    all.dedup_by(|one, other| one == other && one != "Applied");
    all
}

#[tokio::test]
async fn it_is_applied_corrected_held_approved_and_destroyed_and_its_receipts_prove_that() {
    let stack = Stack::start().await;
    let dir = stack.scratch("etc");
    let module = r#"
        variable "dir" {}
        variable "names" {}
        resource "directory" "etc" { path = var.dir }
        resource "file" "each" {
          for_each = toset(var.names)
          path     = "${directory.etc.path}/${each.key}"
          content  = upper(each.key)
          mode     = "0640"
        }
        resource "symlink" "current" {
          path   = "${var.dir}/current"
          target = file.each["a"].path
        }
        output "files" { value = length(var.names) }"#;
    let with = |names| {
        architecture("etc", module, &format!("bindings: {{dir: '{dir}', names: {names}}}, deletionPolicy: Destroy"))
    };
    stack.apply(&with("[a, b]")).await.ok();
    let first = settles(&stack, "etc", "Applied").await;
    let (a, b) = (Path::new(&dir).join("a"), Path::new(&dir).join("b"));
    assert_eq!(fs::read_to_string(format!("{dir}/current")).unwrap(), "A");
    assert_eq!((b.metadata().unwrap().permissions().mode() & 0o777, &first.outputs["files"]), (0o640, &json!(2)));
    assert_eq!(first.conditions.iter().filter(|it| it.r#type.starts_with("Beat.") && it.status == "True").count(), 7);

    let idle = tick(&stack, "etc").await;
    assert_eq!(
        (idle.last_applied_at, &*idle.condition("Beat.Act").unwrap().status),
        (first.last_applied_at, "Unknown")
    );
    fs::write(&a, "edited").unwrap();
    stack.cli(&["reconcile", "etc"]).await.ok();
    status_where(&stack, "etc", |status| status.last_applied_at > first.last_applied_at).await;
    assert_eq!(fs::read_to_string(&a).unwrap(), "A");

    stack.apply(&with("[a]")).await.ok();
    let id = held(&stack, "etc").await;
    assert_eq!(settles(&stack, "etc", "Planned").await.pending_plan.unwrap().class, Some(Class::Critical));
    assert!(stack.cli(&["plan", "etc"]).await.ok().contains("- file.each[\"b\"] (delete)"));
    stack.cli(&["reconcile", "etc", "--wait"]).await.failed(1, "Nothing was applied");
    stack.cli(&["approve", "etc", "--plan", "0000000000000000"]).await.failed(1, "plan");
    let approve = async |role| {
        let token = stack.token(role, "", "").await;
        Process::start(stack.command(&["approve", "etc", "--plan", &id]).env("OUTRIGGER_TOKEN", token)).finish().await
    };
    approve(Role::Editor).await.failed(1, "may not");
    assert!(b.exists());
    approve(Role::Approver).await.ok();
    settles(&stack, "etc", "Applied").await;
    assert!(a.exists() && !b.exists());

    stack.cli(&["delete", "architecture", "etc"]).await.ok();
    assert!(!Path::new(&dir).exists());
    assert_eq!(outcomes(&stack, "etc").await, ["Applied", "Applied", "Held", "Applied", "Destroyed"]);
    let approved = receipts(&stack, "etc").await.into_iter().find(|receipt| receipt["approvedBy"] != "").unwrap();
    assert!(approved["planHash"].as_str().unwrap().starts_with(&id) && approved["changes"]["delete"] == 1);

    let (export, key) =
        (stack.cli(&["receipts", "export", "etc"]).await.ok(), stack.cli(&["receipts", "key"]).await.ok());
    let verify = async |export: &str, key: &str| {
        stack.cli(&["receipts", "verify", &stack.write("export", export), "--key", &stack.write("key", key)]).await
    };
    verify(&format!("\u{feff}{}\r\n", export.replace('\n', "\r\n")), &key).await.ok();
    verify(&export.replacen("Held", "Applied", 1), &key).await.failed(1, "signature is wrong");
    verify(export.split_once('\n').unwrap().1, &key).await.failed(1, "where 1 is due");
    verify(export.trim_end().rsplit_once('\n').unwrap().0, &key).await.failed(1, "cut short");
    verify(&export, &"ab".repeat(32)).await.failed(1, "signature is wrong");
    for service in ["control", "worker-ingress", "watch"] {
        let changes =
            ["UPDATE receipts SET body = ''", "DELETE FROM receipts", "TRUNCATE receipts", "DELETE FROM receipt_keys"];
        denied(&stack, service, changes).await;
    }
}

#[tokio::test]
async fn destroy_removes_what_a_failed_apply_made_and_waits_for_nothing_if_nothing_was_made() {
    let stack = Stack::start().await;
    let (made, kept) = (stack.scratch("made"), stack.scratch("kept"));
    let failing =
        file("f", &made, "x") + "resource \"command\" \"c\" {\n apply = \"exit 3\"\n depends_on = [file.f]\n}";
    let all = [
        architecture("half", &failing, "deletionPolicy: Destroy"),
        architecture("never", &failing, "deletionPolicy: Destroy, placement: {machine: absent}"),
        architecture("orphan", &file("f", &kept, "x"), ""),
    ];
    stack.apply(&all.concat()).await.ok();
    let failed = settles(&stack, "half", "Failed").await;
    assert!(failed.reason.contains("command.c") && failed.last_applied_at.is_none(), "{failed:?}");
    assert!(Path::new(&made).exists());
    settles(&stack, "orphan", "Applied").await;
    for (name, outcome) in [("half", "Destroyed"), ("never", "Deleted"), ("orphan", "Orphaned")] {
        stack.cli(&["delete", "architecture", name]).await.ok();
        assert_eq!(outcomes(&stack, name).await.last().unwrap(), outcome);
    }
    assert!(!Path::new(&made).exists() && Path::new(&kept).exists());

    // As after a restore from a backup that is older than they are, only their machine knows of them.
    stack.sql("control/database.url").await.0.batch_execute("DELETE FROM states").await.unwrap();
    stack.apply(&all.concat()).await.ok();
    let plan = cautioned(&stack, "orphan", "state.json").await;
    assert!(settles(&stack, "half", "Failed").await.pending_plan.is_none(), "what was destroyed is no reason to ask");
    stack.cli(&["approve", "orphan", "--plan", &plan]).await.ok();
    settles(&stack, "orphan", "Applied").await;
}

#[tokio::test]
async fn a_plan_shows_the_file_that_is_in_its_way_and_a_failed_command_no_sensitive_value() {
    let stack = Stack::start().await;
    let path = stack.write("taken", "precious");
    fs::create_dir(stack.scratch("closed")).unwrap();
    stack.write("closed/notes", "private-word");
    std::os::unix::fs::symlink("private-word", stack.scratch("closed/link")).unwrap();
    for (name, mode) in [("", 0o755), ("taken", 0o644), ("closed", 0o700), ("closed/notes", 0o644)] {
        fs::set_permissions(stack.scratch(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    let closed = file("f", &stack.scratch("closed/notes"), "new")
        + &format!(
            "resource \"symlink\" \"l\" {{\n path = \"{}\"\n target = \"new\"\n}}",
            stack.scratch("closed/link")
        );
    let command = "variable \"key\" { sensitive = true }\nresource \"command\" \"c\" { apply = \"echo ${var.key}; ${var.key}-tool\" }";
    stack.set_secret("key", "hunter2").await;
    let all = [
        architecture("taken", &file("f", &path, "new"), ""),
        architecture("closed", &closed, ""),
        architecture("loud", command, "secrets: {TF_VAR_key: key}"),
    ];
    stack.apply(&all.concat()).await.ok();
    held(&stack, "taken").await;
    assert!(stack.cli(&["plan", "taken"]).await.ok().contains("- content = precious"));
    held(&stack, "closed").await;
    let seen = in_the_open(&stack, "closed").await;
    assert!(seen.contains("not everyone may read") && !seen.contains("private-word"), "{seen}");

    assert!(settles(&stack, "loud", "Failed").await.reason.contains("127"));
    let seen = in_the_open(&stack, "loud").await;
    assert!(seen.contains("error: command.c") && !seen.contains("hunter2"), "{seen}");
}

#[tokio::test]
async fn bad_input_is_refused_or_fails_with_its_cause_and_destroys_nothing() {
    let stack = Stack::start().await;
    let path = stack.scratch("motd");
    let hcl = file("f", &path, "${var.text}") + "variable \"text\" {}\n";
    let module = |hcl: &str| manifest("Module", "name: motd", &format!("source: {{inline: {}}}", json!(hcl)));
    let named =
        |fields| manifest("Architecture", "name: motd", &format!("source: {{name: motd}}, gate: short, {fields}"));
    let parts = module(&hcl)
        + &manifest("Gate", "name: short", "schema: {properties: {text: {maxLength: 5}}}")
        + &manifest("RemediationPolicy", "name: eager", "critical: AutoCorrect");
    stack.apply(&(named("bindings: {text: hello}, remediationPolicyRef: eager") + &parts)).await.ok();
    settles(&stack, "motd", "Applied").await;

    for (wrong, cause) in [
        (architecture("motd", " ", ""), "it is empty"),
        (architecture("motd", "# nothing\n", ""), "empty"),
        (architecture("motd", "\nresource \"file\" {{", ""), "line 2"),
        (architecture("motd", "\n\nresource \"aws_vpc\" \"v\" {}", ""), "line 3"),
        (named("bindings: {}"), "text"),
        (named("bindings: {text: too long}"), "spec.gate"),
        (named("bindings: {text: hi}, remediationPolicyRef: absent"), "absent"),
        (manifest("RemediationPolicy", "name: eager", "critical: Shrug"), "Shrug"),
    ] {
        stack.apply(&wrong).await.failed(1, cause);
    }
    let token = stack.write("token", stack.join_token("local").await);
    let flags = ["agent", "--dir", &stack.scratch("bare"), "--name", "bare", "--join-file", &token];
    let _bare = Process::start(stack.command(&flags).env("PATH", "/nonexistent"));
    stack
        .apply(&architecture("other", "output \"a\" { value = 1 }", "engine: tofu, placement: {machine: bare}"))
        .await
        .ok();
    let missing = status_where(&stack, "other", |status| status.reason.contains("found no tofu")).await;
    assert_eq!(missing.phase, ArchitecturePhase::Failed);

    stack.apply(&module(&(hcl.clone() + "variable \"more\" {}"))).await.ok();
    assert!(settles(&stack, "motd", "Failed").await.reason.contains("more"));
    stack.apply(&module(&(hcl + "output \"new\" { value = [-1.5, {a = 1}] }"))).await.ok();
    assert_eq!(settles(&stack, "motd", "Applied").await.outputs["new"], json!([-1.5, {"a": 1}]));
    stack.cli(&["delete", "remediationpolicy", "eager"]).await.ok();
    assert!(settles(&stack, "motd", "Failed").await.reason.contains("eager"));
    assert_eq!(fs::read_to_string(path).unwrap(), "hello");
}

#[tokio::test]
async fn one_waits_for_another_in_another_cluster_follows_it_and_makes_no_cycle() {
    let stack = Stack::start().await;
    let _agent = stack.agent("shop", &[]).await;
    let dependency = |name: &str, from: &str, to: &str, kind: &str| {
        manifest("Dependency", &format!("name: {name}"), &format!("from: {{{from}}}, to: {{{to}}}, kind: {kind}"))
    };
    let (vpc, output) = ("cluster: berlin, name: vpc", |value: u8| format!("output \"n\" {{ value = {value} }}"));
    let all = [
        architecture("app", &output(1), ""),
        architecture("cache", "locals {}\noutput \"n\" { value = 0 }", ""),
        dependency("a", "name: app", vpc, "BlocksOn"),
        dependency("b", "name: cache", vpc, "Influences"),
    ];
    stack.apply(&all.concat()).await.ok();
    let waiting = status_where(&stack, "app", |status| status.reason.contains("berlin/default/vpc")).await;
    assert_eq!(waiting.receipts, 0);
    // Its tick after the apply, after which it has none for five minutes.
    let before = status_where(&stack, "cache", |status| status.receipts == 2).await;

    let cycle = "berlin/default/vpc -> local/default/app -> berlin/default/vpc";
    stack.apply(&dependency("c", vpc, "name: app", "Influences")).await.failed(1, cycle);
    stack.apply(&architecture("vpc, cluster: berlin", &output(2), "")).await.ok();
    assert_eq!(settles(&stack, "app", "Applied").await.outputs["n"], 1);
    status_where(&stack, "cache", |status| status.receipts > before.receipts).await;
}
