//! The four roles, and all that each may do. `migrate` grants exactly this, and readiness checks for exactly this.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Owner,
    Control,
    Ingress,
    Watch,
}

/// A privilege on a table, or EXECUTE on a function with its argument types.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Grant {
    pub privilege: &'static str,
    pub class: &'static str,
    pub object: &'static str,
}

const READ: &[&str] = &["SELECT"];
const WRITE: &[&str] = &["SELECT", "INSERT", "UPDATE", "DELETE"];

const CONTROL_TABLES: &[(&str, &[&str])] = &[
    // Not `id` or `at`, so that no row can be slipped in among older ones.
    ("audit", &["SELECT", "INSERT (project, actor, action, targets, refused, detail)"]),
    ("alert_cursors", WRITE),
    ("architectures", WRITE),
    ("artifacts", WRITE),
    ("blob_parts", &["SELECT", "INSERT", "DELETE"]),
    ("blobs", WRITE),
    ("certificates", WRITE),
    ("claims", &["SELECT", "INSERT", "DELETE"]),
    ("conditions", WRITE),
    ("daemon_logs", &["SELECT", "INSERT", "DELETE"]),
    ("device_codes", WRITE),
    ("feed", &["SELECT", "INSERT", "DELETE"]),
    ("fired_runs", WRITE),
    ("join_tokens", WRITE),
    ("leases", WRITE),
    ("log_sizes", WRITE),
    ("logs", &["SELECT", "INSERT", "DELETE"]),
    ("machines", &["SELECT", "INSERT", "UPDATE"]),
    ("operators", WRITE),
    ("outbox", WRITE),
    ("owned_runs", WRITE),
    ("paused_targets", WRITE),
    ("projects", &["SELECT", "INSERT", "UPDATE"]),
    ("queue", WRITE),
    ("receipt_cuts", READ),
    ("receipt_keys", &["SELECT", "INSERT"]),
    ("receipts", &["SELECT", "INSERT"]),
    ("releases", &["SELECT", "INSERT", "DELETE"]),
    ("replicas", &["SELECT", "DELETE"]),
    ("resources", WRITE),
    ("rollouts", WRITE),
    ("runs", WRITE),
    ("schedules", WRITE),
    ("secrets", WRITE),
    ("spending", &["SELECT", "INSERT", "UPDATE"]),
    ("ssh_sessions", WRITE),
    ("standing", WRITE),
    ("standing_projects", WRITE),
    ("standing_versions", &["SELECT", "INSERT", "DELETE"]),
    ("states", &["SELECT", "INSERT", "DELETE"]),
    ("step_results", &["SELECT", "INSERT", "DELETE"]),
    ("tokens", WRITE),
    ("troubles", WRITE),
    ("usage", WRITE),
    ("usage_senders", WRITE),
    ("workflows", WRITE),
];

