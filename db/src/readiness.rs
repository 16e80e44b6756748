//! The database as a service's condition for admitting requests.

use std::time::{Duration, Instant};

use outrigger_runtime::{Evidence, Readiness, Unavailable};
use tokio::sync::oneshot;
use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;

use crate::{Db, Error, Result, evidence, hints::CHANNEL};

/// With the usual `probe_timeout`, callers hear of a silent database within 2 seconds.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// How soon a changed grant or schema is noticed.
const EVIDENCE_INTERVAL: Duration = Duration::from_secs(5);
const EVIDENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// Holds one connection outside the pool, on which it listens for hints and sees the database go.
///
/// That connection has a thread of its own. Among a busy service's tasks, an answer can wait for longer than
/// `probe_timeout`, and the service would drop all its callers for an outage that there is not.
pub struct DatabaseReadiness {
    db: Db,
    /// Dropping it ends the thread.
    lost: Option<oneshot::Receiver<Unavailable>>,
}

impl DatabaseReadiness {
    pub fn new(db: &Db) -> Self {
        Self { db: db.clone(), lost: None }
    }
}

fn unavailable(why: impl ToString) -> Unavailable {
    Error::Unavailable(why.to_string()).to_unavailable()
}

fn closed() -> Unavailable {
    unavailable("its connection closed")
}

async fn listen(db: &Db) -> Result<(Client, AbortOnDropHandle<()>)> {
    let (target, hints) = (&db.0.target, db.hints().clone());
    let (client, listener) = target.connect_hearing(move |notification| hints.receive(notification.payload())).await?;
    target.check_sessions(&client).await?;
    // A standby cannot listen. Only watch may use one, and it then lives by its polls.
    if client.query_typed_one("SELECT NOT pg_is_in_recovery()", &[]).await?.get(0) {
        client.batch_execute(&format!("LISTEN {CHANNEL}")).await?;
    }
    Ok((client, listener))
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Unavailable>>) -> Result<T, Unavailable> {
    let silent = |_| unavailable(format!("it did not answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(silent)?
}

async fn keep_probing(db: &Db, client: &Client) -> Result<std::convert::Infallible, Unavailable> {
    let mut checked = Instant::now();
    loop {
        tokio::time::sleep(PROBE_INTERVAL).await;
        let probe = async {
            client.query_typed_one(evidence::WRITABLE, &[]).await.map_err(|error| Error::from(error).to_unavailable())
        };
        let writable: bool = within(db.0.probe_timeout, probe).await?.get(0);
        if db.0.role.writes() && !writable {
            return Err(evidence::read_only());
        }
        if checked.elapsed() > EVIDENCE_INTERVAL {
            within(2 * db.0.probe_timeout, evidence::gather(client, db.0.role, &db.0.target)).await?;
            checked = Instant::now();
        }
    }
}

/// Connects, sends the evidence, and goes on until the database is lost.
async fn watch_over(db: &Db, found: oneshot::Sender<Evidence>) -> Result<std::convert::Infallible, Unavailable> {
    let (client, listener) = within(EVIDENCE_TIMEOUT.min(db.0.call_timeout), async {
        let listening = listen(db).await.map_err(|error| error.to_unavailable())?;
        let _ = found.send(evidence::gather(&listening.0, db.0.role, &db.0.target).await?);
        Ok(listening)
    })
    .await?;
    tokio::select! {
        lost = keep_probing(db, &client) => lost,
        _ = listener => Err(closed()),
    }
}

fn watch_on_this_thread(
    db: &Db,
    found: oneshot::Sender<Evidence>,
    lost: &mut oneshot::Sender<Unavailable>,
) -> Unavailable {
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Err(error) => unavailable(error),
        Ok(runtime) => runtime.block_on(async {
            tokio::select! {
                Err(cause) = watch_over(db, found) => cause,
                () = lost.closed() => closed(),
            }
        }),
    }
}

impl Readiness for DatabaseReadiness {
    async fn gather(&mut self) -> Result<Evidence, Unavailable> {
        let (db, (found, evidence), (mut tell, lost)) = (self.db.clone(), oneshot::channel(), oneshot::channel());
        let watch = move || {
            let cause = watch_on_this_thread(&db, found, &mut tell);
            let _ = tell.send(cause);
        };
        std::thread::Builder::new().name("database".into()).spawn(watch).map_err(unavailable)?;
        let Ok(evidence) = evidence.await else { return Err(lost.await.unwrap_or_else(|_| closed())) };
        self.lost = Some(lost);
        self.db.hints().wake_all();
        Ok(evidence)
    }

    async fn lost(&mut self) -> Unavailable {
        let Some(lost) = self.lost.take() else { return closed() };
        let cause = lost.await.unwrap_or_else(|_| closed());
        self.db.abandon_connections();
        cause
    }
}
