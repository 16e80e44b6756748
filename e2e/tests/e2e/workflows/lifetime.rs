//! A workflow's run through cancels, timeouts, schedules and crashes.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::{Kind, kinds::Phase};
use outrigger_e2e::{Stack, until};
use serde_json::json;

use super::{ended, phases, start, status, step_is, workflow};
use crate::{
    alerts::{ALLOW, Inbox},
    gated, lines_of, manifest,
};

#[tokio::test]
async fn a_cancel_a_timeout_and_an_answer_reach_every_step_and_what_always_runs_does() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    let steps = |asking: &str| {
        json!([
            {"name": "list", "script": r#"echo "L=[1,2,3]" >> "$OUTRIGGER_OUTPUT""#},
            {"name": "each", "needs": ["list"], "forEach": "list.L", "maxParallel": 2, "script": "sleep 600"},
            {"name": "all", "rollout": {}, "script": "sleep 600"},
            {"name": "ask", "approval": {"message": "Go on?", "timeout": asking}},
            {"name": "tell", "needs": ["each", "all", "ask"], "when": "failure", "script": "echo $OUTRIGGER_FAILURE | grep 'timed out: its workflow ran'"},
            {"name": "tidy", "needs": ["tell"], "when": "always", "script": "true"},
        ])
    };
    let ask = |timeout: &str| json!([{"name": "ask", "approval": {"message": "Go on?", "timeout": timeout}}]);
    let all = [
        workflow("cancelled", steps("1h"), ""),
        workflow("slow", steps("1h"), "timeout: 3s"),
        workflow("ignored", ask("1s"), ""),
        workflow("rejected", ask("1h"), ""),
        inbox.rule("told", "events: [ApprovalPending, Failed], selector: {outrigger.dev/workflow: rejected}"),
    ];
    stack.apply(&all.concat()).await.ok();

    let run = start(&stack, "cancelled").await;
    for step in ["each", "all"] {
        step_is(&stack, &run, step, "Running").await;
    }
    for _ in 0..2 {
        stack.cli(&["cancel", &run]).await.ok();
    }
    assert_eq!(
        phases(&ended(&stack, &run).await),
        "Succeeded Cancelled Cancelled Cancelled Skipped Succeeded = Cancelled"
    );
    stack.cli(&["approve", &format!("run/{run}")]).await.failed(1, "its workflow was cancelled");
    let slow = phases(&ended(&stack, &start(&stack, "slow").await).await);
    assert!(slow.ends_with("TimedOut TimedOut Succeeded Succeeded = TimedOut"), "{slow}");
    assert_eq!(
        ended(&stack, &start(&stack, "ignored").await).await.reason,
        "step ask timed out: nobody answered within 1s"
    );

    let run = start(&stack, "rejected").await;
    let asked = &inbox.at("/told", 1).await[0].json;
    assert_eq!((&asked["event"], &asked["run"]), (&json!("ApprovalPending"), &json!(run)));
    assert!(asked["reason"].as_str().unwrap().starts_with("Go on?"));
    stack.cli(&["reject", &format!("run/{run}"), "--step", "ask", "--comment", "Not today"]).await.ok();
    stack.cli(&["approve", &format!("run/{run}")]).await.failed(1, "Not today");
    let failed = &inbox.at("/told", 2).await[1].json;
    assert_eq!(failed["summary"], "Workflow rejected failed");
    assert!(failed["reason"].as_str().unwrap().ends_with(": Not today"), "{failed}");
    assert!(stack.runs("").await.iter().all(|(_, status)| status.phase.is_final()));
}

