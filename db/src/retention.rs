//! Deleting runs that ended long ago, and logs that are past their project's budget.

use std::time::Duration;

use outrigger_model::Kind;

use crate::{Db, Result};

const RUNS: i64 = 500;
/// Their specs go into the feed once more.
const SPEC_BYTES: i64 = 2 * 1024 * 1024;
const CHUNKS: i64 = 1000;
/// Each goes into the feed with its spec.
const MARKED_RUNS: i64 = 64;

/// How far a project's recordings, or its other logs, are over their budget.
pub struct Excess {
    pub project: String,
    pub of_recordings: bool,
    pub bytes: i64,
}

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
                    AND (parent IS NULL OR NOT EXISTS (SELECT FROM owned_runs o WHERE o.run = r.id))
                    -- An artifact that is to be kept for longer keeps its run.
                    AND NOT EXISTS (SELECT FROM artifacts a WHERE a.run = r.id AND r.finished_at + keep_ms * interval '1 ms' > now() OFFSET 0)
                    ORDER BY id LIMIT $3) old
            ) old WHERE bytes <= $4";
        let rows = self.query(sql, &[&project, &keep.as_secs_f64(), &RUNS, &SPEC_BYTES]).await?;
        let runs: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        if runs.is_empty() {
            return Ok(false);
        }
        // Logs go first, and without the project's counter, since they can be large.
        if self.delete_some_logs(&runs).await? {
            self.execute("SELECT append_feed($1, remove_runs(next_revision($1), $2))", &[&project, &runs]).await?;
            self.hints().changed(project, [Kind::Run]);
        }
        Ok(true)
    }

    /// Says whether that was all of them.
    async fn delete_some_logs(&self, runs: &[i64]) -> Result<bool> {
        let sql = "DELETE FROM logs WHERE (run, attempt, through) IN (
                       SELECT run, attempt, through FROM logs WHERE run = ANY($1) LIMIT $2) RETURNING 1";
        Ok(self.query(sql, &[&runs, &CHUNKS]).await?.len() < CHUNKS as usize)
    }

    /// What takes more than `budget` bytes, and how many runs were counted.
    pub async fn logs_over(&self, budget: u64) -> Result<(Vec<Excess>, usize)> {
        let sql =
            "SELECT project, is_recording, (sum(bytes) - $1::bigint)::bigint, count(*) FROM log_sizes GROUP BY 1, 2";
        let rows = self.query(sql, &[&(budget as i64)]).await?;
        let all = rows.iter().map(|row| Excess { project: row.get(0), of_recordings: row.get(1), bytes: row.get(2) });
        let runs = rows.iter().map(|row| row.get::<_, i64>(3) as usize).sum();
        Ok((all.filter(|excess| excess.bytes > 0).collect(), runs))
    }

    /// Removes the logs of some of the oldest runs that have ended, up to the excess. Gives how many bytes that was.
    pub async fn remove_oldest_logs(&self, excess: &Excess, reason: &str) -> Result<i64> {
        let Excess { project, of_recordings, bytes } = excess;
        // An owner may need a run's output, as an architecture needs its engine's reply.
        let sql = "
            SELECT run, bytes FROM (
                SELECT run, bytes, sum(bytes) OVER (ORDER BY run) - bytes AS before FROM (
                    SELECT run, bytes FROM log_sizes s WHERE project = $1 AND is_recording = $4 AND NOT may_be_at_work(run)
                      AND NOT EXISTS (SELECT FROM owned_runs o WHERE o.run = s.run AND awaited)
                    ORDER BY run LIMIT $3) oldest
            ) oldest WHERE before < $2::bigint";
        let rows = self.query(sql, &[project, bytes, &MARKED_RUNS, of_recordings]).await?;
        let runs: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        if runs.is_empty() {
            return Ok(0);
        }
        self.execute("SELECT mark_logs_removed($1, $2, $3)", &[&project, &runs, &reason]).await?;
        self.hints().changed(project, [Kind::Run]);
        while !self.delete_some_logs(&runs).await? {}
        self.execute("DELETE FROM log_sizes WHERE run = ANY($1)", &[&runs]).await?;
        Ok(rows.iter().map(|row| row.get::<_, i64>(1)).sum())
    }
}
