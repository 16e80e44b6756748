//! Feed rows that this process has just committed, for watch. They spare it a hint and a read.
//!
//! Any may be lost. A row names the one before it, so watch sees each hole, and reads that from the database.

use std::collections::HashMap;

use outrigger_model::Kind;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tokio_postgres::Row;

use crate::feed::{Change, Cursor};

/// How many rows may wait for one follower.
const WAITING: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct FreshRow {
    revision: i64,
    tag: i64,
    previous_tag: i64,
    changes: Vec<Change>,
}

impl FreshRow {
    /// From a row that has the columns of `newest_changes`.
    fn of(row: &Row) -> Option<Self> {
        let [revision, tag, previous_tag] =
            ["revision", "tag", "previous_tag"].map(|name| row.get::<_, Option<i64>>(name));
        Some(Self {
            revision: revision?,
            tag: tag?,
            previous_tag: previous_tag?,
            changes: row.try_get("changes").ok()?,
        })
    }

    pub fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    pub fn before(&self) -> Cursor {
        Cursor::after(self.revision - 1, self.previous_tag)
    }

    pub fn through(&self) -> Cursor {
        Cursor::after(self.revision, self.tag)
    }

    /// Those of one kind, each with the cursor just after it.
    pub fn changes(self, kind: Kind) -> impl Iterator<Item = (Cursor, Change)> {
        let through = self.through();
        let all = (1..).zip(self.changes).map(move |(position, change)| (Cursor { position, ..through }, change));
        all.filter(move |(_, change)| change.resource.kind == kind.as_str())
    }
}

#[derive(Default)]
pub struct Fresh(Mutex<HashMap<(String, Kind), broadcast::Sender<String>>>);

impl Fresh {
    /// Gives each row as JSON.
    pub fn follow(&self, project: &str, kind: Kind) -> broadcast::Receiver<String> {
        let mut followed = self.0.lock();
        if followed.len() == followed.capacity() {
            followed.retain(|_, rows| rows.receiver_count() > 0);
        }
        followed.entry((project.to_owned(), kind)).or_insert_with(|| broadcast::Sender::new(WAITING)).subscribe()
    }

    pub(crate) fn followers(&self, project: &str, kinds: impl IntoIterator<Item = Kind>) -> Followers {
        let followed = self.0.lock();
        let all = kinds.into_iter().filter_map(|kind| followed.get(&(project.to_owned(), kind)));
        Followers(all.filter(|rows| rows.receiver_count() > 0).cloned().collect())
    }
}

/// Those who wait for one write.
pub(crate) struct Followers(Vec<broadcast::Sender<String>>);

impl Followers {
    pub fn any(&self) -> bool {
        !self.0.is_empty()
    }

    /// Only once the statement has ended, and so has committed.
    pub fn pass(self, row: &Row) {
        let Some(json) = FreshRow::of(row).and_then(|row| serde_json::to_string(&row).ok()) else { return };
        self.0.into_iter().for_each(|rows| drop(rows.send(json.clone())));
    }
}
