//! The pool, and running a statement on it.

use std::{sync::Arc, time::Duration};

use deadpool::managed::{self, Metrics, Pool, PoolError, QueueMode, RecycleError, RecycleResult};
use deadpool_postgres::ClientWrapper;
use outrigger_runtime::{Admission, Lifecycle, Tasks};
use parking_lot::Mutex;
use tokio_postgres::{Row, error::SqlState, types::ToSql};
use tokio_util::sync::CancellationToken;

use crate::{Config, Error, Hints, Result, Role, Target, fresh::Fresh};

pub(crate) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

pub(crate) type Object = managed::Object<Manager>;

pub(crate) struct Manager(Target);

impl managed::Manager for Manager {
    type Type = ClientWrapper;
    type Error = Error;

    async fn create(&self) -> Result<ClientWrapper> {
        // Boxed, or every future that asks the database would have room for a TLS handshake, and be copied with it.
        let (client, connection) = Box::pin(self.0.connect()).await?;
        Ok(ClientWrapper::new(client, connection.detach()))
    }

    async fn recycle(&self, client: &mut ClientWrapper, _: &Metrics) -> RecycleResult<Error> {
        if client.is_closed() { Err(RecycleError::message("it has closed")) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub struct Db(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub role: Role,
    pub target: Target,
    pub probe_timeout: Duration,
    pub call_timeout: Duration,
    pub tasks: Tasks,
    admission: Admission,
    pool: Pool<Manager>,
    hints: Hints,
    fresh: Fresh,
    /// Cancelled, and replaced, when the database goes: a silent server would hold its callers for minutes.
    outage: Mutex<CancellationToken>,
}

impl Db {
    /// Makes the pool, which connects only when it is used, and has the service close it.
    pub fn open(lifecycle: &Lifecycle, role: Role, config: &Config) -> anyhow::Result<Self> {
        anyhow::ensure!(config.pool_size >= 2, "database.pool_size must be 2 at least");
        anyhow::ensure!(config.call_timeout.get().as_secs() >= 1, "database.call_timeout must be 1s at least");
        let target = config.target("database")?;
        let pool = Pool::builder(Manager(target.clone()))
            .max_size(config.pool_size)
            // The connection that was used last has its plans made, and its memory in the processor's cache.
            .queue_mode(QueueMode::Lifo)
            .build()?;
        let db = Self(Arc::new(Shared {
            role,
            target,
            probe_timeout: config.probe_timeout.get(),
            call_timeout: config.call_timeout.get(),
            tasks: lifecycle.tasks.clone(),
            admission: lifecycle.admission.clone(),
            pool: pool.clone(),
            hints: Hints::default(),
            fresh: Fresh::default(),
            outage: Mutex::default(),
        }));
        lifecycle.tasks.spawn_loop("hints", Hints::publish(db.clone()));
        lifecycle.on_stop(async move |_| pool.close());
        Ok(db)
    }

    pub fn hints(&self) -> &Hints {
        &self.0.hints
    }

    pub fn fresh(&self) -> &Fresh {
        &self.0.fresh
    }

    /// Fails what is in flight, and drops the connections that are not.
    pub(crate) fn abandon_connections(&self) {
        std::mem::take(&mut *self.0.outage.lock()).cancel();
        self.0.pool.retain(|_, _| false);
    }

    /// Lends a connection to `work`. It is not used again if it may be broken.
    pub(crate) async fn with<T>(&self, work: impl AsyncFnOnce(&mut Object) -> Result<T>) -> Result<T> {
        let outage = self.0.outage.lock().clone();
        let mut lent = None;
        let attempt = async {
            let connection = self.0.pool.get().await.map_err(|error| match error {
                PoolError::Backend(error) => error,
                other => Error::Unavailable(other.to_string()),
            })?;
            work(lent.insert(connection)).await
        };
        let result = match outage.run_until_cancelled(tokio::time::timeout(self.0.call_timeout, attempt)).await {
            Some(Ok(result)) => result,
            cut_short => {
                // The idle connections may have gone silent with it, and each would take as long to show that. Those that
                // have answered meanwhile stay, or a busy machine would spend all its time on making new ones.
                let lately = if cut_short.is_some() { self.0.call_timeout / 2 } else { Duration::ZERO };
                self.0.pool.retain(|_, metrics| metrics.last_used() < lately);
                Err(Error::Unavailable("it stopped answering".into()))
            }
        };
        if let Err(error @ Error::CannotWrite(_)) = &result {
            self.0.admission.note_fault(error.to_unavailable());
        }
        if let (Err(Error::Unavailable(_)), Some(connection)) = (&result, lent) {
            drop(Object::take(connection));
        }
        result
    }

    pub(crate) async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.with(async |connection| {
            let statement = connection.prepare_cached(sql).await?;
            match connection.query(&statement, params).await {
                // A migration has added a column to what it selects. PostgreSQL refuses such a statement before it runs it.
                Err(error) if error.code() == Some(&SqlState::FEATURE_NOT_SUPPORTED) => {
                    connection.statement_cache.clear();
                    let statement = connection.prepare_cached(sql).await?;
                    Ok(connection.query(&statement, params).await?)
                }
                result => Ok(result?),
            }
        })
        .await
    }

    pub(crate) async fn query_opt(&self, sql: &str, params: Params<'_>) -> Result<Option<Row>> {
        Ok(self.query(sql, params).await?.pop())
    }

    pub(crate) async fn query_one(&self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.query_opt(sql, params).await?.ok_or_else(|| Error::Query("it gave no row".into()))
    }

    pub(crate) async fn execute(&self, sql: &str, params: Params<'_>) -> Result<()> {
        self.query(sql, params).await.map(drop)
    }
}
