//! Ends a reply that its caller has stopped reading, so that its slot goes to another.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::StreamExt;
use http_body::{Body, Frame};
use outrigger_tunnel::Broken;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::reply::Reply;

/// A body is not polled while its caller reads nothing, so only a task of its own can end it.
pub struct Watched {
    state: Arc<Mutex<State>>,
    _watchdog: AbortOnDropHandle<()>,
}

struct State {
    reply: Reply,
    /// Absent while it is the origin that is waited for.
    unread_since: Option<Instant>,
}

impl Watched {
    pub fn new(reply: Reply, patience: Duration) -> Self {
        let state = Arc::new(Mutex::new(State { reply, unread_since: Some(Instant::now()) }));
        Self { _watchdog: AbortOnDropHandle::new(tokio::spawn(watch(state.clone(), patience))), state }
    }

    pub fn poll_frame(&self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let mut state = self.state.lock();
        let polled = Pin::new(&mut state.reply).poll_frame(context);
        state.unread_since = polled.is_ready().then(Instant::now);
        polled
    }

    pub fn is_end_stream(&self) -> bool {
        self.state.lock().reply.is_end_stream()
    }
}

impl Drop for Watched {
    /// The aborted task lets go of its share only later, and the slot must be free before the caller asks again.
    fn drop(&mut self) {
        self.state.lock().reply = Reply::own("");
    }
}

async fn watch(state: Arc<Mutex<State>>, patience: Duration) {
    loop {
        let deadline = {
            let mut state = state.lock();
            let deadline = state.unread_since.unwrap_or_else(Instant::now) + patience;
            if deadline <= Instant::now() {
                let stalled = futures::stream::iter([Err(Broken::new("the caller stopped reading"))]);
                state.reply =
                    if state.reply.is_end_stream() { Reply::own("") } else { Reply::Streamed(stalled.boxed()) };
                return;
            }
            deadline
        };
        sleep_until(deadline).await;
    }
}
