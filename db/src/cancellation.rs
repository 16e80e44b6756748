//! Cancelling runs, and seeing that through.

use std::{collections::BTreeMap, time::Duration};

use crate::{Db, Hint, Result};

const PAGE: usize = 256;

impl Db {
    pub async fn cancel(&self, project: &str, run: i64, actor: &str) -> Result<()> {
        self.execute("SELECT cancel_run($1, $2, $3)", &[&project, &run, &actor]).await?;
        self.runs_moved(project, [run]);
        Ok(())
    }

    /// Tells the workers of cancelled runs to stop, and ends some of the runs whose worker is offline or has not answered
    /// within `patience`. Says whether it ended any.
    pub async fn pursue_cancelled(&self, patience: Duration) -> Result<bool> {
        let sql = "
            SELECT l.project, l.run, l.session, l.stop_at < now() - $1 * interval '1 second'
                   OR (SELECT session IS NULL FROM machines WHERE uid = l.machine)
            FROM leases l WHERE l.stop IS NOT NULL AND l.outcome IS NULL AND (SELECT phase FROM runs WHERE id = l.run) = 'Running'";
        let rows = self.query(sql, &[&patience.as_secs_f64()]).await?;
        self.hints().send(rows.iter().map(|row| Hint::Stop(row.get(2))));
        let mut silent: BTreeMap<&str, Vec<i64>> = BTreeMap::new();
        for row in rows.iter().filter(|row| row.get(3)).take(PAGE) {
            silent.entry(row.get(0)).or_default().push(row.get(1));
        }
        for (project, runs) in &silent {
            self.execute("SELECT abandon_runs($1, $2)", &[project, runs]).await?;
            self.runs_moved(project, runs.iter().copied());
        }
        Ok(!silent.is_empty())
    }
}
