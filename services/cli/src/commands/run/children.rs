//! Finding the children of a rollout, or the runs of a step, each once and as they begin.

use std::collections::HashSet;

use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use outrigger_client::{Client, Filter, Reason, Resource};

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

/// The names of those that have been given out.
#[derive(Default)]
pub struct Children(HashSet<String>);

impl Children {
    /// Whether it has begun, and this is the first time that it is asked for since.
    pub fn is_new(&mut self, child: &Resource) -> bool {
        let has_begun = child.status["attempts"].as_array().is_some_and(|attempts| !attempts.is_empty());
        has_begun && self.0.insert(child.metadata.name.clone())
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
