//! The embedded engine changes and destroys only what is its own, and repeats no command unasked.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use outrigger_client::kinds::{ChangeAction, Class};
use outrigger_e2e::{Stack, until};

use crate::architectures::{architecture, cautioned, fails, file, held, in_the_open, settles, status_where, tick};

const DESTROY: &str = "deletionPolicy: Destroy";

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn mode(path: &str) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn write_private(path: &str, text: &str) {
    fs::write(path, text).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o600))).unwrap();
}

async fn is_held_as_critical(stack: &Stack, name: &str) {
    let plan = status_where(stack, name, |status| status.pending_plan.is_some()).await.pending_plan.unwrap();
    assert_eq!(plan.class, Some(Class::Critical), "{plan:?}");
}

#[tokio::test]
async fn a_link_that_is_made_or_moved_leads_it_to_overwrite_nothing() {
    let stack = Stack::start().await;
    let [empty, full] = ["empty", "full"].map(|name| stack.scratch(name));
    [&empty, &full].iter().try_for_each(fs::create_dir).unwrap();
    let precious = stack.write("full/conf", "precious");
    let through = |name: &str, target: &str, content: &str| {
        let link =
            format!("resource \"symlink\" \"l\" {{\n path = \"{}\"\n target = \"{target}\"\n}}\n", stack.scratch(name));
        architecture(name, &(link + &file("f", "${symlink.l.path}/conf", content)), DESTROY)
    };
    stack.apply(&(through("made", &full, "x") + &through("moved", &empty, "x"))).await.ok();
    is_held_as_critical(&stack, "made").await;
    settles(&stack, "moved", "Applied").await;
    stack.apply(&through("moved", &full, "y")).await.ok();
    is_held_as_critical(&stack, "moved").await;
    stack.cli(&["delete", "architecture", "moved"]).await.ok();
    assert_eq!((read(&precious), fs::exists(format!("{empty}/conf")).unwrap()), ("precious".into(), false));
}

#[tokio::test]
async fn a_file_that_could_not_be_made_is_not_its_own() {
    let stack = Stack::start().await;
    let path = stack.scratch("conf");
    let broken = file("f", &path, "x").replace("\n}", "\n group = \"no-such-group\"\n}");
    stack.apply(&architecture("it", &broken, "")).await.ok();
    fails(&stack, "it", "is not known on this machine").await;
    fs::write(&path, "precious").unwrap();
    stack.apply(&architecture("it", &file("f", &path, "x"), "")).await.ok();
    is_held_as_critical(&stack, "it").await;
    assert_eq!(read(&path), "precious");
}

