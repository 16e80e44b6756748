//! Runs commands and scripts, each under a supervisor.

pub mod adoption;
pub mod engines;
pub mod order;

mod accounts;
mod handle;
mod pool;

use std::{collections::HashMap, future::pending, pin::pin, sync::Arc};

pub use accounts::{Account, Accounts};
use bytes::Bytes;
use futures::FutureExt;
pub use handle::{Supervisor, leave_jobs};
use outrigger_proto::v1::{Assignment, Output, Stream};
use outrigger_worker::{Context, Failure};
use parking_lot::Mutex;
pub use pool::{Pool, Terms};
use prost::Message;
use tokio::sync::watch;

use self::adoption::Tag;
use crate::supervisor::{Launch, Order, Outcome, SAFE_STEP_BYTES, Stop};

/// By job, the runs that control has placed here and that are at work. A job that this machine fires minds them.
#[derive(Clone, Default)]
pub struct PlacedRuns(Arc<Mutex<HashMap<String, Vec<String>>>>);

struct Placed<'a>(&'a PlacedRuns, &'a Assignment);

impl PlacedRuns {
    pub fn first_of(&self, job: &str) -> Option<String> {
        self.0.lock().get(job)?.first().cloned()
    }

    fn add<'a>(&'a self, assignment: &'a Assignment) -> Placed<'a> {
        self.0.lock().entry(assignment.job.clone()).or_default().push(assignment.run.clone());
        Placed(self, assignment)
    }
}

impl Drop for Placed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|_, runs| {
            runs.retain(|run| *run != self.1.run);
            !runs.is_empty()
        });
    }
}

pub struct Runner {
    pub accounts: Arc<Accounts>,
    pub pool: Pool,
    pub placed: PlacedRuns,
}

impl Runner {
    async fn launch(&self, context: &Context, user: &str, launch: Launch) -> Result<Supervisor, Failure> {
        if context.stopped().now_or_never().is_some() {
            return Err(Failure::new("it was stopped before it began"));
        }
        let deadline = *context.lease().borrow();
        self.pool.launch(user, launch, Some(deadline)).await.map_err(Failure::new)
    }

    pub async fn run(self: Arc<Self>, context: Context) -> Result<(), Failure> {
        let Assignment { fence, run, job, user, lost_after_ms, timeout_ms, log_limit, traceparent, .. } =
            context.assignment();
        let account = self.accounts.choose(user).map_err(accounts::refusal)?;
        let attempt = Assignment {
            fence: *fence,
            run: run.clone(),
            job: job.clone(),
            lost_after_ms: *lost_after_ms,
            traceparent: traceparent.clone(),
            ..Assignment::default()
        };
        let launch = Launch {
            tag: Tag { attempt: Some(attempt), ..Tag::default() }.encode_to_vec(),
            timeout_ms: *timeout_ms,
            output_limit: *log_limit,
            ..order::of_attempt(&context, account)
        };
        let (supervisor, user) = (self.launch(&context, &account.name, launch).await?, account.name.clone());
        self.attend(context, supervisor, user).await
    }

    /// Follows an attempt's job to its end. The supervisor holds that end until the worker can no longer lose it.
    pub async fn attend(
        self: Arc<Self>,
        context: Context,
        mut supervisor: Supervisor,
        user: String,
    ) -> Result<(), Failure> {
        let placed = Some(context.assignment()).filter(|it| !it.job.is_empty()).map(|it| self.placed.add(it));
        let place = |chunk: Output| context.place(chunk);
        let Outcome { end, left_nothing, .. } = direct(&mut supervisor, &context, context.let_outlive(), place).await;
        drop(placed);
        context.conclude(end, move || self.pool.release(&user, supervisor, left_nothing));
        Ok(())
    }

    /// For a job that ends with the agent. `write` gets its stdout.
    async fn supervise(
        &self,
        context: &Context,
        user: &str,
        launch: Launch,
        write: impl Fn(Bytes),
    ) -> Result<(), Failure> {
        let (mut supervisor, safe) = (self.launch(context, user, launch).await?, watch::Sender::new(0));
        let pass = |chunk: Output| {
            safe.send_replace(chunk.offset + chunk.data.len() as u64);
            let stderr = if chunk.stream() == Stream::Stdout { None } else { Some(chunk.data.clone()) };
            if stderr.is_none() {
                write(chunk.data);
            }
            context.stderr(stderr.unwrap_or_default())
        };
        let Outcome { end, left_nothing, ended_unasked, .. } =
            direct(&mut supervisor, context, safe.subscribe(), pass).await;
        if ended_unasked {
            context.ended_in_time();
        }
        self.pool.release(user, supervisor, left_nothing);
        match end.exit_code {
            None => Err(Failure::lost(end.reason)),
            Some(0) => Ok(()),
            Some(code) => Err(Failure::new(end.reason).with_exit_code(code)),
        }
    }
}

/// Tells a job's supervisor of each renewal, of a stop and of the output that is safe, until the job has ended.
async fn direct<F: Future<Output = ()>>(
    Supervisor { orders, reports }: &mut Supervisor,
    context: &Context,
    mut safe: watch::Receiver<u64>,
    write: impl Fn(Output) -> F,
) -> Outcome {
    let tell = async {
        let (mut lease, mut stopped, mut told_safe) = (context.lease(), pin!(context.stopped().fuse()), 0);
        loop {
            let order = tokio::select! {
                why = &mut stopped => Order::from(match why {
                    outrigger_worker::Stop::Cancelled => Stop::Cancelled,
                    outrigger_worker::Stop::TimedOut => Stop::TimedOut,
                    _ => Stop::Shutdown,
                }),
                Ok(()) = lease.changed() => Order { deadline_ms: lease.borrow().as_millis() as u64, ..Order::default() },
                Ok(safe_through) = safe.wait_for(|safe| *safe >= told_safe + SAFE_STEP_BYTES).map(|safe| safe.map(|safe| *safe)) => {
                    Order { safe_through, ..Order::default() }
                }
                else => pending().await,
            };
            told_safe = told_safe.max(order.safe_through);
            orders.send(&order).await;
        }
    };
    let listen = async {
        loop {
            let news = reports.next().await;
            for chunk in news.output {
                write(chunk).await;
            }
            if let Some(outcome) = news.outcome {
                return outcome;
            }
        }
    };
    tokio::select! {
        outcome = listen => outcome,
        never = tell => never,
    }
}
