//! Every route.

use outrigger_model::Kind;

use super::{access, actions, overview, people, releases, resources, runs, steps, table::Table, watch};

const PROJECT: &str = "/projects/{project}";
const CLUSTER: &str = "/projects/{project}/clusters/{cluster}";
const NAMESPACE: &str = "/projects/{project}/clusters/{cluster}/namespaces/{namespace}";

#[rustfmt::skip]
pub fn all() -> Table {
    let mut table = Table::default();

    table.under("", "System");
    table.add("GET /whoami", "whoAmI", "Describes the caller's token", access::who_am_i);
    table.add("GET /status", "getStatus", "The state of the four services", overview::status);
    table.add("GET /receipt-keys", "listReceiptKeys", "The public keys that sign receipts", actions::receipt_keys);
    table.add("GET /releases", "listReleases", "The agent programs that the server hands out", releases::list);
    table.add("DELETE /releases/{id}", "deleteRelease", "Deletes one, by its digest", releases::delete);

    table.under(PROJECT, "Any kind");
    table.add("POST /apply", "apply", "Creates or updates resources: all, or none", resources::apply);
    table.add("GET /changes", "watchChanges", "Says which kinds have changed, twice a second at most", watch::changes);
    table.add("GET /{kind}", "listKind", "Lists or watches a kind, which may be a mirrored one", resources::list);
    table.under(CLUSTER, "Any kind");
    table.add("GET /{kind}/{name}", "getKindInCluster", "Gets a mirrored one that has no namespace", resources::get);
    table.under(NAMESPACE, "Any kind");
    table.add("GET /{kind}", "listKindInNamespace", "The same, in one namespace", resources::list);
    table.add("GET /{kind}/{name}", "getKind", "Gets one, which may be mirrored", resources::get);

    for &kind in Kind::ALL {
        table.of_kind(PROJECT, kind);
        table.add("GET ", "list{Kind}", "Lists or watches them", resources::list);
        if kind.is_namespaced() {
            table.of_kind(NAMESPACE, kind);
            table.add("GET ", "list{Kind}InNamespace", "Lists or watches those of one namespace", resources::list);
        }
        match kind {
            Kind::Machine => {}
            Kind::Run => table.add("POST ", "createRun", "Starts a run, and names it if it has no name", runs::create),
            _ => table.add("POST ", "create{Kind}", "Creates one whose name is not taken", resources::create),
        }
        table.add("GET /{name}", "get{Kind}", "Gets one", resources::get);
        table.add("PUT /{name}", "put{Kind}", "Creates or replaces one", resources::put);
        table.add("PATCH /{name}", "patch{Kind}", "Changes one by a JSON merge patch", resources::patch);
        table.add("DELETE /{name}", "delete{Kind}", "Deletes one, and gives it as it was last", resources::delete);
    }

    table.of_kind(PROJECT, Kind::Run);
    table.add("POST /{name}/cancel", "cancelRun", "Ends it if it is queued, and else asks it to stop", runs::cancel);
    table.add("POST /{name}/retry", "retryRun", "Starts a new run like one that has ended", runs::retry);
    table.add("GET /{name}/logs", "getLogs", "Its output", runs::logs);
    table.add("POST /{name}/approve", "approveStep", "Lets a workflow go on that waits for a person", steps::approve);
    table.add("POST /{name}/reject", "rejectStep", "Fails the step that waits", steps::reject);
    table.add("GET /{name}/outputs", "listOutputs", "The values that its steps wrote", steps::outputs);
    table.add("GET /{name}/artifacts", "listArtifacts", "The files that it left", steps::artifacts);
    table.add("GET /{name}/artifacts/content", "getArtifact", "One of them", steps::content);
    table.of_kind(PROJECT, Kind::Workflow);
    table.add("POST /{name}/start", "startWorkflow", "Starts a run of it", runs::start);
    table.add("GET /{name}/due-times", "listWorkflowDueTimes", "Its next ten due times", runs::due_times);
    table.of_kind(PROJECT, Kind::Job);
    table.add("POST /{name}/start", "startJob", "Starts a run of it", runs::start);
    table.add("GET /{name}/due-times", "listDueTimes", "Its next ten due times", runs::due_times);
    table.of_kind(PROJECT, Kind::Machine);
    table.add("POST /{name}/revoke", "revokeMachine", "Ends its streams, and refuses it from now on", actions::revoke);
    table.add("POST /{name}/rename", "renameMachine", "Gives it another name", actions::rename);
    table.add("POST /{name}/ping", "pingMachine", "Has its node answer", actions::ping);
    table.add("POST /{name}/refresh", "refreshMachine", "Sends its node its config anew", actions::refresh);
    table.add("POST /{name}/ssh", "grantSsh", "Gives what an SSH client needs to log in to it", actions::grant_ssh);
    table.of_kind(PROJECT, Kind::Daemon);
    table.add("GET /{name}/logs", "getDaemonLog", "The last of its output on one machine", actions::daemon_log);
    table.of_kind(PROJECT, Kind::Secret);
    table.add("PUT /{name}/value", "setSecret", "Stores its value, which no route gives back", actions::set_secret);
    table.of_kind(PROJECT, Kind::AlertRule);
    table.add("POST /{name}/test", "testAlertRule", "Sends a test alert to each target", actions::test_alert_rule);
    table.of_kind(NAMESPACE, Kind::Architecture);
    table.add("POST /{name}/approve", "approvePlan", "Lets the plan that waits be applied", actions::approve);
    table.add("POST /{name}/reject", "rejectPlan", "Leaves the plan that waits standing", actions::reject);
    table.add("POST /{name}/reconcile", "reconcile", "Has it tick at once", actions::reconcile);
    table.add("GET /{name}/receipts", "exportReceipts", "Its receipts, and then a signed head", actions::receipts);

    table.under(PROJECT, "Access");
    table.add("GET /tokens", "listTokens", "Lists the tokens", access::tokens);
    table.add("POST /tokens", "createToken", "Makes a token, and gives its secret this once", access::create_token);
    table.add("DELETE /tokens/{id}", "revokeToken", "Revokes a token", access::revoke_token);
    table.add("GET /can-i", "canI", "Whether the caller may do something, and if not, why", people::can_i);
    table.add("GET /people", "listPeople", "Those who have signed in lately, or whom a token acts as", people::list);
    table.add("POST /people/{name}/sign-out", "signOut", "Ends the sign-ins and tokens of the person with this address", people::sign_out);
    table.add("GET /join-tokens", "listJoinTokens", "Lists the join tokens that can still be used", access::join_tokens);
    table.add("POST /join-tokens", "createJoinToken", "Makes a token that machines join with", access::create_join_token);
    table.add("DELETE /join-tokens/{id}", "revokeJoinToken", "Revokes a join token", access::revoke_join_token);
    table.add("POST /restore/confirm", "confirmRestore", "Lets what a restore has held work again", access::confirm_restore);
    table.add("GET /audit", "listAudit", "A page of the audit log, newest first", access::audit);

    table.under(PROJECT, "Counts");
    table.add("GET /usage", "getUsage", "What callers have used through the gateway", overview::usage);
    table.add("GET /overview/fleet", "getFleet", "Machines and slots by cluster", overview::fleet);
    table.add("GET /overview/runs", "getRunHistory", "Runs, failures and waits over time", overview::runs);
    table.add("GET /overview/jobs", "getJobResults", "The latest results of some jobs", overview::jobs);
    table.add("GET /overview/providers", "getProviderLoad", "Requests in flight and in queues", overview::providers);
    table
}
