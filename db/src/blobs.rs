//! The rows of blobs. Control compresses, encrypts and checks them.

use std::time::Duration;

use tokio_postgres::Row;

use crate::{Db, Result};

/// The condition that nothing names the blob `b`. Whatever comes to name blobs must be added here.
/// An artifact's blob is never another's, and is collected by itself.
macro_rules! is_unnamed {
    () => {
        "NOT b.is_artifact AND NOT EXISTS (SELECT FROM states WHERE blob = b.id) AND NOT EXISTS (SELECT FROM releases WHERE blob = b.id)"
    };
}

/// What a blob takes from the quota at least, so that the quota bounds the rows too.
const LEAST_BYTES: i64 = 64 * 1024;

pub struct Blob {
    pub id: i64,
    pub bytes: u64,
    pub is_whole: bool,
    /// How many are stored.
    pub parts: u64,
    /// Its folder in the bucket, if its parts are there.
    pub place: Option<String>,
}

/// What [`blob`] reads, of the blob `b`.
pub(crate) const COLUMNS: &str = "b.id, b.bytes, b.is_whole, (SELECT coalesce(max(index) + 1, 0)::bigint FROM blob_parts WHERE blob = b.id), b.place";

pub(crate) fn blob(row: &Row) -> Blob {
    let [bytes, parts] = [1, 3].map(|column| row.get::<_, i64>(column) as u64);
    Blob { id: row.get(0), bytes, is_whole: row.get(2), parts, place: row.get(4) }
}

impl Db {
    /// Also puts off its collection.
    pub async fn touch_blob(&self, project: &str, digest: &str) -> Result<Option<Blob>> {
        let sql = format!(
            "UPDATE blobs b SET touched_at = now() WHERE (project, digest) = ($1, $2) AND NOT is_artifact RETURNING {COLUMNS}"
        );
        Ok(self.query_opt(&sql, &[&project, &digest]).await?.as_ref().map(blob))
    }

    /// Absent if the project's blobs that nothing names would then have more than `quota` bytes.
    pub async fn begin_blob(&self, project: &str, digest: &str, bytes: u64, quota: u64) -> Result<Option<Blob>> {
        if let Some(begun) = self.touch_blob(project, digest).await? {
            return Ok(Some(begun));
        }
        let sql = concat!(
            "INSERT INTO blobs (project, digest, bytes) SELECT $1, $2, $3
             WHERE (SELECT coalesce(sum(greatest(bytes, $5::bigint)), 0) FROM blobs b WHERE project = $1 AND ",
            is_unnamed!(),
            ") + greatest($3::bigint, $5::bigint) <= $4::bigint ON CONFLICT DO NOTHING"
        );
        self.execute(sql, &[&project, &digest, &(bytes as i64), &(quota as i64), &LEAST_BYTES]).await?;
        self.touch_blob(project, digest).await
    }

    /// Says whether it was not there yet.
    pub async fn add_blob_part(&self, blob: i64, index: u64, data: &[u8]) -> Result<bool> {
        let sql = "INSERT INTO blob_parts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING 1";
        Ok(self.query_opt(sql, &[&blob, &(index as i32), &data]).await?.is_some())
    }

    pub async fn blob_part(&self, blob: i64, index: u64) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT data FROM blob_parts WHERE (blob, index) = ($1, $2)";
        Ok(self.query_opt(sql, &[&blob, &(index as i32)]).await?.map(|row| row.get(0)))
    }

    pub async fn finish_blob(&self, blob: i64) -> Result<()> {
        self.execute("UPDATE blobs SET is_whole = true WHERE id = $1", &[&blob]).await
    }

    /// Only one that is not whole. An artifact's goes with its attempt.
    pub async fn drop_blob(&self, blob: i64) -> Result<()> {
        self.execute("DELETE FROM blobs WHERE id = $1 AND NOT is_whole AND NOT is_artifact", &[&blob]).await
    }

    /// Deletes one that nothing names, and that has not been touched for `grace`. Says whether it found any.
    pub async fn collect_blob(&self, grace: Duration) -> Result<bool> {
        let sql = concat!(
            "DELETE FROM blobs WHERE id = (SELECT id FROM blobs b WHERE touched_at < now() - $1 * interval '1 second' AND ",
            is_unnamed!(),
            " LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING 1"
        );
        Ok(self.query_opt(sql, &[&grace.as_secs_f64()]).await?.is_some())
    }
}
