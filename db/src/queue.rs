//! Control's side of runs: placing them, and settling the leases that have ended.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use outrigger_model::{Kind, kinds::Phase};
use outrigger_proto::{time::millis, v1::Fence};
use postgres_types::ToSql;
use uuid::Uuid;

use crate::{Db, Hint, Result, Stored, stored::parse_phase};

/// A lane with a run that is due.
pub struct LaneHead {
    pub lane: Uuid,
    pub due: SystemTime,
    /// The project and the spec of that run, unless the lane was known.
    pub first: Option<(String, String)>,
}

/// Asks for the first runs of a lane, one for each entry of `sessions`.
#[derive(Debug, PartialEq, Eq, ToSql)]
#[postgres(name = "claim")]
pub struct Claim {
    pub lane: Uuid,
    pub sessions: Vec<i64>,
    pub project: String,
    /// The lane's concurrency key, and how many may hold that.
    pub key: Option<String>,
    pub key_limit: i64,
}

pub struct Offer {
    pub session: i64,
    pub lane: Uuid,
    pub due: SystemTime,
    pub fence: Fence,
    pub run: String,
    pub spec: String,
    pub traceparent: Option<String>,
    pub job: Option<String>,
}

pub enum Placed {
    Offers(Vec<Offer>),
    /// Nothing was placed, since these sessions or their machines have changed.
    Stale(Vec<i64>),
}

/// A lease that has ended or expired.
#[derive(Clone, Debug, Default)]
pub struct DueLease {
    pub project: String,
    pub run: i64,
    pub token: i64,
    pub attempt: u32,
    pub machine: String,
    pub started: bool,
    /// Why it was told to stop.
    pub stop: Option<String>,
    /// How it ended. Absent if it expired.
    pub outcome: Option<Phase>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub spec: String,
}

/// What becomes of a run whose lease is due.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    /// It never started, and goes back to its place in the queue.
    Requeue,
    Finish {
        phase: Phase,
        reason: Option<String>,
    },
    Retry {
        phase: Phase,
        reason: Option<String>,
        after: Duration,
        waiting: String,
    },
}

#[derive(Debug, ToSql)]
#[postgres(name = "settlement")]
struct Settlement<'a> {
    run: i64,
    token: i64,
    started: bool,
    stopped: bool,
    outcome: Option<&'a str>,
    phase: Option<&'a str>,
    exit_code: Option<i32>,
    reason: Option<&'a str>,
    retry_after_ms: Option<i64>,
    retry_reason: Option<&'a str>,
}

impl Db {
    pub async fn survey_queue(&self, known: &[Uuid]) -> Result<Vec<LaneHead>> {
        let rows = self.query("SELECT * FROM survey_queue($1)", &[&known]).await?;
        let head = |row: &tokio_postgres::Row| LaneHead {
            lane: row.get(0),
            due: row.get(1),
            first: row.get::<_, Option<_>>(2).zip(row.get(3)),
        };
        Ok(rows.iter().map(head).collect())
    }

    /// No run of a claim's lane is due before its floor, if it has one. `chosen` has each session of the claims, with the revision of its Machine that it was chosen by.
    pub async fn place(
        &self,
        claims: &[Claim],
        floors: &[Option<SystemTime>],
        chosen: &[(i64, i64)],
        offer_lasts: Duration,
        log_bytes: u64,
    ) -> Result<Placed> {
        let (sessions, revisions): (Vec<i64>, Vec<i64>) = chosen.iter().copied().unzip();
        let rows = self
            .query(
                "SELECT * FROM place_runs($1, $2, $3, $4, $5, $6)",
                &[&claims, &floors, &sessions, &revisions, &(millis(offer_lasts) as i64), &(log_bytes as i64)],
            )
            .await?;
        if rows.first().is_some_and(|row| row.get::<_, Option<i64>>(3).is_none()) {
            return Ok(Placed::Stale(rows.iter().map(|row| row.get(0)).collect()));
        }
        let offers = rows.iter().map(|row| Offer {
            session: row.get(0),
            lane: row.get(1),
            due: row.get(2),
            fence: Fence { run: row.get(3), attempt: row.get(4), token: row.get(5) },
            run: row.get(6),
            spec: row.get(7),
            traceparent: row.get(8),
            job: row.get(9),
        });
        Ok(Placed::Offers(offers.collect()))
    }

    /// Ends an offer that cannot be made. Settling it fails its run.
    pub async fn fail_offer(&self, fence: Fence, reason: &str) -> Result<()> {
        let sql = "UPDATE leases SET outcome = 'Failed', reason = $3 WHERE (run, token) = ($1, $2) AND NOT started";
        self.execute(sql, &[&fence.run, &fence.token, &reason]).await?;
        self.hints().send([Hint::Leases]);
        Ok(())
    }