#[tokio::test]
async fn a_private_file_is_not_quoted_and_stays_private_when_its_resource_is_renamed() {
    let stack = Stack::start().await;
    let path = stack.scratch("key");
    write_private(&path, "hunter2");
    stack.apply(&architecture("it", &file("a", &path, "x"), "")).await.ok();
    let id = held(&stack, "it").await;
    assert!(!in_the_open(&stack, "it").await.contains("hunter2"));
    stack.cli(&["approve", "it", "--plan", &id]).await.ok();
    settles(&stack, "it", "Applied").await;

    let ask = crate::manifest("RemediationPolicy", "name: ask", "functional: RequireApproval");
    stack.apply(&(architecture("it", &file("b", &path, "x"), "remediationPolicyRef: ask") + &ask)).await.ok();
    let plan = status_where(&stack, "it", |status| status.pending_plan.is_some()).await.pending_plan.unwrap();
    assert!(plan.changes.iter().map(|change| change.action).eq([ChangeAction::Move]), "{plan:?}");
    stack.cli(&["approve", "it", "--plan", &plan.id]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!((read(&path), mode(&path), tick(&stack, "it").await.pending_plan), ("x".into(), 0o600, None));
}

#[tokio::test]
async fn a_path_that_another_architecture_manages_is_taken_or_removed_only_with_approval() {
    let stack = Stack::start().await;
    let hcl = file("f", &stack.scratch("motd"), "x");
    stack.apply(&architecture("first", &hcl, "")).await.ok();
    settles(&stack, "first", "Applied").await;
    stack.apply(&architecture("second", &hcl, DESTROY)).await.ok();
    cautioned(&stack, "second", "architecture local/default/first manages").await;
    stack.cli(&["approve", "second", "--plan", &held(&stack, "second").await]).await.ok();
    settles(&stack, "second", "Applied").await;
    stack.cli(&["delete", "architecture", "second"]).await.failed(1, "architecture local/default/first manages");
    assert_eq!(read(&stack.scratch("motd")), "x");
}

#[tokio::test]
async fn a_command_that_was_cut_off_is_not_run_again_unasked() {
    let stack = Stack::start().await;
    for (name, fields) in [("cancelled", ""), ("late", "timeout: 5s")] {
        let ledger = stack.scratch(name);
        let hcl = format!("resource \"command\" \"c\" {{ apply = \"echo ran >>{ledger}; sleep 600\" }}");
        stack.apply(&architecture(name, &hcl, fields)).await.ok();
        until("it has begun", async || !read(&ledger).is_empty()).await;
        if fields.is_empty() {
            let runs = stack.runs(&format!("outrigger.dev/architecture={name}")).await;
            let (apply, _) = runs.iter().find(|(run, _)| run.metadata.name.contains("-apply-")).unwrap();
            stack.cli(&["cancel", &apply.metadata.name]).await.ok();
        }
        cautioned(&stack, name, "was cut off").await;
        assert_eq!(read(&ledger), "ran\n");
    }
}

#[tokio::test]
async fn a_destroy_runs_where_the_apply_did_waits_while_it_is_suspended_and_says_what_it_left() {
    let stack = Stack::start().await;
    let [thing, dir] = ["thing", "dir"].map(|name| stack.scratch(name));
    let hcl = format!(
        "resource \"command\" \"c\" {{\n apply = \"touch {thing}; echo {thing} >made\"\n destroy = \"rm -f $(cat made)\"\n}}\n\
         resource \"directory\" \"d\" {{ path = \"{dir}\" }}"
    );
    stack.apply(&architecture("it", &hcl, DESTROY)).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.write("dir/foreign", "");
    stack.apply(&architecture("it", &hcl, &format!("{DESTROY}, suspend: true"))).await.ok();
    stack.cli(&["reconcile", "it", "--wait"]).await.failed(1, "Nothing was applied: architecture it is suspended");
    stack.cli(&["delete", "architecture", "it"]).await.failed(1, "it is suspended");
    assert!(fs::exists(&thing).unwrap());
    stack.apply(&architecture("it", &hcl, DESTROY)).await.ok();
    held(&stack, "it").await;
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    assert!(!fs::exists(&thing).unwrap());
    let mut logs = String::new();
    for (run, _) in stack.runs("outrigger.dev/architecture=it").await {
        logs += &stack.cli(&["logs", &run.metadata.name]).await.stderr;
    }
    assert!(logs.contains("directory.d: left"), "{logs}");
}

#[tokio::test]
async fn reconcile_waits_for_a_tick_that_began_after_it() {
    let stack = Stack::start().await;
    let [input, output, gate, looking] = ["input", "output", "gate", "looking"].map(|name| stack.write(name, "old"));
    let check = format!("touch {looking}; until [ -e {gate} ]; do sleep 0.05; done");
    let hcl = format!("resource \"command\" \"c\" {{\n apply = \"true\"\n check = \"{check}\"\n}}\n")
        + &file("f", &output, &format!("${{file(\"{input}\")}}"));
    stack.apply(&architecture("it", &hcl, "")).await.ok();
    settles(&stack, "it", "Applied").await;
    [&gate, &looking].iter().try_for_each(fs::remove_file).unwrap();
    stack.cli(&["reconcile", "it"]).await.ok();
    until("a plan has read the old input", async || fs::exists(&looking).unwrap()).await;
    fs::write(&input, "new").unwrap();
    let mut waiting = stack.spawn(&["reconcile", "it", "--wait"]);
    until("it has asked", async || {
        stack.client.audit(None, 100).await.unwrap().iter().filter(|row| row.action == "reconcile").count() == 2
    })
    .await;
    fs::write(&gate, "").unwrap();
    waiting.finish().await.ok();
    assert_eq!(read(&output), "new");
}

#[tokio::test]
async fn all_that_it_made_is_destroyed_after_a_rename_that_failed_and_whatever_the_order_of_its_blocks() {
    let stack = Stack::start().await;
    let dir = stack.scratch("app");
    let with = |block: String| {
        architecture("it", &format!("{block}resource \"directory\" \"d\" {{ path = \"{dir}\" }}"), DESTROY)
    };
    stack.apply(&architecture("it", &file("plain", &dir, "x"), DESTROY)).await.ok();
    settles(&stack, "it", "Applied").await;
    stack.apply(&with(file("a", &format!("{dir}/conf"), "x"))).await.ok();
    stack.cli(&["approve", "it", "--plan", &held(&stack, "it").await]).await.ok();
    settles(&stack, "it", "Applied").await;
    stack
        .apply(&with(file("b", &format!("{dir}/conf"), "x").replace("\n}", "\n owner = \"no-such-user\"\n}")))
        .await
        .ok();
    fails(&stack, "it", "is not known on this machine").await;
    stack.cli(&["delete", "architecture", "it"]).await.ok();
    assert!(!fs::exists(dir).unwrap());
}
