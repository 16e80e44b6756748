//! Manifests in git: `diff`, sets and pruning, `delete -f`, and the schema.

use std::{fs, os::unix::fs::symlink, path::Path};

use outrigger_client::{Filter, Kind, Reason, Reference, Role};
use outrigger_e2e::{Finished, Process, Stack, send, until};
use serde_json::Value;

use crate::{
    architectures::{architecture, cli_as, file, held, settles},
    manifest,
    roles::{binding, role},
};

fn job(name: &str, fields: &str) -> String {
    manifest("Job", &format!("name: {name}"), &format!("command: ['true'], {fields}"))
}

async fn names(stack: &Stack, kind: Kind) -> String {
    let items = stack.client.list(&Filter::new(kind)).await.unwrap().items;
    items.into_iter().map(|it| it.metadata.name).collect::<Vec<_>>().join(" ")
}

/// Runs a command line whose words have no spaces.
async fn cli(stack: &Stack, line: &str) -> Finished {
    stack.cli(&line.split(' ').collect::<Vec<_>>()).await
}

/// What a diff printed, given that it found a difference.
#[track_caller]
fn differs(diff: &Finished) -> String {
    diff.failed(1, "");
    String::from_utf8_lossy(&diff.stdout).into_owned()
}

#[tokio::test]
async fn diff_shows_what_apply_would_store_and_no_secret_and_exits_2_on_any_error() {
    let stack = Stack::start().await;
    let all = |password: &str, timeout: &str| {
        job("a", &format!("env: {{SAME: hunter0, DB: {password}}}, timeout: {timeout}"))
            + &manifest("Provider", "name: p", &format!("url: 'http://127.0.0.1:1/{password}'"))
            + &manifest("Object", "name: o", &format!("script: {{deep: {password}}}"))
    };
    let path = stack.write("all.yaml", all("hunter1", "90s"));
    let diff = format!("diff -f {path}");
    let new = differs(&cli(&stack, &diff).await);
    for shown in ["--- /dev/null", "+++ applied/job/a", "timeout: 1m30s", "machine: local"] {
        assert!(new.contains(shown) && !new.contains("hunter"), "{shown}: {new}");
    }
    assert_eq!(names(&stack, Kind::Job).await, "");

    // Neither another spelling nor an edit that the apply would keep is a difference.
    stack.cli(&["apply", "-f", &path]).await.ok();
    cli(&stack, "label job a kept=by-hand").await.ok();
    stack.write("all.yaml", all("hunter1", "PT1M30S"));
    assert_eq!(cli(&stack, &diff).await.ok(), "");
    stack.write("all.yaml", all("hunter2", "90s"));
    let changed = differs(&cli(&stack, &diff).await);
    let added: Vec<_> = changed.lines().filter(|line| line.starts_with("+ ")).collect();
    assert!(added.len() == 3 && added.iter().all(|line| line.contains("(hidden, changed)")), "{changed}");
    assert!(!changed.contains("hunter"), "{changed}");

    stack.apply(&role("blind", "{verbs: [apply], kinds: [objects]}")).await.ok();
    let blind = stack.token_with(&["--role", "blind"]).await;
    let object = stack.write("object.yaml", manifest("Object", "name: o", "other: 1"));
    stack.cli_as(&blind, &format!("apply --dry-run -f {object}")).await.ok();
    let refused = stack.cli_as(&blind, &format!("diff -f {object}")).await;
    refused.failed(2, "may not get");
    assert!(refused.stdout.is_empty());
    cli_as(&stack, Role::Viewer, &["diff", "-f", &path]).await.failed(2, "may not");
    stack.cli_as("wrong", &diff).await.failed(2, "error");
    cli(&stack, &format!("{diff} --prune")).await.failed(2, "--set");
    stack.cli(&["diff", "-f", &stack.write("bad.yaml", job("a", "tiemout: 1s"))]).await.failed(2, "bad.yaml:");
    stack.cli(&["diff", "-f", &stack.scratch("missing.yaml")]).await.failed(2, "missing.yaml");
    let mut nowhere = stack.command(&["diff", "-f", &path]);
    Process::start(nowhere.env("OUTRIGGER_CONFIG", stack.scratch("none.toml"))).finish().await.failed(2, "error");
}

