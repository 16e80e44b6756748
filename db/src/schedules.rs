//! Reading the schedules that are due, and recording their runs.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use outrigger_model::Kind;
use postgres_types::ToSql;

use crate::{Db, Result, resources::Stored, rollouts::NewRun};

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

#[derive(Debug, ToSql)]
#[postgres(name = "occurrence")]
pub struct Occurrence {
    pub name: String,
    pub at: SystemTime,
    /// With its jitter.
    pub due: SystemTime,
    pub deadline: Option<SystemTime>,
    /// start, hold, replace or skip.
    pub action: String,
    pub reason: Option<String>,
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
    pub template: Option<NewRun>,
    pub occurrences: Vec<Occurrence>,
}

impl Db {
    /// A page of them, the longest due first.
    pub async fn due_schedules(&self) -> Result<Vec<DueSchedule>> {
        let sql = "
            SELECT s.project, j.job, s.version, s.after, now(), (
                SELECT r.name FROM scheduled_runs o, LATERAL (SELECT name FROM runs WHERE id = o.run OFFSET 0) r
                WHERE (o.project, o.job) = (s.project, s.job) AND may_be_at_work(o.run) ORDER BY o.run LIMIT 1)
            FROM (SELECT * FROM schedules WHERE due <= now() ORDER BY due LIMIT $1) s, LATERAL (
                SELECT resource_of(r) AS job FROM resources r
                WHERE (project, kind, cluster, namespace, name) = (s.project, 'Job', '', '', s.job) OFFSET 0) j";
        let schedule = |row: &tokio_postgres::Row| DueSchedule {
            project: row.get(0),
            job: row.get(1),
            version: row.get(2),
            after: row.get(3),
            now: row.get(4),
            open_run: row.get(5),
        };
        Ok(self.query(sql, &[&PAGE]).await?.iter().map(schedule).collect())
    }

    /// How long until some schedule is due.
    pub async fn until_next_schedule(&self) -> Result<Option<Duration>> {
        let sql = "SELECT extract(epoch FROM min(due) - clock_timestamp())::float8 FROM schedules";
        let seconds: Option<f64> = self.query_one(sql, &[]).await?.get(0);
        Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
    }

    pub async fn fire(&self, project: &str, firings: &[Firing]) -> Result<()> {
        self.execute("SELECT fire_schedules($1, $2)", &[&project, &firings]).await?;
        self.runs_moved(project, []);
        self.hints().changed(project, [Kind::Job]);
        Ok(())
    }

    /// Releases some of the runs whose job has no earlier one left, and deals with some whose time to start is up.
    /// Says whether it found any.
    pub async fn advance_scheduled(&self) -> Result<bool> {
        let rows = self.query("SELECT * FROM scheduled_turns($1)", &[&PAGE]).await?;
        let mut work: BTreeMap<&str, (Vec<i64>, Vec<i64>)> = BTreeMap::new();
        for row in &rows {
            let (release, check) = work.entry(row.get(0)).or_default();
            (if row.get(2) { release } else { check }).push(row.get(1));
        }
        for (project, (release, check)) in &work {
            self.execute("SELECT advance_scheduled($1, $2, $3)", &[project, release, check]).await?;
            self.runs_moved(project, check.iter().copied());
        }
        Ok(!work.is_empty())
    }
}
