//! No plan starts from a state that may be stale, broken or another machine's, unless a person says so.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use outrigger_e2e::{Stack, call, processes_with, sha256_hex, signal, until};
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{BlobPart, Fence, GetBlobRequest, PutBlobRequest};
use prost::Message;
use serde_json::Value;

use crate::{
    architectures::{
        architecture, cautioned, fails, file, in_the_open, machine, outcomes, receipts, settles, status_where, tick,
    },
    manifest,
    tofu::{commit_files, ledger, noted, shell},
};

pub fn on(machine: &str, hcl: &str) -> String {
    architecture("it", hcl, &format!("engine: tofu, deletionPolicy: Destroy, placement: {{machine: {machine}}}"))
}

pub async fn pull(stack: &Stack, flags: &[&str]) -> String {
    stack.cli(&[&["state", "pull", "it"], flags].concat()).await.ok()
}

fn names(state: &str) -> Vec<String> {
    let state: Value = state.parse().unwrap();
    state["resources"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

/// `b` is begun once `a` is made, and is not done until the test makes the file `gate`.
fn stalling(stack: &Stack) -> String {
    let wait = format!("until [ -e {} ]; do sleep 0.05; done", stack.scratch("gate"));
    noted(stack, "a", "") + &noted(stack, "b", &wait).replacen("{\n", "{\n depends_on = [terraform_data.a]\n", 1)
}

#[tokio::test]
async fn embedded_state_describes_one_machine() {
    let stack = Stack::start().await;
    let (path, _others) = (stack.scratch("motd"), (machine(&stack, "a").await, machine(&stack, "b").await));
    let at = |placement: &str| {
        architecture("it", &file("f", &path, "x"), &format!("deletionPolicy: Destroy, placement: {{{placement}}}"))
    };
    stack.apply(&at("")).await.failed(1, "it could go to a, b, local");
    stack.apply(&at("machine: a")).await.ok();
    settles(&stack, "it", "Applied").await;

    // The machines share a disk, so this is now b's own file.
    stack.cli(&["delete", "machine", "a"]).await.ok();
    fs::write(&path, "precious").unwrap();
    stack.apply(&at("machine: b")).await.ok();
    cautioned(&stack, "it", "it moves from machine a to another, b").await;
    stack.cli(&["delete", "architecture", "it"]).await.failed(1, "deletionPolicy: Orphan");
    let _namesake = {
        fs::remove_dir_all(stack.scratch("a")).unwrap();
        machine(&stack, "a").await
    };
    stack.apply(&at("machine: a")).await.ok();
    fails(&stack, "it", "nothing is destroyed on another").await;
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
}

#[tokio::test]
async fn an_approved_move_starts_from_no_state_and_destroys_only_what_it_made_there() {
    let stack = Stack::start().await;
    let (_b, [old, new]) = (machine(&stack, "b").await, ["old", "new"].map(|name| stack.scratch(name)));
    let at = |machine: &str, path: &str| {
        architecture(
            "it",
            &file("f", path, "x"),
            &format!("deletionPolicy: Destroy, placement: {{machine: {machine}}}"),
        )
    };
    stack.apply(&at("local", &old)).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&at("b", &new)).await.ok();
    stack.cli(&["approve", "it", "--plan", &cautioned(&stack, "it", "no state").await]).await.ok();
    assert_eq!(settles(&stack, "it", "Applied").await.machine, "b");
    assert!(tick(&stack, "it").await.pending_plan.is_none() && Path::new(&new).exists());
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    assert!(Path::new(&old).exists() && !Path::new(&new).exists());
}

#[tokio::test]
async fn a_local_backend_is_held_on_another_machine_until_its_state_is_brought_along() {
    let stack = Stack::start().await;
    let (_b, hcl) =
        (machine(&stack, "b").await, "terraform {\n backend \"local\" {}\n}\n".to_owned() + &noted(&stack, "a", ""));
    stack.apply(&on("local", &hcl)).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&on("b", &hcl)).await.ok();
    cautioned(&stack, "it", "from machine local to b, where backend \"local\" has no state").await;
    stack.cli(&["state", "push", "it", &stack.write("state", pull(&stack, &[]).await)]).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    assert_eq!(ledger(&stack), "a -a");
}

