//! `state push` and `state pull`, with plain OpenTofu at the other end.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use axum::{Router, routing::get};
use outrigger_client::{Kind, Reference, Role};
use outrigger_e2e::{Origin, Stack};
use serde_json::Value;

use crate::{
    architectures::{architecture, cautioned, cli_as, held, outcomes, receipts, settles},
    states::{on, pull},
    tofu::{ledger, noted, shell},
};

/// Has plain tofu make a resource, and gives its folder, its module and its state.
async fn made_by_hand(stack: &Stack) -> (String, String, String) {
    let (dir, hcl) = (stack.scratch("plain"), noted(stack, "a", ""));
    fs::create_dir(&dir).and_then(|()| fs::write(format!("{dir}/main.tf"), &hcl)).unwrap();
    let state = shell(&dir, "tofu apply -auto-approve >&2; cat terraform.tfstate").await;
    (dir, hcl, state)
}

#[tokio::test]
async fn what_plain_tofu_made_comes_in_and_goes_out_with_an_empty_plan() {
    let stack = Stack::start().await;
    let (dir, hcl, state) = made_by_hand(&stack).await;
    // As PowerShell saves it.
    let saved: Vec<_> =
        format!("\u{feff}{}", state.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let file = stack.write("state", saved);
    stack.cli(&["state", "push", "it", &file]).await.failed(1, "suspend: true");
    stack.apply(&architecture("it", &hcl, "engine: tofu, suspend: true")).await.ok();
    cli_as(&stack, Role::Viewer, &["state", "push", "it", &file]).await.failed(1, "may not");
    cli_as(&stack, Role::Editor, &["state", "push", "it", &file]).await.ok();
    stack.apply(&architecture("it", &hcl, "engine: tofu")).await.ok();
    assert!(settles(&stack, "it", "Applied").await.last_applied_at.is_none());
    assert_eq!(outcomes(&stack, "it").await, ["StatePushed"]);
    assert!(receipts(&stack, "it").await[0]["pushedBy"].as_str().unwrap().starts_with("token/"));

    let more = hcl + &noted(&stack, "b", "");
    stack.apply(&architecture("it", &more, "engine: tofu")).await.ok();
    settles(&stack, "it", "Applied").await;
    cli_as(&stack, Role::Editor, &["state", "pull", "it"]).await.failed(1, "it takes an owner");
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    fs::write(format!("{dir}/terraform.tfstate"), pull(&stack, &[]).await).unwrap();
    fs::write(format!("{dir}/main.tf"), more).unwrap();
    shell(&dir, "tofu plan -detailed-exitcode").await;
    assert_eq!(ledger(&stack), "a b");
    assert!(stack.cli(&["audit"]).await.ok().contains("pull-state"));
}

#[tokio::test]
async fn a_state_that_is_broken_older_or_of_another_lineage_is_refused_and_changes_nothing() {
    let stack = Stack::start().await;
    let (_, hcl, state) = made_by_hand(&stack).await;
    stack.apply(&architecture("it", &hcl, "engine: tofu, suspend: true")).await.ok();
    let with = |field: &str, value: Value| {
        let mut edited: Value = state.parse().unwrap();
        edited["serial"] = 5.into();
        edited[field] = value;
        edited.to_string()
    };
    let push = async |role, text: &str, flags: &[&str]| {
        cli_as(&stack, role, &[&["state", "push", "it", &stack.write("state", text)], flags].concat()).await
    };
    let good = with("serial", 5.into());
    push(Role::Owner, &good, &[]).await.ok();
    for (text, saying) in [
        (String::new(), "it is empty"),
        (good[..good.len() / 2].to_owned(), "cut short"),
        (hcl.clone(), "does not parse"),
        (with("version", 3.into()), "version 4"),
        (with("lineage", "other".into()), "another lineage"),
        (with("serial", 4.into()), "is older"),
        (with("resources", Value::Array(Vec::new())), "the same serial"),
        (r#"{"serial": 9, "resources": [], "outputs": {}}"#.into(), "not one of engine tofu"),
    ] {
        push(Role::Owner, &text, &[]).await.failed(1, saying);
    }
    let reference = Reference::new(Kind::Architecture, "it");
    assert!(
        stack
            .client
            .push_state(&reference, b"{".into(), true)
            .await
            .unwrap_err()
            .to_string()
            .contains("does not parse")
    );
    push(Role::Editor, &with("serial", 4.into()), &["--force"]).await.failed(1, "it takes an owner");
    assert_eq!((pull(&stack, &[]).await, stack.client.states(&reference).await.unwrap().len()), (good, 1));

    // An editor could otherwise have anything forgotten.
    push(Role::Editor, &with("resources", Value::Array(Vec::new())).replace("\"serial\":5", "\"serial\":6"), &[])
        .await
        .ok();
    stack.apply(&architecture("it", &hcl, "engine: tofu")).await.ok();
    cautioned(&stack, "it", "has replaced the state").await;
    push(Role::Owner, &with("serial", 4.into()), &["--force"]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!(ledger(&stack), "a");
}

#[tokio::test]
async fn the_newest_versions_are_kept_and_a_blob_goes_once_nothing_names_it() {
    let stack = Stack::start_with(&[], &[("CONTROL__RETENTION__RUNS", "1s")]).await;
    stack.apply(&architecture("it", "output \"a\" { value = 1 }", "engine: tofu, suspend: true")).await.ok();
    let reference = Reference::new(Kind::Architecture, "it");
    let state = |serial| format!(r#"{{"version": 4, "serial": {serial}, "lineage": "l", "resources": []}}"#);
    for serial in 1..=22 {
        assert_eq!(stack.client.push_state(&reference, state(serial).into(), false).await.unwrap(), serial);
    }
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.execute("UPDATE outrigger.blobs SET touched_at = now() - interval '7 hours'", &[]).await.unwrap();
    let blobs = async || sql.query_one("SELECT count(*) FROM outrigger.blobs", &[]).await.unwrap().get::<_, i64>(0);
    outrigger_e2e::until("two are collected", async || blobs().await == 20).await;
    assert_eq!(pull(&stack, &["--version", "3"]).await, state(3));
    stack.cli(&["state", "pull", "it", "--version", "2"]).await.failed(1, "no version 2");
}

#[tokio::test]
async fn a_push_reaches_a_remote_backend_that_is_empty_and_by_force_one_that_is_ahead() {
    let (stack, kept) = (Stack::start().await, Arc::new(Mutex::new(String::new())));
    let (read, written) = (kept.clone(), kept.clone());
    let routes = get(async move || read.lock().unwrap().clone())
        .post(async move |state: String| *written.lock().unwrap() = state);
    let backend = Origin::serve(Router::new().fallback(routes)).await;
    let remote =
        format!("terraform {{\n backend \"http\" {{ address = \"{}\" }}\n}}\n", backend.url) + &noted(&stack, "a", "");
    stack.apply(&on("local", &noted(&stack, "a", ""))).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&on("local", &remote)).await.ok();
    cautioned(&stack, "it", "--version 1").await;
    stack.cli(&["state", "push", "it", &stack.write("state", pull(&stack, &["--version", "1"]).await)]).await.ok();
    settles(&stack, "it", "Applied").await;

    let earlier = stack.write("earlier", kept.lock().unwrap().clone());
    stack.apply(&on("local", &(remote.clone() + &noted(&stack, "b", "")))).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&on("local", &remote)).await.ok();
    held(&stack, "it").await;
    stack.cli(&["state", "push", "it", &earlier]).await.failed(1, "is older");
    stack.cli(&["state", "push", "it", &earlier, "--force"]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert!(ledger(&stack) == "a b" && !kept.lock().unwrap().contains("\"b\""));

    // The same state again, with no plan in between.
    kept.lock().unwrap().clear();
    stack.cli(&["state", "push", "it", &earlier, "--force"]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert!(ledger(&stack) == "a b" && kept.lock().unwrap().contains("\"a\""));
}
