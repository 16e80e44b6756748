//! Runs across the death or the silence of any process.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::Kind;
use outrigger_e2e::{Stack, pattern, processes_with, signal, until};
use outrigger_proto::v1::Report;
use prost::Message;

use crate::{gated, manifest};

async fn begin(stack: &Stack, name: &str, script: &str, fields: &str) {
    stack.apply(&manifest("Run", &format!("name: {name}"), &format!("script: {script:?}, {fields}"))).await.ok();
    stack.spawn(&["logs", "-f", "--lossy", name]).printed("up").await;
}

/// Starts a process in the job's group, and one that has left its session, lost its parent and ignores SIGTERM.
fn tree(marker: &str) -> String {
    format!(
        "sh -c 'sleep 600; : {marker}' & (setsid sh -c 'trap \"\" TERM; echo up; while :; do sleep 1; done; : {marker}' &); wait"
    )
}

#[tokio::test]
async fn a_job_that_runs_across_restarts_succeeds_once_with_all_its_output() {
    let stack = Stack::start().await;
    let (marks, gate) = (stack.scratch("marks"), stack.scratch("gate"));
    let script =
        format!("echo x >>{marks}; i=0; until [ -e {gate} ]; do echo $((i += 1)); sleep 0.01; done; echo $i >&2");
    let mut run = stack.spawn(&["run", "--attempts", "3", "--lossy", "--", "sh", "-c", &script]);
    // First in good order, and then as in a crash. A service that a shell started in the background ignores SIGQUIT.
    for signals in [[Signal::SIGINT; 3], [Signal::SIGKILL, Signal::SIGKILL, Signal::SIGQUIT]] {
        for (process, signal) in ["worker-ingress", "control", "postgres"].into_iter().zip(signals) {
            let seen = run.stdout().len();
            until("more output shows", async || run.stdout().len() > seen).await;
            stack.restart(process, signal).await;
        }
    }
    fs::write(gate, "").unwrap();
    let finished = run.finish().await;
    let count: u32 = finished.stderr.lines().find_map(|line| line.parse().ok()).unwrap();
    assert!(finished.ok() == (1..=count).map(|number| format!("{number}\n")).collect::<String>());
    assert_eq!((fs::read_to_string(marks).unwrap().as_str(), stack.runs("").await[0].1.attempts.len()), ("x\n", 1));
}

#[tokio::test]
async fn when_its_agent_stays_away_a_job_leaves_no_process_and_runs_again_only_if_it_says_so() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (mut agent, marker) = (stack.agent("away", &["--orphan-timeout", "1s"]).await, stack.scratch("marker"));
    let script = format!("test $OUTRIGGER_ATTEMPT = 2 && exit; {}", tree(&marker));
    begin(&stack, "once", &script, "retry: {attempts: 2, backoff: 0s}").await;
    begin(&stack, "again", &script, "retry: {attempts: 2, backoff: 0s, onLost: true}").await;
    agent.stop(Signal::SIGKILL).await;
    until("every process is gone", async || processes_with(&marker).is_empty()).await;
    let _agent = stack.spawn(&["agent", "--dir", &stack.scratch("away")]);

    assert_eq!(stack.reaches(Kind::Run, "once", "Lost").await.status["attempts"].as_array().unwrap().len(), 1);
    assert_eq!(stack.reaches(Kind::Run, "again", "Succeeded").await.status["attempts"][0]["phase"], "Lost");
}

#[tokio::test]
async fn a_job_whose_supervisor_is_killed_is_killed_too_and_lost() {
    let stack = Stack::start().await;
    let marker = stack.scratch("marker");
    let script = format!("setsid sh -c 'sleep 600; : {marker}' & kill -KILL $PPID; wait");
    stack
        .cli(&["run", "--attempts", "2", "--", "sh", "-c", &script])
        .await
        .failed(1, "ended Lost: its supervisor died");
    assert!(processes_with(&marker).is_empty());
}

#[tokio::test]
async fn no_part_of_a_killed_job_acts_on_the_death_of_another() {
    let stack = Stack::start_with(&[], &[("CONTROL__RECOVERY__GRACE", "0s")]).await;
    let (marker, acts) = (stack.scratch("marker"), stack.write("acts", ""));
    // Shells that wait for a child, and readers on either side of their writer.
    let parts = format!(
        "(sleep 600; echo shell >>{acts}) & sleep 600 | (read x; echo reader >>{acts}) &
         mkfifo {marker}.$n; (read x <{marker}.$n; echo fifo >>{acts}) & sleep 600 >{marker}.$n &"
    );
    // The agent kills the first. Its supervisor kills the second, when its lease has run out.
    for (name, fault) in [("supervisor", "-KILL $PPID".to_owned()), ("agent", format!("-STOP {}", stack.pid("agent")))]
    {
        let script = format!("for n in $(seq -f {name}%g 30); do {parts} done; kill {fault}; wait");
        stack
            .apply(&manifest("Run", &format!("name: {name}"), &format!("script: {script:?}, lostAfter: 5s")))
            .await
            .ok();
        stack.reaches(Kind::Run, name, "Lost").await;
        until("every process is gone", async || processes_with(&marker).is_empty()).await;
        assert_eq!(fs::read_to_string(&acts).unwrap(), "", "after the loss of its {name}");
    }
    signal(stack.pid("agent"), Signal::SIGCONT);
}

