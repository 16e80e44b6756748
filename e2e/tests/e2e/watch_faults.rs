//! Watches and informers, while replicas die, connections fall silent and cursors expire.

use std::{
    cell::{Cell, RefCell},
    process::Command,
    sync::{Arc, Mutex},
};

use futures::{StreamExt, TryStreamExt, future::join_all};
use nix::sys::signal::Signal;
use outrigger_client::{Client, Config, EventType, Filter, Kind, Reference, Resource};
use outrigger_e2e::{Pair, Process, Stack, Watched, Write, check_watches, in_time, outrigger, until};
use outrigger_informer::{Handler, Informer};
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{manifest, watch::changes};

/// Each call deletes one of the writer's six objects, or writes two.
async fn write(client: &Client, writer: u64, count: u64, writes: &RefCell<Vec<Write>>) {
    let dice = outrigger_identity::sha256(&[writer, count].map(u64::to_le_bytes).concat()).map(usize::from);
    let name = format!("w{writer}-{}", dice[0] % 3);
    let record = |revision, cluster: &str, value| {
        writes.borrow_mut().push(Write { revision, cluster: cluster.into(), name: name.clone(), value })
    };
    if dice[1] % 5 == 0 {
        if let Ok(deleted) = client.delete(&Filter::new(Kind::Object).cluster("berlin").named(&name)).await {
            record(deleted.metadata.revision, "berlin", None);
        }
        return;
    }
    let objects = [("berlin", dice[2]), ("paris", dice[3])].map(|(cluster, team)| {
        let mut object = Resource::new(Kind::Object, &name, json!(count));
        (object.metadata.cluster, object.metadata.labels) =
            (cluster.into(), [("team".into(), ["web", "db"][team % 2].into())].into());
        object
    });
    for (object, applied) in objects.iter().zip(client.apply(&objects).await.unwrap()) {
        record(applied.revision, &object.metadata.cluster, Some((object.metadata.labels["team"].clone(), count)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn many_watchers_see_no_gap_double_disorder_or_false_bookmark_while_replicas_are_killed() {
    let mut pair = Pair::start(&[("WATCH__BOOKMARKS__INTERVAL", "100ms")]).await;
    let (config, writes) = (pair.client.config().clone(), RefCell::new(Vec::new()));
    let (is_over, last, stage) = (Cell::new(false), Cell::new(i64::MAX), watch::Sender::new(0));
    let writers = async {
        join_all((0..6).map(async |writer| {
            let client = Client::new(config.clone()).unwrap();
            for count in (0..).take_while(|_| !is_over.get()) {
                write(&client, writer, count, &writes).await;
            }
        }))
        .await;
        last.set(writes.borrow().iter().map(|write| write.revision).max().unwrap());
    };
    let begun = Cell::new(0);
    let filters = [("", ""), ("berlin", ""), ("", "web"), ("paris", "db"), ("nowhere", "")];
    let watchers = join_all((0..4).flat_map(|start| filters.map(|filter| (start, filter))).map(
        async |(start, (cluster, team))| {
            drop(stage.subscribe().wait_for(|stage| *stage >= start).await);
            let filter = Filter::new(Kind::Object).cluster(cluster).selector(if team.is_empty() {
                String::new()
            } else {
                format!("team={team}")
            });
            let (mut stream, mut events) = (Client::new(config.clone()).unwrap().watch(&filter, None), Vec::new());
            loop {
                let event = in_time("an event", stream.try_next()).await.unwrap().unwrap();
                begun.set(begun.get() + usize::from(event.initial_events_end));
                let is_last = event.r#type == EventType::Bookmark && event.revision >= last.get();
                events.push(event);
                if is_last {
                    return Watched { cluster, team, events };
                }
            }
        },
    ));
    let faults = async {
        for kill in 0..4 {
            stage.send_replace(kill);
            let then = writes.borrow().len();
            until("all are at work", async || {
                writes.borrow().len() > then + 200 && begun.get() == (kill + 1) * filters.len()
            })
            .await;
            pair.restart("watch", kill % 2, Signal::SIGKILL).await;
        }
        is_over.set(true);
    };
    let ((), watches, ()) = tokio::join!(writers, watchers, faults);
    let writes = writes.into_inner();
    check_watches(&writes, &watches).unwrap();

    let planted = |index: usize, saying: &str, plant: &dyn Fn(&mut Vec<outrigger_client::Event>, usize)| {
        let mut watches = watches.clone();
        let events = &mut watches[index].events;
        // Two changes of one revision, and then one of a later.
        let fits = |three: &[outrigger_client::Event]| {
            three.iter().all(|event| event.object.is_some() && !event.initial)
                && three[0].revision == three[1].revision
                && three[1].revision < three[2].revision
        };
        let at = events.windows(3).position(fits).unwrap();
        plant(events, at);
        let fault = check_watches(&writes, &watches).unwrap_err();
        assert!(fault.contains(saying), "{fault}");
    };
    planted(5, "after a gap", &|events, at| drop(events.remove(at)));
    planted(5, "came twice", &|events, at| events.insert(at, events[at].clone()));
    planted(5, "out of order", &|events, at| events.swap(at + 1, at + 2));
    planted(5, "disagree on the order", &|events, at| events.swap(at, at + 1));
    planted(5, "lies", &|events, at| events.insert(at, events.last().unwrap().clone()));
    planted(5, "lies", &|events, _| drop(events.remove(0)));
}

/// A client whose watches pass through a relay. A send on what this gives freezes the connections that there are.
async fn relayed(stack: &Stack) -> (Client, watch::Sender<()>, AbortOnDropHandle<()>) {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), stack.fact("/processes/watch/grpc"));
    let (mut config, freeze) = (Config::read(stack.path("cli.toml")).unwrap(), watch::Sender::new(()));
    config.endpoints.watch = listener.local_addr().unwrap().to_string();
    let own = freeze.clone();
    let relay = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((mut front, _)) = listener.accept().await {
            let (mut frozen, Ok(mut back)) = (own.subscribe(), TcpStream::connect(&target).await) else { continue };
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    _ = frozen.changed() => std::future::pending().await,
                    _ = tokio::io::copy_bidirectional(&mut front, &mut back) => {}
                }
            });
        }
    });
    (Client::new(config).unwrap(), freeze, AbortOnDropHandle::new(relay))
}

