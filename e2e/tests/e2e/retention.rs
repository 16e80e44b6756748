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
    // These are to go, so their signatures no longer matter.
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let age = r#"UPDATE audit SET at = at - interval '3d';
                 UPDATE receipts SET body = replace(body, substring(body FROM '"time":"[0-9]+'), '"time":"2001')"#;
    sql.batch_execute(age).await.unwrap();
    let cut = "2d";
    grow("new").await;
    let all = receipts(&stack).await;
    assert!(0 < old && old < all.len());

    stack.cli(&["prune", "--audit", "6m"]).await.failed(2, "m is minutes");
    stack.cli(&["prune", "--audit", "today"]).await.failed(1, "a day ago at least");
    assert_eq!(
        stack.cli(&["prune", "--audit", "4d", "--receipts", "2000-01-01"]).await.ok(),
        "deleted 0 audit entries and 0 receipts\n"
    );
    let would = stack.cli(&["prune", "--audit", cut, "--receipts", cut, "--dry-run"]).await.ok();
    assert_eq!(receipts(&stack).await, all);
    let did = stack.cli(&["prune", "--audit", cut, "--receipts", cut]).await.ok();
    assert!(did == would.replace("would delete", "deleted") && did.ends_with(&format!(" {old} receipts\n")), "{did}");
    assert_eq!(receipts(&stack).await, all[old..]);
    assert!(sql.query("SELECT FROM audit WHERE at < now() - interval '1d'", &[]).await.unwrap().is_empty());
    assert!(stack.cli(&["audit", "--target", "architecture/site"]).await.ok().contains("spec.source"));
    assert_eq!(stack.cli(&["audit", "--actor", "prune"]).await.ok().lines().count(), 3);

    let key = stack.write("key", stack.cli(&["receipts", "key"]).await.ok());
    let export = async || stack.cli(&["receipts", "export", "site"]).await.ok();
    let verify =
        async |export: &str| stack.cli(&["receipts", "verify", &stack.write("export", export), "--key", &key]).await;
    assert!(verify(&export().await).await.ok().contains("pruned"));
    verify(export().await.split_once('\n').unwrap().1).await.failed(1, "where 1 is due");

    // The last always stays, so that the chain goes on.
    let last: String =
        sql.query_one("SELECT body FROM receipts ORDER BY sequence DESC LIMIT 1", &[]).await.unwrap().get(0);
    sql.batch_execute(age).await.unwrap();
    stack.cli(&["prune", "--receipts", cut]).await.ok();
    assert_eq!(sql.execute("UPDATE receipts SET body = $1", &[&last]).await.unwrap(), 1);
    grow("newer").await;
    verify(&export().await).await.ok();

    // A gap that the owner role did not note is still a broken chain.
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
