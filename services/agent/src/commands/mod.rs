//! Runs commands and scripts, each under a supervisor.

pub mod engines;

mod accounts;
mod order;
mod pool;

use std::{io, os::fd::AsFd, pin::pin, sync::Arc};

pub use accounts::Accounts;
use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use outrigger_worker::{Context, Failure, clock};
pub use pool::Pool;
use tokio::{io::AsyncReadExt, net::unix::pipe::Receiver};
use tokio_util::sync::CancellationToken;

use self::pool::Supervisor;
use crate::supervisor::{Launch, Link, Order, Outcome, tree};

const READ_BYTES: usize = 64 * 1024;
/// The most that a pipe can hold, and so the most that a command can have left in one.
const PIPE_BYTES: usize = 1024 * 1024;

pub struct Runner {
    pub accounts: Accounts,
    pub pool: Pool,
}

impl Runner {
    pub async fn run(self: Arc<Self>, context: Context) -> Result<(), Failure> {
        let account = self.accounts.choose(&context.assignment().user)?;
        self.supervise(&context, account, order::launch(&context, account), |data| context.stdout(data)).await
    }

    /// `write` gets its stdout.
    async fn supervise<F: Future<Output = ()>>(
        &self,
        context: &Context,
        account: &accounts::Account,
        launch: Launch,
        write: impl Fn(Bytes) -> F,
    ) -> Result<(), Failure> {
        if context.stopped().now_or_never().is_some() {
            return Err(Failure::new("it was stopped before it began"));
        }
        let started = self.pool.take(account);
        let mut supervisor = started.map_err(|error| Failure::new(format!("cannot start a supervisor: {error}")))?;
        let (Supervisor { process, link, stdout, stderr }, ended) = (&mut supervisor, CancellationToken::new());
        let direct = async {
            let outcome = direct(link, process.id(), launch, context).await;
            if let (Err(_), Some(session)) = (&outcome, process.id()) {
                tree::kill_session(session as i32).await;
            }
            ended.cancel();
            outcome
        };
        let (outcome, (), ()) =
            tokio::join!(direct, forward(stdout, &ended, write), forward(stderr, &ended, |data| context.stderr(data)));

        let Outcome { exit_code, reason, lost, left_nothing, ended_unasked, left_behind } =
            outcome.map_err(|_| Failure::lost("its supervisor died"))?;
        if ended_unasked {
            context.ended_in_time();
        }
        if !left_behind.is_empty() {
            context.remark(format!("what it left running was killed: {left_behind}")).await;
        }
        if left_nothing {
            self.pool.put_back(account, supervisor);
        }
        match exit_code {
            _ if lost => Err(Failure::lost(reason)),
            0 => Ok(()),
            code => Err(Failure::new(reason).with_exit_code(code)),
        }
    }
}

/// Starts a job, and tells its supervisor of each renewal and of a stop, until it has ended.
async fn direct(link: &mut Link, pid: Option<u32>, launch: Launch, context: &Context) -> io::Result<Outcome> {
    let (mut lease, mut stopped) = (context.lease(), pin!(context.stopped().fuse()));
    let mut order = Order { launch: Some(launch), ..Order::default() };
    loop {
        let deadline = *lease.borrow_and_update();
        order.deadline_ms = deadline.as_millis() as u64;
        // A supervisor that has been stopped would let its job outlast the lease.
        pid.inspect(|pid| _ = kill(Pid::from_raw(*pid as i32), Signal::SIGCONT));
        link.send(&order).await?;
        order.launch = None;
        let left = deadline.checked_sub(clock::now());
        tokio::select! {
            outcome = link.receive() => return outcome,
            _ = &mut stopped => order.terminate = true,
            Ok(()) = lease.changed() => {}
            () = tokio::time::sleep(left.unwrap_or_default()), if left.is_some() => {}
        }
    }
}

/// Passes on what a pipe gives, and once the job has ended, what it still holds.
async fn forward<F: Future<Output = ()>>(pipe: &mut Receiver, ended: &CancellationToken, write: impl Fn(Bytes) -> F) {
    let mut buffer = BytesMut::new();
    while !ended.is_cancelled() {
        buffer.reserve(READ_BYTES);
        match ended.run_until_cancelled(pipe.read_buf(&mut buffer)).await {
            Some(Ok(0) | Err(_)) => return,
            Some(Ok(_)) => write(buffer.split().freeze()).await,
            None => {}
        }
    }
    // The pipe does not block. It is read directly, since tokio may not have heard yet that it is readable.
    let (mut left, mut buffer) = (PIPE_BYTES, vec![0; READ_BYTES]);
    while left > 0
        && let Ok(bytes @ 1..) = nix::unistd::read(pipe.as_fd(), &mut buffer)
    {
        left = left.saturating_sub(bytes);
        write(Bytes::copy_from_slice(&buffer[..bytes])).await;
    }
}
