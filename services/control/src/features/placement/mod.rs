//! Places queued runs on the worker sessions that ask for work.

mod assignment;
mod backlog;
mod board;
mod choice;
mod template;
mod wording;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use assignment::EngineInput;
pub use backlog::Backlog;
pub use board::Need;
pub use choice::{Choices, Unplaced};
use outrigger_db::{Db, Hint, parse_stored, queue::Placed};
use outrigger_model::Kind;
pub use outrigger_orders::run_names::name as run_name;
use outrigger_proto::internal::v1::{DispatchResponse, Want};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
pub use template::{LATE_AFTER, Template};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep_until},
};
use tonic::Status;
pub use wording::{SCHEDULE, json_unless_empty, request_in_words, scheduled_note};

use self::board::Board;
use crate::{features::context::Context, store::sweep::Sweep};

/// Finds retries that have come due, and runs whose hint was lost.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// Finds new labels whose hint was lost.
const WORKERS_INTERVAL: Duration = Duration::from_secs(10);
/// A survey passes the same dead rows as a claim. One that takes longer than this has passed many.
const MANY_DEAD_ROWS: Duration = Duration::from_millis(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub type Outlet = mpsc::Sender<Result<DispatchResponse, Status>>;

pub struct Placer {
    context: Context,
    db: Db,
    engine_input: Box<dyn EngineInput>,
    board: Mutex<Board>,
    /// The streams of the ingresses, by a number of ours.
    outlets: Mutex<HashMap<u64, Outlet>>,
    changed: Notify,
    waits: Histogram,
    log_bytes: u64,
    offer_timeout: Duration,
}

impl Placer {
    pub fn start(context: &Context, engine_input: impl EngineInput + 'static) -> Arc<Self> {
        let Context { lifecycle, config, db, .. } = context;
        let placer = Arc::new(Self {
            log_bytes: config.limits.log_bytes,
            offer_timeout: config.recovery.offer_timeout.get(),
            db: db.clone(),
            context: context.clone(),
            engine_input: Box::new(engine_input),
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
        let mut queue = self.db.hints().receiver(&[Hint::Queue]);
        let mut fleet = self.db.hints().receiver(&[Hint::Changed(Kind::Machine)]);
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
            let readable = changed.into_iter().filter_map(|(session, worker)| match worker.transpose() {
                Ok(worker) => Some((session, worker)),
                Err(error) => {
                    self.board.lock().unreadable(session);
                    tracing::error!(%error, "a machine is given no runs");
                    None
                }
            });
            let readable = readable.collect();
            self.board.lock().loaded(readable);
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
                if let Some((project, spec)) = head.first {
                    match parse_stored(&spec, || "the spec of a queued run".into()) {
                        Ok(spec) => {
                            self.board.lock().queued(Arc::new(Need::in_lane(head.lane, &project, &spec)), head.due)
                        }
                        Err(error) => tracing::error!(project, %error, "a run is not placed"),
                    }
                }
                self.board.lock().begins_at(head.lane, head.due);
            }
        }

        let plan = self.board.lock().plan();
        if plan.claims.is_empty() {
            return Ok(false);
        }
        // A floor hides an older run of another replica until the next survey, so it is used only where it pays.
        let floors = if survey.took > MANY_DEAD_ROWS { &plan.floors[..] } else { &[] };
        match self.db.place(&plan.claims, floors, &plan.chosen, self.offer_timeout, self.log_bytes).await? {
            Placed::Stale(sessions) => self.board.lock().stale(&sessions),
            Placed::Offers(offers) => {
                offers
                    .iter()
                    .for_each(|offer| self.waits.observe(offer.due.elapsed().unwrap_or_default().as_secs_f64()));
                let deliveries = self.board.lock().placed(&plan, offers);
                for delivery in deliveries {
                    let stream = delivery.stream;
                    let batches =
                        assignment::prepare(&self.context, &*self.engine_input, &delivery, self.log_bytes).await?;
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
