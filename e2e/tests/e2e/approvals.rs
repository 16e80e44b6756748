//! Nothing that was there is lost, and no decision is undone, without approval.

use std::{fs, path::Path};

use outrigger_client::{
    Kind, Role,
    kinds::{ArchitecturePhase, Class},
};
use outrigger_e2e::{Finished, Stack, until};

use crate::{
    architectures::{architecture, cautioned, cli_as, file, held, machine, receipts, settles, status_where, tick},
    manifest,
    states::on,
    tofu::{ledger, noted},
};

async fn apply_as(stack: &Stack, role: Role, manifest: &str) -> Finished {
    cli_as(stack, role, &["apply", "-f", &stack.write("manifest.yaml", manifest)]).await
}

#[tokio::test]
async fn taking_over_what_differs_is_critical_and_what_is_the_same_is_not() {
    let stack = Stack::start().await;
    let [other, same, link] =
        [stack.write("other", "precious"), stack.write("same", "x"), stack.write("link", "precious")];
    let symlink = format!("resource \"symlink\" \"l\" {{\n path = \"{link}\"\n target = \"/\"\n}}");
    let all = [("other", file("f", &other, "x")), ("same", file("f", &same, "x")), ("link", symlink)];
    stack.apply(&all.map(|(name, hcl)| architecture(name, &hcl, "")).concat()).await.ok();
    settles(&stack, "same", "Applied").await;
    for (name, path) in [("other", other), ("link", link)] {
        held(&stack, name).await;
        assert!(stack.cli(&["plan", name]).await.ok().contains("is critical"));
        assert_eq!(fs::read_to_string(path).unwrap(), "precious");
    }
}

#[tokio::test]
async fn only_someone_who_may_approve_loosens_what_holds_a_plan() {
    let stack = Stack::start().await;
    let path = stack.scratch("motd");
    let (with, policy) = (
        |fields| architecture("it", &file("f", &path, "x"), fields),
        |name, spec| manifest("RemediationPolicy", name, spec),
    );
    let strict = policy("name: ask", "functional: RequireApproval");
    apply_as(&stack, Role::Editor, &(with("remediationPolicyRef: ask") + &strict + &policy("name: lax", "")))
        .await
        .ok();
    let id = held(&stack, "it").await;
    for is_rejected in [false, true] {
        if is_rejected {
            stack.cli(&["reject", "it", "--plan", &id]).await.ok();
            status_where(&stack, "it", |status| status.reason.contains("rejected")).await;
        }
        let loosened = [
            with(""),
            with("remediationPolicyRef: lax"),
            policy("name: ask", ""),
            policy("name: ask", "functional: Alert"),
        ];
        for manifest in loosened {
            apply_as(&stack, Role::Editor, &manifest).await.failed(1, "someone who may approve");
        }
        cli_as(&stack, Role::Editor, &["delete", "remediationpolicy", "ask"])
            .await
            .failed(1, "someone who may approve");
        apply_as(&stack, Role::Editor, &(with("remediationPolicyRef: ask, interval: 1h") + &strict)).await.ok();
        assert!(tick(&stack, "it").await.last_applied_at.is_none());
    }
    stack.apply(&with("")).await.ok();
    settles(&stack, "it", "Applied").await;
}

#[tokio::test]
async fn a_destroy_is_a_critical_plan_that_an_approvers_or_an_owners_delete_approves() {
    let stack = Stack::start().await;
    for way in ["approve", "approver", "owner"] {
        let (path, delete) = (stack.scratch(way), ["delete", "architecture", way]);
        stack.apply(&architecture(way, &file("f", &path, "x"), "deletionPolicy: Destroy")).await.ok();
        settles(&stack, way, "Applied").await;
        cli_as(&stack, Role::Approver, &delete).await.failed(1, "may not");
        cli_as(&stack, Role::Editor, &delete).await.failed(1, "outrigger approve");
        let plan = tick(&stack, way).await.pending_plan.unwrap();
        assert!(plan.class == Some(Class::Critical) && plan.counts.delete == 1 && Path::new(&path).exists());
        match way {
            "approve" => cli_as(&stack, Role::Approver, &["approve", way, "--plan", &plan.id]).await.ok(),
            "approver" => cli_as(&stack, Role::Approver, &delete).await.ok(),
            _ => stack.cli(&delete).await.ok(),
        };
        until("it is gone", async || receipts(&stack, way).await.pop().unwrap()["outcome"] == "Destroyed").await;
        assert!(!Path::new(&path).exists() && receipts(&stack, way).await.pop().unwrap()["approvedBy"] != "");
    }
}

#[tokio::test]
async fn a_destroy_waits_for_what_depends_on_it() {
    let stack = Stack::start().await;
    let path = stack.scratch("vpc");
    let all = [
        architecture("vpc", &file("f", &path, "x"), "deletionPolicy: Destroy"),
        architecture("app", "output \"a\" { value = 1 }", ""),
        manifest("Dependency", "name: d", "from: {name: app}, to: {name: vpc}"),
    ];
    stack.apply(&all.concat()).await.ok();
    settles(&stack, "app", "Applied").await;
    stack.cli(&["delete", "architecture", "vpc"]).await.failed(1, "it waits for architecture local/default/app");
    assert!(Path::new(&path).exists());
    stack.cli(&["delete", "architecture", "app"]).await.ok();
    until("it is destroyed", async || !Path::new(&path).exists()).await;
}

