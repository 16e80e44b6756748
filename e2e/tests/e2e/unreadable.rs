//! A stored value that this release cannot read, as a newer one may have written it, is an error and never a default.

use outrigger_client::{Kind, Reference};
use outrigger_e2e::{Stack, until};

use crate::manifest;

/// Gives a spec a field that no release knows.
async fn spoil(stack: &Stack, kind: &str, name: &str) {
    let sql = "UPDATE resources SET spec = (spec::jsonb || '{\"future\": 1}')::text, revision = revision + 1000 WHERE (kind, name) = ($1, $2)";
    let (owner, _connection) = stack.sql("database-owner.url").await;
    assert_eq!(owner.execute(sql, &[&kind, &name]).await.unwrap(), 1);
}

#[tokio::test]
async fn a_drained_machine_whose_spec_cannot_be_read_gets_no_run_and_holds_up_no_other() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let _agents = (stack.agent("spoiled", &[]).await, stack.agent("sound", &[]).await);
    stack.cli(&["drain", "spoiled"]).await.ok();
    spoil(&stack, "Machine", "spoiled").await;

    let waiting = stack.detach(&["--machine", "spoiled"], "true").await;
    assert_eq!(stack.cli(&["run", "--machine", "sound", "--", "echo", "on"]).await.ok(), "on\n");
    let run = stack.get(Kind::Run, &waiting).await;
    assert_eq!(run.phase(), "Queued");
    assert_eq!(run.status["reason"], "the spec of machine spoiled is stored in a form that this release cannot read");
}

#[tokio::test]
async fn a_rule_a_job_and_a_provider_that_cannot_be_read_say_so_and_can_be_deleted() {
    let stack = Stack::start().await;
    let all = [
        (Kind::AlertRule, "events: [Failed], targets: [{kind: email, address: ops@example.com}]"),
        (Kind::Job, "command: ['true']"),
        (Kind::Provider, "url: 'http://127.0.0.1:9'"),
    ];
    for (kind, spec) in all {
        stack.apply(&manifest(kind.as_str(), "name: one", spec)).await.ok();
        spoil(&stack, kind.as_str(), "one").await;
    }
    let unreadable = "one is stored in a form that this release cannot read";
    for command in [&["alert", "test", "one"][..], &["run", "job/one"]] {
        let refused = stack.cli(command).await;
        assert!(refused.code != Some(0) && refused.stderr.contains(unreadable), "{refused:?}");
    }
    until("the provider says so", async || {
        stack.get(Kind::Provider, "one").await.status["reason"].to_string().contains(unreadable)
    })
    .await;
    for (kind, _) in all {
        stack.client.delete(&Reference::new(kind, "one")).await.unwrap();
    }
}
