//! One run on each of many machines.

use std::fs;

use futures::future::join_all;
use nix::sys::signal::Signal;
use outrigger_client::{Kind, kinds::Phase};
use outrigger_e2e::{Process, Stack, until};
use serde_json::json;

use crate::{gated, most_at_once};

async fn fleet(count: usize) -> (Stack, Vec<Process>) {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__RECOVERY__AWAY_AFTER", "0s")]).await;
    let agents = join_all((0..count).map(async |index| stack.agent(&format!("m{index}"), &[]).await)).await;
    (stack, agents)
}

async fn phases(stack: &Stack, parent: &str) -> Vec<Phase> {
    stack.runs(&format!("outrigger.dev/parent={parent}")).await.into_iter().map(|(_, status)| status.phase).collect()
}

#[tokio::test]
async fn a_rollout_over_ten_agents_keeps_to_max_parallel_and_stops_at_max_failures() {
    let (stack, _agents) = fleet(10).await;
    let _second = stack.second_control().await;
    let ledger = stack.scratch("ledger");
    let (script, gate) =
        gated(&stack, &format!("echo + >>{ledger}"), &format!("printf 'a\nb'; sleep 0.1; echo - >>{ledger}"));
    let mut all = stack.spawn(&["run", "--all", "--max-parallel", "3", "--", "sh", "-c", &script]);
    until("three have begun", async || fs::read_to_string(&ledger).unwrap_or_default().lines().count() >= 3).await;
    fs::write(gate, "").unwrap();
    let all = all.finish().await;
    let mut lines: Vec<_> = all.ok().lines().map(str::to_owned).collect();
    lines.sort();
    assert_eq!(lines, (0..10).flat_map(|index| [format!("m{index}: a"), format!("m{index}: b")]).collect::<Vec<_>>());
    assert_eq!((most_at_once(&ledger), all.stderr.matches(" Succeeded ").count()), (3, 10), "{}", all.stderr);

    // The first succeeds, and each later one fails until the test mends it.
    let (tries, mended) = (stack.scratch("tries"), stack.scratch("mended"));
    let script = format!("echo >>{tries}; test -e {mended} || test $(wc -l <{tries}) = 1");
    let flags = ["--all", "--max-parallel", "1", "--max-failures", "2", "--key", "k"];
    let parent = stack.detach(&flags, &script).await;
    stack
        .cli(&[&["run"], &flags[..], &["--", "sh", "-c", &script]].concat())
        .await
        .failed(1, "2 of 10 failed, 7 of 10 skipped");
    let expected = [&[Phase::Succeeded, Phase::Failed, Phase::Failed][..], &[Phase::Skipped; 7]].concat();
    assert_eq!((phases(&stack, &parent).await, fs::read(&tries).unwrap().len()), (expected, 3));

    fs::write(mended, "").unwrap();
    let again = stack.cli(&["retry", &parent, "--failed"]).await;
    assert!(again.ok().is_empty() && !again.stderr.contains("m0 "), "{}", again.stderr);
    assert_eq!(fs::read(&tries).unwrap().len(), 12);

    let children = stack.runs(&format!("outrigger.dev/parent={parent}")).await;
    let (failed, _) = children.iter().find(|(_, status)| status.phase == Phase::Failed).unwrap();
    stack.cli(&["logs", &parent]).await.ok();
    stack.cli(&["delete", "run", &failed.metadata.name]).await.ok();
    stack.cli(&["logs", &parent]).await.failed(1, "1 of the 10 children");
    stack.cli(&["logs", "--lossy", &parent]).await.ok();
    stack.cli(&["retry", &parent, "--failed"]).await.failed(1, "has lost children");
}

#[tokio::test]
async fn an_offline_machine_is_skipped_failed_or_waited_for_and_holds_up_no_other() {
    let (stack, mut agents) = fleet(3).await;
    agents[0].stop(Signal::SIGTERM).await;
    stack.reaches(Kind::Machine, "m0", "Offline").await;
    let run = async |offline| stack.cli(&["run", "--all", "--offline", offline, "--", "true"]).await;
    run("skip").await.failed(0, "its machine is offline");
    run("fail").await.failed(1, "1 of 3 failed");
    stack.cli(&["run", "--all", "--on", "a=b", "--", "true"]).await.failed(1, "no machine matches");

    let parent = stack.detach(&["--all", "--offline", "wait", "--max-parallel", "1"], "echo here").await;
    until("the others are done", async || {
        phases(&stack, &parent).await == [Phase::Queued, Phase::Succeeded, Phase::Succeeded]
    })
    .await;
    stack.restart("control", Signal::SIGKILL).await;
    let _back = stack.spawn(&["agent", "--dir", &stack.scratch("m0")]);
    let ended = stack.reaches(Kind::Run, &parent, "Succeeded").await;
    assert_eq!(ended.status["rollout"], json!({"total": 3, "succeeded": 3, "failed": 0, "cancelled": 0, "skipped": 0}));
    assert_eq!(stack.cli(&["logs", &parent]).await.ok(), "m0: here\nm1: here\nm2: here\n");
}

#[tokio::test]
async fn cancelling_a_rollout_ends_its_running_and_its_waiting_children() {
    let (stack, _agents) = fleet(3).await;
    let mut all = stack.spawn(&["run", "--all", "--max-parallel", "1", "--", "sh", "-c", "echo up; sleep 600"]);
    all.printed("m0: up").await;
    all.stop(Signal::SIGINT).await.failed(1, "ended Cancelled");
    let ends: Vec<_> =
        stack.runs("").await.into_iter().map(|(_, status)| (status.phase, status.attempts.len())).collect();
    assert_eq!(ends, [0, 1, 0, 0].map(|attempts| (Phase::Cancelled, attempts)));
}
