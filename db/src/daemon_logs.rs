//! The last of what each daemon wrote on each machine.

use outrigger_proto::v1::DaemonChunk;
use uuid::Uuid;

use crate::{Db, Result};

/// For one daemon on one machine. A chunk counts as 64 bytes more than it holds.
const KEPT_BYTES: i64 = 1024 * 1024;

impl Db {
    /// Keeps nothing for a daemon that has been deleted.
    pub async fn append_daemon_log(
        &self,
        project: &str,
        daemon: Uuid,
        machine: Uuid,
        chunks: &[DaemonChunk],
    ) -> Result<()> {
        let mut columns: (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) = Default::default();
        columns.extend(chunks.iter().map(|DaemonChunk { start, offset, stream, data, written_ms }| {
            (*start, offset.saturating_add(data.len() as u64) as i64, *stream, &data[..], *written_ms)
        }));
        // Of a chunk that is sent again, only what is new is kept.
        let sql = "
            INSERT INTO daemon_logs SELECT $2, $3, c.start, c.through, c.stream,
                substr(c.data, CASE k.start WHEN c.start THEN greatest(k.through - c.through + octet_length(c.data), 0) ELSE 0 END::integer + 1),
                c.written_ms
            FROM unnest($4::bigint[], $5::bigint[], $6::integer[], $7::bytea[], $8::bigint[]) c (start, through, stream, data, written_ms) LEFT JOIN (
                SELECT start, through FROM daemon_logs WHERE (daemon, machine) = ($2, $3) ORDER BY 1 DESC, 2 DESC LIMIT 1) k ON true
            WHERE (k.start IS NULL OR (c.start, c.through) > (k.start, k.through))
              AND EXISTS (SELECT FROM resources WHERE (project, kind, uid) = ($1, 'Daemon', $2))
            ON CONFLICT DO NOTHING";
        self.execute(sql, &[&project, &daemon, &machine, &columns.0, &columns.1, &columns.2, &columns.3, &columns.4])
            .await?;
        let sql = "
            DELETE FROM daemon_logs WHERE (daemon, machine) = ($1, $2) AND (start, through) <= (
                SELECT start, through FROM (
                    SELECT start, through, sum(octet_length(data) + 64) OVER (ORDER BY start DESC, through DESC) AS bytes
                    FROM daemon_logs WHERE (daemon, machine) = ($1, $2)) sized
                WHERE bytes > $3 ORDER BY 1 DESC, 2 DESC LIMIT 1)";
        self.execute(sql, &[&daemon, &machine, &KEPT_BYTES]).await
    }

    /// The chunks that end after a position.
    pub async fn read_daemon_log(
        &self,
        daemon: Uuid,
        machine: Uuid,
        start: i64,
        offset: u64,
    ) -> Result<Vec<DaemonChunk>> {
        let sql = "
            SELECT start, through - octet_length(data), stream, data, written_ms FROM (
                SELECT *, sum(octet_length(data)) OVER (ORDER BY start, through) - octet_length(data) AS before
                FROM daemon_logs WHERE (daemon, machine) = ($1, $2) AND (start, through) > ($3, $4)) chunks
            WHERE before < $5 ORDER BY start, through";
        let offset = i64::try_from(offset).unwrap_or(i64::MAX);
        let chunk = |row: &tokio_postgres::Row| DaemonChunk {
            start: row.get(0),
            offset: row.get::<_, i64>(1) as u64,
            stream: row.get(2),
            data: row.get::<_, Vec<u8>>(3).into(),
            written_ms: row.get(4),
        };
        Ok(self.query(sql, &[&daemon, &machine, &start, &offset, &KEPT_BYTES]).await?.iter().map(chunk).collect())
    }
}
