//! Pruning the audit log and receipts.

use outrigger_e2e::Stack;

use crate::{
    architectures::{architecture, file, settles},
    boundaries::denied,
};

async fn receipts(stack: &Stack) -> Vec<String> {
    let export = stack.cli(&["receipts", "export", "site"]).await.ok();
    export.lines().filter(|line| line.contains(r#""type":"receipt""#)).map(str::to_owned).collect()
}

#[tokio::test]
async fn the_owner_role_prunes_what_is_old_and_a_pruned_chain_still_verifies() {
    let stack = Stack::start().await;
    let grow = async |name: &str| {
        stack.apply(&architecture("site", &file("f", &stack.scratch("f"), name), "")).await.ok();
        stack.cli(&["reconcile", "site", "--wait"]).await.ok();
    };
    stack.apply(&architecture("site", "locals {}", "")).await.ok();
    settles(&stack, "site", "Applied").await;
    grow("old").await;
    let old = receipts(&stack).await.len();
    let cut = jiff::Timestamp::now().to_string();
    grow("new").await;
    let all = receipts(&stack).await;
    assert!(0 < old && old < all.len());

    stack.cli(&["prune", "--audit", "6m"]).await.failed(2, "m is minutes");
    stack.cli(&["prune", "--audit", "2999-01-01"]).await.failed(1, "in the future");
    assert_eq!(
        stack.cli(&["prune", "--audit", "1d", "--receipts", "1d"]).await.ok(),
        "deleted 0 audit entries and 0 receipts\n"
    );
    let would = stack.cli(&["prune", "--audit", &cut, "--receipts", &cut, "--dry-run"]).await.ok();
    assert_eq!(receipts(&stack).await, all);
    let did = stack.cli(&["prune", "--audit", &cut, "--receipts", &cut]).await.ok();
    assert!(did == would.replace("would delete", "deleted") && did.ends_with(&format!(" {old} receipts\n")), "{did}");
    assert_eq!(receipts(&stack).await, all[old..]);
    assert_eq!(stack.cli(&["audit", "--until", &cut]).await.ok(), "");
    assert_eq!(stack.cli(&["audit", "--actor", "prune"]).await.ok().lines().count(), 3);

    let key = stack.write("key", stack.cli(&["receipts", "key"]).await.ok());
    let export = async || stack.cli(&["receipts", "export", "site"]).await.ok();
    let verify =
        async |export: &str| stack.cli(&["receipts", "verify", &stack.write("export", export), "--key", &key]).await;
    assert!(verify(&export().await).await.ok().contains("pruned"));
    verify(export().await.split_once('\n').unwrap().1).await.failed(1, "where 1 is due");

    // The last always stays, so that the chain goes on.
    stack.cli(&["prune", "--receipts", &jiff::Timestamp::now().to_string()]).await.ok();
    assert_eq!(receipts(&stack).await.len(), 1);
    grow("newer").await;
    verify(&export().await).await.ok();

    // A gap that the owner role did not note is still a broken chain.
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    sql.batch_execute("DELETE FROM receipts WHERE sequence = (SELECT min(sequence) FROM receipts)").await.unwrap();
    assert_eq!(verify(&export().await).await.code, Some(1));
    for service in ["control", "worker-ingress", "watch"] {
        denied(
            &stack,
            service,
            ["UPDATE receipt_cuts SET sequence = 9", "INSERT INTO receipt_cuts VALUES ('', '', '', '', 9)"],
        )
        .await;
    }
}
