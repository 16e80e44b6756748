//! What a terminal has shown.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::{Kind, Role};
use outrigger_e2e::{Process, Stack, is_alive, outrigger, until};

use super::{agent_behind, lasting, linked_agent, run_of, sh, stock::Screen};
use crate::{console::signed_in, roles::role};

#[tokio::test]
async fn asciinema_plays_a_recording_which_has_no_keystrokes_and_takes_a_right_of_its_own() {
    let stack = Stack::start().await;
    let script = r#"stty -echo; printf 'Password: '; read word; printf '\033[31m%s\033[m letters, caf\303' ${#word}; sleep 0.1; printf '\251 \377\n'"#;
    let screen = Screen::open(&stack, &format!("outrigger ssh -t local sh {}", stack.write("asks", script))).await;
    screen.shows("what this terminal shows is recorded").await;
    screen.shows("Password:").await;
    screen.press("hunter2 Enter").await;
    screen.shows("exited with 0").await;
    let run = stack.runs("outrigger.dev/ssh=terminal").await.remove(0).0.metadata.name;
    stack.reaches(Kind::Run, &run, "Succeeded").await;

    assert_eq!(stack.cli(&["replay", &run]).await.ok(), "Password: 7 letters, café \u{fffd}\n");
    let played =
        sh(&stack, &format!("outrigger logs {run} >cast; script -qec 'asciinema play cast' /dev/null")).await.ok();
    assert!(played.contains("Password: \x1b[31m7\x1b[m letters, café"), "{played:?}");
    let cast = fs::read_to_string(stack.scratch("cast")).unwrap();
    assert!(
        cast.starts_with(r#"{"version":2"#) && cast.contains(r#""width":100"#) && !cast.contains("hunter2"),
        "{cast}"
    );

    let roles = role("all", "{verbs: [get, logs], kinds: ['*']}")
        + &role("auditor", "{verbs: [get], kinds: [runs, recordings]}");
    stack.apply(&roles).await.ok();
    for (role, may) in [("viewer", false), ("editor", false), ("all", false), ("auditor", true)] {
        let token = stack.token_with(&["--role", role]).await;
        for command in ["replay", "logs"] {
            let read = stack.cli_as(&token, &format!("{command} {run}")).await;
            assert_eq!((read.code == Some(0), !read.stdout.is_empty()), (may, may), "{role}: {}", read.stderr);
        }
        stack.cli_as(&token, &format!("delete run {run}")).await.failed(1, "may not");
        stack.cli_as(&token, &format!("label run {run} outrigger.dev/ssh-")).await.failed(1, "");
    }
    // This is what watch is shown.
    let lesser = stack.client.exchange_token(Role::Viewer).await.unwrap().0;
    stack.cli_as(&lesser, &format!("logs {run}")).await.failed(1, "recordings");
}

#[tokio::test]
async fn a_recording_has_all_that_was_shown_though_control_the_link_and_the_agent_fail() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (mut agent, link) = linked_agent(&stack, "till").await;
    let (script, gate) = crate::gated(&stack, "echo before", "seq 20000; echo after; exec sleep 3000");
    let mut session = stack.spawn(&["ssh", "-tt", "till", &script]);
    session.printed("before").await;
    let control = stack.pid("control");
    outrigger_e2e::signal(control, Signal::SIGSTOP);
    fs::write(gate, "").unwrap();
    session.printed("after").await;
    link.cut(true);
    let shown = session.finish().await;
    agent.stop(Signal::SIGKILL).await;
    stack.restart("control", Signal::SIGKILL).await;
    link.cut(false);
    let _agent = agent_behind(&stack, outrigger(), "till", &link.address.to_string()).await;

    let run = run_of(&shown.stderr);
    until("it has ended", async || stack.get(Kind::Run, &run).await.phase() != "Running").await;
    let played = stack.cli(&["replay", "--lossy", &run]).await.ok();
    assert!(played == String::from_utf8(shown.stdout).unwrap().replace('\r', ""));
    until("the spool is empty", async || fs::read_dir(stack.scratch("till/sessions")).unwrap().count() == 0).await;
    // The agent may or may not have closed the recording before it was killed.
    let is_whole = stack.get(Kind::Run, &run).await.status["stdout"] == "Whole";
    assert_eq!(stack.cli(&["replay", &run]).await.code, Some(if is_whole { 0 } else { 1 }));
}

#[tokio::test]
async fn a_terminal_cannot_outrun_its_recording_and_jobs_cannot_push_a_recording_out() {
    let limits = [("CONTROL__LIMITS__RECORDING_BYTES", "100000"), ("CONTROL__LIMITS__PROJECT_LOG_BYTES", "1000000")];
    let stack = Stack::start_with(&[], &limits).await;
    let shown = stack.cli(&["ssh", "-tt", "local", "seq 10000000"]).await;
    shown.failed(255, "its recording has reached the limit of 100000 bytes");
    let run = run_of(&shown.stderr);
    stack.reaches(Kind::Run, &run, "Cancelled").await;
    let first = stack.detach(&[], "head -c 900000 /dev/urandom").await;
    stack.reaches(Kind::Run, &first, "Succeeded").await;
    stack.cli(&["run", "--", "head", "-c", "900000", "/dev/urandom"]).await.ok();
    stack.restart("control", Signal::SIGTERM).await;
    until("the older output is removed", async || stack.get(Kind::Run, &first).await.status["stdout"] == "Removed")
        .await;
    let text = String::from_utf8(shown.stdout).unwrap().replace('\r', "");
    assert!(text.len() > 10_000 && stack.cli(&["replay", "--lossy", &run]).await.ok().starts_with(&text));
}

#[tokio::test]
async fn the_console_lists_a_live_session_ends_it_and_shows_its_text() {
    let stack = Stack::start().await;
    let (mut session, pid): (Process, _) = lasting(stack.command(&["ssh", "-tt", "local"])).await;
    let browser = signed_in(&stack).await;
    browser.click("Sessions").await;
    browser.shows("table", &run_of(&session.stderr())).await;
    browser.click("End session").await;
    browser.shows("dialog", "Its processes are killed").await;
    browser.click("End session").await;
    session.finish().await.failed(255, "the session was ended");
    until("its process has gone", async || !is_alive(pid)).await;
    browser.shows(".empty", "Nobody is logged in").await;
    browser.click(&run_of(&session.stderr())).await;
    browser.shows(".row", "goes on").await;
    assert_eq!(browser.texts(".row").await, [format!("{pid} goes on")]);
    browser.had_no_errors().await;
}
