//! Cancelling runs, and ending those whose workers cannot be heard.

use std::{collections::BTreeMap, time::Duration};

use outrigger_model::kinds::Phase;

use crate::{Db, Hint, Result};

const PAGE: usize = 256;

/// A run to end while its lease stays.
pub struct Abandoned {
    pub project: String,
    pub run: i64,
    pub phase: Phase,
    pub reason: String,
}

impl Db {
    pub async fn cancel(&self, project: &str, run: i64, actor: &str, reason: &str) -> Result<()> {
        self.execute("SELECT cancel_run($1, $2, $3, $4)", &[&project, &run, &actor, &reason]).await?;
        self.runs_moved(project, [run]);
        Ok(())
    }

    /// Tells the workers of cancelled runs to stop, and ends some of the runs whose worker is offline or has not answered
    /// within `patience`. Says whether it ended any.
    pub async fn pursue_cancelled(&self, patience: Duration) -> Result<bool> {
        let sql = "
            SELECT l.project, l.run, l.session, l.stop_at < now() - $1 * interval '1 second'
                   OR (SELECT session IS NULL FROM machines WHERE uid = l.machine), l.stop, l.machine_name
            FROM leases l WHERE l.stop IS NOT NULL AND l.outcome IS NULL AND (SELECT phase FROM runs WHERE id = l.run) = 'Running'";
        let rows = self.query(sql, &[&patience.as_secs_f64()]).await?;
        self.hints().send(rows.iter().map(|row| Hint::Stop(row.get(2))));
        let silent = rows.iter().filter(|row| row.get(3)).take(PAGE).map(|row| {
            let (why, machine): (&str, &str) = (row.get(4), row.get(5));
            let reason =
                format!("{why}; machine {machine} has not answered, and stops it when it returns or after lostAfter");
            Abandoned { project: row.get(0), run: row.get(1), phase: Phase::Cancelled, reason }
        });
        self.abandon(silent.collect()).await
    }

    /// Says whether there was any.
    pub async fn abandon(&self, runs: Vec<Abandoned>) -> Result<bool> {
        let mut by_project: BTreeMap<_, (Vec<_>, Vec<_>, Vec<_>)> = BTreeMap::new();
        for run in &runs {
            by_project.entry(&run.project).or_default().extend([(run.run, run.phase.as_str(), &*run.reason)]);
        }
        for (project, (ids, phases, reasons)) in &by_project {
            self.execute("SELECT abandon_runs($1, $2, $3, $4)", &[project, ids, phases, reasons]).await?;
            self.runs_moved(project, ids.iter().copied());
        }
        Ok(!runs.is_empty())
    }
}
