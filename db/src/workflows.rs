//! Reading a workflow's run, and carrying out a move of it.

use std::time::SystemTime;

use outrigger_model::{Kind, kinds::Phase};
use postgres_types::{FromSql, ToSql};
use tokio_postgres::Row;

use crate::{Db, Hint, Result, Stored, audit::NewEntry, owned_runs::RunMove, stored::parse_phase};

/// Of the workflows that are due.
pub const PAGE: usize = 16;
const RESULTS_PER_PAGE: i64 = 1000;
const RESULT_BYTES_PER_PAGE: i64 = 1024 * 1024;

/// A workflow's run that needs a look.
pub struct DueWorkflow {
    pub id: i64,
    pub version: i64,
    pub project: String,
    pub run: Stored,
    /// Why it was cancelled.
    pub stop: Option<String>,
    pub began_at: Option<SystemTime>,
    /// Its first steps may not start after this.
    pub deadline: Option<SystemTime>,
    /// By the database's clock.
    pub now: SystemTime,
    runs: Vec<StepRow>,
}

#[derive(Debug, FromSql)]
#[postgres(name = "step_run")]
struct StepRow {
    run: i64,
    step: i32,
    item: Option<i32>,
    phase: String,
    reason: String,
    has_started: bool,
    deadline: Option<SystemTime>,
    stopping: bool,
}

impl DueWorkflow {
    pub fn step_runs(&self) -> Result<Vec<StepRun>> {
        let run = |row: &StepRow| {
            Ok(StepRun {
                run: row.run,
                step: row.step as usize,
                item: row.item.map(|item| item as usize),
                phase: parse_phase(&row.phase)?,
                reason: row.reason.clone(),
                has_started: row.has_started,
                deadline: row.deadline,
                stopping: row.stopping,
            })
        };
        self.runs.iter().map(run).collect()
    }
}

/// A run of a step that its workflow has not seen end.
#[derive(Clone, Debug, Default)]
pub struct StepRun {
    pub run: i64,
    /// The step's place in its workflow.
    pub step: usize,
    pub item: Option<usize>,
    pub phase: Phase,
    pub reason: String,
    pub has_started: bool,
    /// It was cancelled, and its worker or its rollout has yet to say so.
    pub stopping: bool,
    pub deadline: Option<SystemTime>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "ended_step")]
pub struct EndedStep {
    pub run: i64,
    pub step: String,
    pub part: String,
}

#[derive(Debug, Default, ToSql)]
#[postgres(name = "workflow_move")]
pub struct WorkflowMove {
    pub moves: Vec<RunMove>,
    /// The runs whose results are to be stored.
    pub ended: Vec<EndedStep>,
    /// Their statuses, as JSON.
    pub steps: String,
    pub phase: &'static str,
    pub reason: Option<String>,
    /// When to look again, though none of its runs has changed.
    pub due: Option<SystemTime>,
    /// How many of its runs were Running.
    pub running: i32,
    pub key: Option<String>,
    pub key_limit: Option<i64>,
    /// It gets the results of that run's `kept` steps, as far as they succeeded.
    pub resumes: Option<i64>,
    pub kept: Vec<String>,
}

/// What one run of a step came to.
pub struct StepResult {
    pub step: String,
    pub part: String,
    /// JSON, or empty.
    pub outputs: Vec<u8>,
}