#[tokio::test]
async fn pruning_deletes_only_what_the_same_set_made_and_delete_takes_manifests() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    for folder in ["repo/sub", "repo/.github", "empty"] {
        fs::create_dir_all(stack.scratch(folder)).unwrap();
    }
    let repo = stack.scratch("repo");
    symlink(&repo, stack.scratch("repo/self")).unwrap();
    symlink("../..", stack.scratch("repo/sub/up")).unwrap();
    stack.write("repo/.github/ci.yaml", "on: push");
    stack.write("repo/sub/deep.yaml", job("deep", ""));
    stack.apply(&job("before", "")).await.ok();
    let rights = role("r", "{verbs: [get], kinds: [jobs]}") + &binding("b", "r", "groups: [g]");
    let jobs = ["before", "gone", "kept", "moved", "remade"].map(|name| job(name, "")).concat();
    stack.write("repo/top.yaml", jobs + &rights + &manifest("Object", "name: o, cluster: berlin", ""));
    let prune = format!("apply -f {repo} -R --set s --prune");
    cli(&stack, &prune).await.ok();

    // Neither a copy of a member nor one that is made anew is a member, and another set takes a member only when told to.
    let printed = cli(&stack, "get job remade -o yaml").await.ok();
    cli(&stack, "delete job remade").await.ok();
    stack.apply(&printed).await.ok();
    let moved = stack.write("moved.yaml", job("moved", ""));
    cli(&stack, &format!("apply -f {moved} --set other")).await.failed(1, "it is a member of set s");
    cli(&stack, &format!("apply -f {moved} --set other --take-over")).await.ok();
    let refused = stack.client.withdraw(&Reference::new(Kind::Job, "moved"), Some("s")).await.unwrap_err();
    assert_eq!(refused.reason(), Some(Reason::Refused));

    stack.write("repo/top.yaml", job("kept", "") + &manifest("Machine", "name: absent", ""));
    cli(&stack, &prune).await.failed(1, "top.yaml");
    stack.write("repo/top.yaml", "");
    cli(&stack, &prune).await.failed(1, "top.yaml is empty");
    stack.write("repo/top.yaml", job("kept", ""));
    cli(&stack, &format!("apply -f {repo} -R --prune")).await.failed(2, "needs --set");
    cli(&stack, &format!("apply -f {repo} --set s --prune")).await.failed(2, "give -R");
    cli(&stack, &format!("{prune} -f {}", stack.scratch("empty"))).await.failed(1, "there is no resource");
    cli(&stack, &format!("{prune} --cluster paris")).await.failed(1, "a set of its own");
    for (name, verbs, saying) in [("blind", "apply", "may not get"), ("keeper", "get, apply", "job gone of set s")] {
        stack.apply(&role(name, &format!("{{verbs: [{verbs}], kinds: [jobs]}}"))).await.ok();
        stack.cli_as(&stack.token_with(&["--role", name]).await, &prune).await.failed(1, saying);
    }
    cli(&stack, &format!("{prune} --dry-run")).await.failed(0, "job/gone pruned (dry run)");
    let diff = differs(&cli(&stack, &prune.replacen("apply", "diff", 1)).await);
    assert!(diff.contains("--- live/job/gone") && diff.matches("+++ /dev/null").count() == 4, "{diff}");
    assert_eq!(names(&stack, Kind::Job).await, "before deep gone kept moved remade");

    cli(&stack, &prune).await.failed(0, "rolebinding/b pruned\nrole/r pruned");
    assert_eq!(names(&stack, Kind::Job).await, "before deep kept moved remade");
    let other = stack.write("other.yaml", job("before", ""));
    cli(&stack, &format!("apply -f {other} --set other --prune")).await.failed(0, "job/moved pruned");

    stack.write("repo/rights.yaml", rights);
    cli(&stack, &prune).await.ok();
    let delete = format!("delete -f {repo} -R");
    assert!(cli(&stack, &delete).await.ok().ends_with("rolebinding/b deleted\nrole/r deleted\n"));
    assert_eq!(names(&stack, Kind::Job).await, "before remade");
    cli(&stack, &delete).await.failed(1, "there is no job");
    assert_eq!(cli(&stack, &format!("{delete} --ignore-not-found")).await.ok(), "");
    cli(&stack, &format!("delete job before -f {repo}")).await.failed(2, "cannot be used with");
}

