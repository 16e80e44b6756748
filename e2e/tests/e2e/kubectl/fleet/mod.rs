//! The read-only Kubernetes API over all mirrors.

mod fields;
mod followers;
mod lists;
mod rights;
pub mod simulated;
mod stock;
mod watches;

use outrigger_e2e::{Stack, until};
use outrigger_proto::v1::kind_report::State;
use serde_json::json;

use self::simulated::{CONFIG_MAPS, Caller, DEPLOYMENTS, NODES, Operator, deployment};

/// The Deployments that each check finds, and leaves as they are.
const ALL: [&str; 5] =
    ["default/berlin.api.v2", "default/berlin.web", "default/paris.web", "shop/berlin.web", "shop/rome.till"];

#[tokio::test]
async fn the_fleet_is_listed_and_watched_as_one_cluster_is_within_the_callers_rights() {
    let settings = [("CONTROL__CLUSTERS__OFFLINE_AFTER", "3s"), ("WATCH__BOOKMARKS__INTERVAL", "200ms")];
    let stack = Stack::start_with(&["--no-agent"], &settings).await;
    let join = async |cluster: &str| Operator::join(&stack, &stack.client, cluster).await;
    let (berlin, paris, rome) = (join("berlin").await, join("paris").await, join("rome").await);
    let in_berlin =
        [deployment("default/web", "front"), deployment("default/api.v2", "back"), deployment("shop/web", "front")];
    berlin.write("deployments.apps", &in_berlin).await;
    paris.write("deployments.apps", &[deployment("default/web", "front")]).await;
    rome.write("deployments.apps", &[deployment("shop/till", "back")]).await;
    let metadata = json!({"name": "settings", "namespace": "default"});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": "b"}});
    berlin.write("configmaps.core", &[config_map]).await;
    paris.write("nodes.core", &[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1.example"}})]).await;
    let owner = Caller::of(&stack, &stack.client).await;
    for path in [DEPLOYMENTS, CONFIG_MAPS, NODES] {
        until("the fleet serves a kind", async || owner.send("GET", path).await.status == 200).await;
    }

    lists::discovery_has_the_kinds_that_operators_report(&owner).await;
    lists::pages_give_each_object_once(&owner).await;
    lists::selectors_narrow_a_list(&owner).await;
    lists::an_object_is_got_by_its_cluster_and_name(&owner).await;
    lists::tables_and_metadata_are_given_to_those_who_ask(&owner).await;
    lists::every_error_is_a_status(&owner).await;
    watches::a_watch_resumes_from_each_event_of_one_write(&owner, &paris).await;
    watches::an_object_enters_and_leaves_a_selector(&owner, &paris, &rome).await;
    watches::a_quiet_watch_has_bookmarks_if_it_asks_and_ends_on_time(&owner).await;
    watches::a_streaming_list_marks_its_end(&owner, &paris).await;
    rights::a_role_narrows_what_is_seen_also_during_a_watch(&stack, &paris, &rome).await;
    rights::a_token_sees_only_its_cluster_and_project(&stack, &owner, &berlin, &paris).await;
    rights::a_revoked_token_loses_its_watch(&stack).await;
    rights::only_the_fleets_token_works_there_and_it_works_nowhere_else(&stack, &owner).await;
    old_data_comes_with_a_warning(&owner, [&berlin, &paris, &rome]).await;
    fields::pods_and_events_are_selected_by_their_fields(&stack, &owner).await;
    watches::a_version_that_the_feed_does_not_have_is_gone(&stack, &owner, &paris).await;
}

async fn old_data_comes_with_a_warning(owner: &Caller, operators: [&Operator; 3]) {
    let synced = Some(State::Synced);
    for (states, expected) in [
        ([synced, synced, synced], &[][..]),
        ([synced, Some(State::Syncing), synced], &["paris"][..]),
        ([None, synced, synced], &["berlin"][..]),
    ] {
        until(&format!("the warnings name {expected:?}"), async || {
            for (operator, state) in operators.iter().zip(states) {
                if let Some(state) = state {
                    operator.report(state).await;
                }
            }
            let reply = owner.send("GET", DEPLOYMENTS).await;
            let warnings: Vec<_> = reply.headers.get_all("warning").iter().map(|it| it.to_str().unwrap()).collect();
            assert!(warnings.iter().all(|warning| warning.starts_with("299 - \"")), "{warnings:?}");
            let is_named = |cluster: &&str| warnings.iter().any(|warning| warning.contains(*cluster));
            ["berlin", "paris", "rome"].into_iter().filter(is_named).collect::<Vec<_>>() == expected
        })
        .await;
    }
    assert_eq!(owner.names(DEPLOYMENTS).await, ALL, "an offline cluster's objects are still listed");
}
