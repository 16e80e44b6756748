//! One attempt: what its handler is given, and how the handler's end becomes a result.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use outrigger_proto::v1::{
    Assignment, End, Stream, assignment,
    end::{Outcome, Stdout},
};
use outrigger_telemetry::step;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Semaphore, mpsc, watch};

use crate::{Work, ledger::Key, secrets::Secrets};

/// How much of an attempt's output may be in memory. Only if the disk takes none does writing wait for long.
const OUTPUT_BYTES: usize = 2 * 1024 * 1024;
const MAX_RESULT_BYTES: usize = 1024 * 1024;
const WRITE_BYTES: usize = 64 * 1024;
/// How long a handler has to return after it is told to stop. The agent's commands get 10 seconds of that.
const STOP_GRACE: Duration = Duration::from_secs(12);

/// Why an attempt is to stop.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The run was cancelled.
    Cancelled,
    /// The run's `timeout` has passed.
    TimedOut,
    /// The worker is shutting down.
    Shutdown,
    /// It no longer holds the lease, and another attempt may be running. Its handler is dropped at once.
    Lost,
}

/// Why an attempt failed. Any error converts into one.
#[derive(Clone, Debug)]
pub struct Failure {
    reason: String,
    exit_code: Option<i32>,
    lost: bool,
}

impl Failure {
    /// `reason` becomes the run's `status.reason`.
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), exit_code: None, lost: false }
    }

    /// Not public: the work was ended from outside, and may have been done.
    #[doc(hidden)]
    pub fn lost(reason: impl Into<String>) -> Self {
        Self { lost: true, ..Self::new(reason) }
    }

    /// Gives the run an exit code too.
    pub fn with_exit_code(self, exit_code: i32) -> Self {
        Self { exit_code: Some(exit_code), ..self }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error.to_string())
    }
}

/// What attempts tell the worker's loop.
pub(crate) enum Event {
    Output(Key, Stream, Bytes),
    /// Output that has its offset already.
    Placed(Key, outrigger_proto::v1::Output),
    Ended(Key, End),
}

/// The worker's hold on an attempt that runs.
pub(crate) struct Controls {
    stop: watch::Sender<Option<Stop>>,
    /// One permit for each byte of output.
    pub room: Semaphore,
    /// When the lease runs out.
    pub lease: watch::Sender<Duration>,
    /// The output before this offset would outlive the process.
    pub safe_through: watch::Sender<u64>,
    /// Its work would outlive the process too.
    pub can_be_left: AtomicBool,
    /// Its end, where its work has worked that out.
    conclusion: Mutex<Option<End>>,
    on_settled: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    grace: Mutex<Duration>,
}

impl Controls {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            stop: watch::Sender::new(None),
            room: Semaphore::new(OUTPUT_BYTES),
            lease: Default::default(),
            safe_through: Default::default(),
            can_be_left: AtomicBool::new(false),
            conclusion: Mutex::default(),
            on_settled: Mutex::default(),
            grace: Mutex::new(STOP_GRACE),
        })
    }

    /// The first reason stands, except that a lost lease overrides any.
    pub fn stop(&self, why: Stop) {
        self.stop.send_modify(|stop| *stop = if why == Stop::Lost { Some(why) } else { stop.take().or(Some(why)) });
    }

    /// Its end is stored or spooled, or nobody wants it.
    pub fn settle(&self) {
        let settled = self.on_settled.lock().take();
        settled.into_iter().for_each(|settled| settled());
    }

    async fn until(&self, wanted: impl Fn(&Stop) -> bool) -> Stop {
        let mut stop = self.stop.subscribe();
        stop.wait_for(|stop| stop.as_ref().is_some_and(&wanted))
            .await
            .ok()
            .and_then(|stop| stop.clone())
            .unwrap_or(Stop::Lost)
    }
}

/// What a handler is given.
#[derive(Clone)]
pub struct Context {
    pub(crate) key: Key,
    pub(crate) assignment: Arc<Assignment>,
    pub(crate) controls: Arc<Controls>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) events: mpsc::UnboundedSender<Event>,
    pub(crate) traceparent: String,
}

impl Context {
    /// The run's name.
    pub fn run(&self) -> &str {
        &self.assignment.run
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.assignment.fence.unwrap_or_default().attempt as u32
    }

