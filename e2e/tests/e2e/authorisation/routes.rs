//! What each REST route needs.

use outrigger_client::Role;
use outrigger_e2e::Stack;
use outrigger_identity::PeerRole;
use serde_json::{Value, json};

use super::{Needs, OWNERS};

pub struct Route {
    pub id: String,
    pub route: String,
    pub body: Value,
    pub roles: &'static [Role],
}

/// Each route of the served document, with the roles of the method that it stands for.
pub(super) async fn routes(stack: &Stack, cases: &[(&str, PeerRole, Needs)]) -> Vec<Route> {
    let roles_of = |method: &str| match cases.iter().find(|(path, ..)| path.ends_with(&format!("/{method}"))) {
        Some((_, _, Needs::Token(roles, _) | Needs::OwnToken(roles, _))) => *roles,
        _ => panic!("{method} takes no token"),
    };
    crate::upgrades::release_other(stack, "9.9.9", "").await;
    let (document, mut routes) = (stack.rest("GET /openapi.json", Value::Null).await.json(200), Vec::new());
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (verb, operation) in operations.as_object().unwrap() {
            let (id, tag) = (operation["operationId"].as_str().unwrap(), operation["tags"][0].as_str().unwrap());
            let spec = match tag {
                "Job" | "Run" => json!({"command": ["true"]}),
                "Workflow" => json!({"steps": [{"name": "a", "command": ["true"]}]}),
                "Daemon" => json!({"command": ["true"], "placement": {"machine": "none"}}),
                "Upgrade" => json!({"version": "9.9.9", "placement": {"machine": "none"}}),
                "Provider" => json!({"url": "http://127.0.0.1:9", "placement": {"anywhere": true}}),
                "Model" => json!({"targets": [{"model": "m"}]}),
                "AlertRule" => {
                    json!({"events": ["Drifted"], "targets": [{"kind": "slack", "webhookSecretRef": "none"}]})
                }
                "Architecture" | "Module" => json!({"source": {"inline": "locals {}"}}),
                "Role" => json!({"rules": []}),
                "RoleBinding" => json!({"role": "viewer"}),
                "Gate" => json!({"schema": {}}),
                "Dependency" => json!({"from": {"name": "a"}, "to": {"name": "b"}}),
                _ => json!({}),
            };
            let name = if id == "patchMachine" { "other" } else { "x" };
            let manifest = json!({"metadata": {"name": name}, "spec": spec});
            let (method, query, body) = match id.replace(tag, "{}").as_str() {
                "list{}" | "list{}InNamespace" | "listKind" | "listKindInNamespace" => ("List", "", Value::Null),
                "watchChanges" => ("List", "?kinds=runs", Value::Null),
                "get{}" | "getKind" | "getKindInCluster" | "listDueTimes" | "list{}DueTimes" => {
                    ("Get", "", Value::Null)
                }
                "create{}" | "put{}" | "patch{}" => ("Apply", "", manifest),
                "apply" => (
                    "Apply",
                    "",
                    json!({"apiVersion": "outrigger.dev/v1", "kind": "Secret", "metadata": {"name": "y"}}),
                ),
                "delete{}" => ("Delete", "", Value::Null),
                "start{}" => ("Submit", "", json!({})),
                "cancel{}" => ("Cancel", "", Value::Null),
                "retry{}" => ("Retry", "", json!({})),
                "getLogs" => ("Logs", "", Value::Null),
                "approveStep" | "rejectStep" => ("Decide", "", json!({})),
                "listOutputs" => ("ListOutputs", "", Value::Null),
                "listArtifacts" => ("ListArtifacts", "", Value::Null),
                "getArtifact" => ("ReadArtifact", "?path=x", Value::Null),
                "revoke{}" => ("Revoke", "", Value::Null),
                "rename{}" => ("Rename", "", json!({"name": "y"})),
                "get{}Log" => ("ReadDaemonLog", "?machine=x", Value::Null),
                "ping{}" => ("PingNode", "", Value::Null),
                "grantSsh" => ("GrantSsh", "", json!({"publicKey": "x"})),
                "refresh{}" => ("Refresh", "", Value::Null),
                "set{}" => ("SetSecret", "", json!(1)),
                "test{}" => ("TestAlertRule", "", Value::Null),
                "approvePlan" => ("Approve", "", json!({"plan": "p"})),
                "rejectPlan" => ("Reject", "", json!({"plan": "p"})),
                "reconcile" => ("Reconcile", "", Value::Null),
                "exportReceipts" => ("ExportReceipts", "", Value::Null),
                "listReceiptKeys" => ("ReceiptKeys", "", Value::Null),
                "listReleases" => ("ListReleases", "", Value::Null),
                "deleteRelease" => ("DeleteRelease", "", Value::Null),
                "whoAmI" => ("WhoAmI", "", Value::Null),
                "canI" => ("CanI", "?verb=get&on=jobs", Value::Null),
                "listPeople" => ("ListPeople", "", Value::Null),
                "signOut" => ("SignOut", "", json!({})),
                "getStatus" => ("Status", "", Value::Null),
                "listTokens" => ("ListTokens", "", Value::Null),
                "createToken" => ("CreateToken", "", json!({"role": "viewer"})),
                "revokeToken" => ("RevokeToken", "", Value::Null),
                "listJoinTokens" => ("ListJoinTokens", "", Value::Null),
                "createJoinToken" => ("CreateJoinToken", "", json!({"cluster": "berlin"})),
                "revokeJoinToken" => ("RevokeJoinToken", "", Value::Null),
                "confirmRestore" => ("ConfirmRestore", "", Value::Null),
                "listAudit" => ("Audit", "", Value::Null),
                "getUsage" => ("Usage", "", Value::Null),
                "getFleet" => ("Fleet", "", Value::Null),
                "getRunHistory" => ("RunHistory", "", Value::Null),
                "getJobResults" => ("JobResults", "?names=x", Value::Null),
                "getProviderLoad" => ("ProviderLoad", "", Value::Null),
                _ => panic!("the route {id} has no case"),
            };
            let roles = match method {
                "Apply" | "Delete" if path.contains("{cluster}") => &[Role::Editor, Role::Owner, Role::Operator],
                "Apply" | "Delete" if ["Project", "Upgrade", "Role", "RoleBinding"].contains(&tag) => OWNERS,
                _ => roles_of(method),
            };
            let parts = [
                ("/api/v1", ""),
                ("{project}", "default"),
                ("{cluster}", "berlin"),
                ("{namespace}", "n"),
                ("{kind}", "Object"),
                ("{name}", name),
                ("{id}", "x"),
            ];
            let path = parts.iter().fold(path.clone(), |path, (name, value)| path.replace(name, value));
            routes.push(Route {
                id: id.to_owned(),
                route: format!("{} {path}{query}", verb.to_uppercase()),
                body,
                roles,
            });
        }
    }
    routes
}
