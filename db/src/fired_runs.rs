//! The runs that machines have fired by themselves.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use outrigger_model::{Kind, Labels, kinds::Phase};
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Hint, Result, cancellation::Abandoned, machines::revocation_reason};

/// The columns of `runs`, and some more of the run's output.
#[derive(Debug, ToSql)]
#[postgres(name = "fired_run")]
pub struct FiredRun {
    pub name: String,
    pub labels: Json<Labels>,
    pub spec: String,
    pub scope: String,
    pub scheduled_at: SystemTime,
    pub phase: &'static str,
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    pub finished_at: Option<SystemTime>,
    pub attempt: i32,
    pub started_at: Option<SystemTime>,
    pub earlier: Option<String>,
    pub stdout: Option<&'static str>,
    pub attempts: Vec<i32>,
    pub ends: Vec<i64>,
    pub streams: Vec<i32>,
    pub chunks: Vec<Vec<u8>>,
    pub note: crate::apply::Note,
    pub times: Vec<i64>,
}

impl Db {
    pub async fn record_fired(&self, project: &str, machine: Uuid, runs: &[FiredRun]) -> Result<()> {
        let ids: Vec<i64> =
            self.query_one("SELECT record_fired($1, $2, $3)", &[&project, &machine, &runs]).await?.get(0);
        self.hints().send(ids.into_iter().map(Hint::Run));
        self.hints().changed(project, [Kind::Run]);
        Ok(())
    }

    /// Ends all but the newest `kept` of a machine's open runs as lost. It can add nothing more to them.
    pub async fn abandon_oldest_fired(&self, project: &str, machine: Uuid, kept: usize, reason: &str) -> Result<()> {
        let sql = "SELECT run FROM fired_runs WHERE machine = $1 ORDER BY run DESC OFFSET $2 LIMIT 1024";
        let runs: Vec<i64> = self.query(sql, &[&machine, &(kept as i64)]).await?.iter().map(|row| row.get(0)).collect();
        if runs.is_empty() {
            return Ok(());
        }
        let lost =
            |run: &i64| Abandoned { project: project.into(), run: *run, phase: Phase::Lost, reason: reason.into() };
        let ended = runs.iter().map(lost).collect();
        self.abandon(ended).await?;
        let sql = "DELETE FROM fired_runs WHERE run = ANY(ARRAY(SELECT run FROM fired_runs WHERE run = ANY($1) FOR UPDATE SKIP LOCKED))";
        self.execute(sql, &[&runs]).await?;
        Ok(())
    }

    /// Those that a machine is to stop, by name, each with the reason.
    pub async fn fired_stops(&self, machine: Uuid) -> Result<BTreeMap<String, String>> {
        let sql = "SELECT (SELECT name FROM runs WHERE id = run), stop FROM fired_runs WHERE machine = $1 AND stop IS NOT NULL";
        Ok(self.query(sql, &[&machine]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Tells the machines of cancelled runs to stop them. Ends some runs whose machine is revoked, is offline after a cancel,
    /// or has not answered one within `patience`. Says whether it ended any.
    pub async fn pursue_fired(&self, patience: Duration) -> Result<bool> {
        let sql = "
            SELECT m.project, f.run, m.uid, m.name, f.stop, m.revoked_at IS NOT NULL, m.session IS NULL OR f.stop_at < now() - $1 * interval '1 second'
            FROM fired_runs f, LATERAL (SELECT * FROM machines WHERE uid = f.machine OFFSET 0) m
            WHERE (f.stop IS NOT NULL OR m.revoked_at IS NOT NULL) AND (SELECT phase FROM runs WHERE id = f.run) = 'Running' LIMIT 256";
        let rows = self.query(sql, &[&patience.as_secs_f64()]).await?;
        self.hints().send(rows.iter().map(|row| Hint::Orders(row.get(2))));
        let ended = rows.iter().filter_map(|row| {
            let (machine, stop): (&str, Option<&str>) = (row.get(3), row.get(4));
            let (phase, reason) = match stop {
                _ if row.get(5) => (Phase::Lost, revocation_reason(machine)),
                Some(why) if row.get(6) => (
                    Phase::Cancelled,
                    format!("{why}; machine {machine} has not answered, and stops it when it returns"),
                ),
                _ => return None,
            };
            Some(Abandoned { project: row.get(0), run: row.get(1), phase, reason })
        });
        self.abandon(ended.collect()).await
    }
}
