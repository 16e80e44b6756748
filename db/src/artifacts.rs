//! The rows of artifacts. Their content is in blobs.

use outrigger_proto::v1::{Artifact, Fence};
use tokio_postgres::Row;
use uuid::Uuid;

use crate::{
    Db, Result,
    blobs::{self, Blob},
};

const PAGE: i64 = 1000;
/// How many one statement deletes.
const PARTS: i64 = 64;

/// An attempt that a machine holds.
pub struct HeldAttempt {
    pub project: String,
    /// The run that has its artifacts: its workflow's or its rollout's, or else its own.
    pub holder: i64,
    pub spec: String,
    /// Its machine, if it is a rollout's child.
    pub machine_in_rollout: Option<String>,
}

pub struct NewArtifact<'a> {
    pub artifact: &'a Artifact,
    pub step: &'a str,
    pub part: &'a str,
    pub keep_ms: Option<i64>,
    pub blob_name: &'a str,
    pub place: Option<String>,
}

pub struct StoredArtifact {
    pub artifact: Artifact,
    pub step: String,
    /// Absent if it is empty, or has expired.
    pub blob: Option<(Blob, String)>,
}

/// Some of a holder's artifacts. A part that is absent does not narrow.
#[derive(Clone, Copy, Default)]
pub struct Choice<'a> {
    pub maker: Option<i64>,
    pub steps: Option<&'a [String]>,
    /// A file, or a folder.
    pub path: Option<&'a str>,
}

fn artifact(row: &Row) -> Artifact {
    let (bytes, blob) = (row.get::<_, i64>("size") as u64, row.get::<_, Option<i64>>("blob"));
    let (path, digest, executable) = (row.get("path"), row.get("sha256"), row.get("executable"));
    Artifact { path, bytes, digest, executable, expired: bytes > 0 && blob.is_none() }
}

const COLUMNS: &str = "a.path, a.bytes AS size, a.digest AS sha256, a.executable, a.blob";

impl Db {
    pub async fn held_attempt(&self, machine: Uuid, Fence { run, token, .. }: Fence) -> Result<Option<HeldAttempt>> {
        let sql = "
            SELECT r.project, coalesce(p.parent, r.parent, r.id), r.spec, CASE WHEN p.progress IS NOT NULL THEN r.placed_on END
            FROM leases l JOIN machines m ON m.uid = l.machine, LATERAL (SELECT * FROM runs WHERE id = l.run OFFSET 0) r
            LEFT JOIN LATERAL (SELECT parent, progress FROM runs WHERE id = r.parent OFFSET 0) p ON true
            WHERE (l.run, l.token, l.machine) = ($1, $2, $3) AND l.started AND l.outcome IS NULL AND m.revoked_at IS NULL AND NOT m.held";
        let held = |row: Row| HeldAttempt {
            project: row.get(0),
            holder: row.get(1),
            spec: row.get(2),
            machine_in_rollout: row.get(3),
        };
        Ok(self.query_opt(sql, &[&run, &token, &machine]).await?.map(held))
    }

    /// The run that has this one's artifacts.
    pub async fn holder_of(&self, run: i64) -> Result<i64> {
        let sql =
            "SELECT coalesce((SELECT parent FROM runs WHERE id = r.parent), r.parent, r.id) FROM runs r WHERE id = $1";
        Ok(self.query_opt(sql, &[&run]).await?.map_or(run, |row| row.get(0)))
    }

    /// Also one that is not whole yet.
    pub async fn artifact(&self, holder: i64, path: &str) -> Result<Option<StoredArtifact>> {
        let sql = format!(
            "SELECT {}, b.digest AS name, a.step, {COLUMNS} FROM artifacts a LEFT JOIN blobs b ON b.id = a.blob WHERE (a.run, a.path) = ($1, $2)",
            blobs::COLUMNS
        );
        let stored = |row: Row| StoredArtifact {
            artifact: artifact(&row),
            step: row.get("step"),
            blob: row.get::<_, Option<String>>("name").map(|name| (blobs::blob(&row), name)),
        };
        Ok(self.query_opt(&sql, &[&holder, &path]).await?.map(stored))
    }

    /// A page of those that are whole, by path, with the path to go on after if there may be more. A maker's include its children's.
    pub async fn artifacts(&self, holder: i64, choice: Choice<'_>, after: &str) -> Result<(Vec<Artifact>, String)> {
        let sql = format!(
            "SELECT {COLUMNS} FROM artifacts a WHERE run = $1 AND path > $2 AND path >= coalesce($5, '')
               AND ($3::bigint IS NULL OR maker = $3 OR (SELECT parent = $3 FROM runs WHERE id = maker))
               AND ($4::text[] IS NULL OR step = ANY($4)) AND ($5::text IS NULL OR starts_with(path || '/', $5 || '/'))
               AND coalesce((SELECT is_whole FROM blobs WHERE id = a.blob), true)
             ORDER BY path LIMIT $6"
        );
        let rows = self.query(&sql, &[&holder, &after, &choice.maker, &choice.steps, &choice.path, &PAGE]).await?;
        let next = rows.get(PAGE as usize - 1).map(|last| last.get("path")).unwrap_or_default();
        Ok((rows.iter().map(artifact).collect(), next))
    }

