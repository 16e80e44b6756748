//! The recent changes of one kind in one project, read from the feed once for all who watch them.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{Stream, StreamExt};
use outrigger_db::{
    Db, Hint, Subscription,
    feed::{Change, Cursor, Read},
    fresh::FreshRow,
};
use outrigger_model::Kind;
use outrigger_runtime::{Lifecycle, Metrics, Tasks};
use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use tokio::{sync::watch, time::sleep};
use tonic::transport::Channel;

use crate::{
    event::Entry,
    fresh,
    recent::{Changes, Recent, lanes_of},
};

const POLL: Duration = Duration::from_secs(1);

pub struct Topics {
    db: Db,
    control: Channel,
    buffer_bytes: usize,
    tasks: Tasks,
    lag: Histogram,
    passed: Counter,
    /// A topic lives while someone watches it.
    open: Mutex<HashMap<(String, Kind), Weak<Topic>>>,
}

pub struct Topic {
    recent: RwLock<Recent>,
    /// The feed no longer leads on from what it has.
    is_broken: AtomicBool,
    /// By cluster; the empty one is for those who watch all.
    wakers: Mutex<HashMap<String, watch::Sender<()>>>,
}

/// What memory has after a cursor.
pub enum Found {
    Changes(Changes),
    /// The database has it.
    TooOld,
    Broken,
}

impl Topics {
    pub fn new(db: &Db, control: Channel, buffer_bytes: usize, lifecycle: &Lifecycle) -> Self {
        let help =
            "Time from the write of a change that someone watches to this replica's reading it from the database";
        let lag = lifecycle.metrics.register("feed_lag_seconds", help, Metrics::seconds());
        let help = "Feed rows that came straight from control, before the database was read";
        let passed = lifecycle.metrics.register("feed_rows_passed", help, Counter::default());
        Self {
            db: db.clone(),
            control,
            buffer_bytes,
            tasks: lifecycle.tasks.clone(),
            lag,
            passed,
            open: Mutex::default(),
        }
    }

    pub async fn get(&self, project: &str, kind: Kind) -> outrigger_db::Result<Arc<Topic>> {
        let key = (project.to_owned(), kind);
        let usable = |topic: Option<&Weak<Topic>>| topic?.upgrade().filter(|topic| !topic.is_broken.load(Relaxed));
        if let Some(topic) = usable(self.open.lock().get(&key)) {
            return Ok(topic);
        }
        let hint = self.db.hints().subscribe(Hint::Feed(project, kind));
        let head = self.db.head(project).await?;
        let mut open = self.open.lock();
        if let Some(topic) = usable(open.get(&key)) {
            return Ok(topic);
        }
        let topic = Arc::new(Topic {
            recent: RwLock::new(Recent::new(head, self.buffer_bytes)),
            is_broken: AtomicBool::new(false),
            wakers: Mutex::default(),
        });
        open.retain(|_, topic| topic.strong_count() > 0);
        open.insert(key.clone(), Arc::downgrade(&topic));
        let rows = Box::pin(fresh::rows(self.control.clone(), self.db.clone(), key.0.clone(), kind));
        self.tasks.spawn(take_fresh(rows, kind, Arc::downgrade(&topic), self.passed.clone()));
        self.tasks.spawn(follow(self.db.clone(), key, Arc::downgrade(&topic), hint, self.lag.clone()));
        Ok(topic)
    }
}

/// A row that leaves a hole is dropped. Its hint follows it, and both are then read from the database.
async fn take_fresh(mut rows: impl Stream<Item = FreshRow> + Unpin, kind: Kind, topic: Weak<Topic>, passed: Counter) {
    let unwatched = async {
        while topic.strong_count() > 0 {
            sleep(POLL).await;
        }
    };
    let take = async {
        while let Some((row, topic)) = rows.next().await.zip(topic.upgrade()) {
            let (before, through) = (row.before(), row.through());
            passed.inc_by(topic.append(before, row.changes(kind), through).into());
        }
    };
    tokio::select! {
        () = unwatched => {}
        () = take => {}
    }
}

async fn follow(db: Db, (project, kind): (String, Kind), topic: Weak<Topic>, mut hint: Subscription, lags: Histogram) {
    loop {
        let Some(topic) = topic.upgrade() else { return };
        let after = topic.recent.read().through;
        match db.read_feed(&project, kind, after).await {
            Ok(Read::Changes { changes, through, more, lag }) => {
                lag.inspect(|lag| lags.observe(lag.as_secs_f64()));
                topic.append(after, changes.into_iter(), through);
                if more {
                    continue;
                }
            }
            Ok(Read::Expired | Read::Foreign) => {
                topic.is_broken.store(true, Relaxed);
                return topic.wakers.lock().values().for_each(|waker| waker.send_replace(()));
            }
            Err(error) => tracing::debug!(%error, "cannot read the feed"),
        }
        drop(topic);
        hint.next_or(POLL).await;
    }
}

impl Topic {
    /// Takes the changes from `after` up to `through`, unless they leave a hole. It may have some of them by now.
    /// Says whether it took any step.
    fn append(&self, after: Cursor, changes: impl Iterator<Item = (Cursor, Change)>, through: Cursor) -> bool {
        let mut recent = self.recent.write();
        let had = recent.through;
        if !(after == had || after.revision < had.revision && had.revision < through.revision) {
            return false;
        }
        let entries: Vec<_> = changes.filter(|(cursor, _)| *cursor > had).map(|it| Arc::new(Entry::new(it))).collect();
        recent.append(&entries, through);
        drop(recent);
        let clusters: HashSet<_> = entries.iter().flat_map(|entry| lanes_of(entry)).collect();
        let wakers = self.wakers.lock();
        clusters.into_iter().filter_map(|cluster| wakers.get(cluster)).for_each(|waker| waker.send_replace(()));
        true
    }

    /// Changes when there is news for this cluster, or for any if it is empty.
    pub fn news(&self, cluster: &str) -> watch::Receiver<()> {
        let mut wakers = self.wakers.lock();
        if !wakers.contains_key(cluster) {
            wakers.retain(|_, waker| !waker.is_closed());
        }
        wakers.entry(cluster.to_owned()).or_default().subscribe()
    }

    pub fn after(&self, cluster: &str, cursor: Cursor) -> Found {
        if self.is_broken.load(Relaxed) {
            return Found::Broken;
        }
        self.recent.read().after(cluster, cursor).map_or(Found::TooOld, Found::Changes)
    }
}
