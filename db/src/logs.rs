//! Reading what runs wrote.

use outrigger_proto::v1::LogChunk;

use crate::{Db, Result};

const CHUNKS_PER_READ: i64 = 1024;
const BYTES_PER_READ: i64 = 1024 * 1024;

impl Db {
    /// The next chunks that end after an attempt's offset, in a bounded read.
    pub async fn read_logs(&self, run: i64, attempt: u32, offset: u64) -> Result<Vec<LogChunk>> {
        let sql = "
            SELECT attempt, through - octet_length(data), stream, data, written_ms FROM (
                SELECT *, sum(octet_length(data)) OVER (ORDER BY attempt, through) - octet_length(data) AS before
                FROM logs WHERE run = $1 AND (attempt, through) > ($2, $3) ORDER BY attempt, through LIMIT $4
            ) chunks WHERE before < $5";
        let (attempt, offset) = (i32::try_from(attempt).unwrap_or(i32::MAX), i64::try_from(offset).unwrap_or(i64::MAX));
        let rows = self.query(sql, &[&run, &attempt, &offset, &CHUNKS_PER_READ, &BYTES_PER_READ]).await?;
        let chunks = rows.iter().map(|row| LogChunk {
            attempt: row.get::<_, i32>(0) as u32,
            offset: row.get::<_, i64>(1) as u64,
            stream: row.get(2),
            data: row.get::<_, Vec<u8>>(3).into(),
            written_ms: row.get(4),
        });
        Ok(chunks.collect())
    }
}
