//! Tasks with an owner, who ends them and hears of their failure.

use std::{fmt::Display, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::Admission;

/// After a round that failed, so that a hint cannot make a hot loop of it.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Tasks {
    tracker: TaskTracker,
    stop: CancellationToken,
    /// The first failure among the loops of the service.
    failure: Arc<watch::Sender<Option<String>>>,
}

/// What a round of background work says of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// There is more to do now.
    Again,
    /// There will be after this time.
    Within(Duration),
    /// Without a hint, the next round is to wait this long at least.
    Resting(Duration),
    Idle,
}

impl Pace {
    pub fn again_if(more: bool) -> Self {
        if more { Self::Again } else { Self::Idle }
    }
}

/// Ends `work` when `stop` is cancelled. The token's own wrapper has room for three copies of a future, so it gets a box.
pub(crate) fn until(stop: CancellationToken, work: impl Future<Output = ()>) -> impl Future<Output = ()> {
    stop.run_until_cancelled_owned(Box::pin(work)).map(drop)
}

impl Tasks {
    pub(crate) fn new() -> Self {
        Self { tracker: TaskTracker::new(), stop: CancellationToken::new(), failure: Arc::default() }
    }

    /// Tasks that are stopped on their own, but whose failure is this service's too.
    pub(crate) fn sibling(&self) -> Self {
        Self { failure: self.failure.clone(), ..Self::new() }
    }

    /// Work for one call or connection. If it panics, only that fails.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(until(self.stop.clone(), work));
    }

    /// Work for as long as the service lives. If it ends, the service fails.
    pub fn spawn_loop(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        let failure = self.failure.clone();
        self.spawn(async move {
            let how = if AssertUnwindSafe(work).catch_unwind().await.is_ok() { "ended" } else { "panicked" };
            failure.send_modify(|first| _ = first.get_or_insert(format!("the {name} loop {how}")));
        });
    }

    /// Repeats a round while the service is working: on each hint, and every `period` in case a hint was lost.
    pub fn every<F, E>(
        &self,
        name: &'static str,
        admission: Admission,
        period: Duration,
        mut hint: Option<watch::Receiver<()>>,
        mut round: impl FnMut() -> F + Send + 'static,
    ) where
        F: Future<Output = Result<Pace, E>> + Send,
        E: Display + Send,
    {
        self.spawn_loop(name, async move {
            loop {
                admission.working().await;
                let pause = match round().await {
                    Ok(Pace::Again) => continue,
                    Ok(Pace::Within(time)) => time.min(period),
                    Ok(Pace::Resting(time)) => time.max(period),
                    Ok(Pace::Idle) => period,
                    Err(error) => {
                        tracing::warn!(%error, "a round of {name} failed");
                        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                        continue;
                    }
                };
                match &mut hint {
                    Some(hint) => _ = tokio::time::timeout(pause, hint.changed()).await,
                    None => tokio::time::sleep(pause).await,
                }
            }
        });
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    pub(crate) async fn failed(&self) {
        let _ = self.failure.subscribe().wait_for(Option::is_some).await;
    }

    /// Gives the tasks `grace` to end by themselves, and then ends them.
    pub(crate) async fn stop(&self, grace: Duration) {
        self.tracker.close();
        if !grace.is_zero() {
            let _ = tokio::time::timeout(grace, self.tracker.wait()).await;
        }
        self.stop.cancel();
        self.tracker.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_can_be_stopped_is_held_once() {
        let held = [0u8; 8192];
        let work = async move { _ = std::hint::black_box(held) };
        assert!(size_of_val(&work) >= 8192 && size_of_val(&until(CancellationToken::new(), work)) < 1024);
    }
}
