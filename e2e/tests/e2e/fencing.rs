//! No two attempts of a run or a key work at once, and no healthy job is killed.

use std::{fs, process::Command};

use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::Signal,
};
use outrigger_client::{Kind, kinds::Phase};
use outrigger_e2e::{Process, Proxy, Stack, outrigger, run_as_itself, until};

use crate::{
    gated,
    gateway::provide,
    manifest, most_at_once,
    origins::{RawOrigin, upgrade},
};

/// Starts an agent from a command, and waits until it takes work.
async fn joined(stack: &Stack, command: &mut Command) -> Process {
    command.args(["agent", "--dir", &stack.scratch("m"), "--name", "m", "--slots", "4", &run_as_itself()]);
    let agent = Process::start(command.env("OUTRIGGER_JOIN", stack.join_token("berlin").await));
    stack.cli(&["run", "--machine", "m", "--", "true"]).await.ok();
    agent
}

#[tokio::test]
async fn a_revoked_machine_stops_its_jobs_before_another_takes_their_runs_and_their_keys() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let _revoked = stack.agent("first", &[]).await;
    let script = |ledger: &str| {
        let ledger = stack.scratch(ledger);
        let work = "trap 'sleep 2; exit' TERM; while :; do sleep 0.1; done";
        format!(
            "script: \"echo + >>{ledger}; trap 'echo - >>{ledger}' EXIT; if mkdir {ledger}.first; then {work}; fi\""
        )
    };
    let again = format!("{}, retry: {{attempts: 2, backoff: 0s, onLost: true}}", script("retried"));
    let keyed = format!("{}, concurrency: {{key: k}}", script("keyed"));
    stack.apply(&(manifest("Run", "name: again", &again) + &manifest("Run", "name: holder", &keyed))).await.ok();
    let has_begun = |name| fs::exists(stack.scratch(name)).unwrap();
    until("both have begun", async || has_begun("retried.first") && has_begun("keyed.first")).await;
    stack.apply(&manifest("Run", "name: next", &keyed)).await.ok();

    let _other = stack.agent("second", &[]).await;
    stack.cli(&["revoke", "first"]).await.ok();
    for (run, phase) in [("again", "Succeeded"), ("holder", "Lost"), ("next", "Succeeded")] {
        stack.reaches(Kind::Run, run, phase).await;
    }
    assert_eq!(["retried", "keyed"].map(|ledger| most_at_once(&stack.scratch(ledger))), [1, 1]);
}

#[tokio::test]
async fn a_clone_is_refused_while_the_first_answers_and_the_machine_says_so() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let _first = stack.agent("m", &[]).await;
    Process::start(Command::new("cp").args(["-a", &stack.scratch("m"), &stack.scratch("copy")])).finish().await.ok();
    let (script, gate) = gated(&stack, "true", "true");
    let run = stack.detach(&[], &script).await;
    stack.reaches(Kind::Run, &run, "Running").await;

    let mut clone = stack.spawn(&["agent", "--dir", &stack.scratch("copy")]);
    until("the machine says that there is a clone", async || {
        assert_eq!(stack.get(Kind::Run, &run).await.phase(), "Running");
        stack.get(Kind::Machine, "m").await.status["reason"].to_string().contains("a clone of it was refused")
    })
    .await;
    assert!(stack.cli(&["get", "machines"]).await.ok().contains("Cloned"));
    clone.printed("this agent is a clone").await;
    fs::write(gate, "").unwrap();
    stack.reaches(Kind::Run, &run, "Succeeded").await;
}

#[tokio::test]
async fn on_a_slow_uplink_chatty_jobs_neither_starve_a_quiet_one_nor_pile_up() {
    let (stack, proxy) =
        (Stack::start_with(&["--no-agent"], &[("CONTROL__RECOVERY__GRACE", "0s")]).await, Proxy::start());
    let _agent = joined(&stack, outrigger().env("HTTPS_PROXY", format!("http://{}", proxy.address))).await;
    let (script, gate) = gated(&stack, "true", "true");
    stack.apply(&manifest("Run", "name: quiet", &format!("script: '{script}', lostAfter: 15s"))).await.ok();
    stack.reaches(Kind::Run, "quiet", "Running").await;

    proxy.limit_uplink(128_000);
    let chatty = |number| manifest("Run", &format!("name: r{number}"), "script: head -c 600000 /dev/urandom");
    stack.apply(&(0..20).map(chatty).collect::<String>()).await.ok();
    let count = async |phase| stack.runs("").await.iter().filter(|(_, status)| status.phase == phase).count();
    until("the link was full for longer than lostAfter", async || {
        // The end of one and the start of the next may be stored apart.
        assert!(count(Phase::Running).await <= 2 * 4);
        proxy.carried() > 20 * 128_000
    })
    .await;
    proxy.limit_uplink(0);
    fs::write(gate, "").unwrap();
    until("all have succeeded", async || {
        assert_eq!(count(Phase::Lost).await, 0);
        count(Phase::Succeeded).await == 22
    })
    .await;
}

#[tokio::test]
async fn tunnels_never_take_the_files_that_jobs_need() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    // The first has room for all once it raises its limit.
    for (limits, takes_all) in [("256:4096", true), ("256:256", false)] {
        let stack = Stack::start_with(&["--no-agent"], &[]).await;
        let mut limited = Command::new("prlimit");
        let _agent = joined(&stack, limited.arg(format!("--nofile={limits}")).arg(outrigger().get_program())).await;
        let origin = RawOrigin::answering("HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").await;
        provide(&stack, "chat", &origin.url, "").await;
        let mut sockets = Vec::new();
        for _ in 0..300 {
            sockets.push(upgrade(&stack, "/p/chat/", "websocket").await);
        }
        assert_eq!(sockets.iter().all(|(head, _)| head.starts_with("HTTP/1.1 101")), takes_all);
        let four = [(); 4].map(async |()| stack.cli(&["run", "--", "sh", "-c", "sleep 0.5; ulimit -n"]).await.ok());
        assert_eq!(futures::future::join_all(four).await, ["256\n"; 4]);
    }
}

#[tokio::test]
async fn a_key_that_is_missing_or_damaged_is_named_and_never_made_anew() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    stack.agent("m", &[]).await.stop(Signal::SIGTERM).await.ok();
    let start = async || stack.cli(&["agent", "--dir", &stack.scratch("m")]).await;
    for name in ["sealing.key", "machine.key", "worker.credential"] {
        let path = stack.scratch(&format!("m/{name}"));
        let whole = fs::read(&path).unwrap();
        fs::write(&path, vec![0; whole.len()]).unwrap();
        start().await.failed(1, &format!("{name} is damaged"));
        fs::write(&path, whole).unwrap();
    }
    fs::remove_file(stack.scratch("m/sealing.key")).unwrap();
    start().await.failed(1, "sealing.key is missing");
}
