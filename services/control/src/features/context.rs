//! What every feature is given.

use std::{fmt::Display, sync::Arc, time::Duration};

use outrigger_db::{Db, Hint};
use outrigger_runtime::{Lifecycle, Pace, RateLimit};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Status, transport::Channel};

use crate::{
    config::Config,
    keys::Keys,
    store::{
        Secrets, Space,
        blobs::{Blobs, Stores},
        bucket::Bucket,
    },
};

#[derive(Clone)]
pub struct Context {
    pub lifecycle: Lifecycle,
    pub config: Arc<Config>,
    pub db: Db,
    pub keys: Keys,
    pub secrets: Secrets,
    pub stores: Arc<Stores>,
    pub space: Arc<Space>,
    /// For calls that change nothing here and yet add to the audit log, which even a viewer can make.
    pub audited_reads: Arc<RateLimit>,
    /// To any replica of the edge.
    pub edge: Channel,
    pub uptime: Arc<Uptime>,
}

impl Context {
    pub fn new(lifecycle: &Lifecycle, config: &Config, db: &Db, keys: &Keys, edge: Channel) -> anyhow::Result<Self> {
        let limits = &config.limits;
        Ok(Self {
            space: Arc::new(Space::new(db, limits.resources, limits.objects)),
            audited_reads: Arc::new(RateLimit::per_hour("calls that are audited", limits.audited_reads)),
            stores: Arc::new(Stores::new(config.s3.as_ref().map(Bucket::open).transpose()?)),
            lifecycle: lifecycle.clone(),
            config: Arc::new(config.clone()),
            db: db.clone(),
            keys: keys.clone(),
            secrets: Secrets::new(db, keys.vault.clone()),
            edge,
            uptime: Arc::new(Uptime {
                since: Mutex::new(Instant::now()),
                away_after: config.recovery.away_after.get(),
            }),
        })
    }

    pub async fn blobs(&self, project: &str) -> Result<Blobs, Status> {
        Blobs::of(&self.db, &self.secrets, &self.stores, project).await
    }

    /// Starts a loop. Its round runs on each of these hints, and every `period` in case a hint was lost.
    /// Every replica runs it, so a round must be safe to repeat, and to run beside itself.
    pub fn every<F, E>(
        &self,
        name: &'static str,
        period: Duration,
        hints: &[Hint<'_>],
        round: impl Fn(Self) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<Pace, E>> + Send,
        E: Display + Send,
    {
        let hint = (!hints.is_empty()).then(|| self.db.hints().receiver(hints));
        let context = self.clone();
        self.lifecycle
            .tasks
            .every(name, self.lifecycle.admission.clone(), period, hint, move || round(context.clone()));
    }
}

/// How long this replica has had its database. For a while after an outage of our own, a machine's silence proves nothing.
pub struct Uptime {
    since: Mutex<Instant>,
    away_after: Duration,
}

impl Uptime {
    pub fn restart(&self) {
        *self.since.lock() = Instant::now();
    }

    pub fn active_for(&self) -> Duration {
        self.since.lock().elapsed()
    }

    /// How long a machine must have been offline to count as away. None does until we have been back for as long.
    pub fn away_after(&self) -> Duration {
        if self.active_for() >= self.away_after { self.away_after } else { Duration::MAX }
    }
}
