//! From a write to its watchers, beside etcd; and what a cluster costs in memory.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::ensure;
use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use outrigger_client::{Client, Filter, Kind, Resource, Role};
use outrigger_e2e::{Stack, in_time};
use outrigger_identity::PeerRole;
use outrigger_informer::Informer;
use outrigger_proto::v1::{self, WatchRequest};
use prost::Message;
use tokio::{sync::mpsc, task::JoinSet};
use tonic::{Request, Status, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use crate::{
    etcd::Etcd,
    footprint::memory,
    paced::{Arrivals, millis},
    report::{Report, Target, percentile},
};

const CONNECTIONS: usize = 10;
const WRITERS: usize = 64;
/// Of the writes whose latency is taken.
const RATE: u32 = 20;
const CLUSTERS: usize = 1000;
const OBJECTS: usize = 100;

/// How many events each message has.
pub type Deliveries = BoxStream<'static, Result<usize, Status>>;

pub trait Store {
    async fn put(&self, key: usize, value: &str) -> anyhow::Result<()>;
    /// From now on.
    async fn watch(&self, index: usize) -> anyhow::Result<Deliveries>;
}

/// As with etcd, events are counted and not decoded.
#[derive(Clone, Message)]
struct WatchResponse {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    events: Vec<Bytes>,
}

struct Ours {
    client: Client,
    channels: Vec<Channel>,
    token: String,
}

impl Ours {
    async fn start() -> (Stack, Self) {
        // So that each event that is counted is a change.
        let stack = Stack::start_with(&["--no-agent"], &[("WATCH__BOOKMARKS__INTERVAL", "1h")]).await;
        let channels = (0..CONNECTIONS).map(|_| stack.dial(PeerRole::Watch, None)).collect();
        let ours = Self { client: stack.client.clone(), channels, token: stack.token(Role::Viewer, "", "").await };
        (stack, ours)
    }

    async fn open(&self, index: usize, cluster: String, since: String) -> anyhow::Result<Deliveries> {
        let mut request = Request::new(WatchRequest {
            filter: Some(v1::Filter { kind: "Object".into(), cluster, ..Default::default() }),
            since,
        });
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.token).parse()?);
        let (mut client, codec) =
            (Grpc::new(self.channels[index % CONNECTIONS].clone()), ProstCodec::<_, WatchResponse>::default());
        client.ready().await?;
        let responses =
            client.server_streaming(request, "/outrigger.v1.WatchService/Watch".parse()?, codec).await?.into_inner();
        Ok(responses.map_ok(|response| response.events.len()).boxed())
    }
}

impl Store for Ours {
    async fn put(&self, key: usize, value: &str) -> anyhow::Result<()> {
        self.client.apply(&[Resource::new(Kind::Object, key.to_string(), value.into())]).await?;
        Ok(())
    }

    async fn watch(&self, index: usize) -> anyhow::Result<Deliveries> {
        self.open(index, String::new(), self.client.page(&Filter::new(Kind::Object), 1, None).await?.cursor).await
    }
}

/// 256 bytes that were never written before.
fn value() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("{:0256}", COUNT.fetch_add(1, Relaxed))
}

/// p50 and p99 in ms of writes at a fixed rate, and then deliveries a second under many writers.
async fn round(store: &impl Store, watchers: usize, writes: usize) -> anyhow::Result<[f64; 3]> {
    const SINGLE_WRITES: usize = 100;
    let ((arrived, mut arrivals), mut tasks, surplus) =
        (mpsc::unbounded_channel(), JoinSet::new(), Arc::new(AtomicUsize::new(0)));
    for index in 0..watchers {
        let (mut deliveries, arrived, surplus) = (store.watch(index).await?, arrived.clone(), surplus.clone());
        tasks.spawn(async move {
            let mut count = 0;
            while let Some(Ok(more)) = deliveries.next().await {
                for write in
                    (count..count + more).filter(|write| *write < SINGLE_WRITES || write + 1 == SINGLE_WRITES + writes)
                {
                    let _ = arrived.send((write, Instant::now()));
                }
                count += more;
                surplus.fetch_add(usize::from(count > SINGLE_WRITES + writes), Relaxed);
            }
        });
    }
    let mut all_have = async |events| {
        let arrivals = stream::poll_fn(|context| arrivals.poll_recv(context));
        in_time("every watcher", arrivals.take(watchers * events).collect::<Vec<_>>()).await
    };
    let (mut pace, mut due) = (Arrivals::a_second(RATE), Vec::new());
    for key in 0..SINGLE_WRITES {
        due.push(pace.next().await);
        store.put(key, &value()).await?;
    }
    let latencies: Vec<_> = all_have(SINGLE_WRITES).await.iter().map(|(write, at)| millis(*at - due[*write])).collect();

    let began = Instant::now();
    try_join_all((0..WRITERS).map(async |key| {
        for _ in 0..writes / WRITERS {
            store.put(key, &value()).await?;
        }
        anyhow::Ok(())
    }))
    .await?;
    all_have(1).await;
    let rate = (watchers * writes) as f64 / began.elapsed().as_secs_f64();
    ensure!(surplus.load(Relaxed) == 0, "a watcher got more events than there were writes");
    Ok([percentile(&latencies, 50), percentile(&latencies, 99), rate])
}