#[tokio::test]
async fn a_job_whose_supervisor_is_stopped_outlasts_neither_its_lease_nor_a_cancel() {
    let stack = Stack::start().await;
    let marker = stack.scratch("marker");
    let script = format!("kill -STOP $PPID; {}", tree(&marker));
    begin(&stack, "cancelled", "kill -STOP $PPID; echo up; sleep 600", "").await;
    stack.cli(&["cancel", "cancelled"]).await.ok();
    stack.reaches(Kind::Run, "cancelled", "Cancelled").await;

    begin(&stack, "cut-off", &script, "lostAfter: 5s").await;
    signal(stack.pid("worker-ingress"), Signal::SIGSTOP);
    until("every process is gone", async || processes_with(&marker).is_empty()).await;
    signal(stack.pid("worker-ingress"), Signal::SIGCONT);
    stack.reaches(Kind::Run, "cut-off", "Lost").await;
}

#[tokio::test]
async fn the_jobs_of_a_frozen_agent_are_killed_in_time_and_a_late_result_is_refused() {
    let stack = Stack::start_with(&[], &[("CONTROL__RECOVERY__GRACE", "0s")]).await;
    let ((script, gate), marker) = (gated(&stack, "echo up", "true"), stack.scratch("marker"));
    begin(&stack, "late", &script, "lostAfter: 5s").await;
    begin(&stack, "endless", &tree(&marker), "lostAfter: 5s").await;
    signal(stack.pid("agent"), Signal::SIGSTOP);
    fs::write(gate, "").unwrap();
    let lost = stack.reaches(Kind::Run, "late", "Lost").await;
    assert_eq!(lost.status["reason"], "machine local was silent for longer than lostAfter");
    until("every process is gone", async || processes_with(&marker).is_empty()).await;

    signal(stack.pid("agent"), Signal::SIGCONT);
    stack.cli(&["run", "--", "true"]).await.ok();
    assert_eq!(stack.get(Kind::Run, "late").await, lost);
}

fn spool_has_an_end(stack: &Stack) -> bool {
    fs::read_dir(stack.path("agent/spool")).into_iter().flatten().any(|file| {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        let mut rest = &bytes[..];
        let mut records = std::iter::from_fn(|| {
            let (length, after) = rest.split_first_chunk()?;
            let record;
            (record, rest) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            Report::decode(record).ok()
        });
        records.any(|record| !record.ends.is_empty())
    })
}

#[tokio::test]
async fn a_job_that_ends_while_cut_off_keeps_its_output_and_its_result_across_a_restart_of_its_agent() {
    let stack = Stack::start().await;
    let contents = pattern(12_000_000);
    let (script, gate) = gated(&stack, "echo up >&2", &format!("cat {}", stack.write("data", &contents)));
    begin(&stack, "cut-off", &script, "").await;
    signal(stack.pid("worker-ingress"), Signal::SIGSTOP);
    fs::write(gate, "").unwrap();
    until("the job has ended, and that is on the disk", async || spool_has_an_end(&stack)).await;
    signal(stack.pid("agent"), Signal::SIGKILL);
    stack.restart("worker-ingress", Signal::SIGKILL).await;

    stack.reaches(Kind::Run, "cut-off", "Succeeded").await;
    assert!(stack.cli(&["logs", "cut-off"]).await.stdout == contents);
    until("the spool is empty", async || fs::read_dir(stack.path("agent/spool")).unwrap().count() == 0).await;
}

#[tokio::test]
async fn a_run_on_a_machine_that_is_away_can_be_cancelled_and_keeps_its_key_until_it_has_really_stopped() {
    let stack = Stack::start().await;
    let away = stack.agent("away", &[]).await;
    let script = "trap 'echo tidy; exit' TERM; echo up; while :; do sleep 0.1; done";
    begin(&stack, "first", script, "placement: {machine: away}, concurrency: {key: db}").await;
    signal(away.pid(), Signal::SIGSTOP);
    stack.restart("worker-ingress", Signal::SIGINT).await;
    stack.cli(&["cancel", "first"]).await.ok();
    let cancelled = stack.reaches(Kind::Run, "first", "Cancelled").await;
    assert!(cancelled.status["reason"].as_str().unwrap().contains("machine away has not answered"));

    stack.apply(&manifest("Run", "name: second", "command: ['true'], concurrency: {key: db}")).await.ok();
    stack.cli(&["run", "--machine", "local", "--", "true"]).await.ok();
    assert_eq!(stack.get(Kind::Run, "second").await.phase(), "Queued");
    signal(away.pid(), Signal::SIGCONT);
    stack.reaches(Kind::Run, "second", "Succeeded").await;
    assert_eq!(stack.cli(&["logs", "first"]).await.ok(), "up\ntidy\n");
    assert_eq!(stack.get(Kind::Run, "first").await, cancelled);
}
