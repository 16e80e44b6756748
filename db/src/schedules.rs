//! Reading the schedules that are due, and recording their runs. A "job" here may be a workflow.

use std::time::{Duration, SystemTime};

use outrigger_model::Kind;
use postgres_types::ToSql;

use crate::{Db, Result, Stored, owned_runs::RunMove};

const PAGE: i64 = 64;

pub struct DueSchedule {
    pub project: String,
    pub job: Stored,
    pub version: i64,
    /// Every due time up to this has its run.
    pub after: SystemTime,
    /// By the database's clock.
    pub now: SystemTime,
    /// The name of the oldest of the job's runs that may still be at work.
    pub open_run: Option<String>,
}

/// One of a job's runs that needs attention.
pub struct Turn {
    pub project: String,
    pub job: String,
    pub run: i64,
    pub why: TurnReason,
}

pub enum TurnReason {
    /// It is held, and the job has no earlier run left.
    Next,
    /// It should have started by now.
    TimeIsUp { has_deadline: bool },
}

#[derive(Debug, ToSql)]
#[postgres(name = "firing")]
pub struct Firing {
    pub job: String,
    /// It does nothing if the schedule has changed since it was read.
    pub version: i64,
    pub after: SystemTime,
    /// When to look again.
    pub due: SystemTime,
    pub status: String,
    pub moves: Vec<RunMove>,
}

impl Db {
    /// A page of them, the longest due first.
    pub async fn due_schedules(&self, kind: Kind) -> Result<Vec<DueSchedule>> {
        let sql = "
            SELECT s.project, j.job, s.version, s.after, now(), coalesce((
                SELECT r.name FROM owned_runs o, LATERAL (SELECT name FROM runs WHERE id = o.run OFFSET 0) r
                WHERE (o.owner_kind, o.owner, o.project) = (s.kind, s.job, s.project) AND may_be_at_work(o.run) ORDER BY o.run LIMIT 1), (
                -- From when its machines fired it.
                SELECT r.name FROM fired_runs f, LATERAL (SELECT name, project, phase, labels FROM runs WHERE id = f.run OFFSET 0) r
                WHERE (r.project, r.phase, r.labels ->> 'outrigger.dev/job') = (s.project, 'Running', s.job) AND s.kind = 'Job' LIMIT 1), (
                -- As a workflow's step.
                SELECT r.name FROM owned_runs o, LATERAL (SELECT name, labels FROM runs WHERE id = o.run OFFSET 0) r
                WHERE o.project = s.project AND o.step IS NOT NULL AND r.labels ->> 'outrigger.dev/job' = s.job AND s.kind = 'Job'
                  AND may_be_at_work(o.run) LIMIT 1))
            FROM (SELECT * FROM schedules WHERE due <= now() AND kind = $2 ORDER BY due LIMIT $1) s, LATERAL (
                SELECT resource_of(r) AS job FROM resources r
                WHERE (project, kind, cluster, namespace, name) = (s.project, s.kind, '', '', s.job) OFFSET 0) j";
        let schedule = |row: &tokio_postgres::Row| DueSchedule {
            project: row.get(0),
            job: row.get(1),
            version: row.get(2),
            after: row.get(3),
            now: row.get(4),
            open_run: row.get(5),
        };
        Ok(self.query(sql, &[&PAGE, &kind.as_str()]).await?.iter().map(schedule).collect())
    }

    /// How long until some schedule is due.
    pub async fn until_next_schedule(&self, kind: Kind) -> Result<Option<Duration>> {
        let sql = "SELECT extract(epoch FROM min(due) - clock_timestamp())::float8 FROM schedules WHERE kind = $1";
        let seconds: Option<f64> = self.query_one(sql, &[&kind.as_str()]).await?.get(0);
        Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
    }

    pub async fn fire(&self, project: &str, kind: Kind, firings: &[Firing]) -> Result<()> {
        self.execute("SELECT fire_schedules($1, $2, $3)", &[&project, &kind.as_str(), &firings]).await?;
        self.runs_moved(project, []);
        self.hints().changed(project, [kind]);
        Ok(())
    }

    pub async fn scheduled_turns(&self, kind: Kind) -> Result<Vec<Turn>> {
        let turn = |row: &tokio_postgres::Row| Turn {
            project: row.get(0),
            job: row.get(1),
            run: row.get(2),
            why: if row.get(3) { TurnReason::Next } else { TurnReason::TimeIsUp { has_deadline: row.get(4) } },
        };
        Ok(self
            .query("SELECT * FROM scheduled_turns($1, $2)", &[&kind.as_str(), &PAGE])
            .await?
            .iter()
            .map(turn)
            .collect())
    }
}
