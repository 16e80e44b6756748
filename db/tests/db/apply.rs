//! Applying and deleting.

use outrigger_db::{
    Batcher, Db, Error, Stored,
    apply::{
        Apply, Item, Mode, NewStatus,
        Outcome::{self, *},
        RunItem,
    },
    hooks::Hook,
    resources::Filter,
};
use outrigger_model::Kind;
use serde_json::json;
use uuid::Uuid;

use crate::server::Server;

fn item(kind: Kind, name: &str, spec: &str) -> Item {
    let run = (kind == Kind::Run).then_some(RunItem { lane: Some(Uuid::nil()), lost_after_ms: 1000 });
    Item { run, ..Item::new(Mode::Put, kind, name.into(), Default::default(), spec.into()) }
}

async fn apply(writer: &Batcher<Apply>, items: Vec<Item>) -> Vec<Outcome> {
    let call = Apply { actor: "test".into(), confined_to: String::new(), traceparent: String::new(), items };
    writer.call("default", call).await.unwrap().outcomes.into_iter().map(|(outcome, _)| outcome).collect()
}

async fn find(db: &Db, kind: Kind, name: &str) -> Option<Stored> {
    db.find(&Filter::all("default", kind), name).await.unwrap().pop()
}

#[tokio::test]
async fn a_call_with_runs_and_resources_is_stored_whole_or_not_at_all_whatever_shares_its_batch() {
    let server = Server::migrated().await;
    let writer = Batcher::new(&server.control());
    assert_eq!(apply(&writer, vec![item(Kind::Run, "old", "1")]).await, [Created]);
    // On this test's one thread both are queued before the batcher's task runs, so they share a statement.
    let outcomes = tokio::join!(
        apply(&writer, vec![item(Kind::Run, "lost", "1"), item(Kind::Job, "lost", "1"), item(Kind::Run, "old", "2")]),
        apply(&writer, vec![item(Kind::Run, "kept", "1"), item(Kind::Job, "kept", "1")]),
        apply(&writer, vec![Item { must_exist: true, ..item(Kind::Machine, "absent", "1") }]),
    );
    assert_eq!(outcomes, (vec![Created, Created, Immutable], vec![Created, Created], vec![Missing]));
    let names = "SELECT name FROM runs UNION ALL SELECT name FROM resources WHERE kind <> 'Project' ORDER BY 1";
    assert_eq!(server.texts(names).await, ["kept", "kept", "old"]);
    let fed =
        "SELECT (resource).kind || '/' || (resource).name FROM feed f, unnest(changes) WHERE f.revision = 3 ORDER BY 1";
    assert_eq!(server.texts(fed).await, ["Job/kept", "Run/kept"]);
    assert_eq!(server.texts("SELECT count(*)::text FROM queue").await, ["2"]);
}

#[tokio::test]
async fn a_status_counts_only_if_what_it_was_decided_on_still_holds() {
    let server = Server::migrated().await;
    let db = server.control();
    let writer = Batcher::new(&db);
    apply(&writer, vec![Item { first_status: "1".into(), ..item(Kind::Gate, "g", "1") }]).await;
    let first = find(&db, Kind::Gate, "g").await.unwrap();
    for status in [2, 3] {
        db.update_statuses("default", Kind::Gate, &[first.status_update(&json!(status)).unwrap()]).await.unwrap();
    }
    assert_eq!(find(&db, Kind::Gate, "g").await.unwrap().status, "2");

    for (seen, outcome, status) in [("1", Stale, "2"), ("2", Updated, "4")] {
        let new_status = Some(NewStatus { status: "4".into(), seen: Some(seen.into()) });
        assert_eq!(apply(&writer, vec![Item { new_status, ..item(Kind::Gate, "g", "2") }]).await, [outcome]);
        assert_eq!(find(&db, Kind::Gate, "g").await.unwrap().status, status);
    }
}

#[tokio::test]
async fn a_hook_shares_the_commit_of_its_change_and_can_refuse_a_deletion() {
    let server = Server::migrated().await;
    let db = server.control();
    let writer = Batcher::new(&db);
    let job = |spec, timing: &str| {
        let hook = Hook::new("on_scheduled_applied").with_argument(timing.to_owned()).only_for_new_spec();
        Item { hook: Some(hook), labels: [("timing".into(), timing.into())].into(), ..item(Kind::Job, "j", spec) }
    };
    for (spec, timing, stored) in [("1", "a", "a"), ("1", "b", "a"), ("2", "c", "c")] {
        apply(&writer, vec![job(spec, timing)]).await;
        assert_eq!(server.texts("SELECT timing FROM schedules").await, [stored]);
    }

    apply(&writer, vec![Item { cluster: "berlin".into(), namespace: "n".into(), ..item(Kind::Object, "o", "1") }])
        .await;
    let cluster = find(&db, Kind::Cluster, "berlin").await.unwrap();
    let delete = async || db.delete("default", &cluster, "test", Some(Hook::new("on_cluster_deleted"))).await;
    assert!(matches!(delete().await, Err(Error::InUse)));
    db.delete("default", &find(&db, Kind::Object, "o").await.unwrap(), "test", None).await.unwrap();
    assert_eq!(delete().await.unwrap().unwrap().uid, cluster.uid);
    assert!(delete().await.unwrap().is_none());
}
