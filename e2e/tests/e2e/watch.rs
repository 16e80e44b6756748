//! Watching.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use nix::sys::signal::Signal;
use outrigger_client::{Event, EventType, Filter, Kind, Reason, Reference, Resource};
use outrigger_e2e::{Stack, in_time, until};
use serde_json::{Value, json};

use crate::manifest;

/// The next events that are no bookmarks.
pub async fn changes(events: &mut BoxStream<'static, outrigger_client::Result<Event>>, count: usize) -> Vec<Event> {
    let changes = events.by_ref().try_filter(|event| std::future::ready(event.r#type != EventType::Bookmark));
    in_time("events", changes.take(count).try_collect()).await.unwrap()
}

fn name(event: &Event) -> &str {
    &event.object.as_ref().unwrap().metadata.name
}

async fn cursor(stack: &Stack) -> String {
    stack.client.page(&Filter::new(Kind::Object), 1, None).await.unwrap().cursor
}

#[tokio::test]
async fn a_run_is_seen_from_queued_to_succeeded_and_since_replays_it() {
    let stack = Stack::start().await;
    let earlier = stack.detach(&[], "true").await;
    stack.reaches(Kind::Run, &earlier, "Succeeded").await;
    let mut live = stack.spawn(&["watch", "runs", "-o", "json"]);
    live.printed("initialEventsEnd").await;
    let run = stack.detach(&[], "true").await;
    until("its end is shown", async || live.json_lines().len() >= 5).await;

    let events = live.json_lines();
    let summary = |event: &Value| {
        json!([
            event["type"],
            event["object"]["metadata"]["name"],
            event["object"]["status"]["phase"],
            event["cluster"],
            event["initial"],
            event["cursor"].is_string()
        ])
    };
    let expected = [
        json!(["ADDED", earlier, "Succeeded", "local", true, false]),
        json!(["BOOKMARK", null, null, null, null, true]),
        json!(["ADDED", run, "Queued", "", null, true]),
        json!(["MODIFIED", run, "Running", "local", null, true]),
        json!(["MODIFIED", run, "Succeeded", "local", null, true]),
    ];
    assert_eq!(events.iter().take(5).map(summary).collect::<Vec<_>>(), expected);
    assert_eq!(events[4]["object"], stack.cli(&["get", "run", &run, "-o", "json"]).await.json());

    let replay = stack.spawn(&["watch", "runs", "-o", "json", "--since", events[1]["cursor"].as_str().unwrap()]);
    until("it is replayed", async || replay.json_lines().len() >= 3).await;
    assert_eq!(replay.json_lines()[..3], events[2..5]);
}

#[tokio::test]
async fn a_watch_of_one_cluster_and_a_selector_sees_entering_and_leaving() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let start = cursor(&stack).await;
    for (metadata, spec) in [
        ("name: a, cluster: paris, labels: {team: web}", ""),
        ("name: a, cluster: berlin", ""),
        ("name: a, cluster: berlin, labels: {team: web}", ""),
        ("name: a, cluster: berlin, labels: {team: web}", ""),
        ("name: a, cluster: berlin, labels: {team: web}", "n: 1"),
        ("name: a, cluster: berlin, labels: {team: db}", "n: 1"),
    ] {
        stack.apply(&manifest("Object", metadata, spec)).await.ok();
    }
    stack.client.delete(&Filter::new(Kind::Object).cluster("paris").named("a")).await.unwrap();

    use EventType::{Added, Deleted, Modified};
    let seen = async |filter: Filter, count| -> Vec<_> {
        changes(&mut stack.client.watch(&filter, Some(&start)), count)
            .await
            .into_iter()
            .map(|event| (event.r#type, event.cluster.unwrap()))
            .collect()
    };
    let (berlin, paris) = (|r#type| (r#type, "berlin".to_owned()), |r#type| (r#type, "paris".to_owned()));
    assert_eq!(
        seen(Filter::new(Kind::Object).cluster("berlin").selector("team=web"), 3).await,
        [Added, Modified, Deleted].map(berlin)
    );
    assert_eq!(
        seen(Filter::new(Kind::Object), 6).await,
        [paris(Added), berlin(Added), berlin(Modified), berlin(Modified), berlin(Modified), paris(Deleted)]
    );
}

#[tokio::test]
async fn a_watch_resumes_from_the_middle_of_a_call_and_catches_up_on_large_objects() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (filter, start) = (Filter::new(Kind::Object), cursor(&stack).await);
    let objects: Vec<_> = (0..100)
        .map(|number| Resource::new(Kind::Object, format!("n{number:02}"), json!("x".repeat(100_000))))
        .collect();
    for call in objects.chunks(50) {
        stack.client.apply(call).await.unwrap();
    }
    let all = changes(&mut stack.client.watch(&filter, Some(&start)), 100).await;
    assert!(all.iter().map(name).eq(objects.iter().map(|object| &object.metadata.name)));
    assert!(changes(&mut stack.client.watch(&filter, all[9].cursor.as_deref()), 90).await == all[10..]);
    assert!(changes(&mut stack.client.watch(&filter, None), 100).await.iter().map(name).eq(all.iter().map(name)));
}

#[tokio::test]
async fn a_watch_misses_nothing_of_concurrent_writers_while_its_service_is_killed() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let mut events = stack.client.watch(&Filter::new(Kind::Object), None);
    assert!(in_time("the bookmark", events.try_next()).await.unwrap().unwrap().initial_events_end);
    let write = async |writer: u32| {
        for count in 0..40 {
            stack.client.apply(&[Resource::new(Kind::Object, format!("w{writer}"), json!(count))]).await.unwrap();
        }
    };
    let read = async {
        let mut seen = changes(&mut events, 50).await;
        stack.restart("watch", Signal::SIGKILL).await;
        seen.extend(changes(&mut events, 150).await);
        stack.client.delete(&Reference::new(Kind::Object, "w0")).await.unwrap();
        assert_eq!(changes(&mut events, 1).await[0].r#type, EventType::Deleted);
        seen
    };
    let (_, seen) = tokio::join!(futures::future::join_all((0..5).map(write)), read);
    assert!(seen.is_sorted_by_key(|event| event.revision));
    for writer in 0..5 {
        let counts = seen
            .iter()
            .filter(|event| name(event) == format!("w{writer}"))
            .map(|event| event.object.as_ref().unwrap().spec.as_u64().unwrap());
        assert!(counts.eq(0..40), "writer {writer}");
    }
}

#[tokio::test]
async fn a_cursor_that_cannot_be_used_gets_its_own_error() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__RETENTION__FEED", "1s")]).await;
    let reason = async |cursor: &str| {
        let first = stack.client.watch(&Filter::new(Kind::Object), Some(cursor)).next().await.unwrap();
        first.err().and_then(|error| error.reason())
    };
    let old = cursor(&stack).await;
    stack.apply(&manifest("Object", "name: a", "")).await.ok();
    until("the cursor has expired", async || reason(&old).await == Some(Reason::CursorExpired)).await;

    let head = outrigger_db::feed::Cursor::decode(&cursor(&stack).await).unwrap();
    for other in [
        outrigger_db::feed::Cursor { tag: head.tag + 1, ..head },
        outrigger_db::feed::Cursor { revision: head.revision + 9, ..head },
    ] {
        assert_eq!(reason(&other.encode()).await, Some(Reason::CursorForeign));
    }
    stack.cli(&["watch", "objects", "--since", "41"]).await.failed(1, "that is not a cursor");
}

#[tokio::test]
async fn what_control_passes_on_is_what_the_feed_has_also_between_writes_that_it_does_not_pass() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (filter, since) = (Filter::new(Kind::Object), cursor(&stack).await);
    let (mut live, mut seen) = (stack.client.watch(&filter, Some(&since)), Vec::new());
    while stack.metric("watch", "feed_rows_passed_total").await < 5.0 {
        assert!(seen.len() < 2000, "control passes nothing on");
        // One is too large to be passed on, and a deletion never is.
        let write =
            |(name, bytes): (&str, usize)| Resource::new(Kind::Object, name, json!([seen.len(), "é".repeat(bytes)]));
        for objects in [&[("a", 1), ("b", 1)][..], &[("b", 50_000)], &[("a", 2)]] {
            stack.client.apply(&objects.iter().copied().map(write).collect::<Vec<_>>()).await.unwrap();
        }
        stack.client.delete(&Reference::new(Kind::Object, "a")).await.unwrap();
        seen.extend(changes(&mut live, 5).await);
    }
    let stored = changes(&mut stack.client.watch(&filter, Some(&since)), seen.len()).await;
    assert!(json!(seen) == json!(stored));
}
