//! The order in which a service starts and stops.

use std::{net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use anyhow::anyhow;
use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use nix::sys::resource::{Resource, getrlimit};
use outrigger_dial::Timeouts;
use outrigger_identity::PeerRole;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    Admission, Evidence, Listener, Metrics, Readiness, Tasks, Throttle, config, connection_limit::ConnectionLimiter,
    probes, refusals::Refusals,
};

/// How long a connection has to flush its last replies.
const FLUSH: Duration = Duration::from_secs(1);

/// For the database, the other services, reloads and the probes.
const OWN_FILES: u64 = 256;

type Closer = Box<dyn FnOnce(Option<String>) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send>;
type Witness = Box<dyn Fn(&mut Evidence) + Send>;

/// One running service.
#[derive(Clone)]
pub struct Lifecycle {
    pub role: PeerRole,
    pub admission: Admission,
    /// Loops, and the work behind calls.
    pub tasks: Tasks,
    pub metrics: Metrics,
    pub throttle: Throttle,
    pub(crate) refusals: Refusals,
    pub(crate) connections: Tasks,
    pub(crate) closing: CancellationToken,
    pub(crate) limiter: ConnectionLimiter,
    pub timeouts: Timeouts,
    pub(crate) proxies: Arc<[ipnet::IpNet]>,
    pub(crate) handoff_dir: Option<std::path::PathBuf>,
    drain_timeout: Duration,
    closers: Arc<Mutex<Vec<Closer>>>,
    handover: Arc<Mutex<Option<BoxFuture<'static, ()>>>>,
    witnesses: Arc<Mutex<Vec<Witness>>>,
    stopped: Arc<tokio::sync::OnceCell<Result<(), String>>>,
}

impl Lifecycle {
    pub fn new(role: PeerRole, stop: &config::Stop, connections: &config::Connections) -> anyhow::Result<Self> {
        let timeouts = Timeouts::new(connections.timeout.get()).map_err(|why| anyhow!("connections.timeout: {why}"))?;
        anyhow::ensure!(connections.limit > 0, "connections.limit must be 1 at least");
        let (files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let limit = connections.limit.min(files.saturating_sub(OWN_FILES).max(files / 2) as usize);
        let (tasks, metrics) = (Tasks::new(), Metrics::default());
        Ok(Self {
            limiter: ConnectionLimiter::new(
                limit,
                metrics.gauge("connections", "Connections that callers hold, but for the probes'"),
            ),
            timeouts,
            proxies: connections.proxies.iter().map(|proxy| proxy.0).collect(),
            handoff_dir: connections.handoff_dir.as_ref().map(config::File::relative),
            role,
            admission: Admission::new(),
            connections: tasks.sibling(),
            tasks,
            metrics,
            throttle: Throttle::default(),
            refusals: Refusals::default(),
            closing: CancellationToken::new(),
            drain_timeout: stop.drain_timeout.get(),
            closers: Arc::default(),
            handover: Arc::default(),
            witnesses: Arc::default(),
            stopped: Arc::default(),
        })
    }

    /// Serves `/livez`, `/readyz` and `/metrics`.
    pub async fn open_probes(&self, address: SocketAddr) -> anyhow::Result<()> {
        Listener::bind(self, "admin", address)?.apart().serve_router(self, probes::router(self.clone()));
        Ok(())
    }

    /// Admits requests from now on, whenever `readiness` holds.
    pub fn admit_when(&self, readiness: impl Readiness) {
        self.tasks.spawn_loop("readiness", self.admission.clone().keep(readiness));
    }

    /// Adds evidence that changes while the service runs, such as the generation of its certificates.
    pub fn witness(&self, witness: impl Fn(&mut Evidence) + Send + 'static) {
        self.witnesses.lock().push(Box::new(witness));
    }

    pub(crate) fn evidence(&self) -> Result<Evidence, crate::Unavailable> {
        let mut evidence = self.admission.evidence()?;
        evidence.insert("version".into(), env!("CARGO_PKG_VERSION").into());
        self.witnesses.lock().iter().for_each(|witness| witness(&mut evidence));
        Ok(evidence)
    }

    /// Has `handover` done once admission is withdrawn, before the drain. It must bound itself.
    pub fn hand_over(&self, handover: impl Future<Output = ()> + Send + 'static) {
        *self.handover.lock() = Some(handover.boxed());
    }

    /// Has something closed after the loops and before the listeners, the latest first. It is told of any failure.
    pub fn on_stop<F: Future<Output = ()> + Send + 'static>(
        &self,
        close: impl FnOnce(Option<String>) -> F + Send + 'static,
    ) {
        self.closers.lock().push(Box::new(|failure| Box::pin(close(failure))));
    }

    /// Withdraws admission, drains, stops the loops, closes the pool, and then the listeners.
    /// Every call gives the first error: `cause`, else that of a loop or of the drain.
    pub async fn stop(&self, cause: Option<String>) -> anyhow::Result<()> {
        let stop = async || {
            let handover = OptionFuture::from(self.handover.lock().take()).map(drop);
            let drained = self.admission.drain(handover, self.drain_timeout).await;
            let late = || (!drained).then(|| format!("calls were still in flight after {:?}", self.drain_timeout));
            let failure = cause.or_else(|| self.tasks.failure()).or_else(late);
            self.tasks.stop(Duration::ZERO).await;
            let closers = std::mem::take(&mut *self.closers.lock());
            for close in closers.into_iter().rev() {
                close(failure.clone()).await;
            }
            self.closing.cancel();
            self.connections.stop(FLUSH).await;
            tracing::info!("stopped");
            failure.map_or(Ok(()), Err)
        };
        self.stopped.get_or_init(stop).await.clone().map_err(|failure| anyhow!(failure))
    }
}

/// Starts a service, and stops it when `shutdown` comes, a loop dies or the start fails.
pub async fn run(
    lifecycle: Lifecycle,
    start: impl AsyncFnOnce(&Lifecycle) -> anyhow::Result<()>,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let started = start(&lifecycle).await;
    if started.is_ok() {
        tokio::select! {
            () = shutdown => {}
            () = lifecycle.tasks.failed() => {}
        }
    }
    lifecycle.stop(started.err().map(|error| format!("{error:#}"))).await
}
