//! Hints tell all processes that use the database that something has changed.
//!
//! `NOTIFY` serialises commits, so hints are sent after the write, many to one statement. They can be lost,
//! so whoever waits for one also polls.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use outrigger_model::Kind;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::Db;

pub(crate) const CHANNEL: &str = "outrigger";
/// PostgreSQL's limit is 8,000.
const PAYLOAD_BYTES: usize = 7000;
const MAX_UNSENT: usize = 100_000;
/// The first hint goes at once; those that follow it this closely go together.
const DEBOUNCE: Duration = Duration::from_millis(2);

/// The names pass between processes, so replicas of two releases must agree on them.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
pub enum Hint<'a> {
    /// The feed of a project has a new change of this kind.
    Feed(&'a str, Kind),
    /// The same, of any project. It is only waited for: each `Feed` wakes it.
    Changed(Kind),
    /// Runs were queued.
    Queue,
    /// Some leases have ended, and wait for control's decision.
    Leases,
    /// Some run has ended or begun that a rollout, a schedule or an architecture may be waiting for; or an architecture is to step.
    Turns,
    /// A workflow may have its next move to make. It is not held back to go with others, since the next step waits for it.
    Steps,
    /// Some runs were told to stop.
    Cancelled,
    /// Alerts wait to be sent.
    Outbox,
    /// A run has new output or a new phase.
    Run(i64),
    /// One of a worker session's attempts is to stop.
    Stop(i64),
    /// Another process wants this worker session.
    Contested(i64),
    /// A worker session was ended from outside.
    Sessions,
    /// A token or a machine was revoked, or some role or binding has changed.
    Revoked,
    /// A name is wanted anew, or has a new certificate.
    Certificates,
    /// Some machine has reported news of its standing orders.
    Standing,
    /// This machine's orders have changed, or one of the runs that it fired is to stop.
    Orders(uuid::Uuid),
}

impl Hint<'_> {
    fn key(self) -> String {
        match self {
            Self::Feed(project, kind) => format!("{project}/{kind}"),
            Self::Changed(kind) => format!("/{kind}"),
            Self::Run(run) => run.to_string(),
            Self::Stop(session) => format!("s{session}"),
            Self::Contested(session) => format!("c{session}"),
            Self::Orders(machine) => format!("o{}", machine.simple()),
            other => <&str>::from(other).to_owned(),
        }
    }
}

#[derive(Clone, Default)]
pub struct Hints(Arc<Shared>);

struct Shared {
    /// Lets a process pass over the echo of its own hints.
    sender: String,
    waiting: Mutex<HashMap<String, watch::Sender<()>>>,
    /// Those who wait for any of several hints. Each is here under all of its keys.
    loops: Mutex<HashMap<String, Vec<watch::Sender<()>>>>,
    unsent: Mutex<HashSet<String>>,
    has_unsent: Notify,
    has_urgent: Notify,
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            sender: outrigger_identity::random_hex::<6>(),
            waiting: Mutex::default(),
            loops: Mutex::default(),
            unsent: Mutex::default(),
            has_unsent: Notify::new(),
            has_urgent: Notify::new(),
        }
    }
}

impl Hints {
    /// Tells this process and all others.
    pub(crate) fn send<'a>(&self, hints: impl IntoIterator<Item = Hint<'a>>) {
        let keys: Vec<_> = hints.into_iter().map(Hint::key).collect();
        self.wake(keys.iter().map(String::as_str));
        self.enqueue(keys);
    }

    /// Tells only the other processes.
    pub(crate) fn send_to_others(&self, hint: Hint<'_>) {
        self.enqueue(vec![hint.key()]);
    }

    /// Tells of changes to these kinds.
    pub(crate) fn changed(&self, project: &str, kinds: impl IntoIterator<Item = Kind>) {
        self.send(kinds.into_iter().map(|kind| Hint::Feed(project, kind)));
    }

    fn enqueue(&self, keys: Vec<String>) {
        let mut unsent = self.0.unsent.lock();
        if !keys.is_empty() && unsent.len() < MAX_UNSENT {
            if keys.iter().any(|key| key == <&str>::from(Hint::Steps)) {
                self.0.has_urgent.notify_one();
            }
            unsent.extend(keys);
            self.0.has_unsent.notify_one();
        }
    }

    pub fn subscribe(&self, hint: Hint<'_>) -> Subscription {
        let key = hint.key();
        let receiver = self.0.waiting.lock().entry(key.clone()).or_default().subscribe();
        Subscription { hints: self.clone(), key, receiver }
    }

    /// Changes on any of these hints. It is for loops, which are few and live long.
    pub fn receiver(&self, hints: &[Hint<'_>]) -> watch::Receiver<()> {
        let (sender, receiver) = watch::channel(());
        let mut loops = self.0.loops.lock();
        for hint in hints {
            let senders = loops.entry(hint.key()).or_default();
            senders.retain(|sender| !sender.is_closed());
            senders.push(sender.clone());
        }
        receiver
    }

    fn wake<'a>(&self, keys: impl Iterator<Item = &'a str>) {
        let waiting = self.0.waiting.lock();
        let loops = self.0.loops.lock();
        for key in keys {
            let of_any_project = key.find('/').and_then(|slash| loops.get(&key[slash..]));
            let loops = loops.get(key).into_iter().chain(of_any_project).flatten();
            waiting.get(key).into_iter().chain(loops).for_each(|waiter| waiter.send_replace(()));
        }
    }

    /// For when hints may have been missed.
    pub(crate) fn wake_all(&self) {
        self.0.waiting.lock().values().for_each(|waiter| waiter.send_replace(()));
        self.0.loops.lock().values().flatten().for_each(|waiter| waiter.send_replace(()));
    }

    pub(crate) fn receive(&self, payload: &str) {
        let mut words = payload.split(' ');
        if words.next() != Some(&self.0.sender) {
            self.wake(words);
        }
    }

    pub(crate) async fn publish(db: Db) {
        let shared = &db.hints().0;
        loop {
            shared.has_unsent.notified().await;
            let mut payloads: Vec<String> = Vec::new();
            let keys = std::mem::take(&mut *shared.unsent.lock());
            for key in keys {
                match payloads.last_mut() {
                    Some(payload) if payload.len() < PAYLOAD_BYTES => payload.extend([" ", &key]),
                    _ => payloads.push(format!("{} {key}", shared.sender)),
                }
            }
            if let Err(error) = db
                .execute("SELECT pg_notify($1, payload) FROM unnest($2::text[]) payload", &[&CHANNEL, &payloads])
                .await
            {
                tracing::debug!(%error, "some hints were lost");
            }
            let _ = tokio::time::timeout(DEBOUNCE, shared.has_urgent.notified()).await;
        }
    }
}

pub struct Subscription {
    hints: Hints,
    key: String,
    receiver: watch::Receiver<()>,
}

impl Subscription {
    /// Waits for a hint that came after the last wait.
    pub async fn next(&mut self) {
        let _ = self.receiver.changed().await;
    }

    /// Whether a hint has come since the last wait, or the last call of this.
    pub fn take(&mut self) -> bool {
        self.receiver.borrow_and_update().has_changed()
    }

    /// As `next`, but no longer than `poll`.
    pub async fn next_or(&mut self, poll: Duration) {
        let _ = tokio::time::timeout(poll, self.next()).await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut waiting = self.hints.0.waiting.lock();
        // Let go of the receiver under the lock, so that the last of two that are dropped at once sees itself as last.
        self.receiver = watch::channel(()).1;
        if waiting.get(&self.key).is_some_and(watch::Sender::is_closed) {
            waiting.remove(&self.key);
        }
    }
}