    /// For those of these machines that hold any runs, how many.
    pub async fn runs_on(&self, machines: &[Uuid]) -> Result<HashMap<Uuid, i64>> {
        let rows = self
            .query("SELECT machine, count(*) FROM (SELECT machine FROM leases UNION ALL SELECT machine FROM fired_runs) held
                 WHERE machine = ANY($1) GROUP BY machine", &[&machines])
            .await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// One of the project's queued runs from each lane. The others of a lane have the same placement.
    pub async fn first_of_lanes(&self, project: &str) -> Result<Vec<crate::Stored>> {
        let sql = "SELECT r.* FROM (SELECT DISTINCT ON (lane) run FROM queue) q,
                   LATERAL (SELECT resource_of(r) FROM runs r WHERE id = q.run AND project = $1 OFFSET 0) r";
        Ok(self.query(sql, &[&project]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// How many runs wait in a lane, up to `most`.
    pub async fn queued_in(&self, lane: Uuid, most: u64) -> Result<u64> {
        let sql = "SELECT count(*) FROM (SELECT FROM queue WHERE lane = $1 LIMIT $2) waiting";
        Ok(self.query_one(sql, &[&lane, &(most as i64)]).await?.get::<_, i64>(0) as u64)
    }

    /// How many runs are queued, and how many are on a machine.
    pub async fn open_runs(&self) -> Result<(i64, i64)> {
        let row = self.query_one("SELECT (SELECT count(*) FROM queue), (SELECT count(*) FROM leases)", &[]).await?;
        Ok((row.get(0), row.get(1)))
    }

    /// Leases that have ended, offers that were not taken and, if `expired`, started attempts that were not renewed.
    ///
    /// An answer may still wait in an ingress, so its lag is allowed for. Else a busy one would see each offer made again
    /// before it had recorded the start, and would never catch up.
    pub async fn due_leases(&self, expired: bool, limit: usize) -> Result<Vec<DueLease>> {
        let condition = "l.outcome IS NOT NULL OR (($1 OR NOT l.started)
            AND l.expires_at < (SELECT now() - coalesce(max(lag_ms), 0) * interval '1 ms' FROM replicas)) LIMIT $2";
        self.leases(condition, &[&expired, &(limit as i64)]).await
    }

    /// The leases of runs that are still Running on a machine that was revoked. Only these have a reason and no outcome.
    pub async fn leases_of_revoked(&self) -> Result<Vec<DueLease>> {
        let condition =
            "l.outcome IS NULL AND l.reason IS NOT NULL AND (SELECT phase FROM runs WHERE id = l.run) = 'Running'";
        self.leases(condition, &[]).await
    }

    async fn leases(&self, condition: &str, params: crate::pool::Params<'_>) -> Result<Vec<DueLease>> {
        let sql = format!(
            "SELECT l.project, l.run, l.token, l.attempt, l.machine_name, l.started, l.stop, l.outcome, l.exit_code, l.reason,
                    (SELECT spec FROM runs WHERE id = l.run)
             FROM leases l WHERE {condition}"
        );
        let rows = self.query(&sql, params).await?;
        let leases = rows.iter().map(|row| {
            Ok(DueLease {
                project: row.get(0),
                run: row.get(1),
                token: row.get(2),
                attempt: row.get::<_, i32>(3) as u32,
                machine: row.get(4),
                started: row.get(5),
                stop: row.get(6),
                outcome: row.get::<_, Option<&str>>(7).map(parse_phase).transpose()?,
                exit_code: row.get(8),
                reason: row.get(9),
                spec: row.get(10),
            })
        });
        leases.collect()
    }

    /// Carries out decisions for leases of one project. One that has changed since it was read is left alone.
    pub async fn settle(&self, project: &str, decisions: &[(DueLease, Next)]) -> Result<usize> {
        let settlements = decisions.iter().map(|(lease, next)| {
            let (phase, reason, retry) = match next {
                Next::Requeue => (None, &None, None),
                Next::Finish { phase, reason } => (Some(phase), reason, None),
                Next::Retry { phase, reason, after, waiting } => (Some(phase), reason, Some((after, waiting))),
            };
            Settlement {
                run: lease.run,
                token: lease.token,
                started: lease.started,
                stopped: lease.stop.is_some(),
                outcome: lease.outcome.map(Phase::as_str),
                phase: phase.map(|phase| phase.as_str()),
                exit_code: lease.exit_code,
                reason: reason.as_deref(),
                retry_after_ms: retry.map(|(after, _)| millis(*after) as i64),
                retry_reason: retry.map(|(_, waiting)| waiting.as_str()),
            }
        });
        let settled: i32 =
            self.query_one("SELECT settle_leases($1, $2)", &[&project, &settlements.collect::<Vec<_>>()]).await?.get(0);
        self.hints().send(decisions.iter().map(|(lease, _)| Hint::Run(lease.run)).chain([Hint::Queue, Hint::Turns]));
        self.hints().changed(project, [Kind::Run]);
        Ok(settled as usize)
    }

    /// A run, with the id that its queue row, lease and logs have.
    pub async fn find_run(&self, project: &str, name: &str) -> Result<Option<(i64, Stored)>> {
        let row = self
            .query_opt("SELECT id, resource_of(r) FROM runs r WHERE (name, project) = ($1, $2)", &[&name, &project])
            .await?;
        Ok(row.map(|row| (row.get(0), row.get(1))))
    }

    /// Those of these runs that exist.
    pub async fn find_runs(&self, project: &str, names: &[&str]) -> Result<Vec<Stored>> {
        let sql = "SELECT found.* FROM unnest($2::text[]) wanted,
                   LATERAL (SELECT resource_of(r) FROM runs r WHERE (name, project) = (wanted, $1) OFFSET 0) found";
        Ok(self.query(sql, &[&project, &names]).await?.iter().map(|row| row.get(0)).collect())
    }

    pub async fn has_runs(&self, project: &str, names: &[&str]) -> Result<bool> {
        let sql = "SELECT NOT EXISTS (SELECT FROM unnest($2::text[]) wanted
                   WHERE NOT EXISTS (SELECT FROM runs WHERE (name, project) = (wanted, $1) OFFSET 0))";
        Ok(self.query_one(sql, &[&project, &names]).await?.get(0))
    }

    /// Tells all concerned that control has made, released or ended these runs, or others.
    pub fn runs_moved(&self, project: &str, runs: impl IntoIterator<Item = i64>) {
        self.hints().send(runs.into_iter().map(Hint::Run).chain([Hint::Queue, Hint::Turns, Hint::Cancelled]));
        self.hints().changed(project, [Kind::Run]);
    }
}
