//! The versions of architectures' states.

use std::time::SystemTime;

use outrigger_model::kinds::ArchitectureRef;
use postgres_types::ToSql;
use uuid::Uuid;

use crate::{Db, Result};

#[derive(Clone, Debug, Default, ToSql)]
#[postgres(name = "new_state")]
pub struct NewState {
    pub number: i64,
    /// Of a whole blob. Empty for an orphan whose state control did not have.
    pub digest: String,
    pub lineage: String,
    pub serial: i64,
    pub origin: String,
    pub author: String,
    pub is_complete: bool,
}

pub struct StoredState {
    pub state: NewState,
    pub bytes: i64,
    pub at: SystemTime,
}

impl Db {
    /// The newest first.
    pub async fn states(&self, project: &str, of: &ArchitectureRef) -> Result<Vec<StoredState>> {
        let sql =
            "SELECT number, coalesce(digest, ''), lineage, serial, origin, author, is_complete, coalesce(bytes, 0), at
                   FROM states s LEFT JOIN blobs b ON b.id = s.blob
                   WHERE (s.project, name, cluster, namespace) = ($1, $2, $3, $4) ORDER BY number DESC";
        let stored = |row: &tokio_postgres::Row| StoredState {
            state: NewState {
                number: row.get(0),
                digest: row.get(1),
                lineage: row.get(2),
                serial: row.get(3),
                origin: row.get(4),
                author: row.get(5),
                is_complete: row.get(6),
            },
            bytes: row.get(7),
            at: row.get(8),
        };
        Ok(self.query(sql, &[&project, &of.name, &of.cluster, &of.namespace]).await?.iter().map(stored).collect())
    }

    /// The project of the architecture whose run a machine holds, and whether the digest is of one of its states.
    pub async fn state_lease(
        &self,
        machine: Uuid,
        run: i64,
        token: i64,
        digest: &str,
    ) -> Result<Option<(String, bool)>> {
        let sql = "
            SELECT a.project, EXISTS (SELECT FROM blobs b JOIN states s ON s.blob = b.id WHERE (b.project, b.digest, s.uid) = (a.project, $4, a.uid))
            FROM leases l JOIN owned_runs o ON o.run = l.run
            JOIN architectures a ON a.uid = CASE o.owner_kind WHEN 'Architecture' THEN o.owner::uuid END JOIN machines m ON m.uid = l.machine
            WHERE (l.run, l.token, l.machine) = ($2, $3, $1) AND m.revoked_at IS NULL";
        Ok(self.query_opt(sql, &[&machine, &run, &token, &digest]).await?.map(|row| (row.get(0), row.get(1))))
    }
}
