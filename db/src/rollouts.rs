//! Reading a rollout, and carrying out a step of it.

use std::time::Duration;

use outrigger_model::{
    Labels,
    kinds::{Phase, Progress, to_json},
};
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Result, machines::is_drained, resources::Stored};

/// A run that control makes by itself.
#[derive(Debug, ToSql)]
#[postgres(name = "new_run")]
pub struct NewRun {
    pub name: String,
    pub labels: Json<Labels>,
    pub spec: String,
    pub scope: String,
    /// A rollout's parent has none.
    pub lane: Option<Uuid>,
    pub lost_after_ms: i64,
}

/// A rollout that is due and has not ended.
pub struct Parent {
    pub id: i64,
    pub version: i64,
    pub project: String,
    pub run: Stored,
    /// The last machine that was considered for a child, unless all have been.
    pub listed: Option<String>,
    /// Why it was cancelled.
    pub stop: Option<String>,
    pub past_deadline: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Online,
    OfflineFor(Duration),
    Drained,
    /// Revoked or deleted.
    Gone,
}

/// One that its parent has not counted as ended.
#[derive(Clone, Debug)]
pub struct Child {
    pub run: i64,
    pub held: bool,
    pub phase: Phase,
    pub has_started: bool,
    /// A worker has it, or has been offered it.
    pub offered: bool,
    /// It was cancelled, and its worker has yet to say so.
    pub stopping: bool,
    pub machine: Presence,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    /// It has ended, and is in the progress now.
    Count,
    Release,
    /// If it is still in the queue.
    Hold,
    Stop(String),
    /// If it is still Queued.
    End(Phase, String),
}

#[derive(Debug, ToSql)]
#[postgres(name = "new_child")]
pub struct NewChild {
    pub machine: Uuid,
    pub run: NewRun,
}

#[derive(Debug, Default)]
pub struct Step {
    pub listed: Option<String>,
    pub children: Vec<NewChild>,
    pub moves: Vec<(i64, Move)>,
    pub progress: Progress,
    /// How the parent ends, if it does.
    pub end: Option<(Phase, Option<String>)>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "child_move")]
struct MoveRow<'a> {
    run: i64,
    action: &'a str,
    reason: &'a str,
}

#[derive(Debug, ToSql)]
#[postgres(name = "rollout_step")]
struct StepRow<'a> {
    listed: &'a Option<String>,
    children: &'a [NewChild],
    moves: Vec<MoveRow<'a>>,
    progress: String,
    phase: &'a str,
    reason: Option<String>,
}

impl Db {
    /// A page of them, by id.
    pub async fn rollouts(&self, after: i64) -> Result<Vec<Parent>> {
        let sql = "
            SELECT o.run, o.version, r.project, resource_of(r), o.listed, o.stop, coalesce(r.deadline < now(), false)
            FROM rollouts o JOIN runs r ON r.id = o.run WHERE o.run > $1 AND r.due <= now() ORDER BY o.run LIMIT 64";
        let parent = |row: &tokio_postgres::Row| Parent {
            id: row.get(0),
            version: row.get(1),
            project: row.get(2),
            run: row.get(3),
            listed: row.get(4),
            stop: row.get(5),
            past_deadline: row.get(6),
        };
        Ok(self.query(sql, &[&after]).await?.iter().map(parent).collect())
    }

    /// All that are released, and then the first `held` of the others: with `online_first`, those of offline machines last.
    pub async fn children(&self, parent: i64, held: usize, online_first: bool) -> Result<Vec<Child>> {
        let order = if online_first {
            "(SELECT session IS NULL AND revoked_at IS NULL FROM machines WHERE uid = machine),"
        } else {
            ""
        };
        let sql = format!(
            "SELECT c.run, c.held, r.phase, r.attempt > 0, (SELECT stop IS NOT NULL FROM leases WHERE run = c.run),
                    m.revoked_at IS NOT NULL, m.session IS NOT NULL, m.spec,
                    extract(epoch FROM now() - (m.worker ->> 'since')::timestamptz)::float8
             FROM ((SELECT * FROM children WHERE parent = $1 AND NOT held)
                   UNION ALL (SELECT * FROM children WHERE parent = $1 AND held ORDER BY {order} run LIMIT $2)) c,
                  LATERAL (SELECT phase, attempt FROM runs WHERE id = c.run OFFSET 0) r,
                  LATERAL (SELECT *, (SELECT spec FROM resources s WHERE (s.project, kind, s.cluster, namespace, s.name) = (m.project, 'Machine', '', '', m.name))
                           FROM machines m WHERE uid = c.machine OFFSET 0) m
             ORDER BY c.held, c.run"
        );
        let child = |row: &tokio_postgres::Row| Child {
            run: row.get(0),
            held: row.get(1),
            phase: row.get::<_, &str>(2).parse().unwrap_or_default(),
            has_started: row.get(3),
            offered: row.get::<_, Option<bool>>(4).is_some(),
            stopping: row.get::<_, Option<_>>(4) == Some(true),
            machine: match (row.get(5), row.get::<_, Option<_>>(7).is_some_and(is_drained), row.get(6)) {
                (true, ..) => Presence::Gone,
                (_, true, _) => Presence::Drained,
                (.., true) => Presence::Online,
                _ => Presence::OfflineFor(
                    Duration::try_from_secs_f64(row.get::<_, Option<_>>(8).unwrap_or_default()).unwrap_or_default(),
                ),
            },
        };
        Ok(self.query(&sql, &[&parent, &(held as i64)]).await?.iter().map(child).collect())
    }

    /// A page of a project's Machines, by name.
    pub async fn machines_after(&self, project: &str, name: &str, limit: usize) -> Result<Vec<Stored>> {
        let sql = "SELECT resource_of(r) FROM resources r
                   WHERE (project, kind, cluster, namespace) = ($1, 'Machine', '', '') AND name > $2 ORDER BY name LIMIT $3";
        Ok(self.query(sql, &[&project, &name, &(limit as i64)]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// It does nothing if the rollout has changed since it was read.
    pub async fn step_rollout(&self, parent: &Parent, step: &Step) -> Result<()> {
        let moves = step.moves.iter().map(|(run, action)| {
            let (action, reason) = match action {
                Move::Count => ("count", ""),
                Move::Release => ("release", ""),
                Move::Hold => ("hold", ""),
                Move::Stop(reason) => ("stop", reason.as_str()),
                Move::End(phase, reason) => (phase.as_str(), reason.as_str()),
            };
            MoveRow { run: *run, action, reason }
        });
        let (phase, reason) = step.end.clone().unwrap_or((Phase::Running, None));
        let row = StepRow {
            listed: &step.listed,
            children: &step.children,
            moves: moves.collect(),
            progress: to_json(&step.progress),
            phase: phase.as_str(),
            reason,
        };
        self.execute("SELECT step_rollout($1, $2, $3, $4)", &[&parent.project, &parent.id, &parent.version, &row])
            .await?;
        self.runs_moved(&parent.project, step.moves.iter().map(|(run, _)| *run).chain([parent.id]));
        Ok(())
    }
}
