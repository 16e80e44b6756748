//! One watcher's way through the feed: from the database while it is behind, and from memory once it is not.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use bytes::Bytes;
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
    event::{Entry, MESSAGE_BYTES},
    recent::Changes,
    topic::{Found, Topic},
};

pub struct Watcher {
    pub db: Db,
    pub topic: Arc<Topic>,
    pub filter: Filter,
    pub bookmark_interval: Duration,
}

/// What a watcher is sent next.
pub enum News {
    /// With the place after the last.
    Events(Vec<Bytes>, Cursor),
    Bookmark(Cursor),
}

impl Watcher {
    /// The first changes after a cursor, which also shows that to be good.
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

    /// All from `step` on. `encode` gives nothing for a change that the watcher is not to see.
    pub fn news(
        self,
        mut step: Changes,
        encode: impl Fn(&Entry, &Filter) -> Result<Option<Bytes>, Status>,
    ) -> impl Stream<Item = Result<News, Status>> {
        try_stream! {
            let mut news = self.topic.news(&self.filter.cluster);
            let mut quiet_until = Instant::now() + self.bookmark_interval;
            loop {
                let Changes { entries, through, more } = step;
                let (mut events, mut bytes) = (Vec::new(), 0);
                for (left, entry) in (0..entries.len()).rev().zip(entries) {
                    let event = encode(&entry, &self.filter)?;
                    bytes += event.as_ref().map_or(0, Bytes::len);
                    events.extend(event);
                    if bytes >= MESSAGE_BYTES || (left == 0 && bytes > 0) {
                        yield News::Events(std::mem::take(&mut events), entry.cursor);
                        (bytes, quiet_until) = (0, Instant::now() + self.bookmark_interval);
                    }
                }
                if Instant::now() >= quiet_until {
                    yield News::Bookmark(through);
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
