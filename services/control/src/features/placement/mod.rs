//! Places queued runs on the worker sessions that ask for work.

pub mod choice;

mod assignment;
mod board;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use board::Need;
use outrigger_db::{Db, Hint, queue::Placed};
use outrigger_proto::internal::v1::{DispatchResponse, Want};
use outrigger_runtime::Lifecycle;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep_until},
};
use tonic::Status;

use self::board::Board;
use crate::{keys::Keys, secrets::Secrets, sweep::Sweep};

/// Finds retries that have come due, and runs whose hint was lost.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// Finds new labels whose hint was lost.
const WORKERS_INTERVAL: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub type Outlet = mpsc::Sender<Result<DispatchResponse, Status>>;

pub struct Placer {
    db: Db,
    keys: Keys,
    secrets: Secrets,
    board: Mutex<Board>,
    /// The streams of the ingresses, by a number of ours.
    outlets: Mutex<HashMap<u64, Outlet>>,
    changed: Notify,
    waits: Histogram,
    log_bytes: u64,
    offer_timeout: Duration,
}

impl Placer {
    pub fn start(lifecycle: &Lifecycle, db: &Db, keys: &Keys, secrets: &Secrets, config: &crate::Config) -> Arc<Self> {
        let placer = Arc::new(Self {
            log_bytes: config.limits.log_bytes,
            offer_timeout: config.recovery.offer_timeout.get(),
            db: db.clone(),
            keys: keys.clone(),
            secrets: secrets.clone(),
            board: Mutex::default(),
            outlets: Mutex::default(),
            changed: Notify::new(),
            waits: lifecycle.metrics.register(
                "run_wait_seconds",
                "Time from a run's being due to its offer",
                Histogram::new(exponential_buckets(0.001, 4.0, 12)),
            ),
        });
        lifecycle.tasks.spawn_loop("placement", placer.clone().run(lifecycle.admission.clone()));
        placer
    }

    /// Tells of runs that this replica has just queued.
    pub fn queued(&self, needs: impl Iterator<Item = Arc<Need>>, due: SystemTime) {
        let mut board = self.board.lock();
        needs.for_each(|need| board.queued(need, due));
        self.changed.notify_one();
    }

    pub fn attach(&self, stream: u64, outlet: Outlet) {
        self.outlets.lock().insert(stream, outlet);
    }

    pub fn want(&self, stream: u64, wants: Vec<Want>) {
        let mut board = self.board.lock();
        wants.into_iter().for_each(|want| board.want(stream, want));
        self.changed.notify_one();
    }

    /// Ends a stream, and forgets its credit.
    pub fn detach(&self, stream: u64) {
        self.outlets.lock().remove(&stream);
        self.board.lock().detach(stream);
    }

    async fn run(self: Arc<Self>, admission: outrigger_runtime::Admission) {
        let (mut queue, mut fleet) = (self.db.hints().receiver(Hint::Queue), self.db.hints().receiver(Hint::Fleet));
        let (mut survey, mut workers) = (Sweep::every(SURVEY_INTERVAL), Sweep::every(WORKERS_INTERVAL));
        loop {
            admission.working().await;
            if queue.borrow_and_update().has_changed() {
                survey.ask();
            }
            if fleet.borrow_and_update().has_changed() {
                workers.ask();
            }
            match self.round(&mut survey, &mut workers).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(%error, "a round of placement failed");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                    survey.ask();
                    workers.ask();
                    continue;
                }
            }
            tokio::select! {
                () = self.changed.notified() => {}
                _ = queue.changed() => survey.ask(),
                _ = fleet.changed() => workers.ask(),
                () = sleep_until(survey.due.min(workers.due)) => {}
            }
        }
    }

    /// Says whether another round may find more to do.
    async fn round(&self, survey: &mut Sweep, workers: &mut Sweep) -> outrigger_db::Result<bool> {
        let began = Instant::now();
        let all_workers = began >= workers.due;
        let sessions = self.board.lock().sessions_to_load(all_workers);
        if !sessions.is_empty() {
            let changed = self.db.changed_workers(&sessions).await?;
            self.board.lock().loaded(changed);
        }
        if all_workers {
            workers.done(began, Instant::now(), sessions.len());
        }

        let began = Instant::now();
        if began >= survey.due {
            let known = self.board.lock().lanes();
            let heads = self.db.survey_queue(&known).await?;
            survey.done(began, Instant::now(), heads.len());
            for head in heads {
                let Some((project, spec)) = head.first else { continue };
                match serde_json::from_str(&spec) {
                    Ok(spec) => self.board.lock().queued(Arc::new(Need::in_lane(head.lane, &project, &spec)), head.due),
                    Err(error) => {
                        tracing::warn!(project, %error, "a queued run has a spec that this release cannot read")
                    }
                }
            }
        }

        let plan = self.board.lock().plan();
        if plan.claims.is_empty() {
            return Ok(false);
        }
        match self.db.place(&plan.claims, &plan.chosen, self.offer_timeout, self.log_bytes).await? {
            Placed::Stale(sessions) => self.board.lock().stale(&sessions),
            Placed::Offers(offers) => {
                offers
                    .iter()
                    .for_each(|offer| self.waits.observe(offer.due.elapsed().unwrap_or_default().as_secs_f64()));
                let deliveries = self.board.lock().placed(&plan, offers);
                for delivery in deliveries {
                    let stream = delivery.stream;
                    let batches = assignment::prepare(
                        &self.db,
                        &self.secrets,
                        &self.keys.signer.get(),
                        &delivery,
                        self.log_bytes,
                    )
                    .await?;
                    self.board.lock().spend(delivery.session, batches.iter().map(|batch| batch.assignments).sum());
                    let outlet = self.outlets.lock().get(&stream).cloned();
                    // What is not delivered goes back to the queue when its offer expires.
                    if outlet.is_some_and(|outlet| batches.into_iter().any(|batch| outlet.try_send(Ok(batch)).is_err()))
                    {
                        self.detach(stream);
                    }
                }
            }
        }
        Ok(true)
    }
}
