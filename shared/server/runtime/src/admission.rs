//! Whether the service takes requests, and the evidence for that.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_dial::Backoff;
use outrigger_proto::Reason;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use tonic::Status;

/// How long after it was last seen a fault counts as present.
const FAULT_LASTS: Duration = Duration::from_secs(30);

/// What shows that a service can do its job, by name.
pub type Evidence = BTreeMap<String, String>;

/// Why a service cannot do its job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unavailable {
    pub reason: Reason,
    /// Any caller may be told this.
    pub message: String,
    /// Only for the log and `/readyz`.
    pub detail: Option<String>,
}

impl Unavailable {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), detail: None }
    }

    pub fn status(&self) -> Status {
        self.reason.status(format!("{} ({})", self.message, self.reason.as_str()))
    }
}

/// What a service depends on, such as its database.
pub trait Readiness: Send + 'static {
    fn gather(&mut self) -> impl Future<Output = Result<Evidence, Unavailable>> + Send;

    /// Waits until the evidence that was last gathered no longer holds.
    fn lost(&mut self) -> impl Future<Output = Unavailable> + Send;
}

#[derive(Clone, Debug)]
struct State {
    ready: Result<Evidence, Unavailable>,
    stopping: bool,
}

impl State {
    fn refusal(&self) -> Option<Unavailable> {
        if self.stopping {
            Some(Unavailable::new(Reason::Stopping, "the service is stopping"))
        } else {
            self.ready.as_ref().err().cloned()
        }
    }
}

#[derive(Clone)]
pub struct Admission {
    state: Arc<watch::Sender<State>>,
    calls: TaskTracker,
    /// With when it was last seen.
    fault: Arc<Mutex<Option<(Unavailable, Instant)>>>,
}

/// Held by a call in flight. A stop waits for it.
pub struct CallPermit(#[allow(dead_code)] TaskTrackerToken);

impl Admission {
    pub(crate) fn new() -> Self {
        let ready = Err(Unavailable::new(Reason::Starting, "the service is starting"));
        Self {
            state: Arc::new(watch::Sender::new(State { ready, stopping: false })),
            calls: TaskTracker::new(),
            fault: Arc::default(),
        }
    }

    pub fn admit(&self) -> Result<CallPermit, Unavailable> {
        // The permit comes first, so that a stop either refuses the call or waits for it.
        let permit = CallPermit(self.calls.token());
        self.state.borrow().refusal().map_or(Ok(permit), Err)
    }

    /// As `admit`, for a call that is still taken while the service drains.
    pub fn admit_even_if_stopping(&self) -> Result<CallPermit, Unavailable> {
        let permit = CallPermit(self.calls.token());
        self.state.borrow().ready.as_ref().map(|_| permit).map_err(Unavailable::clone)
    }

    /// Notes a fault that fails some calls, such as a full disk. The service goes on admitting, since reads work and
    /// deletes may mend it, but its status is no longer ready.
    pub fn note_fault(&self, cause: Unavailable) {
        if self.fault().is_none() {
            tracing::error!("{}", cause.message);
        }
        *self.fault.lock() = Some((cause, Instant::now()));
    }

    pub fn fault(&self) -> Option<Unavailable> {
        self.fault.lock().clone().filter(|(_, seen)| seen.elapsed() < FAULT_LASTS).map(|(cause, _)| cause)
    }

    pub fn is_stopping(&self) -> bool {
        self.state.borrow().stopping
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.calls.len()
    }

    pub fn evidence(&self) -> Result<Evidence, Unavailable> {
        let state = self.state.borrow();
        state.refusal().map_or_else(|| state.ready.clone(), Err)
    }

    async fn until<T>(&self, found: impl Fn(&State) -> Option<T>) -> T {
        let mut states = self.state.subscribe();
        loop {
            if let Some(found) = found(&states.borrow_and_update()) {
                return found;
            }
            let _ = states.changed().await;
        }
    }

    /// Waits until the service has its evidence and has recovered. That still holds while it drains.
    pub async fn working(&self) {
        self.until(|state| state.ready.is_ok().then_some(())).await;
    }

    /// Waits until the evidence is gone.
    pub async fn outage(&self) -> Unavailable {
        self.until(|state| state.ready.as_ref().err().cloned()).await
    }

    /// Waits until the evidence is gone or the service stops.
    pub async fn withdrawn(&self) -> Unavailable {
        self.until(State::refusal).await
    }

    pub(crate) async fn admitting(&self) {
        self.until(|state| state.refusal().is_none().then_some(())).await;
    }

    /// Withdraws admission for good, waits for `handover`, and says whether the calls in flight then ended in time.
    pub(crate) async fn drain(&self, handover: impl Future<Output = ()>, deadline: Duration) -> bool {
        self.state.send_modify(|state| state.stopping = true);
        handover.await;
        self.calls.close();
        tokio::time::timeout(deadline, self.calls.wait()).await.is_ok()
    }

    fn withdraw(&self, cause: Unavailable) {
        if self.state.borrow().ready.as_ref().err() != Some(&cause) {
            tracing::warn!(reason = cause.reason.as_str(), detail = cause.detail, "not admitting: {}", cause.message);
            self.state.send_modify(|state| state.ready = Err(cause));
        }
    }

    /// Gathers evidence, recovers and admits; and starts over whenever the evidence is lost.
    pub(crate) async fn keep(self, mut readiness: impl Readiness) {
        let mut backoff = Backoff::up_to(Duration::from_secs(1));
        loop {
            match readiness.gather().await {
                Ok(evidence) => {
                    tracing::info!("admitting requests");
                    self.state.send_modify(|state| state.ready = Ok(evidence));
                    backoff.connected();
                    self.withdraw(readiness.lost().await);
                }
                Err(cause) => self.withdraw(cause),
            }
            backoff.wait().await;
        }
    }
}
