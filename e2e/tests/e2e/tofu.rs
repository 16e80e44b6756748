//! Architectures with real OpenTofu.

use std::{fs, path::Path, process::Command};

use outrigger_e2e::{Process, Stack};
use serde_json::json;

use crate::{
    architectures::{held, outcomes, settles, status_where, tick},
    manifest,
};

/// The fields of a spec with which `tofu` finds the providers that came with it, and asks no registry.
pub fn offline(stack: &Stack) -> String {
    let on_path =
        std::env::split_paths(&std::env::var_os("PATH").unwrap()).find_map(|dir| dir.join("tofu").canonicalize().ok());
    let plugins = on_path.expect("tofu is missing; run scripts/test").ancestors().nth(2).unwrap().join("plugins");
    let config =
        stack.write("tofurc", format!("provider_installation {{\n  filesystem_mirror {{ path = {plugins:?} }}\n}}\n"));
    format!("engine: tofu, deletionPolicy: Destroy, env: {{TF_CLI_CONFIG_FILE: '{config}'}}")
}

/// Runs a script in a folder, which it makes.
pub async fn shell(dir: &str, script: &str) -> String {
    fs::create_dir_all(dir).unwrap();
    let mut shell = Command::new("sh");
    shell.envs(
        ["AUTHOR", "COMMITTER"]
            .into_iter()
            .flat_map(|who| ["NAME", "EMAIL"].map(|what| (format!("GIT_{who}_{what}"), "test"))),
    );
    Process::start(shell.current_dir(dir).args(["-ec", script])).finish().await.ok()
}

/// Gives the commit's id.
pub async fn commit_files(repo: &str, files: &[(&str, &str)]) -> String {
    for (name, text) in files {
        let path = Path::new(repo).join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
    shell(repo, "git init -q -b main; git add .; git commit -qm next; git update-server-info; git rev-parse HEAD")
        .await
        .trim()
        .to_owned()
}

async fn commit(repo: &str, module: &str) {
    let providers =
        "terraform {\n required_providers {\n local = { source = \"registry.terraform.io/hashicorp/local\" }\n }\n}\n";
    commit_files(repo, &[("infra/main.tf", &format!("{providers}{module}"))]).await;
}

/// A resource that adds its name to a file when it is made and then runs `after`, and adds `-NAME` when it is destroyed.
pub fn noted(stack: &Stack, name: &str, after: &str) -> String {
    let ledger = stack.scratch("ledger");
    format!(
        "resource \"terraform_data\" \"{name}\" {{\n provisioner \"local-exec\" {{ command = \"echo {name} >>{ledger}; {after}\" }}\n \
         provisioner \"local-exec\" {{\n when = destroy\n command = \"echo -{name} >>{ledger}\"\n }}\n}}\n"
    )
}

pub fn ledger(stack: &Stack) -> String {
    fs::read_to_string(stack.scratch("ledger")).unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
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
async fn a_destroy_ends_when_all_that_it_made_is_gone_already() {
    let stack = Stack::start().await;
    let (repo, path) = (stack.scratch("repo"), stack.scratch("motd"));
    commit(&repo, &format!("resource \"local_file\" \"f\" {{\n filename = \"{path}\"\n content = \"x\"\n}}\n")).await;
    let ask = manifest("RemediationPolicy", "name: ask", "functional: RequireApproval");
    let spec =
        format!("source: {{url: '{repo}', rev: main, path: infra}}, remediationPolicyRef: ask, {}", offline(&stack));
    stack.apply(&(ask + &manifest("Architecture", "name: it", &spec))).await.ok();
    stack.cli(&["approve", "it", "--plan", &held(&stack, "it").await]).await.ok();
    settles(&stack, "it", "Applied").await;
    fs::remove_file(path).unwrap();
    stack.cli(&["delete", "architecture", "it"]).await.ok();
}
