//! Write an Outrigger worker. A handler is an async function, and a run with `handler: NAME` calls it.
//!
//! ```no_run
//! use outrigger_worker::{Context, Worker};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! Worker::join("/var/lib/greeter", "otj_…", "greeter-1")
//!     .await?
//!     .slots(16)
//!     .handler("greet", async |context: Context| {
//!         context.stdout(format!("hello, {}\n", context.input())).await;
//!         Ok(())
//!     })
//!     .run(async { _ = tokio::signal::ctrl_c().await })
//!     .await;
//! # Ok(())
//! # }
//! ```

mod attempt;
mod backlog;
#[doc(hidden)]
pub mod clock;
mod engine;
mod ledger;
mod offers;
mod secrets;
mod session;
mod spool;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

pub use attempt::{Context, Failure, Stop};
#[doc(hidden)]
pub use backlog::{Gathering, add_reason, cut_mark, cut_reason};
#[doc(hidden)]
pub use engine::Departure;
use futures::{FutureExt, Stream, future::BoxFuture};
use outrigger_machine::{Joining, Machine};
use outrigger_proto::v1::Assignment;
#[doc(hidden)]
pub use secrets::Secrets;
use serde::Serialize;
use serde_json::Value;

/// The most runs that one worker can work on at once.
pub const MAX_SLOTS: u32 = 4096;

type Work = Arc<dyn Fn(Context) -> BoxFuture<'static, Result<Value, Failure>> + Send + Sync>;

/// The worker's directory cannot be used, or its join was refused.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] outrigger_machine::Error);

/// A machine that takes runs.
pub struct Worker {
    machine: Machine,
    slots: u32,
    handlers: BTreeMap<String, Work>,
    commands: Option<Work>,
    capabilities: Vec<String>,
    /// Each with when its lease runs out.
    adopted: Vec<(Assignment, Duration, Work)>,
}

fn boxed<T: Serialize, F: Future<Output = Result<T, Failure>> + Send + 'static>(
    work: impl Fn(Context) -> F + Send + Sync + 'static,
) -> Work {
    Arc::new(move |context| work(context).map(|result| Ok(serde_json::to_value(result?)?)).boxed())
}

impl Worker {
    /// Joins as the machine `name`, and keeps its keys in `dir`. If `dir` has joined before, the other two are not used.
    pub async fn join(dir: impl AsRef<Path>, join_token: &str, name: &str) -> Result<Self, Error> {
        let joining = || Ok(Joining { token: join_token.to_owned(), name: name.to_owned(), labels: BTreeMap::new() });
        Ok(Self::on(Machine::open(dir.as_ref(), Default::default(), joining).await?))
    }

    /// Not public: the agent's worker shares its machine with its node.
    #[doc(hidden)]
    pub fn on(machine: Machine) -> Self {
        Self {
            machine,
            slots: 1,
            handlers: BTreeMap::new(),
            commands: None,
            capabilities: Vec::new(),
            adopted: Vec::new(),
        }
    }

    /// How many runs it works on at once: 1 by default, and [`MAX_SLOTS`] at most.
    pub fn slots(self, slots: u32) -> Self {
        Self { slots: slots.min(MAX_SLOTS), ..self }
    }

    /// Adds a handler. What it returns is the run's result, as JSON of 1 MiB at most; `()` is none.
    /// If it returns an error or panics, its attempt fails.
    pub fn handler<T, F>(mut self, name: &str, handler: impl Fn(Context) -> F + Send + Sync + 'static) -> Self
    where
        T: Serialize,
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        self.handlers.insert(name.to_owned(), boxed(handler));
        self
    }

    /// Not public: how the agent runs commands and scripts.
    #[doc(hidden)]
    pub fn commands<F>(self, run: impl Fn(Context) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self { commands: Some(boxed(run)), ..self }
    }

    /// Not public: goes on with an attempt that an earlier process began, and whose lease runs out at `deadline`.
    #[doc(hidden)]
    pub fn adopt<F>(
        mut self,
        assignment: Assignment,
        deadline: Duration,
        resume: impl Fn(Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.adopted.push((assignment, deadline, boxed(resume)));
        self
    }

    /// Not public: declares something that the agent can do.
    #[doc(hidden)]
    pub fn capability(mut self, name: impl ToString) -> Self {
        self.capabilities.push(name.to_string());
        self
    }

    /// Works, and reconnects by itself, until `shutdown`. Then it stops its attempts, and reports them lost.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        self.run_until(shutdown.map(|()| Departure::Stop).into_stream()).await;
    }

    /// Not public: the same, for an agent whose commands can outlive it. A later departure takes the place of an earlier one.
    #[doc(hidden)]
    pub async fn run_until(self, departures: impl Stream<Item = Departure>) {
        let machine = self.machine.clone();
        tokio::select! {
            () = engine::run(self, departures) => {}
            never = machine.keep_renewed() => match never {},
        }
    }
}

/// Not public: for the fuzzer, what a worker would report of the spools in a directory.
#[doc(hidden)]
pub fn spooled(dir: &Path, message_limit: usize) -> impl Iterator<Item = outrigger_proto::v1::Report> {
    let mut ledger = ledger::Ledger::open(dir.to_owned());
    std::iter::from_fn(move || ledger.report(message_limit, Default::default()))
}
