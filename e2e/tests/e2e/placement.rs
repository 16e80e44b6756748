//! Where and when runs start.

use std::fs;

use outrigger_client::{Kind, kinds::Phase};
use outrigger_e2e::{Stack, until};

use crate::{gated, manifest, most_at_once};

#[tokio::test]
async fn a_concurrency_key_bounds_its_runs_over_all_machines_and_holds_up_no_other() {
    let stack = Stack::start().await;
    let _other = stack.agent("other", &[]).await;
    let ledger = stack.scratch("ledger");
    let (script, gate) = gated(&stack, &format!("echo + >>{ledger}"), &format!("sleep 0.05; echo - >>{ledger}"));
    let spec = |priority| format!("script: '{script}', concurrency: {{key: db, limit: 2}}, priority: {priority}");
    let runs =
        (0..12).map(|index| manifest("Run", &format!("name: r{index}, labels: {{key: db}}"), &spec(1 + index % 3)));
    stack.apply(&runs.collect::<String>()).await.ok();
    until("two have begun", async || fs::read_to_string(&ledger).unwrap_or_default().lines().count() >= 2).await;
    stack.cli(&["run", "--", "true"]).await.ok();
    assert!(stack.cli(&["get", "run", "r0"]).await.ok().contains("the concurrency key db"));

    fs::write(gate, "").unwrap();
    until("all have succeeded", async || {
        stack.runs("key").await.iter().all(|(_, status)| status.phase == Phase::Succeeded)
    })
    .await;
    assert_eq!(most_at_once(&ledger), 2);
}

#[tokio::test]
async fn a_drained_machine_finishes_its_runs_and_takes_no_more_and_then_the_highest_priority_first() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let _agent = stack.agent("m", &["--slots", "1"]).await;
    let (script, gate) = gated(&stack, "true", "true");
    let running = stack.detach(&[], &script).await;
    stack.reaches(Kind::Run, &running, "Running").await;
    let mut drain = stack.spawn(&["drain", "m", "--wait"]);
    drain.printed("runs still on machine m: 1").await;
    let order = stack.scratch("order");
    let low = stack.detach(&["--priority", "-1"], &format!("echo low >>{order}")).await;
    stack.detach(&["--priority", "5"], &format!("echo high >>{order}")).await;
    fs::write(gate, "").unwrap();
    assert_eq!(drain.finish().await.ok(), "machine/m drained\n");
    assert_eq!(stack.get(Kind::Run, &running).await.phase(), "Succeeded");
    stack.spawn(&["logs", "-f", &low]).printed("every matching machine is drained").await;

    stack.cli(&["drain", "machine/m", "--undo"]).await.ok();
    stack.reaches(Kind::Run, &low, "Succeeded").await;
    assert_eq!(fs::read_to_string(order).unwrap(), "high\nlow\n");
}

#[tokio::test]
async fn a_new_label_lets_a_waiting_run_start() {
    let stack = Stack::start().await;
    let mut waiting = stack.spawn(&["run", "--on", "gpu=true", "--", "true"]);
    waiting.printed("no worker has gpu=true").await;
    assert_eq!(stack.cli(&["label", "machine", "local", "gpu=true", "a=b"]).await.ok(), "machine/local labelled\n");
    waiting.finish().await.ok();
    stack.cli(&["label", "machine/local", "gpu-"]).await.ok();
    assert_eq!(stack.get(Kind::Machine, "local").await.metadata.labels, [("a".into(), "b".into())].into());
    stack.cli(&["label", "machine", "local", "a b=c"]).await.failed(2, "not a valid label key");
}