    /// The run's `input`.
    pub fn input(&self) -> Value {
        match &self.assignment.work {
            Some(assignment::Work::Handler(handler)) => serde_json::from_str(&handler.input).unwrap_or_default(),
            _ => Value::Null,
        }
    }

    /// A variable of the run's `env`.
    pub fn env(&self, name: &str) -> Option<&str> {
        self.assignment.env.get(name).map(String::as_str)
    }

    /// The run's `secrets`: each variable with its value. Output that holds a value gets `***` in its place.
    pub fn secrets(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.secrets.values.iter().map(|(name, value)| (name.as_str(), &value[..]))
    }

    /// The W3C Trace Context to put the handler's own spans under, if the run is in a trace.
    pub fn traceparent(&self) -> Option<&str> {
        Some(&*self.traceparent).filter(|parent| !parent.is_empty())
    }

    /// Not public: all that control signed.
    #[doc(hidden)]
    pub fn assignment(&self) -> &Assignment {
        &self.assignment
    }

    /// Not public: when the lease runs out, on [`crate::clock`].
    #[doc(hidden)]
    pub fn lease(&self) -> watch::Receiver<Duration> {
        self.controls.lease.subscribe()
    }

    /// Not public: the work itself had ended before any timeout, which only cut its cleaning up short.
    #[doc(hidden)]
    pub fn ended_in_time(&self) {
        self.controls.stop.send_if_modified(|stop| stop.take_if(|stop| *stop == Stop::TimedOut).is_some());
    }

    /// Not public: gives the handler more time to return once it is told to stop.
    #[doc(hidden)]
    pub fn extend_grace(&self, more: Duration) {
        *self.controls.grace.lock() += more;
    }

    /// Not public: from now on the work goes on if this process leaves. Gives how much of its output it need not keep.
    #[doc(hidden)]
    pub fn let_outlive(&self) -> watch::Receiver<u64> {
        self.controls.can_be_left.store(true, Ordering::Relaxed);
        self.controls.safe_through.subscribe()
    }

    /// Not public: adds output that is masked and cut already, and has its offset.
    #[doc(hidden)]
    pub async fn place(&self, chunk: outrigger_proto::v1::Output) {
        let Ok(room) = self.controls.room.acquire_many(chunk.data.len() as u32).await else { return };
        room.forget();
        let _ = self.events.send(Event::Placed(self.key, chunk));
    }

    /// Not public: the attempt ends so, whatever its handler returns. `settled` is called once that can no longer be lost.
    #[doc(hidden)]
    pub fn conclude(&self, end: End, settled: impl FnOnce() + Send + 'static) {
        *self.controls.conclusion.lock() = Some(end);
        *self.controls.on_settled.lock() = Some(Box::new(settled));
    }

    /// Not public: an engine's reply, which reaches control however the attempt ends.
    #[doc(hidden)]
    pub fn tell_control(&self, sealed: &[u8]) {
        for part in sealed.chunks(WRITE_BYTES) {
            let _ = self.events.send(Event::Output(self.key, Stream::Sealed, Bytes::copy_from_slice(part)));
        }
    }

    /// Adds to the run's output. What cannot be sent now goes to the worker's directory.
    pub async fn stdout(&self, data: impl Into<Bytes>) {
        self.write(Stream::Stdout, data.into()).await;
    }

    /// The same, for the run's other stream.
    pub async fn stderr(&self, data: impl Into<Bytes>) {
        self.write(Stream::Stderr, data.into()).await;
    }

    async fn write(&self, stream: Stream, data: Bytes) {
        let mut data = self.secrets.mask(stream, data, false);
        while !data.is_empty() {
            let part = data.split_to(data.len().min(WRITE_BYTES));
            let Ok(room) = self.controls.room.acquire_many(part.len() as u32).await else { return };
            room.forget();
            let _ = self.events.send(Event::Output(self.key, stream, part));
        }
    }

    /// Waits until the attempt is to stop. A handler that has not returned 12 seconds later is dropped.
    pub async fn stopped(&self) -> Stop {
        self.controls.until(|_| true).await
    }
}

