//! Reading a rollout, and carrying out a step of it.

use std::time::Duration;

use outrigger_model::kinds::{Phase, Progress, Work, to_json};
use postgres_types::ToSql;

use crate::{
    Db, Result, Stored,
    machines::ability,
    owned_runs::RunMove,
    stored::{is_drained, parse_phase},
};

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
    /// It has connected since its child was made, and cannot do the work.
    Unable,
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

#[derive(Debug, Default)]
pub struct RolloutStep {
    pub listed: Option<String>,
    pub moves: Vec<RunMove>,
    pub progress: Progress,
    /// How the parent ends, if it does.
    pub end: Option<(Phase, Option<String>)>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "rollout_step")]
struct StepRow<'a> {
    listed: &'a Option<String>,
    moves: &'a [RunMove],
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
    pub async fn children(&self, parent: &Parent, work: &Work, held: usize, online_first: bool) -> Result<Vec<Child>> {
        let order = if online_first {
            "(SELECT session IS NULL AND revoked_at IS NULL FROM machines WHERE uid = machine),"
        } else {
            ""
        };
        // An agent's node may connect before its worker, so only after a minute is it taken to have none.
        let sql = format!(
            "SELECT c.run, c.held, r.phase, r.attempt > 0, (SELECT stop IS NOT NULL FROM leases WHERE run = c.run),
                    m.revoked_at IS NOT NULL, m.session IS NOT NULL, m.spec,
                    extract(epoch FROM now() - coalesce((m.worker ->> 'since')::timestamptz, m.joined_at))::float8, m.name,
                    c.held AND CASE WHEN m.worker ? 'since' THEN m.session IS NOT NULL AND NOT m.worker @> $4::jsonb
                                    ELSE coalesce((m.node ->> 'since')::timestamptz < now() - interval '1 minute', false) END
             FROM ((SELECT * FROM owned_runs WHERE (owner_kind, owner, project) = ('Run', $1, $3) AND NOT held)
                   UNION ALL (SELECT * FROM owned_runs WHERE (owner_kind, owner, project) = ('Run', $1, $3) AND held ORDER BY {order} run LIMIT $2)) c,
                  LATERAL (SELECT phase, attempt FROM runs WHERE id = c.run OFFSET 0) r,
                  LATERAL (SELECT m.*, s.spec, s.created_at AS joined_at FROM machines m LEFT JOIN LATERAL (
                               SELECT spec, created_at FROM resources s
                               WHERE (s.project, kind, s.cluster, namespace, s.name) = (m.project, 'Machine', '', '', m.name) OFFSET 0) s ON true
                           WHERE m.uid = c.machine OFFSET 0) m
             ORDER BY c.held, c.run"
        );
        let child = |row: &tokio_postgres::Row| {
            Ok(Child {
                run: row.get(0),
                held: row.get(1),
                phase: parse_phase(row.get(2))?,
                has_started: row.get(3),
                offered: row.get::<_, Option<bool>>(4).is_some(),
                stopping: row.get::<_, Option<_>>(4) == Some(true),
                machine: match (row.get(5), row.get(7), row.get(6)) {
                    (true, ..) => Presence::Gone,
                    (_, Some(spec), _) if is_drained(row.get(9), spec)? => Presence::Drained,
                    _ if row.get::<_, bool>(10) => Presence::Unable,
                    (.., true) => Presence::Online,
                    _ => Presence::OfflineFor(
                        Duration::try_from_secs_f64(row.get::<_, Option<_>>(8).unwrap_or_default()).unwrap_or_default(),
                    ),
                },
            })
        };
        let rows = self.query(&sql, &[&parent.id.to_string(), &(held as i64), &parent.project, &ability(work)]).await?;
        rows.iter().map(child).collect()
    }

    /// A page of a project's Machines, by name.
    pub async fn machines_after(&self, project: &str, name: &str, limit: usize) -> Result<Vec<Stored>> {
        let sql = "SELECT resource_of(r) FROM resources r
                   WHERE (project, kind, cluster, namespace) = ($1, 'Machine', '', '') AND name > $2 ORDER BY name LIMIT $3";
        Ok(self.query(sql, &[&project, &name, &(limit as i64)]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// It does nothing if the rollout has changed since it was read.
    pub async fn step_rollout(&self, parent: &Parent, step: &RolloutStep) -> Result<()> {
        let (phase, reason) = step.end.clone().unwrap_or((Phase::Running, None));
        let row = StepRow {
            listed: &step.listed,
            moves: &step.moves,
            progress: to_json(&step.progress),
            phase: phase.as_str(),
            reason,
        };
        self.execute("SELECT step_rollout($1, $2, $3, $4)", &[&parent.project, &parent.id, &parent.version, &row])
            .await?;
        self.owned_runs_moved(&parent.project, &step.moves);
        self.hints().send([crate::Hint::Run(parent.id)]);
        Ok(())
    }
}