#[tokio::test]
async fn a_state_of_100_mb_is_kept_moves_and_is_destroyed() {
    let stack = Stack::start().await;
    let (_b, data) = (machine(&stack, "b").await, stack.scratch("data"));
    shell(&stack.scratch(""), "head -c 75000000 /dev/urandom | base64 -w0 >data").await;
    let hcl = noted(&stack, "a", "")
        + &format!("output \"large\" {{\n sensitive = true\n value = sensitive(file(\"{data}\"))\n}}\n");
    stack.apply(&on("local", &hcl)).await.ok();
    settles(&stack, "it", "Applied").await;
    let state = pull(&stack, &[]).await;
    assert!(state.contains(&fs::read_to_string(&data).unwrap()));
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let plain =
        "SELECT count(*) FILTER (WHERE position('lineage'::bytea IN data) > 0), count(*) FROM outrigger.blob_parts";
    let counts = sql.query_one(plain, &[]).await.unwrap();
    assert!(counts.get::<_, i64>(0) == 0 && counts.get::<_, i64>(1) > 95);

    stack.apply(&on("b", &noted(&stack, "a", ""))).await.ok();
    assert_eq!(settles(&stack, "it", "Applied").await.machine, "b");
    assert!(pull(&stack, &[]).await.len() < 10_000);
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    assert_eq!(ledger(&stack), "a -a");
}

#[tokio::test]
async fn a_state_that_tofu_cannot_save_is_rescued_and_nobody_reads_it_in_a_log_or_a_receipt() {
    let stack = Stack::start().await;
    let first =
        noted(&stack, "a", "") + "resource \"terraform_data\" \"key\" { input = sensitive(strrev(\"2retnuh\")) }\n";
    stack.apply(&on("local", &first)).await.ok();
    settles(&stack, "it", "Applied").await;
    // From then on, each file that tofu writes is cut short, as on a full disk.
    stack.apply(&on("local", &(first + &noted(&stack, "b", "prlimit --pid $PPID --fsize=300")))).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!(
        (&*ledger(&stack), outcomes(&stack, "it").await),
        ("a b", ["Applied", "Failed"].map(String::from).into())
    );
    assert_eq!(names(&pull(&stack, &[]).await), ["a", "b", "key"]);
    assert_eq!(names(&pull(&stack, &["--version", "1"]).await), ["a", "key"]);
    let seen = in_the_open(&stack, "it").await;
    assert!(seen.contains("its state, which is not shown") && !seen.contains("hunter2"), "{seen}");
    assert_eq!(receipts(&stack, "it").await[1]["reason"], "the apply failed");
}

#[tokio::test]
async fn an_apply_that_is_cancelled_times_out_or_loses_its_agent_is_interrupted_and_its_state_is_kept() {
    for end in ["cancel", "timeout", "agent"] {
        let stack = Stack::start().await;
        let timeout = if end == "timeout" { "timeout: 8s" } else { "" };
        stack.apply(&architecture("it", &stalling(&stack), &format!("engine: tofu, {timeout}"))).await.ok();
        until("b is begun", async || ledger(&stack) == "a b").await;
        match end {
            "cancel" => drop(stack.cli(&["cancel", &stack.runs("").await.pop().unwrap().0.metadata.name]).await.ok()),
            "agent" => stack.restart("agent", Signal::SIGKILL).await,
            _ => {}
        }
        // tofu has marked what it had begun, so it wants to replace that. Nothing is in doubt.
        let plan = status_where(&stack, "it", |status| status.pending_plan.is_some()).await.pending_plan.unwrap();
        assert_eq!((&*plan.caution, plan.counts.replace, plan.counts.total()), ("", 1, 1), "{end}");
        assert_eq!((names(&pull(&stack, &[]).await), ledger(&stack)), (vec!["a".into(), "b".into()], "a b".into()));
    }
}

