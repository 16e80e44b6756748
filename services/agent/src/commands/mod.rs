//! Runs commands and scripts, each in a process group of its own.

mod accounts;
mod launch;

use std::{
    os::{fd::AsFd, unix::process::ExitStatusExt},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

pub use accounts::Accounts;
use bytes::{Bytes, BytesMut};
use futures::FutureExt;
pub use launch::Runner;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use outrigger_worker::{Context, Failure};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::sync::CancellationToken;

/// From SIGTERM to SIGKILL.
const TERM_GRACE: Duration = Duration::from_secs(10);
/// How long what a command leaves in its group may go on: time for a `tee` to flush, or for a daemon to leave.
const LINGER: Duration = Duration::from_secs(2);
const READ_BYTES: usize = 64 * 1024;
/// The most that a pipe can hold, and so the most that a command can have left in one.
const PIPE_BYTES: usize = 1024 * 1024;

/// Whatever ends the attempt, nothing of its group stays behind.
struct Group(Pid);

impl Group {
    /// Nothing announces this, so it is polled.
    async fn emptied(&self) {
        while killpg(self.0, None).is_ok() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

impl Runner {
    pub async fn run(self: Arc<Self>, context: Context) -> Result<(), Failure> {
        if context.stopped().now_or_never().is_some() {
            return Err(Failure::new("it was stopped before it began"));
        }
        let (mut child, _script) = self.launch(&context)?;
        let group = Group(Pid::from_raw(child.id().ok_or_else(|| Failure::new("the process vanished"))? as i32));
        let (stdout, stderr, exited) = (child.stdout.take(), child.stderr.take(), CancellationToken::new());

        let wait = async {
            let terminate = async {
                context.stopped().await;
                let _ = killpg(group.0, Signal::SIGTERM);
                tokio::time::sleep(TERM_GRACE).await;
                let _ = killpg(group.0, Signal::SIGKILL);
                std::future::pending().await
            };
            let finish = async {
                let status = child.wait().await;
                // A shell dies of SIGTERM at once, and its children still have their grace.
                let patience = if context.stopped().now_or_never().is_some() { TERM_GRACE } else { LINGER };
                let _ = tokio::time::timeout(patience, group.emptied()).await;
                status
            };
            let status = tokio::select! {
                status = finish => status,
                never = terminate => never,
            };
            drop(group);
            exited.cancel();
            status
        };
        let (status, (), ()) = tokio::join!(
            wait,
            forward(stdout, &exited, |data| context.stdout(data)),
            forward(stderr, &exited, |data| context.stderr(data))
        );
        outcome(status?)
    }
}

/// Passes on what a pipe gives. Once the command has exited that is only what the pipe holds, since a process that
/// left the group may keep it open for ever.
async fn forward<F: Future<Output = ()>>(
    pipe: Option<impl AsyncRead + AsFd + Unpin>,
    exited: &CancellationToken,
    write: impl Fn(Bytes) -> F,
) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = BytesMut::new();
    while !exited.is_cancelled() {
        buffer.reserve(READ_BYTES);
        match exited.run_until_cancelled(pipe.read_buf(&mut buffer)).await {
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

fn outcome(status: ExitStatus) -> Result<(), Failure> {
    match (status.code(), status.signal()) {
        (Some(0), _) => Ok(()),
        (Some(code), _) => Err(Failure::new(format!("it exited with code {code}")).with_exit_code(code)),
        (None, signal) => {
            let number = signal.unwrap_or_default();
            let name = Signal::try_from(number).map_or_else(|_| number.to_string(), |signal| signal.to_string());
            Err(Failure::new(format!("it was killed by signal {name}")).with_exit_code(128 + number))
        }
    }
}