impl Db {
    /// A page, by id, of those whose time has come, whose key is free, or some of whose runs have started or ended.
    pub async fn due_workflows(&self, after: i64) -> Result<Vec<DueWorkflow>> {
        // With the limit as a parameter, it would be planned anew each time.
        let sql = format!("
            SELECT w.run, w.version, w.project, (SELECT resource_of(r) FROM runs r WHERE id = w.run), w.stop, w.began_at, r.deadline, now(), ARRAY(
                SELECT ROW(o.run, o.step, o.item, c.phase, coalesce(c.reason, ''), c.attempt > 0, c.deadline, coalesce(
                    (SELECT stop IS NOT NULL FROM leases WHERE run = o.run), (SELECT stop IS NOT NULL FROM rollouts WHERE run = o.run), false))::step_run
                FROM owned_runs o, LATERAL (SELECT phase, reason, attempt, deadline FROM runs WHERE id = o.run OFFSET 0) c
                WHERE (o.owner_kind, o.owner, o.project) = ('Run', w.run::text, w.project) ORDER BY o.run)
            FROM workflows w, LATERAL (SELECT due, deadline, finished_at FROM runs WHERE id = w.run OFFSET 0) r
            WHERE w.run > $1 AND CASE
                WHEN r.finished_at IS NOT NULL THEN NOT has_leased_steps(w.run)
                WHEN w.due <= now() THEN r.due <= now()
                WHEN w.began_at IS NULL THEN key_holders(w.project, w.key) < w.key_limit
                ELSE (SELECT bool_or(c.finished_at IS NOT NULL) OR count(*) FILTER (WHERE c.phase = 'Running') <> w.running
                      FROM owned_runs o, LATERAL (SELECT phase, finished_at FROM runs WHERE id = o.run OFFSET 0) c
                      WHERE (o.owner_kind, o.owner, o.project) = ('Run', w.run::text, w.project)) END
            ORDER BY w.run LIMIT {PAGE}");
        let due = |row: &Row| DueWorkflow {
            id: row.get(0),
            version: row.get(1),
            project: row.get(2),
            run: row.get(3),
            stop: row.get(4),
            began_at: row.get(5),
            deadline: row.get(6),
            now: row.get(7),
            runs: row.get(8),
        };
        Ok(self.query(&sql, &[&after]).await?.iter().map(due).collect())
    }

    /// It does nothing if the workflow has changed since it was read. The caller tells its own replica's placement of new runs.
    pub async fn move_workflow(&self, workflow: &DueWorkflow, next: &WorkflowMove) -> Result<()> {
        let DueWorkflow { project, id, version, .. } = workflow;
        self.execute("SELECT move_workflow($1, $2, $3, $4)", &[project, id, version, next]).await?;
        // One that only waits for its key must not wake the next look at itself.
        if workflow.began_at.is_none() && next.key.is_some() && !self.has_begun(*id).await? {
            return Ok(());
        }
        // Most moves only queue runs, and concern no other loop.
        if next.phase == Phase::Running.as_str() && next.moves.iter().all(RunMove::only_queues_or_forgets) {
            self.hints().send_to_others(Hint::Queue);
            self.hints().send(next.due.filter(|due| *due <= workflow.now).map(|_| Hint::Steps));
            self.hints().changed(project, [Kind::Run]);
        } else {
            self.owned_runs_moved(project, &next.moves);
        }
        self.hints().send([Hint::Run(*id)]);
        Ok(())
    }

    async fn has_begun(&self, run: i64) -> Result<bool> {
        Ok(self.query_opt("SELECT FROM runs WHERE id = $1 AND phase <> 'Queued'", &[&run]).await?.is_some())
    }

    /// For one that has ended, and none of whose steps can be at work: it gives up its key and its turn.
    pub async fn forget_workflow(&self, workflow: &DueWorkflow) -> Result<()> {
        self.execute("DELETE FROM workflows WHERE run = $1", &[&workflow.id]).await?;
        self.runs_moved(&workflow.project, []);
        Ok(())
    }

    /// A bounded page of a workflow's results, after a step and a part. It is empty once there are no more.
    pub async fn step_results(
        &self,
        run: i64,
        step: Option<&str>,
        after: Option<(&str, &str)>,
    ) -> Result<Vec<StepResult>> {
        let sql = "
            SELECT step, part, coalesce(outputs, '') FROM (
                SELECT *, sum(coalesce(octet_length(outputs), 0)) OVER (ORDER BY step, part) - coalesce(octet_length(outputs), 0) AS before
                FROM step_results WHERE run = $1 AND (step, part) > ($3, $4) AND step BETWEEN coalesce($2, '') AND coalesce($2, '~')
                ORDER BY step, part LIMIT $5
            ) results WHERE before < $6::bigint";
        let (after_step, after_part) = after.unwrap_or_default();
        let rows = self
            .query(sql, &[&run, &step, &after_step, &after_part, &RESULTS_PER_PAGE, &RESULT_BYTES_PER_PAGE])
            .await?;
        Ok(rows.iter().map(|row| StepResult { step: row.get(0), part: row.get(1), outputs: row.get(2) }).collect())
    }

    /// The newest run of a workflow that went on from an earlier one.
    pub async fn retry_of(&self, project: &str, workflow: &str, earlier: &str) -> Result<Option<String>> {
        // Within a user's text the quotes would be escaped.
        let sql = r#"SELECT name FROM runs WHERE steps IS NOT NULL AND labels ->> 'outrigger.dev/workflow' = $2 AND project = $1
                       AND id > (SELECT id FROM runs WHERE (name, project) = ($3, $1)) AND strpos(spec, '"resumes":"' || $3 || '"') > 0
                     ORDER BY id DESC LIMIT 1"#;
        Ok(self.query_opt(sql, &[&project, &workflow, &earlier]).await?.map(|row| row.get(0)))
    }

    /// The items or the machines for which a step has succeeded.
    pub async fn parts_done(&self, run: i64, step: &str) -> Result<Vec<String>> {
        let sql = "SELECT part FROM step_results WHERE (run, step) = ($1, $2) AND succeeded";
        Ok(self.query(sql, &[&run, &step]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Ends the run of an approval, unless it has ended or its time is up. Says whether it did.
    pub async fn decide_step(&self, run: i64, phase: Phase, reason: &str, entry: &NewEntry) -> Result<bool> {
        let NewEntry { project, actor, action, targets, detail, .. } = entry;
        let sql = "SELECT decide_step($1, $2, $3, $4, $5, $6, $7, $8)";
        let row =
            self.query_one(sql, &[project, &run, &phase.as_str(), &reason, actor, action, targets, detail]).await?;
        self.runs_moved(project, [run]);
        Ok(row.get(0))
    }
}
