//! Programs that machines keep running.

use std::fs;

use axum::{Router, routing::get};
use nix::sys::signal::Signal;
use outrigger_client::{Kind, kinds::DaemonStatus};
use outrigger_e2e::{Origin, Stack, eventually, is_alive, send, signal, until};

use crate::{
    alerts::{ALLOW, Inbox},
    lines_of, manifest,
};

fn daemon(script: &str, more: &str) -> String {
    let spec = format!("script: {script:?}, placement: {{anywhere: true}}, update: {{minHealthy: 1s}}, {more}");
    manifest("Daemon", "name: kept", &spec)
}

async fn says(stack: &Stack, what: &str) -> DaemonStatus {
    let status = async || {
        let status: DaemonStatus = stack.get(Kind::Daemon, "kept").await.status_as().unwrap();
        status.reason.contains(what).then_some(status)
    };
    eventually(&format!("the daemon says {what:?}"), status).await
}

#[tokio::test]
async fn a_daemon_takes_no_slot_comes_back_is_followed_and_stops_when_it_is_deleted() {
    let (stack, inbox) = (Stack::start_with(&["--no-agent"], &[ALLOW]).await, Inbox::start().await);
    let mut agent = stack.agent("till", &["--slots", "1"]).await;
    let (pids, broken) = (stack.scratch("pids"), stack.scratch("broken"));
    let script = format!("[ -e {broken} ] && exit 4; echo $$ >>{pids}; echo up $$; exec sleep 600");
    stack.apply(&(daemon(&script, "") + &inbox.rule("rule", "events: [DaemonDown, Recovered]"))).await.ok();
    stack.reaches(Kind::Daemon, "kept", "Ready").await;
    stack.cli(&["run", "--", "true"]).await.ok();
    let (mut log, pid) =
        (stack.spawn(&["logs", "-f", "daemon/kept"]), || lines_of(&pids).pop().unwrap().parse().unwrap());

    // The next agent takes it over, and still sees it end.
    agent.stop(Signal::SIGKILL).await;
    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
    stack.cli(&["run", "--", "true"]).await.ok();
    assert!(is_alive(pid()) && lines_of(&pids).len() == 1);
    fs::write(&broken, "").unwrap();
    signal(pid(), Signal::SIGKILL);
    log.printed("it exited with code 4; it is started again in").await;
    assert_eq!(inbox.at("/rule", 1).await[0].json["event"], "DaemonDown");
    assert!(says(&stack, "code 4").await.machines[0].restarts >= 2);
    fs::remove_file(broken).unwrap();
    assert_eq!(inbox.at("/rule", 2).await[1].json["event"], "Recovered");
    log.printed(&format!("up {}", pid())).await;

    stack.cli(&["restart", "daemon/kept"]).await.ok();
    until("it has a new process", async || lines_of(&pids).len() == 3).await;
    stack.apply(&daemon(&script, "suspend: true")).await.ok();
    until("it is suspended", async || !is_alive(pid())).await;
    stack.apply(&daemon(&script, "suspend: false")).await.ok();
    until("it is resumed", async || lines_of(&pids).len() == 4).await;
    stack.cli(&["delete", "daemon", "kept"]).await.ok();
    until("it has stopped", async || lines_of(&pids).iter().all(|pid| !is_alive(pid.parse().unwrap()))).await;
}

#[tokio::test]
async fn an_update_goes_machine_by_machine_and_one_that_is_not_healthy_reaches_only_one() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let _agents = [stack.agent("a", &[]).await, stack.agent("b", &[]).await, stack.agent("c", &[]).await];
    let starts = stack.scratch("starts");
    let version = |word: &str| {
        let health = "health: {command: [sh, -c, 'echo not $WORD; test $WORD != bad'], interval: 200ms, deadline: 8s}";
        let script = format!("echo $WORD $OUTRIGGER_MACHINE >>{starts}; exec sleep 600");
        daemon(&script, &format!("env: {{WORD: {word}}}, {health}"))
    };
    for word in ["first", "second"] {
        stack.apply(&version(word)).await.ok();
        assert_eq!(stack.reaches(Kind::Daemon, "kept", "Ready").await.status["updated"], 3);
    }
    assert_eq!(lines_of(&starts)[3..], ["second a", "second b", "second c"]);

    stack.apply(&version("bad")).await.ok();
    let why = says(&stack, "rolled back, since on machine a it was not healthy for 8s").await.reason;
    assert!(why.ends_with("it exited with code 1, saying not bad"), "{why}");
    until("all are ready", async || stack.get(Kind::Daemon, "kept").await.status["ready"] == 3).await;
    assert_eq!(lines_of(&starts)[6..], ["bad a", "second a"]);
    assert_eq!(stack.get(Kind::Daemon, "kept").await.phase(), "Degraded");
    stack.apply(&version("second")).await.ok();
    stack.reaches(Kind::Daemon, "kept", "Ready").await;
    assert_eq!(lines_of(&starts).len(), 8);
}

#[tokio::test]
async fn a_provider_is_served_where_its_daemon_is_healthy() {
    let (stack, origin) = (Stack::start().await, Origin::serve(Router::new().fallback(get("hello"))).await);
    let well = stack.scratch("well");
    let provider = manifest("Provider", "name: web", &format!("url: '{}', daemon: kept", origin.url));
    stack
        .apply(
            &(daemon("exec sleep 600", &format!("health: {{command: [test, -e, {well}], interval: 200ms}}"))
                + &provider),
        )
        .await
        .ok();
    let is_served = async || send(stack.request("GET", "/p/web/"), "").await.unwrap().status == 200;
    says(&stack, "health").await;
    assert!(!is_served().await);
    fs::write(&well, "").unwrap();
    until("it is served", is_served).await;
    fs::remove_file(well).unwrap();
    until("it is withdrawn", async || !is_served().await).await;
}

#[tokio::test]
async fn a_daemon_that_floods_keeps_its_last_output_and_a_bounded_log() {
    let stack = Stack::start().await;
    stack.apply(&daemon("seq 2000000; exec sleep 600", "")).await.ok();
    let whole = async || {
        Some(stack.cli(&["logs", "daemon/kept", "--machine", "local"]).await.ok())
            .filter(|log| log.ends_with("\n2000000\n"))
    };
    stack.reaches(Kind::Daemon, "kept", "Ready").await;
    let log = eventually("its log has come", whole).await;
    let kept: u64 = fs::read_dir(stack.path("agent/standing/daemons"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert!(log.len() < 3 << 20 && kept < 3 << 20, "{} {kept}", log.len());
}

#[tokio::test]
async fn a_secret_that_breaks_a_daemon_is_rolled_back_too() {
    let stack = Stack::start().await;
    let starts = stack.scratch("starts");
    stack.set_secret("word", "good").await;
    let script = format!("echo $WORD >>{starts}; test $WORD = good && exec sleep 600");
    stack.apply(&daemon(&script, "secrets: {WORD: word}")).await.ok();
    stack.reaches(Kind::Daemon, "kept", "Ready").await;
    stack.set_secret("word", "wrong").await;
    says(&stack, "rolled back").await;
    until("it is ready", async || stack.get(Kind::Daemon, "kept").await.status["ready"] == 1).await;
    assert_eq!(lines_of(&starts), ["good", "wrong", "wrong", "wrong", "good"]);
}