#[tokio::test]
async fn a_forget_is_critical_and_it_a_move_and_an_import_are_shown_as_such() {
    let stack = Stack::start().await;
    stack.apply(&on("local", &(noted(&stack, "a", "") + "resource \"terraform_data\" \"b\" {}"))).await.ok();
    settles(&stack, "it", "Applied").await;
    let hcl = "removed {\n from = terraform_data.a\n lifecycle { destroy = false }\n}\n\
               moved {\n from = terraform_data.b\n to = terraform_data.c\n}\nresource \"terraform_data\" \"c\" {}\n\
               import {\n to = terraform_data.d\n id = \"d\"\n}\nresource \"terraform_data\" \"d\" {}\n";
    stack.apply(&on("local", hcl)).await.ok();
    let (id, plan) = (held(&stack, "it").await, stack.cli(&["plan", "it"]).await.ok());
    for shown in ["terraform_data.a (forget)", "terraform_data.c (move)", "terraform_data.d (import)", "is critical"] {
        assert!(plan.contains(shown), "{plan}");
    }
    stack.cli(&["approve", "it", "--plan", &id]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!(ledger(&stack), "a");
}

#[tokio::test]
async fn applied_means_that_what_is_declared_now_has_been_applied() {
    let stack = Stack::start().await;
    let module =
        |value| manifest("Module", "name: m", &format!("source: {{inline: 'output \"a\" {{ value = {value} }}'}}"));
    let (inline, named) = (
        |value, fields| architecture("inline", &format!("output \"a\" {{ value = {value} }}"), fields),
        |fields| manifest("Architecture", "name: named", &format!("source: {{name: m}}, {fields}")),
    );
    stack.apply(&(module(1) + &inline(1, "") + &named(""))).await.ok();
    for fields in ["", "suspend: true"] {
        stack.apply(&(inline(1, fields) + &named(fields))).await.ok();
        settles(&stack, "inline", "Applied").await;
        settles(&stack, "named", "Applied").await;
    }
    let dependant = architecture("app", "output \"a\" { value = 1 }", "")
        + &manifest("Dependency", "name: d", "from: {name: app}, to: {name: inline}");
    stack.apply(&(module(2) + &inline(2, "suspend: true") + &dependant)).await.ok();
    settles(&stack, "named", "Pending").await;
    assert_eq!(status_where(&stack, "inline", |_| true).await.phase, ArchitecturePhase::Pending);
    stack
        .cli(&["wait", "architecture", "inline", "--for", "phase=Applied", "--timeout", "1s"])
        .await
        .failed(1, "Pending");
    assert_eq!(stack.get(Kind::Architecture, "app").await.phase(), "Pending");
    stack.apply(&inline(2, "")).await.ok();
    settles(&stack, "app", "Applied").await;
}

#[tokio::test]
async fn an_approval_covers_no_other_environment_and_no_other_machine() {
    let stack = Stack::start().await;
    let _other = machine(&stack, "other").await;
    let with = |target, machine| {
        let fields = format!("remediationPolicyRef: ask, env: {{TARGET: {target}}}, placement: {{machine: {machine}}}");
        architecture("it", "resource \"command\" \"c\" { apply = \"echo $TARGET\" }", &fields)
    };
    stack.apply(&manifest("RemediationPolicy", "name: ask", "functional: RequireApproval")).await.ok();
    stack.apply(&with("staging", "local")).await.ok();
    let first = held(&stack, "it").await;
    for (target, machine) in [("production", "local"), ("staging", "other")] {
        stack.apply(&with(target, machine)).await.ok();
        tick(&stack, "it").await;
        stack.cli(&["approve", "it", "--plan", &first]).await.failed(1, "does not wait");
    }
}

#[tokio::test]
async fn deleting_it_and_applying_it_again_undoes_no_rejection() {
    let stack = Stack::start().await;
    let path = stack.scratch("motd");
    let with = |fields| architecture("it", &file("f", &path, "x"), fields);
    let ask = manifest("RemediationPolicy", "name: ask", "functional: RequireApproval");
    stack.apply(&(with("remediationPolicyRef: ask") + &ask)).await.ok();
    stack.cli(&["reject", "it", "--plan", &held(&stack, "it").await]).await.ok();
    let mut id = String::new();
    for _ in 0..2 {
        cli_as(&stack, Role::Editor, &["delete", "architecture", "it"]).await.ok();
        apply_as(&stack, Role::Editor, &with("")).await.ok();
        id = cautioned(&stack, "it", "rejected a plan of an earlier architecture").await;
    }
    assert!(!Path::new(&path).exists());
    stack.cli(&["approve", "it", "--plan", &id]).await.ok();
    settles(&stack, "it", "Applied").await;
    assert_eq!(tick(&stack, "it").await.pending_plan, None);
}
