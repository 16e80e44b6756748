//! One watcher's way through the feed: from the database while it is behind, and from memory once it is not.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use futures::Stream;
use outrigger_db::{
    Db,
    feed::{Cursor, Read},
    resources::Filter,
};
use outrigger_proto::Reason;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use crate::{
    event::{self, Encoded, Entry, MESSAGE_BYTES},
    initial::List,
    recent::Changes,
    topic::{Found, Topic},
};

pub struct Watcher {
    pub db: Db,
    pub topic: Arc<Topic>,
    pub filter: Filter,
    pub bookmark_interval: Duration,
}

pub enum Start {
    /// The list, and the place at which it was read.
    List(List, Cursor),
    /// The first changes after a cursor. Reading them from the database has shown the cursor to be good.
    Resume(Changes),
}

impl Watcher {
    pub async fn read_stored(&self, after: Cursor) -> Result<Changes, Status> {
        match self.db.read_feed(&self.filter.project, self.filter.kind, after).await? {
            Read::Changes { changes, through, .. } => Ok(Changes {
                entries: changes.into_iter().map(|change| Arc::new(Entry::new(change))).collect(),
                through,
                more: true,
            }),
            Read::Expired => Err(Reason::CursorExpired
                .status("the cursor has expired: the feed no longer goes back that far; watch again without it")),
            Read::Foreign => Err(Reason::CursorForeign
                .status("the cursor is from another project, or from before a restore; watch again without it")),
        }
    }

    async fn read(&self, after: Cursor) -> Result<Changes, Status> {
        match self.topic.after(&self.filter.cluster, after) {
            Found::Changes(step) => Ok(step),
            Found::TooOld => self.read_stored(after).await,
            // On its next call the watcher gets a new topic, and hears whether its own cursor is still good.
            Found::Broken => Err(Reason::Starting.status("the feed has moved; resume from your cursor")),
        }
    }

    pub fn stream(
        self,
        start: Start,
        counted: outrigger_runtime::Counted,
    ) -> impl Stream<Item = Result<Encoded, Status>> {
        try_stream! {
            let _counted = counted;
            let mut news = self.topic.news(&self.filter.cluster);
            let mut step = match start {
                Start::Resume(step) => step,
                Start::List(mut list, at) => {
                    while let Some(message) = list.next_message()? {
                        yield message;
                    }
                    yield event::bookmark(at, true);
                    self.read(at).await?
                }
            };
            let mut quiet_until = Instant::now() + self.bookmark_interval;
            loop {
                let Changes { entries, through, more } = step;
                let mut rest = entries.into_iter().filter_map(|entry| entry.event_for(&self.filter)).peekable();
                while rest.peek().is_some() {
                    let (mut events, mut bytes) = (Vec::new(), 0);
                    while let Some(event) = rest.next_if(|_| bytes < MESSAGE_BYTES) {
                        bytes += event.len();
                        events.push(event);
                    }
                    yield Encoded { events };
                    quiet_until = Instant::now() + self.bookmark_interval;
                }
                if Instant::now() >= quiet_until {
                    yield event::bookmark(through, false);
                    quiet_until = Instant::now() + self.bookmark_interval;
                }
                if !more {
                    let _ = timeout_at(quiet_until, news.changed()).await;
                }
                step = self.read(through).await?;
            }
        }
    }
}
