//! Reading a project's feed, and the cursors that name a place in it.

use std::time::Duration;

use data_encoding::BASE64URL_NOPAD;
use deadpool_postgres::StatementCache;
use outrigger_model::{Kind, Labels};
use outrigger_proto::Reason;
use postgres_types::{FromSql, Json};
use tonic::Status;

use crate::{Db, Error, Result, Stored};

const ROWS_PER_READ: i64 = 512;
const BYTES_PER_READ: i64 = 2 * 1024 * 1024;
const FORMAT: u8 = 1;

/// A place in a feed: after `position` changes of the row at `revision`. Cursors of one history sort by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pub revision: i64,
    pub position: u32,
    /// That row's random tag.
    pub tag: i64,
}

impl Cursor {
    /// After the whole of a row.
    pub fn after(revision: i64, tag: i64) -> Self {
        Self { revision, position: u32::MAX, tag }
    }

    /// The text starts with a letter, so that no command line takes it for a flag.
    pub fn encode(&self) -> String {
        BASE64URL_NOPAD.encode(
            &[&[FORMAT][..], &self.revision.to_be_bytes(), &self.position.to_be_bytes(), &self.tag.to_be_bytes()]
                .concat(),
        )
    }

    pub fn decode(text: &str) -> Result<Self, Status> {
        let read = || {
            let bytes = BASE64URL_NOPAD.decode(text.trim().as_bytes()).ok()?;
            let (revision, rest) = bytes.strip_prefix(&[FORMAT])?.split_first_chunk()?;
            let (position, tag) = rest.split_first_chunk()?;
            let cursor = Self {
                revision: i64::from_be_bytes(*revision),
                position: u32::from_be_bytes(*position),
                tag: i64::from_be_bytes(tag.try_into().ok()?),
            };
            (1..i64::MAX / 2).contains(&cursor.revision).then_some(cursor)
        };
        read().ok_or_else(|| {
            Reason::CursorInvalid.status("that is not a cursor; take one from a watch's event or from a list")
        })
    }
}

#[derive(Debug, FromSql, serde::Serialize, serde::Deserialize)]
#[postgres(name = "change")]
pub struct Change {
    /// ADDED, MODIFIED or DELETED.
    pub op: String,
    pub resource: Stored,
    /// These two are absent where they did not change.
    pub previous_labels: Option<Json<Labels>>,
    pub previous_location: Option<String>,
}

/// What follows a cursor.
#[derive(Debug)]
pub enum Read {
    Changes {
        /// Each with the cursor just after it.
        changes: Vec<(Cursor, Change)>,
        /// There is no other change of the kind up to here.
        through: Cursor,
        more: bool,
        /// How long ago the first of them was written, by the database's clock.
        lag: Option<Duration>,
    },
    /// Its row has been pruned.
    Expired,
    /// Its row is not the one that this feed has there.
    Foreign,
}

pub(crate) async fn head(client: &tokio_postgres::Client, cache: &StatementCache, project: &str) -> Result<Cursor> {
    let statement = cache.prepare(client, "SELECT revision, tag FROM projects WHERE name = $1 AND NOT deleted").await?;
    let row = client.query_opt(&statement, &[&project]).await?;
    row.map(|row| Cursor::after(row.get(0), row.get(1))).ok_or_else(|| Error::NoProject(project.to_owned()))
}

impl Db {
    pub async fn head(&self, project: &str) -> Result<Cursor> {
        self.with(async |connection| head(connection, &connection.statement_cache, project).await).await
    }

    /// That of the row at a revision, while the feed has one.
    pub async fn feed_tag(&self, project: &str, revision: i64) -> Result<Option<i64>> {
        let sql = "SELECT tag FROM feed WHERE (project, revision) = ($1, $2)";
        Ok(self.query_opt(sql, &[&project, &revision]).await?.map(|row| row.get(0)))
    }

    /// Whether it may be behind what control has committed.
    pub async fn is_standby(&self) -> Result<bool> {
        Ok(self.query_one("SELECT pg_is_in_recovery()", &[]).await?.get(0))
    }

    /// The next changes of one kind, in a bounded read.
    pub async fn read_feed(&self, project: &str, kind: Kind, after: Cursor) -> Result<Read> {
        let sql = "
            SELECT revision, tag, CASE WHEN wanted THEN changes END, (SELECT revision FROM projects WHERE name = $1) AS head,
                   extract(epoch FROM clock_timestamp() - at)::float8 AS age FROM (
                SELECT *, sum(size) FILTER (WHERE wanted) OVER (ORDER BY revision ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
                FROM (SELECT *, $3 = ANY(kinds) AND revision >= $4 AS wanted FROM feed
                      WHERE project = $1 AND revision >= $2 ORDER BY revision LIMIT $5) f
            ) f WHERE coalesce(before, 0) < $6 ORDER BY revision";
        let first_wanted = after.revision + i64::from(after.position == u32::MAX);
        let rows = self
            .query(sql, &[&project, &after.revision, &kind.as_str(), &first_wanted, &ROWS_PER_READ, &BYTES_PER_READ])
            .await?;
        let (Some(first), Some(last)) = (rows.first(), rows.last()) else { return Ok(Read::Foreign) };
        if first.get::<_, i64>(0) != after.revision {
            return Ok(Read::Expired);
        }
        if first.get::<_, i64>(1) != after.tag {
            return Ok(Read::Foreign);
        }
        let mut changes = Vec::new();
        for row in &rows {
            let (revision, tag) = (row.get(0), row.get(1));
            let batch = (1..).zip(row.try_get::<_, Option<Vec<Change>>>(2)?.unwrap_or_default());
            let batch = batch.map(|(position, change)| (Cursor { revision, position, tag }, change));
            changes.extend(batch.filter(|(cursor, change)| *cursor > after && change.resource.kind == kind.as_str()));
        }
        let through = Cursor::after(last.get(0), last.get(1));
        let oldest = changes.first().and_then(|(cursor, _)| rows.get((cursor.revision - after.revision) as usize));
        let lag = oldest.map(|row| Duration::try_from_secs_f64(row.get("age")).unwrap_or_default());
        Ok(Read::Changes { changes, through, more: through.revision < last.get(3), lag })
    }

    /// Deletes some of the rows that are older than `keep`, but never the newest, or one that alerts have yet to read.
    /// Says whether it deleted any.
    pub async fn prune_feed(&self, project: &str, keep: Duration) -> Result<bool> {
        // Only ever a prefix goes, whatever the clock did between two rows.
        let sql = "
            DELETE FROM feed WHERE project = $1 AND revision < (
                SELECT coalesce(min(revision) FILTER (WHERE at >= now() - $2 * interval '1 second'), max(revision))
                FROM (SELECT revision, at FROM feed WHERE project = $1 ORDER BY revision LIMIT 1000) oldest)
            AND revision < ALL (SELECT c.revision FROM alert_cursors c WHERE c.project = $1)
            RETURNING 1";
        Ok(!self.query(sql, &[&project, &keep.as_secs_f64()]).await?.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_reads_back_and_nothing_else_does() {
        let cursor = Cursor { revision: 41, position: 7, tag: -3 };
        let text = cursor.encode();
        assert_eq!(Cursor::decode(&text).unwrap(), cursor);
        for wrong in ["", "41", &text[1..], &text[..24], &format!("{text}AAAA"), &Cursor::after(i64::MAX, 0).encode()] {
            assert_eq!(Reason::of(&Cursor::decode(wrong).unwrap_err()), Some(Reason::CursorInvalid), "{wrong}");
        }
    }
}