/// Runs an attempt to its end.
pub(crate) async fn run(work: Result<Work, String>, mut context: Context) {
    let step = step!(
        &context.assignment.traceparent,
        "attempt",
        outrigger.run = context.run(),
        outrigger.attempt = i64::from(context.attempt())
    );
    context.traceparent = step.traceparent();
    let end = step.over(work_through(work, &context)).await;
    if end.outcome() != Outcome::Succeeded {
        step.fail(&end.reason);
    }
    let _ = context.events.send(Event::Ended(context.key, end));
}

/// Adds what a handler returned to its output. It never waits, since the attempt can no longer be stopped.
/// Says whether a secret was masked in it.
fn keep(mut value: Value, context: &Context) -> Result<bool, Failure> {
    if value.is_null() {
        return Ok(false);
    }
    let plain = context.secrets().next().map(|_| value.clone());
    context.secrets.mask_json(&mut value);
    let text = value.to_string();
    if text.len() > MAX_RESULT_BYTES {
        return Err(Failure::new(format!(
            "its result has {} bytes, which is more than the limit of 1 MiB",
            text.len()
        )));
    }
    for part in text.as_bytes().chunks(WRITE_BYTES) {
        let _ = context.events.send(Event::Output(context.key, Stream::Result, Bytes::copy_from_slice(part)));
    }
    Ok(plain.is_some_and(|plain| plain != value))
}

async fn work_through(work: Result<Work, String>, context: &Context) -> End {
    tracing::debug!(run = context.run(), attempt = context.attempt(), "an attempt began");
    let (controls, timeout) = (&context.controls, Duration::from_millis(context.assignment.timeout_ms));
    let handle = async {
        let work = work.map_err(Failure::new)?;
        AssertUnwindSafe(async { work(context.clone()).await })
            .catch_unwind()
            .await
            .unwrap_or_else(|_| Err(Failure::new("the handler panicked")))
    };
    let give_up = async {
        tokio::select! {
            () = tokio::time::sleep(timeout), if !timeout.is_zero() => controls.stop(Stop::TimedOut),
            _ = context.stopped() => {}
        }
        let grace = *controls.grace.lock();
        let _ = tokio::time::timeout(grace, controls.until(|stop| *stop == Stop::Lost)).await;
    };
    let result = tokio::select! {
        biased;
        result = handle => result,
        () = give_up => Err(Failure::new("it did not stop")),
    };

    if let Some(end) = controls.conclusion.lock().take() {
        tracing::debug!(run = context.run(), attempt = context.attempt(), outcome = ?end.outcome(), "an attempt ended");
        return End { fence: context.assignment.fence, traceparent: context.traceparent.clone(), ..end };
    }
    for stream in [Stream::Stdout, Stream::Stderr] {
        let held_back = context.secrets.mask(stream, Bytes::new(), true);
        if !held_back.is_empty() {
            let _ = context.events.send(Event::Output(context.key, stream, held_back));
        }
    }
    let stop = controls.stop.borrow().clone();
    let result = match result {
        Ok(value) if stop.is_none() => keep(value, context),
        other => other.map(|_| false),
    };
    let is_masked = context.secrets.has_masked_stdout() || matches!(result, Ok(true));
    let exit_code = result.as_ref().map_or_else(|failure| failure.exit_code, |_| Some(0));
    let (outcome, reason) = match (stop, result) {
        (None, Ok(_)) => (Outcome::Succeeded, String::new()),
        (None, Err(failure)) if failure.lost => (Outcome::Lost, failure.reason),
        (None, Err(failure)) => (Outcome::Failed, context.secrets.mask_text(failure.reason)),
        (Some(Stop::Cancelled), _) => (Outcome::Cancelled, String::new()),
        (Some(Stop::TimedOut), _) => (Outcome::TimedOut, format!("it ran for longer than its timeout of {timeout:?}")),
        (Some(Stop::Shutdown), _) => (Outcome::Lost, "its worker was shut down".into()),
        (Some(Stop::Lost), _) => (Outcome::Lost, "its worker was cut off for longer than lostAfter".into()),
    };
    tracing::debug!(run = context.run(), attempt = context.attempt(), ?outcome, "an attempt ended");
    End {
        fence: context.assignment.fence,
        stdout: if is_masked { Stdout::Masked } else { Stdout::Whole }.into(),
        outcome: outcome.into(),
        exit_code,
        reason,
        traceparent: context.traceparent.clone(),
    }
}
