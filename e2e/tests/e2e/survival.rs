//! Jobs outlive their agent.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Stack, pattern, processes_with, until};

use crate::{gated, grows, lines_of, manifest};

#[tokio::test]
async fn a_restart_or_a_crash_of_the_agent_loses_no_job_and_no_byte() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let mut agent = stack.agent("till", &[]).await;
    stack.set_secret("word", "hush-hush").await;
    let (beats, gate) = (stack.scratch("beats"), stack.scratch("gate"));
    let script = format!(
        "i=0; until [ -e {gate} ]; do i=$((i + 1)); echo $i | tee -a {beats}; sleep 0.01; done; echo $WORD >&2; exit 7"
    );
    let mut run = stack.spawn(&["run", "--secret", "WORD=word", "--lossy", "--", "sh", "-c", &script]);
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGKILL, Signal::SIGTERM] {
        let seen = run.stdout().len();
        until("more output shows", async || run.stdout().len() > seen).await;
        agent.stop(signal).await;
        grows(&beats, 5).await;
        agent = stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
        agent.printed("the worker is connected").await;
    }
    fs::write(gate, "").unwrap();
    let finished = run.finish().await;
    finished.failed(7, "***");
    assert!(
        finished.stdout == fs::read(&beats).unwrap() && lines_of(&beats).iter().filter(|it| *it == "1").count() == 1
    );
    assert_eq!(stack.runs("").await[0].1.attempts.len(), 1);
}

#[tokio::test]
async fn a_job_that_ends_or_fills_its_pipe_with_no_agent_keeps_its_result_and_can_be_cancelled() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let mut agent = stack.agent("till", &[]).await;
    let (contents, done) = (pattern(12_000_000), stack.scratch("done"));
    let (quiet, gate) = gated(&stack, "echo up", &format!("echo last; echo >{done}; exit 3"));
    let (loud, _) = gated(&stack, "echo up >&2", &format!("cat {}", stack.write("data", &contents)));
    let mut runs = Vec::new();
    for script in [&quiet, &loud, "trap 'echo tidy; exit' TERM; echo up; while :; do sleep 0.1; done"] {
        runs.push(stack.detach(&[], script).await);
        stack.spawn(&["logs", "-f", &runs[runs.len() - 1]]).printed("up").await;
    }
    agent.stop(Signal::SIGKILL).await;
    fs::write(gate, "").unwrap();
    until("one has ended", async || fs::exists(&done).unwrap()).await;

    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
    assert_eq!(stack.reaches(Kind::Run, &runs[0], "Failed").await.status["exitCode"], 3);
    assert_eq!(stack.cli(&["logs", &runs[0]]).await.ok(), "up\nlast\n");
    stack.reaches(Kind::Run, &runs[1], "Succeeded").await;
    assert!(stack.cli(&["logs", &runs[1]]).await.stdout == contents);
    stack.cli(&["cancel", &runs[2]]).await.ok();
    stack.reaches(Kind::Run, &runs[2], "Cancelled").await;
    assert!(stack.cli(&["logs", &runs[2]]).await.ok().ends_with("tidy\n"));
}

#[tokio::test]
async fn a_job_whose_agent_stays_away_is_stopped_in_good_order_and_says_why() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let mut agent = stack.agent("till", &["--orphan-timeout", "1s"]).await;
    let marker = stack.scratch("marker");
    let run = stack
        .detach(&[], &format!("trap 'echo tidy; exit' TERM; echo up; while :; do sleep 0.1; done; : {marker}"))
        .await;
    stack.spawn(&["logs", "-f", &run]).printed("up").await;
    agent.stop(Signal::SIGKILL).await;
    until("it has been stopped", async || processes_with(&marker).is_empty()).await;

    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
    let lost = stack.reaches(Kind::Run, &run, "Lost").await;
    assert_eq!(lost.status["reason"], "it was stopped, since its agent did not come back");
    assert_eq!(stack.cli(&["logs", &run]).await.ok(), "up\ntidy\n");
}

#[tokio::test]
async fn dev_leaves_no_job_and_no_daemon_behind_however_it_ends() {
    let mut stack = Stack::start().await;
    let (marker, starts) = (stack.scratch("marker"), stack.scratch("starts"));
    let command = format!("command: [sh, -c, 'echo >>{starts}; sleep 600; : {marker}']");
    stack.apply(&manifest("Daemon", "name: kept", &format!("{command}, placement: {{anywhere: true}}"))).await.ok();
    for (round, signal) in [(1, Signal::SIGTERM), (2, Signal::SIGKILL)] {
        stack.apply(&manifest("Run", &format!("name: run-{round}"), &command)).await.ok();
        until("both run", async || lines_of(&starts).len() == 2 * round).await;
        stack.dev.stop(signal).await;
        until("nothing is left", async || processes_with(&stack.scratch("")).is_empty()).await;
        if round == 1 {
            stack.start_again().await;
        }
    }
}
