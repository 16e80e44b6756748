//! What each action of a policy does about drift.

use std::fs;

use nix::sys::signal::Signal;
use outrigger_client::kinds::ArchitecturePhase as Phase;
use outrigger_e2e::Stack;
use serde_json::json;

use crate::{
    alerts::{ALLOW, Inbox, field},
    architectures::{architecture, file, held, outcomes, settles, status_where},
    manifest,
};

/// Has an architecture of this name make its file, gives it a policy, and then edits the file.
async fn drifts(stack: &Stack, name: &str, policy: &str) -> String {
    let (path, metadata) = (stack.scratch(name), format!("name: {name}"));
    let own = architecture(name, &file("f", &path, "right"), &format!("remediationPolicyRef: {name}, interval: 1s"));
    stack.apply(&(own + &manifest("RemediationPolicy", &metadata, ""))).await.ok();
    settles(stack, name, "Applied").await;
    stack.apply(&manifest("RemediationPolicy", &metadata, policy)).await.ok();
    fs::rename(stack.write(&format!("{name}.new"), "wrong"), &path).unwrap();
    path
}

#[tokio::test]
async fn no_op_leaves_drift_alert_tells_of_it_and_auto_correct_ends_it() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    stack.apply(&inbox.rule("all", "events: [Drifted, PlanPending, Recovered]")).await.ok();
    let left = drifts(&stack, "left", "functional: NoOp").await;
    let told = drifts(&stack, "told", "functional: Alert").await;
    let corrected = drifts(&stack, "corrected", "functional: AutoCorrect").await;
    assert_eq!(status_where(&stack, "left", |status| status.drift.is_some()).await.phase, Phase::Applied);
    let seen = settles(&stack, "told", "Drifted").await.receipts;
    status_where(&stack, "told", |status| status.receipts > seen + 1).await;
    outrigger_e2e::until("it is corrected", async || fs::read_to_string(&corrected).unwrap() == "right").await;
    stack.cli(&["reconcile", "left", "--wait"]).await.ok();
    stack.cli(&["reconcile", "told", "--wait"]).await.failed(1, "the policy is Alert");
    assert_eq!([&left, &told].map(|path| fs::read_to_string(path).unwrap()), ["wrong", "wrong"]);

    fs::write(told, "right").unwrap();
    let alerts = inbox.at("/all", 2).await;
    assert_eq!(field(&alerts, "/event"), json!(["Drifted", "Recovered"]));
    assert_eq!(alerts[0].json["subject"], "architecture/local/default/told");
}

#[tokio::test]
async fn an_approval_covers_one_plan_and_a_rejection_leaves_the_drift() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    stack.apply(&inbox.rule("all", "events: [PlanPending]")).await.ok();
    let path = drifts(&stack, "motd", "functional: RequireApproval").await;
    let first = held(&stack, "motd").await;
    inbox.at("/all", 1).await;
    assert!(stack.cli(&["plan", "motd"]).await.ok().contains("wrong"));
    stack.cli(&["reject", "motd", "--plan", &first]).await.ok();
    assert_eq!(status_where(&stack, "motd", |status| status.drift.is_some()).await.phase, Phase::Drifted);
    let rejected = stack.cli(&["reconcile", "motd", "--wait"]).await;
    rejected.failed(1, "Nothing was applied");
    rejected.failed(1, "was rejected by");

    fs::rename(stack.write("new", "worse"), &path).unwrap();
    let second = held(&stack, "motd").await;
    stack.cli(&["approve", "motd", "--plan", &first]).await.failed(1, "plan");
    assert_eq!(fs::read_to_string(&path).unwrap(), "worse");
    stack.cli(&["approve", "motd", "--plan", &second]).await.ok();
    settles(&stack, "motd", "Applied").await;
    assert_eq!(fs::read_to_string(&path).unwrap(), "right");

    fs::rename(stack.write("new", "worse"), &path).unwrap();
    held(&stack, "motd").await;
    assert_eq!(outcomes(&stack, "motd").await, ["Applied", "Held", "Rejected", "Held", "Applied", "Held"]);
}

#[tokio::test]
async fn an_escalation_reaches_its_second_tier_across_a_restart_of_control_and_ends_with_an_approval() {
    let (stack, inbox) = (Stack::start_with(&[], &[ALLOW]).await, Inbox::start().await);
    let tier = |name, wait| {
        format!("{{target: {{kind: webhook, url: '{}/{name}'}}, waitBeforeNext: {wait}}}", inbox.server.url)
    };
    let tiers = [tier("first", "PT8S"), tier("second", "PT15M"), tier("third", "PT15M")].join(", ");
    let path = drifts(&stack, "motd", &format!("functional: Escalate, escalation: {{tiers: [{tiers}]}}")).await;
    let first = inbox.at("/first", 1).await;
    stack.restart("control", Signal::SIGKILL).await;
    let second = inbox.at("/second", 1).await;
    let [first, second] =
        [first, second].map(|told| told[0].json["at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(second.duration_since(first).as_secs() >= 8);

    stack.cli(&["approve", "motd", "--plan", &held(&stack, "motd").await]).await.ok();
    settles(&stack, "motd", "Applied").await;
    assert_eq!(fs::read_to_string(path).unwrap(), "right");
    assert_eq!(field(&inbox.at("/second", 2).await, "/event"), json!(["PlanPending", "Recovered"]));
    assert!(inbox.so_far("/third").is_empty());
}