#[tokio::test]
async fn an_idle_watch_whose_connection_is_dropped_without_a_close_resumes_by_itself() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    let (client, freeze, _relay) = relayed(&stack).await;
    let mut events = client.watch(&Filter::new(Kind::Object), None);
    assert!(events.next().await.unwrap().unwrap().initial_events_end);
    freeze.send_replace(());
    stack.apply(&(manifest("Object", "name: a", "") + &manifest("Object", "name: b", ""))).await.ok();
    let missed = changes(&mut events, 2).await;
    assert!(
        missed.iter().all(|event| !event.initial)
            && missed.iter().map(|event| &event.object.as_ref().unwrap().metadata.name).eq(["a", "b"])
    );
}

/// An informer of Objects, and what its handler has been called with.
pub fn informed(client: &Client) -> (Informer, Arc<Mutex<Vec<String>>>) {
    let (informer, calls) =
        (Informer::new(client.clone(), Filter::new(Kind::Object)), Arc::new(Mutex::new(Vec::new())));
    let [added, updated, deleted] = [(); 3].map(|()| calls.clone());
    informer.register(
        Handler::all_clusters()
            .on_add(move |new, is_initial| {
                added.lock().unwrap().push(format!(
                    "{} {}",
                    if is_initial { "list" } else { "add" },
                    new.object.metadata.name
                ))
            })
            .on_update(move |old, _| updated.lock().unwrap().push(format!("update {}", old.object.metadata.name)))
            .on_delete(move |old| deleted.lock().unwrap().push(format!("delete {}", old.object.metadata.name))),
    );
    (informer, calls)
}

#[tokio::test]
async fn an_informer_whose_cursor_has_expired_delivers_only_the_difference() {
    let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__RETENTION__FEED", "1s")]).await;
    stack
        .apply(&["changed", "gone", "same"].map(|name| manifest("Object", &format!("name: {name}"), "")).concat())
        .await
        .ok();
    let (informer, calls) = informed(&stack.client);
    let mut running = Box::pin(informer.run());
    assert!(tokio::select! { is_synced = informer.synced() => is_synced, error = &mut running => panic!("{error}") });

    // It is not polled meanwhile, and its stream is cut before any of this is written.
    let cursor = stack.client.page(&Filter::new(Kind::Object), 1, None).await.unwrap().cursor;
    stack.restart("watch", Signal::SIGKILL).await;
    for spec in ["n: 1", "n: 2"] {
        stack
            .apply(&(manifest("Object", "name: changed", spec) + &manifest("Object", "name: new, cluster: paris", "")))
            .await
            .ok();
    }
    stack.client.delete(&Reference::new(Kind::Object, "gone")).await.unwrap();
    until("its cursor has expired", async || {
        stack.client.watch(&Filter::new(Kind::Object), Some(&cursor)).next().await.unwrap().is_err()
    })
    .await;
    let _running = AbortOnDropHandle::new(tokio::spawn(running));
    until("it has listed again", async || informer.cluster("paris").get("default", "new").is_some()).await;
    assert_eq!(
        *calls.lock().unwrap(),
        ["list changed", "list gone", "list same", "delete gone", "update changed", "add new"]
    );
    assert_eq!(informer.clusters(), ["local", "paris"]);

    let stranger = Informer::new(stack.client_as("otg_wrong"), Filter::new(Kind::Object));
    assert!(!tokio::join!(stranger.synced(), stranger.run()).0);
}

#[tokio::test]
async fn the_informers_example_follows_teams_across_clusters() {
    let stack = Stack::start_with(&["--no-agent"], &[]).await;
    stack.apply(&manifest("Object", "name: a, cluster: berlin, labels: {team: web}", "")).await.ok();
    let program = std::path::Path::new(outrigger().get_program()).with_file_name("examples").join("teams");
    let mut example = Process::start(Command::new(program).env("OUTRIGGER_CONFIG", stack.path("cli.toml")));
    example.printed("found a in berlin; team web has 1\nsynced: 1 objects in 1 clusters\n").await;
    stack.apply(&manifest("Object", "name: a, cluster: paris, labels: {team: web}", "")).await.ok();
    example.printed("added a in paris; team web has 2\n").await;
}