fn resident_kb(pid: u32) -> anyhow::Result<f64> {
    Ok(memory(pid, "Rss:")? / 1024.0)
}

async fn clusters(report: &mut Report) -> anyhow::Result<()> {
    let (stack, ours) = Ours::start().await;
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let table_kb = async || {
        anyhow::Ok(
            sql.query_one("SELECT pg_total_relation_size('outrigger.resources')", &[]).await?.get::<_, i64>(0) as f64
                / 1024.0,
        )
    };
    let resident = || ["control", "watch"].map(|service| resident_kb(stack.pid(service)));
    let (table, [control, watch]) = (table_kb().await?, resident());
    let fill = async || {
        for cluster in 0..CLUSTERS {
            let object = |name: usize| {
                let mut object = Resource::new(Kind::Object, name.to_string(), value().into());
                object.metadata.cluster = format!("c{cluster}");
                object
            };
            stack.client.apply(&(0..OBJECTS).map(object).collect::<Vec<_>>()).await?;
        }
        anyhow::Ok(())
    };
    fill().await?;
    let table = table_kb().await? - table;

    let (informer, before) =
        (Informer::new(stack.client.clone(), Filter::new(Kind::Object)), resident_kb(std::process::id())?);
    tokio::select! {
        error = informer.run() => return Err(error.into()),
        _ = informer.synced() => {}
    }
    let cache = resident_kb(std::process::id())? - before;
    ensure!(
        informer.list().len() == CLUSTERS * OBJECTS && informer.clusters().len() == CLUSTERS,
        "the informer lacks some"
    );

    // Each watcher gets its list and a bookmark, and then a change of every object.
    let mut watchers = Vec::new();
    for cluster in 0..CLUSTERS {
        watchers.push(ours.open(cluster, format!("c{cluster}"), String::new()).await?);
    }
    let read = try_join_all(watchers.iter_mut().map(async |deliveries| {
        let mut count = 0;
        while count < 2 * OBJECTS + 1 {
            count += deliveries.try_next().await?.ok_or_else(|| anyhow::anyhow!("a watch ended"))?;
        }
        anyhow::Ok(())
    }));
    tokio::try_join!(fill(), read)?;
    let [control_after, watch_after] = resident();

    for (what, kb) in [
        ("control's memory", control_after? - control?),
        ("watch's memory, with a watcher for each cluster", watch_after? - watch?),
        ("an informer's memory", cache),
        ("PostgreSQL's table and indexes, without the feed", table),
    ] {
        report.of(format!("A cluster of {OBJECTS} objects in {what}"), "KiB").is(kb / CLUSTERS as f64);
    }
    Ok(())
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    // First, while this process has freed no memory that an informer could use again.
    clusters(report).await?;
    let (stack, ours) = Ours::start().await;

    for (watchers, writes) in [(1, 256 * WRITERS), (1000, 16 * WRITERS)] {
        for turn in 0..rounds {
            // A watcher of etcd lasts as long as its request, so one etcd would also serve those of earlier rounds.
            let etcd = Etcd::start(&stack.scratch(&format!("etcd-{watchers}-{turn}")), CONNECTIONS).await?;
            let theirs = round(&etcd, watchers, writes).await?;
            drop(etcd);
            let own = round(&ours, watchers, writes).await?;
            let targets = match watchers {
                1 => [Some(Target::AtMost(2.0)), None, None],
                _ => [None, Some(Target::AtMost(0.5)), Some(Target::AtLeast(3.0))],
            };
            for (index, (what, unit)) in
                [("p50", "ms"), ("p99", "ms"), ("deliveries", "a second")].into_iter().enumerate()
            {
                let figure = report.of(format!("Watch, {watchers} watching, {what}"), unit);
                figure.beside("etcd", [theirs[index], own[index]]).target = targets[index];
            }
        }
    }
    Ok(())
}
