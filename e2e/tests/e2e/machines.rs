//! Joining.

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Stack, until};
use outrigger_identity::join::JoinToken;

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
async fn an_agent_listens_on_nothing_and_a_restarted_one_loses_what_it_held() {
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

    let run = stack.detach(&[], "while echo tick; do sleep 0.1; done").await;
    stack.reaches(Kind::Run, &run, "Running").await;
    stack.restart("agent", Signal::SIGKILL).await;
    until("the run is lost", async || {
        stack.get(Kind::Run, &run).await.status["reason"] == "machine local came back without it"
    })
    .await;
}
