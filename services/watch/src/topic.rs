//! The recent changes of one kind in one project, read from the feed once for all who watch them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use outrigger_db::{
    Db, Hint, Subscription,
    feed::{Cursor, Read},
};
use outrigger_model::Kind;
use outrigger_runtime::{Lifecycle, Metrics, Tasks};
use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::watch;

use crate::event::Entry;

const POLL: Duration = Duration::from_secs(1);
const RECENT_BYTES: usize = 16 * 1024 * 1024;
const ENTRIES_PER_READ: usize = 1024;

pub struct Topics {
    db: Db,
    tasks: Tasks,
    lag: Histogram,
    /// A topic lives while someone watches it.
    open: Mutex<HashMap<(String, Kind), Weak<Topic>>>,
}

pub struct Topic {
    recent: RwLock<Recent>,
    /// By cluster; the empty one is for those who watch all.
    wakers: Mutex<HashMap<String, watch::Sender<()>>>,
}

/// Every change after `floor`, up to `through`.
struct Recent {
    floor: Cursor,
    through: Cursor,
    entries: VecDeque<Arc<Entry>>,
    bytes: usize,
    /// The feed no longer leads on from `through`.
    broken: bool,
}

/// What memory has after a cursor.
pub enum Found {
    Entries {
        entries: Vec<Arc<Entry>>,
        through: Cursor,
        more: bool,
    },
    /// The database has it.
    TooOld,
    Broken,
}

impl Topics {
    pub fn new(db: &Db, lifecycle: &Lifecycle) -> Self {
        let help = "Time from the write of a change that someone watches to this replica's reading it";
        let lag = lifecycle.metrics.register("feed_lag_seconds", help, Metrics::seconds());
        Self { db: db.clone(), tasks: lifecycle.tasks.clone(), lag, open: Mutex::default() }
    }

    pub async fn get(&self, project: &str, kind: Kind) -> outrigger_db::Result<Arc<Topic>> {
        let key = (project.to_owned(), kind);
        let usable = |topic: Option<&Weak<Topic>>| topic?.upgrade().filter(|topic| !topic.recent.read().broken);
        if let Some(topic) = usable(self.open.lock().get(&key)) {
            return Ok(topic);
        }
        let hint = self.db.hints().subscribe(Hint::Feed(project, kind));
        let head = self.db.head(project).await?;
        let mut open = self.open.lock();
        if let Some(topic) = usable(open.get(&key)) {
            return Ok(topic);
        }
        let recent = Recent { floor: head, through: head, entries: VecDeque::new(), bytes: 0, broken: false };
        let topic = Arc::new(Topic { recent: RwLock::new(recent), wakers: Mutex::default() });
        open.retain(|_, topic| topic.strong_count() > 0);
        open.insert(key.clone(), Arc::downgrade(&topic));
        self.tasks.spawn(follow(self.db.clone(), key, Arc::downgrade(&topic), hint, self.lag.clone()));
        Ok(topic)
    }
}

async fn follow(db: Db, (project, kind): (String, Kind), topic: Weak<Topic>, mut hint: Subscription, lags: Histogram) {
    loop {
        let Some(topic) = topic.upgrade() else { return };
        let after = topic.recent.read().through;
        match db.read_feed(&project, kind, after).await {
            Ok(Read::Changes { changes, through, more, lag }) => {
                lag.inspect(|lag| lags.observe(lag.as_secs_f64()));
                topic.append(changes.into_iter().map(|change| Arc::new(Entry::new(change))).collect(), through);
                if more {
                    continue;
                }
            }
            Ok(Read::Expired | Read::Foreign) => {
                topic.recent.write().broken = true;
                return topic.wakers.lock().values().for_each(|waker| waker.send_replace(()));
            }
            Err(error) => tracing::debug!(%error, "cannot read the feed"),
        }
        drop(topic);
        hint.next_or(POLL).await;
    }
}

impl Topic {
    fn append(&self, entries: Vec<Arc<Entry>>, through: Cursor) {
        {
            let mut recent = self.recent.write();
            recent.through = through;
            recent.bytes += entries.iter().map(|entry| entry.size()).sum::<usize>();
            recent.entries.extend(entries.iter().cloned());
            while recent.bytes > RECENT_BYTES
                && let Some(oldest) = recent.entries.pop_front()
            {
                (recent.floor, recent.bytes) = (oldest.cursor, recent.bytes - oldest.size());
            }
        }
        let clusters: HashSet<_> = entries.iter().flat_map(|entry| entry.clusters().chain([""])).collect();
        let wakers = self.wakers.lock();
        clusters.into_iter().filter_map(|cluster| wakers.get(cluster)).for_each(|waker| waker.send_replace(()));
    }

    /// Changes when there is news for this cluster, or for any if it is empty.
    pub fn news(&self, cluster: &str) -> watch::Receiver<()> {
        let mut wakers = self.wakers.lock();
        if !wakers.contains_key(cluster) {
            wakers.retain(|_, waker| !waker.is_closed());
        }
        wakers.entry(cluster.to_owned()).or_default().subscribe()
    }

    pub fn after(&self, cursor: Cursor) -> Found {
        let recent = self.recent.read();
        if recent.broken {
            return Found::Broken;
        }
        if cursor < recent.floor {
            return Found::TooOld;
        }
        let start = recent.entries.partition_point(|entry| entry.cursor <= cursor);
        let entries: Vec<_> = recent.entries.range(start..).take(ENTRIES_PER_READ).cloned().collect();
        let more = start + entries.len() < recent.entries.len();
        let through = entries.last().filter(|_| more).map_or(recent.through.max(cursor), |last| last.cursor);
        Found::Entries { entries, through, more }
    }
}