    pub async fn has_artifacts(&self, project: &str, holder: &str, steps: &[String]) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM unnest($3::text[]) s, LATERAL (
                       SELECT FROM artifacts WHERE run = (SELECT id FROM runs WHERE (name, project) = ($2, $1))
                         AND path > s || '/' AND path < s || '0' LIMIT 1) a)";
        Ok(self.query_one(sql, &[&project, &holder, &steps]).await?.get(0))
    }

    /// How many files a run has made, and their bytes.
    pub async fn artifacts_made(&self, maker: i64) -> Result<(usize, u64)> {
        let sql = "SELECT count(*), coalesce(sum(bytes), 0)::bigint FROM artifacts WHERE maker = $1";
        let row = self.query_one(sql, &[&maker]).await?;
        Ok((row.get::<_, i64>(0) as usize, row.get::<_, i64>(1) as u64))
    }

    pub async fn artifact_bytes(&self, project: &str) -> Result<u64> {
        let sql = "SELECT coalesce(sum(bytes), 0)::bigint FROM blobs b
                   WHERE project = $1 AND is_artifact AND EXISTS (SELECT FROM artifacts WHERE blob = b.id)";
        Ok(self.query_one(sql, &[&project]).await?.get::<_, i64>(0) as u64)
    }

    /// It does nothing if the attempt has ended, or has declared that path.
    pub async fn declare_artifact(&self, held: &HeldAttempt, fence: Fence, new: NewArtifact<'_>) -> Result<()> {
        // The lock makes a retry, which deletes the lease and then the attempt's artifacts, wait for this.
        let sql = "
            WITH lease AS (
                SELECT FROM leases WHERE (run, token) = ($1, $2) AND EXISTS (SELECT FROM runs WHERE id = $3) FOR KEY SHARE
            ), blob AS (
                INSERT INTO blobs (project, digest, bytes, is_artifact, place) SELECT $4, $5, $6, true, $7 FROM lease WHERE $6::bigint > 0
                ON CONFLICT DO NOTHING RETURNING id
            )
            INSERT INTO artifacts SELECT $3, $8, $4, $1, $9, $10, $6, $11, $12, $13, blob.id FROM lease LEFT JOIN blob ON true
            WHERE $6 = 0 OR blob.id IS NOT NULL ON CONFLICT DO NOTHING";
        let NewArtifact {
            artifact: Artifact { path, bytes, digest, executable, .. },
            step,
            part,
            keep_ms,
            blob_name,
            place,
        } = new;
        let (Fence { run, token, .. }, HeldAttempt { holder, project, .. }, bytes) = (fence, held, *bytes as i64);
        self.execute(
            sql,
            &[
                &run, &token, holder, project, &blob_name, &bytes, &place, path, &step, &part, digest, executable,
                &keep_ms,
            ],
        )
        .await
    }

    /// Lets go of the content of some whose time has passed, and of those whose upload was given up. Says whether it found any.
    pub async fn expire_artifacts(&self) -> Result<bool> {
        let expired = "
            UPDATE artifacts SET blob = NULL WHERE (run, path) IN (
                SELECT run, path FROM artifacts a WHERE keep_ms IS NOT NULL AND blob IS NOT NULL
                  AND (SELECT finished_at FROM runs WHERE id = a.run) + keep_ms * interval '1 ms' < now() LIMIT $1) RETURNING 1";
        let given_up = "
            DELETE FROM artifacts WHERE (run, path) IN (
                SELECT run, path FROM artifacts a JOIN blobs b ON b.id = a.blob
                WHERE NOT is_whole AND NOT EXISTS (SELECT FROM leases WHERE run = maker) LIMIT $1) RETURNING 1";
        Ok(self.query(expired, &[&PAGE]).await?.len() + self.query(given_up, &[&PAGE]).await?.len() > 0)
    }

    /// Some blobs that no artifact has any more. Those in the bucket are left out unless it can be reached.
    pub async fn unused_artifact_blobs(&self, has_bucket: bool) -> Result<Vec<Blob>> {
        let sql = format!(
            "SELECT {} FROM blobs b WHERE is_artifact AND (place IS NULL OR $1) AND NOT EXISTS (SELECT FROM artifacts WHERE blob = b.id)
             ORDER BY place IS NOT NULL LIMIT 256",
            blobs::COLUMNS
        );
        Ok(self.query(&sql, &[&has_bucket]).await?.iter().map(blobs::blob).collect())
    }

    /// In several statements, since it can be large.
    pub async fn delete_artifact_blob(&self, blob: &Blob) -> Result<()> {
        let sql = "DELETE FROM blob_parts WHERE blob = $1 AND index >= $2";
        for first in (1..=blob.parts as i64 / PARTS).rev() {
            self.execute(sql, &[&blob.id, &((first * PARTS) as i32)]).await?;
        }
        self.execute("DELETE FROM blobs WHERE id = $1", &[&blob.id]).await
    }
}
