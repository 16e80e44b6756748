//! Architectures with real OpenTofu.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;
use outrigger_e2e::{Process, Stack, until};
use serde_json::json;

use crate::{
    architectures::{architecture, held, outcomes, settles, status_where, tick},
    gated, manifest,
};

/// The fields of a spec with which `tofu` finds the providers that came with it, and asks no registry.
fn offline(stack: &Stack) -> String {
    let on_path =
        std::env::split_paths(&std::env::var_os("PATH").unwrap()).find_map(|dir| dir.join("tofu").canonicalize().ok());
    let plugins = on_path.expect("tofu is missing; run scripts/test").ancestors().nth(2).unwrap().join("plugins");
    let config =
        stack.write("tofurc", format!("provider_installation {{\n  filesystem_mirror {{ path = {plugins:?} }}\n}}\n"));
    format!("engine: tofu, deletionPolicy: Destroy, env: {{TF_CLI_CONFIG_FILE: '{config}'}}")
}

async fn commit(repo: &str, module: &str) {
    fs::create_dir_all(format!("{repo}/infra")).unwrap();
    let providers =
        "terraform {\n required_providers {\n local = { source = \"registry.terraform.io/hashicorp/local\" }\n }\n}\n";
    fs::write(format!("{repo}/infra/main.tf"), format!("{providers}{module}")).unwrap();
    let script =
        "git init -q -b main && git add . && git -c user.name=test -c user.email=test@example.com commit -qm next";
    Process::start(Command::new("sh").current_dir(repo).args(["-c", script])).finish().await.ok();
}

#[tokio::test]
async fn a_module_from_git_is_applied_corrected_held_approved_and_destroyed() {
    let stack = Stack::start().await;
    let (repo, path) = (stack.scratch("repo"), stack.scratch("motd"));
    let module = |content: &str, output: &str| {
        format!(
            "variable \"path\" {{}}\noutput \"note\" {{ value = {output} }}\n\
             resource \"local_file\" \"motd\" {{\n filename = var.path\n content = {content}\n}}\n"
        )
    };
    commit(&repo, &module("\"hello\"", "1")).await;
    let spec =
        format!("source: {{url: '{repo}', rev: main, path: infra}}, bindings: {{path: '{path}'}}, {}", offline(&stack));
    stack.apply(&manifest("Architecture", "name: motd", &spec)).await.ok();
    let first = settles(&stack, "motd", "Applied").await;
    assert_eq!((&*fs::read_to_string(&path).unwrap(), first.commit.len()), ("hello", 40));

    fs::write(&path, "edited").unwrap();
    stack.cli(&["reconcile", "motd"]).await.ok();
    status_where(&stack, "motd", |status| status.last_applied_at > first.last_applied_at).await;
    assert_eq!(fs::read_to_string(&path).unwrap(), "hello");

    commit(&repo, &module("\"hello\"", "[-2]")).await;
    stack.cli(&["reconcile", "motd"]).await.ok();
    assert_ne!(status_where(&stack, "motd", |status| status.outputs["note"] == json!([-2])).await.commit, first.commit);

    commit(&repo, &module("sensitive(\"hunter2\")", "[-2]")).await;
    stack.cli(&["reconcile", "motd"]).await.ok();
    let id = held(&stack, "motd").await;
    let plan = stack.cli(&["plan", "motd"]).await.ok();
    assert!(plan.contains("-/+ local_file.motd (replace)") && !plan.contains("hunter2"), "{plan}");
    assert_eq!(tick(&stack, "motd").await.pending_plan.unwrap().id, id);
    assert_eq!(fs::read_to_string(&path).unwrap(), "hello");
    stack.cli(&["approve", "motd", "--plan", &id]).await.ok();
    settles(&stack, "motd", "Applied").await;
    assert_eq!(fs::read_to_string(&path).unwrap(), "hunter2");

    stack.cli(&["delete", "architecture", "motd"]).await.ok();
    assert!(!Path::new(&path).exists());
    assert_eq!(outcomes(&stack, "motd").await, ["Applied", "Applied", "Applied", "Held", "Applied", "Destroyed"]);
}

#[tokio::test]
async fn after_the_agent_is_killed_in_an_apply_the_next_tick_plans_again_and_no_two_applies_overlap() {
    let stack = Stack::start().await;
    let (ledger, lock) = (stack.scratch("ledger"), stack.scratch("lock"));
    let (script, gate) =
        gated(&stack, &format!("exec 9>{lock}; flock -n 9 || echo overlap >>{ledger}; echo began >>{ledger}"), "true");
    let hcl = format!(
        "resource \"terraform_data\" \"slow\" {{\n provisioner \"local-exec\" {{ command = \"{script}\" }}\n}}"
    );
    let policy = manifest("RemediationPolicy", "name: eager", "critical: AutoCorrect");
    stack
        .apply(&(architecture("slow", &hcl, &format!("remediationPolicyRef: eager, {}", offline(&stack))) + &policy))
        .await
        .ok();
    let has = |lines| fs::read_to_string(&ledger).unwrap_or_default().lines().count() >= lines;
    until("the apply has begun", async || has(1)).await;
    stack.restart("agent", Signal::SIGKILL).await;
    until("the next apply has begun", async || has(2)).await;
    fs::write(gate, "").unwrap();
    settles(&stack, "slow", "Applied").await;
    assert_eq!(fs::read_to_string(&ledger).unwrap(), "began\nbegan\n");
    assert_eq!(outcomes(&stack, "slow").await, ["Failed", "Applied"]);
}
