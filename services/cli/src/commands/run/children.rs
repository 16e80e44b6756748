//! Finding the children of a rollout, or the runs of a step, each once and as they begin.

use std::collections::{HashMap, HashSet};

use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use outrigger_client::{
    Client, Filter, Reason, Resource,
    kinds::{Phase, Progress, RunStatus},
};

use crate::commands::patience::PAUSE;

/// How many children's output is read at once. That of the others waits at the server.
pub const STREAMS: usize = 64;

/// A watch that cannot be resumed is begun again, so a run may come several times.
fn changes(client: &Client, filter: &Filter) -> impl Stream<Item = anyhow::Result<Resource>> {
    stream::try_unfold(client.watch(filter, None), move |mut events| async move {
        loop {
            let next = events.try_next().await;
            match next.map(|event| event.map(|event| event.object)) {
                Ok(Some(Some(child))) => return Ok(Some((child, events))),
                Ok(Some(None)) => {}
                Ok(None) => return Ok(None),
                Err(error) if error.is_transient() || error.reason() == Some(Reason::CursorExpired) => {
                    tokio::time::sleep(PAUSE).await;
                    events = client.watch(filter, None);
                }
                Err(error) => return Err(anyhow::Error::from(error)),
            }
        }
    })
}

#[derive(Default)]
pub struct Children {
    /// The names of those that have been given out.
    given: HashSet<String>,
    /// Those that the closing list has.
    listed: HashMap<String, Phase>,
}

impl Children {
    /// Whether it has begun, and this is the first time that it is asked for since.
    pub fn is_new(&mut self, child: &Resource) -> bool {
        let has_begun = child.status["attempts"].as_array().is_some_and(|attempts| !attempts.is_empty());
        has_begun && self.given.insert(child.metadata.name.clone())
    }

    /// The same, for each of the closing list.
    pub fn is_left(&mut self, child: &Resource) -> bool {
        let phase = child.status_as::<RunStatus>().unwrap_or_default().phase;
        self.listed.insert(child.metadata.name.clone(), phase);
        self.is_new(child)
    }

    /// Of `counted` runs that had ended in such a phase before the list was read, how many were neither listed nor shown.
    fn gone(&self, counted: u32, is_counted: impl Fn(Phase) -> bool) -> usize {
        let listed = self.listed.values().filter(|phase| phase.is_final() && is_counted(**phase)).count();
        let only_shown = self.given.iter().filter(|name| !self.listed.contains_key(*name)).count();
        (counted as usize).saturating_sub(listed + only_shown)
    }

    /// One that was skipped wrote nothing, and may never have had a run.
    pub fn gone_of_rollout(&self, progress: Progress) -> usize {
        self.gone(progress.ended() - progress.skipped, |phase| phase != Phase::Skipped)
    }

    /// A retry also counts as succeeded the items that it keeps, whose runs are an earlier run's.
    pub fn gone_of_items(&self, items: Progress, is_retry: bool) -> usize {
        let succeeded = if is_retry { 0 } else { items.succeeded };
        self.gone(succeeded + items.failed + items.cancelled, |phase| !is_retry || phase != Phase::Succeeded)
    }

    /// Calls `show` for each that begins before `ended` is ready. The watch may lag, so the caller must list the rest.
    pub async fn follow<F: Future<Output = anyhow::Result<()>>>(
        &mut self,
        client: &Client,
        filter: &Filter,
        ended: impl Future,
        show: impl FnMut(Resource) -> F,
    ) -> anyhow::Result<()> {
        let begun = changes(client, filter).take_until(ended).try_filter(|child| ready(self.is_new(child)));
        begun.try_for_each_concurrent(STREAMS, show).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_run_is_gone_if_it_was_counted_and_is_neither_listed_nor_shown() {
        let listed = [("a", Phase::Succeeded), ("b", Phase::Running), ("c", Phase::Skipped)];
        let mut children = Children {
            given: ["a", "b"].map(str::to_owned).into(),
            listed: listed.map(|(name, phase)| (name.to_owned(), phase)).into(),
        };
        let progress: Progress = from_value(json!({"total": 5, "succeeded": 1, "failed": 1, "skipped": 2})).unwrap();
        assert_eq!(children.gone_of_rollout(progress), 1);
        let items: Progress = from_value(json!({"total": 5, "succeeded": 3, "failed": 1})).unwrap();
        assert_eq!((children.gone_of_items(items, false), children.gone_of_items(items, true)), (2, 0));
        children.given.insert("d".into());
        assert_eq!(children.gone_of_rollout(progress), 0);
    }
}