const CONTROL_FUNCTIONS: &[&str] = &[
    "abandon_runs(text,bigint[],text[],text[])",
    "append_feed(text,change[])",
    "append_output(text,bigint,boolean,integer[],bigint[],integer[],bytea[],bigint[])",
    "apply_resources(text,apply_item[],run_item[],note[],text[],text[],boolean)",
    "ask_architecture(text,uuid,text,text,bigint,text)",
    "begin_session(text,uuid,text,jsonb,text,note,text,text,text,boolean,integer)",
    "budget_period(tokens)",
    "call_hook(text,text,bigint,change,text)",
    "cancel_run(text,bigint,text,text)",
    "cancel_waiting_runs(text,bigint,text,text,text,integer)",
    "decide_step(text,bigint,text,text,text,text,text[],text)",
    "delete_resource(text,text,text,text,text,uuid,text,text,text)",
    "delete_run(text,text,uuid,text)",
    "drop_silent_machines(text,uuid[],integer,text,text)",
    "drop_silent_operator(text,text,interval,text)",
    "end_session(text,bigint,text,text,integer,text,bigint)",
    "end_waiting(bigint,bigint,text,text)",
    "enqueue(bigint)",
    "expel_machine(bigint,uuid,text)",
    "fire_schedules(text,text,firing[])",
    "has_leased_steps(bigint)",
    "join_machine(text,text,jsonb,text,bytea,bytea,boolean,text)",
    "join_set(text,apply_item,text)",
    "keep_states(architectures,new_state[])",
    "keep_steps(bigint,bigint,text[])",
    "key_holders(text,text)",
    "machine_status(machines)",
    "mark_logs_removed(text,bigint[],text)",
    "may_be_at_work(bigint)",
    "move_runs(text,bigint,run_move[])",
    "move_workflow(text,bigint,bigint,workflow_move)",
    "newest_changes(text,boolean)",
    "next_revision(text)",
    "offline(text)",
    "on_alert_rule_applied(text,bigint,change,text)",
    "on_alert_rule_deleted(text,bigint,change,text)",
    "on_cluster_deleted(text,bigint,change,text)",
    "on_daemon_deleted(text,bigint,change,text)",
    "on_machine_deleted(text,bigint,change,text)",
    "on_machine_job_applied(text,bigint,change,text)",
    "on_policy_changed(text,bigint,change,text)",
    "on_project_applied(text,bigint,change,text)",
    "on_project_deleted(text,bigint,change,text)",
    "on_provider_changed(text,bigint,change,text)",
    "on_scheduled_applied(text,bigint,change,text)",
    "on_scheduled_deleted(text,bigint,change,text)",
    "on_secret_deleted(text,bigint,change,text)",
    "on_standing_applied(text,bigint,change,text)",
    "open_project(text)",
    "place_runs(claim[],timestamp with time zone[],bigint[],bigint[],bigint,bigint)",
    "plan_resources(text,bigint,apply_item[])",
    "plan_runs(text,bigint,run_item[],note[])",
    "publish_machine(bigint,machines)",
    "raise_alerts(text,bigint,bigint,bigint,trouble[],notice[])",
    "random_tag()",
    "record_facts(text,uuid,jsonb,text)",
    "record_fired(text,uuid,fired_run[])",
    "record_node_events(text,node_event[])",
    "record_nodes(text,uuid,node_state[])",
    "release_held(text,text[],text,text)",
    "remove_runs(bigint,bigint[])",
    "rename_machine(text,uuid,text,text)",
    "replica_heartbeat(uuid,bigint,bigint[])",
    "report_cluster(text,text,text)",
    "retire_project(text)",
    "revoke_machine(text,uuid,text,text)",
    "scheduled_turns(text,bigint)",
    "set_conditions(text,uuid,text[],text[])",
    "set_secret(text,text,text,bytea,text)",
    "set_status(text,bigint,text,text,text)",
    "settle_leases(text,settlement[])",
    "step_architectures(text,architecture_step[])",
    "step_rollout(text,bigint,bigint,rollout_step)",
    "step_standing(text,uuid,text,standing_version[],text[],uuid[],text[],text[],text[])",
    "stop_run(bigint,bigint,text)",
    "survey_queue(uuid[])",
    "target_of(resource)",
    "update_statuses(text,text,status_update[])",
    "use_clusters(text,bigint,text[])",
    "wake_architecture(text,bigint,change,text)",
    "wake_architectures_using(text,bigint,change,text)",
    "wake_waiting_architectures(text,bigint,change,text)",
    "worker_of(bigint)",
    "write_feed(text,change[])",
    "write_mirrored(text,text,text,mirrored[],bigint)",
    "write_resources(text,bigint,planned_item[])",
    "write_runs(text,bigint,planned_item[],note[],text[])",
];

/// Each of these is `SECURITY DEFINER`, with a fixed `search_path`. The ingress has no table but `migrations`.
const INGRESS_FUNCTIONS: &[&str] = &[
    "change_sessions(text,uuid,session_change[])",
    "record_reports(text,fence[],fence[],output[],ending[])",
    "replica_heartbeat(uuid,bigint,bigint[])",
    "store_worker_credential(uuid,bytea,text,bytea)",
    "worker_credential(uuid)",
];

/// Only the ingress's functions call these, and so as the owner.
const OWNER_FUNCTIONS: &[&str] = &["lease_of(text,fence)"];

const WATCH_TABLES: &[(&str, &[&str])] = &[("feed", READ), ("projects", READ), ("resources", READ), ("runs", READ)];

/// What turns a row into a resource.
const READER_FUNCTIONS: &[&str] = &[
    "attempt_json(runs)",
    "origin_json(text,text,text)",
    "resource_of(resources)",
    "resource_of(runs)",
    "rfc3339(timestamp with time zone)",
];

impl Role {
    pub const ALL: [Self; 4] = [Self::Owner, Self::Control, Self::Ingress, Self::Watch];
    pub(crate) const SERVICES: [Self; 3] = [Self::Control, Self::Ingress, Self::Watch];

    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "outrigger_owner",
            Self::Control => "outrigger_control",
            Self::Ingress => "outrigger_ingress",
            Self::Watch => "outrigger_watch",
        }
    }

    pub(crate) fn writes(self) -> bool {
        self != Self::Watch
    }

    pub(crate) fn grants(self) -> BTreeSet<Grant> {
        let (tables, functions): (&[_], &[&[_]]) = match self {
            Self::Owner => (&[], &[OWNER_FUNCTIONS]),
            Self::Control => (CONTROL_TABLES, &[CONTROL_FUNCTIONS, READER_FUNCTIONS]),
            Self::Ingress => (&[], &[INGRESS_FUNCTIONS]),
            Self::Watch => (WATCH_TABLES, &[READER_FUNCTIONS]),
        };
        let tables = tables.iter().chain(&[("migrations", READ)]);
        let on_tables = tables.flat_map(|(object, privileges)| {
            privileges.iter().map(|privilege| Grant { privilege, class: "TABLE", object })
        });
        let on_functions =
            functions.concat().into_iter().map(|object| Grant { privilege: "EXECUTE", class: "FUNCTION", object });
        on_tables
            .chain(on_functions)
            .chain([Grant { privilege: "USAGE", class: "SCHEMA", object: "outrigger" }])
            .collect()
    }
}

impl std::fmt::Display for Grant {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} ON {} {}", self.privilege, self.class, self.object)
    }
}
