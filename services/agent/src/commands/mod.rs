//! Runs commands and scripts, each under a supervisor.

pub mod adoption;
pub mod engines;
pub mod folders;
pub mod order;

mod accounts;
mod artifacts;
mod handle;
mod pool;

use std::{collections::HashMap, future::pending, path::PathBuf, pin::pin, sync::Arc};

pub use accounts::{Account, Accounts};
use bytes::Bytes;
use futures::FutureExt;
pub use handle::{Supervisor, leave_jobs};
use outrigger_machine::Machine;
use outrigger_proto::v1::{Assignment, Output, Stream};
use outrigger_worker::{Context, Failure};
use parking_lot::Mutex;
pub use pool::{Pool, Terms};
use prost::Message;
use tokio::sync::{mpsc, watch};

use self::{adoption::Tag, folders::Folders};
use crate::supervisor::{Launch, Order, Outcome, SAFE_STEP_BYTES, Stop, Variable};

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
    pub machine: Machine,
    /// Where the folders of attempts are.
    pub attempts: PathBuf,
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
        let mut launch =
            Launch { timeout_ms: *timeout_ms, output_limit: *log_limit, ..order::of_attempt(&context, account) };
        let folders = self.make_folders(context.assignment(), &mut launch)?;
        let attempt = Assignment {
            fence: *fence,
            run: run.clone(),
            job: job.clone(),
            lost_after_ms: *lost_after_ms,
            traceparent: traceparent.clone(),
            folders: context.assignment().folders.filter(|_| folders.is_some()),
            ..Assignment::default()
        };
        let owner = account.other.clone().filter(|_| folders.is_some());
        launch.tag = Tag { attempt: Some(attempt), user: owner, ..Tag::default() }.encode_to_vec();
        let waits = launch.waits;
        let (supervisor, user) = (self.launch(&context, &account.name, launch).await?, account.name.clone());
        self.attend(context, supervisor, user, folders, waits).await
    }

    /// A job that is not known to need them runs without them on a full disk, which it may be there to mend.
    fn make_folders(&self, assignment: &Assignment, launch: &mut Launch) -> Result<Option<Folders>, Failure> {
        let Some(wanted) = assignment.folders else { return Ok(None) };
        let folders = Folders::of(&self.attempts, assignment, launch.user.clone());
        match folders.make(wanted.has_inputs) {
            Err(error) if wanted.are_needed => {
                return Err(Failure::new(format!("its folders cannot be made: {error}")));
            }
            Err(_) => return Ok(None),
            Ok(()) => {}
        }
        let bytes = |path: PathBuf| path.into_os_string().into_encoded_bytes();
        launch.env.extend(folders.variables().map(|(name, path)| Variable {
            name: name.into(),
            value: bytes(path),
            is_secret: false,
        }));
        launch.output_file = if wanted.is_step { bytes(folders.output_file()) } else { Vec::new() };
        (launch.waits, launch.artifacts) = (wanted.has_inputs, bytes(folders.of_artifacts()));
        Ok(Some(folders))
    }

    /// Follows an attempt's job to its end, from its inputs if it `waits` for those. The supervisor holds that end until the
    /// worker can no longer lose it.
    pub async fn attend(
        self: Arc<Self>,
        context: Context,
        mut supervisor: Supervisor,
        user: String,
        folders: Option<Folders>,
        waits: bool,
    ) -> Result<(), Failure> {
        let placed = Some(context.assignment()).filter(|it| !it.job.is_empty()).map(|it| self.placed.add(it));
        let (folders, (orders, others)) = (folders.map(Arc::new), mpsc::unbounded_channel());
        let prepare = async {
            if let Some(folders) = folders.as_ref().filter(|_| waits) {
                artifacts::fetch(&self.machine, &context, folders, orders).await;
            }
            pending().await
        };
        let Outcome { mut end, left_nothing, withholds_artifacts, .. } = tokio::select! {
            outcome = direct(&mut supervisor, &context, context.let_outlive(), others, |chunk| context.place(chunk)) => outcome,
            never = prepare => never,
        };
        drop(placed);
        if let Some(folders) = folders.as_ref().filter(|_| !withholds_artifacts) {
            artifacts::store(&self.machine, &context, folders, &mut end).await;
        }
        context.conclude(end, move || {
            self.pool.release(&user, supervisor, left_nothing);
            folders.inspect(|folders| folders.settle());
        });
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
            direct(&mut supervisor, context, safe.subscribe(), mpsc::unbounded_channel().1, pass).await;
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

/// Tells a job's supervisor of each renewal, of a stop, of the output that is safe and of any `others`, until the job has ended.
async fn direct<F: Future<Output = ()>>(
    Supervisor { orders, reports }: &mut Supervisor,
    context: &Context,
    mut safe: watch::Receiver<u64>,
    mut others: mpsc::UnboundedReceiver<Order>,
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
                Some(order) = others.recv() => order,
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