#[tokio::test]
async fn an_apply_that_is_killed_outright_is_held_for_a_person() {
    let stack = Stack::start().await;
    stack.apply(&on("local", &stalling(&stack))).await.ok();
    until("b is begun", async || ledger(&stack) == "a b").await;
    processes_with(&format!("-state={}", stack.path("").display()))
        .into_iter()
        .for_each(|pid| signal(pid, Signal::SIGKILL));
    let id = cautioned(&stack, "it", "was cut off").await;
    stack.write("gate", "");
    assert_eq!((tick(&stack, "it").await.pending_plan.unwrap().id, &*ledger(&stack)), (id.clone(), "a b"));
    stack.cli(&["approve", "it", "--plan", &id]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert!(tick(&stack, "it").await.pending_plan.is_none());
}

#[tokio::test]
async fn no_other_machine_plans_while_control_is_behind_and_a_fork_that_returns_is_reported() {
    let stack = Stack::start_with(&[], &[("CONTROL__RECOVERY__GRACE", "1s")]).await;
    let (mut a, first) = (machine(&stack, "a").await, noted(&stack, "first", ""));
    stack.apply(&on("a", &first)).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&on("a", &(first.clone() + &stalling(&stack)))).await.ok();
    until("b is begun", async || ledger(&stack) == "first a b").await;
    a.stop(Signal::SIGKILL).await;
    let run = stack.runs("").await.pop().unwrap().0.metadata.name;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    sql.execute("UPDATE outrigger.leases SET expires_at = now()", &[]).await.unwrap();
    stack.reaches(outrigger_client::Kind::Run, &run, "Lost").await;

    let later = first + &noted(&stack, "later", "");
    stack.apply(&on("local", &later)).await.ok();
    fails(&stack, "it", "no other machine plans").await;
    stack.cli(&["state", "pull", "it"]).await.failed(1, "machine a may have a later state");
    let state = stack.write("state", pull(&stack, &["--version", "1"]).await);
    stack.cli(&["state", "push", "it", &state]).await.failed(1, "--force");
    assert_eq!(ledger(&stack), "first a b");
    stack.cli(&["state", "push", "it", &state, "--force"]).await.ok();
    settles(&stack, "it", "Applied").await;

    let _a = machine(&stack, "a").await;
    stack.apply(&on("a", &later)).await.ok();
    let status = settles(&stack, "it", "Applied").await;
    assert!(status.condition("StateForked").unwrap().message.contains("version 4"), "{status:?}");
    assert_eq!(
        (names(&pull(&stack, &[]).await), &*ledger(&stack)),
        (vec!["first".into(), "later".into()], "first a b later")
    );
    assert_eq!(names(&pull(&stack, &["--version", "4"]).await), ["a", "b", "first"]);
}

