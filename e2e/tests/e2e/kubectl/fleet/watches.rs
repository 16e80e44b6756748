//! Watches, and where they resume.

use std::time::{Duration, Instant};

use outrigger_e2e::Stack;
use serde_json::Value;

use super::{
    ALL,
    simulated::{Caller, Events, Operator, deployment, key, version},
};

async fn from(owner: &Caller, object: &Value) -> Events {
    owner.watch(&format!("resourceVersion={}", version(object))).await
}

/// Checks that a watch begins with all that there is.
async fn begins_with_all(events: &mut Events) {
    let mut names = Vec::new();
    for _ in ALL {
        let event = events.next_event().await.unwrap();
        assert_eq!(event["type"], "ADDED", "{event}");
        names.push(key(&event["object"]));
    }
    names.sort();
    assert_eq!(names, ALL);
}

pub async fn a_watch_resumes_from_each_event_of_one_write(owner: &Caller, paris: &Operator) {
    let mut live = owner.watch_from_now().await;
    let batch = [("default/c", "old"), ("default/a", "old"), ("default/c", "new"), ("default/b", "old")];
    paris.write("deployments.apps", &batch.map(|(key, tier)| deployment(key, tier))).await;
    paris.delete_deployments(&["a", "b", "c"]).await;
    let expected = [
        "ADDED default/paris.c",
        "ADDED default/paris.a",
        "MODIFIED default/paris.c",
        "ADDED default/paris.b",
        "DELETED default/paris.a",
        "DELETED default/paris.b",
        "DELETED default/paris.c",
    ];
    let events = live.expect(&expected).await;
    for next in 1..events.len() {
        let mut resumed = from(owner, &events[next - 1]["object"]).await;
        assert_eq!(resumed.expect(&expected[next..]).await, events[next..]);
    }
}

pub async fn an_object_enters_and_leaves_a_selector(owner: &Caller, paris: &Operator, rome: &Operator) {
    let now = owner.now().await;
    let watch = async |selector: &str| owner.watch(&format!("resourceVersion={now}&{selector}")).await;
    let mut by_labels = watch("labelSelector=tier%3Dnew,outrigger.dev/cluster!%3Drome").await;
    let mut by_name = watch("fieldSelector=metadata.name%3Dparis.a").await;
    for operator in [rome, paris] {
        for tier in ["old", "new", "old"] {
            operator.write("deployments.apps", &[deployment("default/a", tier)]).await;
        }
        operator.write("deployments.apps", &[deployment("default/b", "new")]).await;
        operator.delete_deployments(&["b", "a"]).await;
    }
    let [added, modified, deleted] = ["ADDED default/paris.a", "MODIFIED default/paris.a", "DELETED default/paris.a"];
    by_labels.expect(&[added, deleted, "ADDED default/paris.b", "DELETED default/paris.b"]).await;
    by_name.expect(&[added, modified, modified, deleted]).await;
}

pub async fn a_quiet_watch_has_bookmarks_if_it_asks_and_ends_on_time(owner: &Caller) {
    let now = owner.now().await;
    let mut asking = owner.watch(&format!("resourceVersion={now}&allowWatchBookmarks=true")).await;
    let event = asking.next_event().await.unwrap();
    let bookmark = &event["object"];
    assert_eq!([&event["type"], &bookmark["apiVersion"], &bookmark["kind"]], ["BOOKMARK", "apps/v1", "Deployment"]);
    assert!(bookmark["metadata"]["annotations"]["k8s.io/initial-events-end"].is_null(), "{event}");

    let began = Instant::now();
    let mut brief = owner.watch(&format!("resourceVersion={}&timeoutSeconds=1", version(bookmark))).await;
    assert_eq!(brief.next_event().await, None);
    assert!(began.elapsed() >= Duration::from_secs(1));
}

pub async fn a_streaming_list_marks_its_end(owner: &Caller, paris: &Operator) {
    let mut streaming =
        owner.watch("sendInitialEvents=true&allowWatchBookmarks=true&resourceVersionMatch=NotOlderThan").await;
    begins_with_all(&mut streaming).await;
    let end = streaming.next_event().await.unwrap();
    let mark = &end["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"];
    assert_eq!([&end["type"], mark], ["BOOKMARK", "true"]);

    // With no version, or with 0, a watch also begins with all that there is, but does not mark the end of that.
    let mut watches = [owner.watch("").await, owner.watch("resourceVersion=0").await];
    for watch in &mut watches {
        begins_with_all(watch).await;
    }
    paris.write("deployments.apps", &[deployment("default/a", "new")]).await;
    paris.delete_deployments(&["a"]).await;
    for mut watch in watches.into_iter().chain([from(owner, &end["object"]).await]) {
        watch.expect(&["ADDED default/paris.a", "DELETED default/paris.a"]).await;
    }
}

pub async fn a_version_that_the_feed_does_not_have_is_gone(stack: &Stack, owner: &Caller, paris: &Operator) {
    let old = owner.now().await;
    let (start, last) = old.split_at(old.len() - 1);
    let foreign = format!("{start}{}", if last == "0" { 1 } else { 0 });
    owner.watch(&format!("resourceVersion={foreign}")).await.fails(410).await;

    paris.write("deployments.apps", &[deployment("default/a", "new")]).await;
    paris.delete_deployments(&["a"]).await;
    let since_old = format!("resourceVersion={old}");
    owner.watch(&since_old).await.expect(&["ADDED default/paris.a"]).await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let prune = "DELETE FROM feed f USING projects p WHERE f.project = p.name AND f.revision < p.revision";
    sql.batch_execute(prune).await.unwrap();
    owner.watch(&since_old).await.fails(410).await;
}