#[tokio::test]
async fn neither_pruning_nor_deleting_by_manifest_approves_a_destroy_or_revokes_a_machine() {
    let stack = Stack::start().await;
    let path = stack.scratch("precious");
    let machine = manifest("Machine", "name: local, labels: {rack: a}", "");
    let site = architecture("site", &file("f", &path, "x"), "deletionPolicy: Destroy, remediationPolicyRef: p")
        + &manifest("RemediationPolicy", "name: p", "critical: RequireApproval");
    let all = stack.write("all.yaml", site + &machine);
    cli(&stack, &format!("apply -f {all} --set s")).await.ok();
    settles(&stack, "site", "Applied").await;

    // This is an owner, whose plain delete would approve.
    let prune = format!("apply -f {} --set s --prune", stack.write("rest.yaml", manifest("Object", "name: o", "")));
    let delete = format!("delete -f {all}");
    for line in [&prune, &prune, &delete] {
        cli(&stack, line).await.failed(1, "outrigger approve site");
        assert!(Path::new(&path).exists());
        assert_eq!(names(&stack, Kind::RemediationPolicy).await, "p");
    }
    cli_as(&stack, Role::Approver, &["delete", "-f", &all]).await.failed(1, "may not");
    stack.cli(&["approve", "site", "--plan", &held(&stack, "site").await]).await.ok();
    until("it is gone", async || names(&stack, Kind::Architecture).await.is_empty()).await;
    cli(&stack, &prune).await.failed(0, "remediationpolicy/p pruned");
    cli(&stack, &format!("{delete} --ignore-not-found")).await.failed(0, "machine/local is kept");
    assert!(!Path::new(&path).exists());
    assert_eq!(names(&stack, Kind::Machine).await, "local");
}

#[tokio::test]
async fn the_schema_is_served_to_anyone_and_takes_what_apply_takes() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let schema = send(http::Request::get(stack.fact("/web") + "/schema.json"), "").await.unwrap().json(200);
    assert!(Kind::ALL.iter().all(|kind| schema["definitions"][kind.as_str()].is_object()));
    let validator = jsonschema::validator_for(&schema).unwrap();
    let fits = |text: &str| {
        let documents: Vec<Value> = serde_saphyr::from_multiple(text).unwrap();
        documents.iter().all(|document| validator.is_valid(document))
    };

    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").read_dir().unwrap();
    let examples = examples.map(|it| it.unwrap().path()).filter(|it| it.extension().is_some_and(|it| it == "yaml"));
    let mut good: Vec<_> = examples.map(|path| fs::read_to_string(path).unwrap()).collect();
    assert!(!good.is_empty());
    let loose =
        "Command: [sleep, 5], priority: '3', retry: null, schedule: {CRON: '@daily', overlap: Skip, suspend: 'yes'}";
    good.push(manifest("jobs", "Name: a, labels: {a: 1}", loose));
    stack.apply(&job("a", "")).await.ok();
    good.push(cli(&stack, "get jobs -o yaml").await.ok());
    for text in &good {
        assert!(outrigger_manifest::read("good", text).is_ok() && fits(text), "{text}");
    }
    for text in [
        job("a", "tiemout: 1s"),
        job("a", "priority: high"),
        job("a", "schedule: {cron: '@daily', overlap: never}"),
        job("a", "url: 'http://a'"),
        manifest("Jbo", "name: a", ""),
        manifest("Job", "", "command: [id]"),
        manifest("Provider", "name: a", "capacity: 1"),
    ] {
        assert!(outrigger_manifest::read("bad", &text).is_err() && !fits(&text), "{text}");
    }
}
