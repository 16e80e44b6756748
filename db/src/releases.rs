//! The agent programs that the server hands out.

use std::time::SystemTime;

use outrigger_model::DEFAULT_PROJECT;
use outrigger_proto::v1::{Program, Release};

use crate::{Db, Result};

impl Db {
    /// Says whether it is new.
    pub async fn add_release(&self, program: &Program, signed: &[u8], blob: i64, actor: &str) -> Result<bool> {
        let Program { version, arch, digest, bytes } = program;
        let sql = "
            WITH made AS (INSERT INTO releases VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING RETURNING *)
            INSERT INTO audit (project, actor, action, targets, detail)
            SELECT $7, $8, 'create', ARRAY['release/' || digest], concat(version, ' for ', arch) FROM made RETURNING 1";
        let params: crate::pool::Params<'_> =
            &[digest, version, arch, &(*bytes as i64), &signed, &blob, &DEFAULT_PROJECT, &actor];
        Ok(self.query_opt(sql, params).await?.is_some())
    }

    /// The latest first.
    pub async fn releases(&self) -> Result<Vec<Release>> {
        let rows =
            self.query("SELECT digest, version, arch, bytes, added_at FROM releases ORDER BY 5 DESC", &[]).await?;
        let releases = rows.iter().map(|row| Release {
            program: Some(Program {
                digest: row.get(0),
                version: row.get(1),
                arch: row.get(2),
                bytes: row.get::<_, i64>(3) as u64,
            }),
            added_at: Some(row.get::<_, SystemTime>(4).into()),
            is_handed_out: false,
        });
        Ok(releases.collect())
    }

    /// An encoded `Signed`.
    pub async fn signed_release(&self, digest: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.query_opt("SELECT signed FROM releases WHERE digest = $1", &[&digest]).await?.map(|row| row.get(0)))
    }

    /// Says whether there was one.
    pub async fn delete_release(&self, digest: &str, actor: &str) -> Result<bool> {
        let sql = "
            WITH gone AS (DELETE FROM releases WHERE digest = $1 RETURNING *)
            INSERT INTO audit (project, actor, action, targets, detail)
            SELECT $2, $3, 'delete', ARRAY['release/' || digest], concat(version, ' for ', arch) FROM gone RETURNING 1";
        Ok(self.query_opt(sql, &[&digest, &DEFAULT_PROJECT, &actor]).await?.is_some())
    }
}
