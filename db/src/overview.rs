//! Counts of one project, for people. Each counts only what the filter's project, `confined_to` and `allowed` leave.

use std::time::{Duration, SystemTime};

use outrigger_proto::v1::{ClusterCount, JobResults, RunHistoryResponse, RunPeriod, RunResult};
use tokio_postgres::Row;

use crate::{
    Db, Result,
    resources::{Filter, is_allowed},
};

fn count(row: &Row, column: usize) -> u64 {
    row.get::<_, i64>(column) as u64
}

fn result(row: &Row) -> RunResult {
    let created_at = Some(row.get::<_, SystemTime>("created_at").into());
    let reason = row.get::<_, Option<String>>("reason").unwrap_or_default();
    RunResult { run: row.get("name"), phase: row.get("phase"), reason, created_at, partial: row.get("partial") }
}

impl Db {
    pub async fn fleet(&self, machines: &Filter) -> Result<Vec<ClusterCount>> {
        let sql = format!(
            "SELECT cluster, count(coalesce(worker_replica, node_replica)), count(*),
                    coalesce(sum((worker ->> 'slots')::integer) FILTER (WHERE session IS NOT NULL), 0), coalesce(sum(l.runs), 0)::bigint
             FROM machines m LEFT JOIN (SELECT machine, count(*) runs FROM leases WHERE project = $1 AND started GROUP BY machine) l ON l.machine = m.uid
             WHERE project = $1 AND revoked_at IS NULL AND $2 IN ('', cluster)
               AND ($3::jsonb IS NULL OR uid IN (SELECT uid FROM resources WHERE (project, kind) = ($1, 'Machine') AND {}))
             GROUP BY cluster ORDER BY cluster",
            is_allowed("$3")
        );
        let cluster = |row: &Row| {
            let [online, total, slots, runs] = [1, 2, 3, 4].map(|column| count(row, column));
            ClusterCount { cluster: row.get(0), online: online as u32, offline: (total - online) as u32, slots, runs }
        };
        Ok(self
            .query(&sql, &[&machines.project, &machines.confined_to, &machines.subsets()])
            .await?
            .iter()
            .map(cluster)
            .collect())
    }

    pub async fn run_history(&self, runs: &Filter, since: Duration) -> Result<RunHistoryResponse> {
        let (Filter { project, confined_to, .. }, subsets) = (runs, runs.subsets());
        // This steps back through the ids until it has passed the start, or has as many as are ever counted.
        let sql = "
            WITH span AS (
                SELECT step, date_bin(step, now(), 'epoch') - 23 * step AS start FROM (SELECT $2::float8 / 24 * interval '1 s' step) s)
            SELECT start, coalesce(
                (SELECT id FROM (SELECT * FROM runs WHERE project || '' = $1 ORDER BY id DESC OFFSET 1000 LIMIT 1) r WHERE created_at < start),
                (SELECT id FROM (SELECT * FROM runs WHERE project || '' = $1 ORDER BY id DESC OFFSET 15000 LIMIT 1) r WHERE created_at < start),
                (SELECT id FROM runs WHERE project || '' = $1 ORDER BY id DESC OFFSET 200000 LIMIT 1), 0) FROM span";
        let span = self.query_one(sql, &[&project, &since.as_secs_f64()]).await?;
        let (start, after, step): (SystemTime, i64, _) = (span.get(0), span.get(1), since / 24);

        let counted = format!(
            "project || '' = $1 AND id > $2 AND created_at >= $3 AND $4 IN ('', cluster, scope) AND {}",
            is_allowed("$5")
        );
        let sql = format!("
            SELECT least(floor(date_part('epoch', created_at - $3) / $6), 23)::integer, count(*),
                   count(*) FILTER (WHERE phase = 'Succeeded'), count(*) FILTER (WHERE phase IN ('Failed', 'TimedOut', 'Lost')),
                   percentile_disc(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY abs(date_part('epoch', started_at - due)) * 1000)
            FROM runs WHERE {counted} GROUP BY 1");
        let mut periods: Vec<_> = (0..24)
            .map(|index| RunPeriod { start: Some((start + step * index).into()), ..RunPeriod::default() })
            .collect();
        for row in self.query(&sql, &[&project, &after, &start, &confined_to, &subsets, &step.as_secs_f64()]).await? {
            let (period, waits) = (&mut periods[row.get::<_, i32>(0) as usize], row.get::<_, Option<Vec<f64>>>(4));
            [period.runs, period.succeeded, period.failed] = [1, 2, 3].map(|column| count(&row, column));
            [period.median_wait_ms, period.p95_wait_ms] = [0, 1].map(|index| waits.as_ref()?.get(index).copied());
        }
        let mut failures = Vec::new();
        if periods.iter().any(|period| period.failed > 0) {
            let sql = format!("SELECT name, phase, reason, created_at, false AS partial FROM runs
                       WHERE {counted} AND phase IN ('Failed', 'TimedOut', 'Lost') AND parent IS NULL ORDER BY id DESC LIMIT 5");
            failures.extend(
                self.query(&sql, &[&project, &after, &start, &confined_to, &subsets]).await?.iter().map(result),
            );
        }
        Ok(RunHistoryResponse { periods, failures })
    }

    pub async fn job_results(&self, runs: &Filter, jobs: Vec<String>) -> Result<Vec<JobResults>> {
        let sql = format!("
            SELECT position, r.* FROM unnest($2::text[]) WITH ORDINALITY j (job, position), LATERAL (
                SELECT name, phase, reason, created_at, id,
                       phase IN ('Succeeded', 'Failed') AND coalesce(progress::json ->> 'skipped', '0') <> '0'
                           AND progress::jsonb @> jsonb_build_object('failed', 0, 'cancelled', 0) AS partial FROM runs
                WHERE labels ->> 'outrigger.dev/job' = job AND project = $1 AND parent IS NULL AND $3 IN ('', cluster, scope) AND {}
                ORDER BY labels ->> 'outrigger.dev/job' DESC, id DESC LIMIT 10) r ORDER BY id DESC", is_allowed("$4"));
        let rows = self.query(&sql, &[&runs.project, &jobs, &runs.confined_to, &runs.subsets()]).await?;
        let mut results: Vec<_> = jobs.into_iter().map(|job| JobResults { job, runs: Vec::new() }).collect();
        rows.iter().for_each(|row| results[count(row, 0) as usize - 1].runs.push(result(row)));
        Ok(results)
    }
}
