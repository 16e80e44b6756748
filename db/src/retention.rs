//! Deleting runs that ended long ago.

use std::time::Duration;

use outrigger_model::Kind;

use crate::{Db, Result};

const RUNS: i64 = 500;
/// Their specs go into the feed once more.
const SPEC_BYTES: i64 = 2 * 1024 * 1024;
const CHUNKS: i64 = 1000;

impl Db {
    /// Deletes some of the runs that ended more than `keep` ago, or first some of their logs. Says whether it found any.
    pub async fn prune_runs(&self, project: &str, keep: Duration) -> Result<bool> {
        // Ids follow age, so the search ends at the first run that is too young to have ended in time.
        let sql = "
            SELECT id FROM (
                SELECT id, sum(octet_length(spec)) OVER (ORDER BY id) AS bytes FROM (
                    SELECT id, spec FROM runs r
                    WHERE project || '' = $1 AND finished_at < now() - $2 * interval '1 second' AND id < coalesce((
                        SELECT id FROM runs WHERE project || '' = $1 AND created_at >= now() - $2 * interval '1 second' ORDER BY id LIMIT 1
                    ), 9223372036854775807)
                    AND NOT EXISTS (SELECT FROM children c WHERE (c.parent, c.run) = (r.parent, r.id))
                    ORDER BY id LIMIT $3) old
            ) old WHERE bytes <= $4";
        let rows = self.query(sql, &[&project, &keep.as_secs_f64(), &RUNS, &SPEC_BYTES]).await?;
        let runs: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        if runs.is_empty() {
            return Ok(false);
        }
        // Logs go first, and without the project's counter, since they can be large.
        let sql = "DELETE FROM logs WHERE (run, attempt, through) IN (
                       SELECT run, attempt, through FROM logs WHERE run = ANY($1) LIMIT $2) RETURNING 1";
        if self.query(sql, &[&runs, &CHUNKS]).await?.len() < CHUNKS as usize {
            self.execute("SELECT prune_runs($1, $2)", &[&project, &runs]).await?;
            self.hints().changed(project, [Kind::Run]);
        }
        Ok(true)
    }
}
