//! Joining, facts, and a machine's name.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Process, Stack, eventually};
use outrigger_identity::join::JoinToken;
use serde_json::json;

use crate::{
    alerts::{ALLOW, Inbox},
    manifest,
};

#[tokio::test]
async fn a_second_agent_joins_with_a_token_and_runs_land_on_it() {
    let stack = Stack::start().await;
    let token = stack.cli(&["join-token", "create", "--cluster", "berlin", "--allow-label", "role"]).await.ok();
    assert_eq!(stack.cli(&["join-token", "list", "-o", "json"]).await.json()["items"][0]["cluster"], "berlin");
    let (dir, token) = (stack.scratch("second"), token.trim());
    let mut agent = stack.spawn(&["agent", "--dir", &dir, "--join", token, "--name", "second", "--label", "role=db"]);
    stack.cli(&["wait", "machine", "second", "--for", "phase=Online"]).await.ok();
    assert_eq!(stack.get(Kind::Machine, "second").await.status["cluster"], "berlin");
    stack.get(Kind::Cluster, "berlin").await;

    for (flags, parent) in [
        (["--machine", "second"], agent.pid()),
        (["--on", "role=db"], agent.pid()),
        (["--machine", "local"], stack.pid("agent")),
    ] {
        let run =
            stack.cli(&[&["run"], &flags[..], &["--", "sh", "-c", "cut -d ' ' -f 4 /proc/$PPID/stat"]].concat()).await;
        assert_eq!(run.ok(), format!("{parent}\n"));
    }

    stack.cli(&["agent", "--dir", &dir]).await.failed(1, "another agent is using");
    agent.stop(Signal::SIGTERM).await.ok();
    stack.reaches(Kind::Machine, "second", "Offline").await;
    let run = stack.detach(&["--machine", "second"], "true").await;
    let _again = stack.spawn(&["agent", "--dir", &dir, "--join", "ignored once joined"]);
    stack.reaches(Kind::Run, &run, "Succeeded").await;
}

#[tokio::test]
async fn a_join_that_cannot_work_says_why() {
    let stack = Stack::start().await;
    let join = async |name: &str, token: &str| {
        stack.cli(&["agent", "--dir", &stack.scratch(name), "--name", name, "--join", token]).await
    };
    let token = stack.join_token("berlin").await;
    stack.cli(&["agent", "--dir", &stack.scratch("none")]).await.failed(1, "has not joined yet; give --join");
    join("cut", &token[..token.len() - 9]).await.failed(1, "damaged or cut short");
    join("local", &token).await.failed(1, "a machine is named local already");
    let other_ca = JoinToken { ca_sha256: "0".repeat(64), ..JoinToken::decode(&token).unwrap() };
    join("fooled", &other_ca.encode()).await.failed(1, "does not have the expected SHA-256");

    stack
        .spawn(&["agent", "--dir", &stack.scratch("first"), "--name", "first", "--join", &token])
        .printed("joined")
        .await;
    join("late", &token).await.failed(1, "the join token was refused");
    let revoked = stack.cli(&["join-token", "create", "--cluster", "berlin", "-o", "json"]).await.json();
    stack.cli(&["join-token", "revoke", revoked["id"].as_str().unwrap()]).await.ok();
    join("revoked", revoked["token"].as_str().unwrap()).await.failed(1, "the join token was refused");
}

#[tokio::test]
async fn an_agent_listens_on_no_port() {
    let stack = Stack::start().await;
    let pid = stack.pid("agent");
    let sockets: Vec<_> = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok())
        .collect();
    let table = ["tcp", "tcp6"]
        .map(|name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default())
        .concat();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let states: Vec<_> =
        rows.filter(|row| sockets.contains(&format!("socket:[{}]", row[9]).into())).map(|row| row[3]).collect();
    // 01 is ESTABLISHED, and 0A is LISTEN.
    assert!(states.contains(&"01") && !states.contains(&"0A"), "{states:?}");
}