#[tokio::test]
async fn a_machine_reads_only_the_states_of_an_attempt_that_it_holds_and_stores_nothing_under_a_wrong_digest() {
    let (stack, other) = (Stack::start().await, r#"{"version": 4, "serial": 1, "lineage": "l"}"#);
    let _b = machine(&stack, "b").await;
    stack
        .apply(&(on("local", &stalling(&stack)) + &architecture("other", "locals {}", "engine: tofu, suspend: true")))
        .await
        .ok();
    stack.cli(&["state", "push", "other", &stack.write("state", other)]).await.ok();
    until("b is begun", async || ledger(&stack) == "a b").await;
    let (sql, _connection) = stack.sql("database-owner.url").await;
    let lease = sql.query_one("SELECT run, token FROM outrigger.leases", &[]).await.unwrap();
    let (fence, digest) =
        (Some(Fence { run: lease.get(0), attempt: 1, token: lease.get(1) }), sha256_hex(other.as_bytes()));
    let refusal = async |dir: PathBuf, method: &str, request: Vec<u8>| {
        let channel = stack.dial(PeerRole::Control, Some(&Stack::machine_keys(dir)));
        call(channel, &format!("/outrigger.v1.BlobService/{method}"), None, &request)
            .await
            .unwrap_err()
            .message()
            .to_owned()
    };
    let part = Some(BlobPart { digest: sha256_hex(b"right"), bytes: 5, offset: 0, data: "wrong".into() });
    let (get, put) =
        (GetBlobRequest { fence, digest, offset: 0 }.encode_to_vec(), PutBlobRequest { fence, part }.encode_to_vec());
    assert_eq!(refusal(stack.path("agent"), "GetBlob", get).await, "that attempt has no such blob");
    assert_eq!(
        refusal(stack.scratch("b").into(), "PutBlob", put.clone()).await,
        "this machine does not hold that attempt"
    );
    assert_eq!(refusal(stack.path("agent"), "PutBlob", put).await, "the blob does not match its digest");
}

#[tokio::test]
async fn an_encrypted_state_is_read_through_tofu() {
    let stack = Stack::start().await;
    let hcl = |passphrase: &str| {
        format!(
            "terraform {{\n encryption {{\n key_provider \"pbkdf2\" \"k\" {{ passphrase = \"{passphrase}\" }}\n \
             method \"aes_gcm\" \"m\" {{ keys = key_provider.pbkdf2.k }}\n state {{ method = method.aes_gcm.m }}\n }}\n}}\n\
             output \"n\" {{ value = 7 }}\n{}",
            noted(&stack, "a", "")
        )
    };
    stack.apply(&on("local", &hcl("the right passphrase"))).await.ok();
    assert_eq!(settles(&stack, "it", "Applied").await.outputs["n"], 7);
    stack.apply(&on("local", &hcl("the wrong passphrase"))).await.ok();
    fails(&stack, "it", "decrypt").await;
    stack.cli(&["delete", "architecture", "it"]).await.failed(1, "decrypt");
    stack.apply(&on("local", &hcl("the right passphrase"))).await.ok();
    status_where(&stack, "it", |status| status.pending_plan.is_some()).await;
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    assert_eq!(ledger(&stack), "a -a");
}

#[tokio::test]
async fn a_state_in_the_repository_and_that_of_an_orphan_are_held_until_they_are_pushed() {
    let stack = Stack::start().await;
    let repo = stack.scratch("repo");
    commit_files(&repo, &[("main.tf", &noted(&stack, "a", ""))]).await;
    shell(&repo, "tofu apply -auto-approve").await;
    commit_files(&repo, &[]).await;
    let spec =
        manifest("Architecture", "name: it", &format!("engine: tofu, source: {{url: '{repo}', rev: main, path: .}}"));
    stack.apply(&spec).await.ok();
    cautioned(&stack, "it", "outrigger state push it").await;
    stack.cli(&["state", "push", "it", &format!("{repo}/terraform.tfstate")]).await.ok();
    settles(&stack, "it", "Applied").await;

    stack.cli(&["delete", "architecture", "it"]).await.ok();
    shell(&repo, "git rm -q terraform.tfstate; git commit -qm next").await;
    let kept = stack.write("kept", pull(&stack, &[]).await);
    stack.apply(&spec).await.ok();
    cautioned(&stack, "it", "outrigger state push it").await;
    stack.cli(&["state", "push", "it", &kept]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!(ledger(&stack), "a");
}

#[tokio::test]
async fn it_says_how_to_go_on_while_a_deleted_machine_may_still_be_applying() {
    let stack = Stack::start().await;
    let mut a = machine(&stack, "a").await;
    stack.apply(&on("a", &stalling(&stack))).await.ok();
    until("b is begun", async || ledger(&stack) == "a b").await;
    a.stop(Signal::SIGKILL).await;
    stack.apply(&on("local", &stalling(&stack))).await.ok();
    stack.cli(&["delete", "machine", "a"]).await.ok();
    let reason = status_where(&stack, "it", |status| status.reason.contains("surely stopped")).await.reason;
    let way: Vec<_> = reason.split('`').nth(1).unwrap().split(' ').skip(1).collect();
    stack.cli(&way).await.ok();
    cautioned(&stack, "it", "machine a was removed").await;
    fs::write(stack.scratch("gate"), "").unwrap();
}

#[tokio::test]
async fn an_agents_directory_that_goes_back_in_time_does_not_vouch_for_an_apply() {
    let stack = Stack::start().await;
    let (mut a, first) = (machine(&stack, "a").await, noted(&stack, "first", ""));
    stack.apply(&on("a", &first)).await.ok();
    settles(&stack, "it", "Applied").await;
    shell(&stack.scratch("a"), "cp -a architectures ../snapshot").await;
    stack.apply(&on("a", &(first + &stalling(&stack)))).await.ok();
    until("b is begun", async || ledger(&stack) == "first a b").await;
    a.stop(Signal::SIGKILL).await;
    fs::write(stack.scratch("gate"), "").unwrap();
    until("the engine has ended", async || processes_with(&stack.scratch("a/architectures")).is_empty()).await;
    shell(&stack.scratch("a"), "rm -r architectures && mv ../snapshot architectures").await;
    let _a = machine(&stack, "a").await;
    cautioned(&stack, "it", "was cut off").await;
    assert_eq!(ledger(&stack), "first a b");
    stack.cli(&["state", "pull", "it"]).await.failed(1, "give --version 1");
    assert_eq!(names(&pull(&stack, &["--version", "1"]).await), ["first"]);
}

#[tokio::test]
async fn a_state_is_sent_though_the_certificate_expires_while_control_is_away() {
    let stack = Stack::start_with(&[], &[("CONTROL__MACHINES__CERTIFICATE_TTL", "4s")]).await;
    stack.apply(&on("local", &stalling(&stack))).await.ok();
    until("b is begun", async || ledger(&stack) == "a b").await;
    signal(stack.pid("control"), Signal::SIGSTOP);
    let expired = Instant::now() + Duration::from_secs(6);
    fs::write(stack.scratch("gate"), "").unwrap();
    until("the certificate has expired", async || Instant::now() > expired).await;
    signal(stack.pid("control"), Signal::SIGCONT);
    settles(&stack, "it", "Applied").await;
    assert_eq!(names(&pull(&stack, &[]).await), ["a", "b"]);
}