#[tokio::test]
async fn a_workflow_holds_its_key_and_its_turn_from_its_first_step_to_its_last() {
    let stack = Stack::start().await;
    let ledger = stack.scratch("ledger");
    let (held, gate) = gated(&stack, &format!("echo + >> {ledger}"), "true");
    let steps = json!([{"name": "a", "script": held}, {"name": "b", "needs": ["a"], "job": "db"}]);
    let job = manifest("Job", "name: db", &format!("concurrency: {{key: db}}, script: 'echo - >> {ledger}'"));
    stack.apply(&[workflow("w", steps.clone(), "concurrency: {key: db}"), job].concat()).await.ok();
    let first = start(&stack, "w").await;
    step_is(&stack, &first, "a", "Running").await;
    let second = start(&stack, "w").await;
    let alone = stack.cli(&["run", "job/db", "--detach"]).await.ok().trim().to_owned();

    // Its first run is skipped for the two that have not ended, and so is a first step that cannot start in time.
    let schedule = "schedule: {cron: '* * * * * *', startDeadline: 1s}";
    let away = json!([{"name": "a", "placement": {"machine": "away"}, "script": "true"}, {"name": "b", "needs": ["a"], "script": "true"}]);
    stack
        .apply(
            &[
                workflow("w", steps, &format!("concurrency: {{key: db}}, {schedule}")),
                workflow("missed", away, schedule),
            ]
            .concat(),
        )
        .await
        .ok();
    for (name, why) in [("w", first.as_str()), ("missed", "startDeadline")] {
        let selector = format!("outrigger.dev/workflow={name},!outrigger.dev/parent");
        let is_skipped = async || {
            stack.runs(&selector).await.iter().any(|(_, it)| it.phase == Phase::Skipped && it.reason.contains(why))
        };
        until("a due time is skipped", is_skipped).await;
    }
    assert!(status(&stack, &second).await.reason.contains("the concurrency key db"));
    assert_eq!((lines_of(&ledger).len(), status(&stack, &alone).await.phase), (1, Phase::Queued));

    stack.cli(&["delete", "workflow", "w"]).await.ok();
    fs::write(gate, "").unwrap();
    assert_eq!(phases(&ended(&stack, &first).await), "Succeeded Succeeded = Succeeded");
    assert_eq!(ended(&stack, &second).await.reason, "its workflow was deleted");
    stack.reaches(Kind::Run, &alone, "Succeeded").await;
}

#[tokio::test]
async fn a_kill_at_the_start_or_the_end_of_any_step_runs_none_twice_and_loses_none() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (mut agent, ledger) = (stack.agent("till", &[]).await, stack.scratch("ledger"));
    let gate = |step: usize| stack.scratch(&format!("gate-{step}"));
    let victims = ["control", "worker-ingress", "agent"];
    let step = |index: usize| {
        let script = format!(
            r#"echo "began {index} $SUM" >> {ledger}; until [ -e {} ]; do sleep 0.02; done; echo "line {index}"
               {{ cat "$OUTRIGGER_INPUTS"/*/sum; head -c 1500000 /dev/zero; }} > "$OUTRIGGER_ARTIFACTS/sum"
               echo "SUM=${{SUM}}{index}" >> "$OUTRIGGER_OUTPUT"; echo "ended {index}" >> {ledger}"#,
            gate(index)
        );
        match index.checked_sub(1) {
            Some(last) => {
                json!({"name": format!("s{index}"), "needs": [format!("s{last}")], "envFrom": {"SUM": format!("s{last}.SUM")}, "script": script})
            }
            None => json!({"name": "s0", "script": script}),
        }
    };
    stack.apply(&workflow("w", (0..victims.len()).map(step).collect(), "")).await.ok();
    let mut following = stack.spawn(&["run", "workflow/w"]);
    for (index, victim) in victims.into_iter().enumerate() {
        for lines in [2 * index + 1, 2 * index + 2] {
            until("the step gets there", async || lines_of(&ledger).len() >= lines).await;
            if victim == "agent" {
                agent.stop(Signal::SIGKILL).await;
                agent = stack.spawn(&["agent", "--dir", &stack.scratch("till")]);
                agent.printed("the worker is connected").await;
            } else {
                stack.restart(victim, Signal::SIGKILL).await;
            }
            fs::write(gate(index), "").unwrap();
        }
    }
    let shown = following.finish().await.ok();
    assert!(
        shown.lines().filter(|line| line.contains(" | ")).eq(["s0 | line 0", "s1 | line 1", "s2 | line 2"]),
        "{shown}"
    );
    assert_eq!(lines_of(&ledger), ["began 0 ", "ended 0", "began 1 0", "ended 1", "began 2 01", "ended 2"]);
    let run = super::latest(&stack, "w").await.0;
    assert!(stack.cli(&["artifacts", "get", &run, "s2/sum"]).await.stdout == vec![0; 4_500_000]);
    until("no folder is left", async || fs::read_dir(stack.scratch("till/attempts")).unwrap().next().is_none()).await;
}