#[tokio::test]
async fn a_machine_tells_its_facts_and_its_load_and_a_full_disk_alerts() {
    let settings = [ALLOW, ("CONTROL__MACHINES__REPORT_INTERVAL", "1s"), ("CONTROL__ALERTS__DISK_FULL_PERCENT", "1")];
    let (stack, inbox) = (Stack::start_with(&["--no-agent"], &settings).await, Inbox::start().await);
    stack.apply(&inbox.rule("rule", "events: [DiskFull]")).await.ok();
    let smi = stack.write("nvidia-smi", "#!/bin/sh\necho 'NVIDIA L4, 23034, 1024, 55'\n");
    fs::set_permissions(smi, fs::Permissions::from_mode(0o755)).unwrap();
    let token = stack.join_token("berlin").await;
    let mut command = stack.command(&["agent", "--dir", &stack.scratch("box"), "--name", "box", "--join", &token]);
    let _agent = Process::start(command.env("PATH", format!("{}:/usr/bin:/bin", stack.scratch(""))));
    stack.reaches(Kind::Machine, "box", "Online").await;
    let reported = async || Some(stack.get(Kind::Machine, "box").await).filter(|it| it.status["usage"].is_object());
    let first = eventually("it has reported", reported).await;
    let facts = &first.status["facts"];
    assert_eq!(facts["kernel"], fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim());
    assert_eq!(facts["arch"], std::env::consts::ARCH);
    assert_eq!(facts["gpus"], json!([{"name": "NVIDIA L4", "memoryBytes": 23_034_u64 << 20}]));
    let top = stack.cli(&["top", "machines"]).await.ok();
    assert!(top.contains("\nbox ") && top.contains("55%"), "{top}");
    assert!(inbox.at("/rule", 1).await[0].json["summary"].as_str().unwrap().contains("of machine box is"));

    // Load is no change of the machine, or a fleet would flood every watch.
    let before = stack.get(Kind::Machine, "box").await;
    let again = async || {
        Some(stack.get(Kind::Machine, "box").await)
            .filter(|it| it.status["usage"]["at"] != before.status["usage"]["at"])
    };
    assert_eq!(eventually("it reports again", again).await.metadata.revision, before.metadata.revision);
}

#[tokio::test]
async fn a_machine_is_renamed_and_then_imaged_anew_and_keeps_its_labels() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (mut old, _other) = (stack.agent("till", &[]).await, stack.agent("other", &[]).await);
    stack.cli(&["label", "machine", "till", "role=till"]).await.ok();
    stack.apply(&manifest("Job", "name: tied", "command: ['true'], placement: {machine: till}")).await.ok();
    stack.cli(&["rename", "machine", "till", "front"]).await.failed(1, "tied");
    stack.cli(&["delete", "job", "tied"]).await.ok();
    stack.cli(&["rename", "machine", "till", "other"]).await.failed(1, "other");
    stack.cli(&["rename", "machine", "till", "front"]).await.ok();
    let parent = async || {
        let script = "echo $OUTRIGGER_MACHINE; cut -d ' ' -f 4 /proc/$PPID/stat";
        stack.cli(&["run", "--machine", "front", "--on", "role=till", "--", "sh", "-c", script]).await.ok()
    };
    assert_eq!(parent().await, format!("front\n{}\n", old.pid()));
    stack.cli(&["ping", "front"]).await.ok();

    stack.cli(&["join-token", "create", "--replace", "till"]).await.failed(1, "till");
    let token = stack.cli(&["join-token", "create", "--replace", "front"]).await.ok();
    let mut new = stack.spawn(&["agent", "--dir", &stack.scratch("fresh"), "--join", token.trim()]);
    new.printed("the worker is connected").await;
    old.printed("revoked").await;
    assert_eq!(parent().await, format!("front\n{}\n", new.pid()));
    assert_eq!(stack.get(Kind::Machine, "front").await.status["cluster"], "berlin");
    stack.cli(&["agent", "--dir", &stack.scratch("third"), "--join", token.trim()]).await.failed(1, "was refused");

    // What was placed on a deleted machine goes to no stranger of the same name.
    stack.set_secret("pw", "hunter2").await;
    let job = "command: ['true'], secrets: {P: pw}, placement: {machine: front}";
    stack.apply(&manifest("Job", "name: dump", job)).await.ok();
    stack.cli(&["delete", "machine", "front"]).await.failed(0, "still placed on that name: job/dump");
    let (dir, plain) = (stack.scratch("guest"), stack.join_token("paris").await);
    stack.cli(&["agent", "--dir", &dir, "--name", "front", "--join", &plain]).await.failed(1, "--replace front");
    stack.cli(&["rename", "machine", "other", "front"]).await.failed(1, "are still placed on that name");
    let token = stack.cli(&["join-token", "create", "--replace", "front"]).await.ok();
    let _successor = stack.spawn(&["agent", "--dir", &stack.scratch("successor"), "--join", token.trim()]);
    stack.cli(&["run", "job/dump"]).await.ok();
}
