//! What alerts are raised from, and the outbox that they leave through.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use outrigger_model::kinds::AlertEvent;
use postgres_types::{Json, ToSql};

use crate::{Db, Hint, Result, Stored, feed::Cursor};

const AT_ONCE_TO_A_TARGET: i64 = 4;
const AT_ONCE_OF_A_PROJECT: i64 = 32;

/// How far a project's feed has been read for alerts.
pub struct Reading {
    pub project: String,
    pub cursor: Cursor,
    version: i64,
}

/// For each subject, what it has not recovered from.
pub type Troubles = BTreeMap<String, BTreeSet<AlertEvent>>;

#[derive(Debug, ToSql)]
#[postgres(name = "trouble")]
struct Trouble<'a> {
    subject: &'a str,
    events: Json<&'a BTreeSet<AlertEvent>>,
}

/// One alert for one target, both as JSON.
#[derive(Debug, ToSql)]
#[postgres(name = "notice")]
pub struct Notice {
    pub rule: String,
    /// Notices of one lane go in order.
    pub lane: String,
    pub target: String,
    pub alert: String,
}

/// A notice that this replica is to try now.
pub struct Claimed {
    pub id: i64,
    pub project: String,
    pub notice: Notice,
    /// With this one.
    pub attempts: u32,
    pub age: Duration,
}

impl Db {
    /// For each project that has an AlertRule.
    pub async fn alert_readings(&self) -> Result<Vec<Reading>> {
        let rows = self.query("SELECT project, revision, tag, version FROM alert_cursors", &[]).await?;
        let reading = |row: &tokio_postgres::Row| Reading {
            project: row.get(0),
            cursor: Cursor::after(row.get(1), row.get(2)),
            version: row.get(3),
        };
        Ok(rows.iter().map(reading).collect())
    }

    /// Some Machines that are back from a trouble, or have been offline for `patience` and have none yet.
    pub async fn machines_with_news(&self, project: &str, patience: Option<Duration>) -> Result<Vec<Stored>> {
        let sql = "
            SELECT (SELECT resource_of(r) FROM resources r WHERE (project, kind, cluster, namespace, name) = ($1, 'Machine', '', '', m.name))
            FROM machines m LEFT JOIN troubles t ON (t.project, t.subject) = ($1, 'machine/' || m.name)
            WHERE m.project = $1 AND revoked_at IS NULL AND CASE
                WHEN worker_replica IS NOT NULL OR node_replica IS NOT NULL THEN t.subject IS NOT NULL
                WHEN t.subject IS NULL THEN greatest(worker ->> 'since', node ->> 'since')::timestamptz < now() - $2 * interval '1 second' END
            LIMIT 256";
        let rows = self.query(sql, &[&project, &patience.map(|patience| patience.as_secs_f64())]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    pub async fn troubles(&self, project: &str, subjects: &[&str]) -> Result<Troubles> {
        let sql = "SELECT subject, events FROM troubles WHERE project = $1 AND subject = ANY($2)";
        let rows = self.query(sql, &[&project, &subjects]).await?;
        rows.iter().map(|row| Ok((row.get(0), row.try_get::<_, Json<_>>(1)?.0))).collect()
    }

    /// Moves a reading on, with all that follows from what was read, unless another replica has.
    pub async fn raise_alerts(
        &self,
        from: &Reading,
        to: Cursor,
        troubles: &Troubles,
        notices: &[Notice],
    ) -> Result<()> {
        let troubles: Vec<_> =
            troubles.iter().map(|(subject, events)| Trouble { subject, events: Json(events) }).collect();
        let sql = "SELECT raise_alerts($1, $2, $3, $4, $5, $6)";
        self.execute(sql, &[&from.project, &from.version, &to.revision, &to.tag, &troubles, &notices]).await?;
        self.hints().send((!notices.is_empty()).then_some(Hint::Outbox));
        Ok(())
    }

    /// The first notice of some lanes. No other replica tries them for `lasting`.
    ///
    /// Projects take turns, and so do a project's targets. One that was paused gets one notice at a time, until it takes one.
    pub async fn claim_notices(&self, limit: usize, lasting: Duration) -> Result<Vec<Claimed>> {
        let sql = "
            WITH heads AS (
                SELECT DISTINCT ON (lane) id, project, target, attempts, next_at, claimed AND next_at > now() AS sending
                FROM outbox ORDER BY lane, id
            ), of_targets AS (
                SELECT h.*, p.until, row_number() OVER (PARTITION BY h.project, h.target ORDER BY sending DESC, attempts, id) AS place
                FROM heads h LEFT JOIN paused_targets p ON (p.project, p.target) = (h.project, sha256(convert_to(h.target, 'UTF8')))
                WHERE sending OR (next_at <= now() AND (p.until > now()) IS NOT TRUE)
            ), of_projects AS (
                SELECT id, sending, row_number() OVER (PARTITION BY project ORDER BY sending DESC, place, attempts, id) AS turn
                FROM of_targets WHERE place <= CASE WHEN until IS NULL THEN $3::bigint ELSE 1 END
            )
            UPDATE outbox SET attempts = attempts + 1, claimed = true, next_at = now() + $2 * interval '1 second'
            WHERE next_at <= now() AND id = ANY(ARRAY(SELECT id FROM of_projects WHERE NOT sending AND turn <= $4 ORDER BY turn, id LIMIT $1))
            RETURNING id, project, rule, lane, target, alert, attempts, extract(epoch FROM now() - created_at)::float8";
        let claimed = |row: &tokio_postgres::Row| Claimed {
            id: row.get(0),
            project: row.get(1),
            notice: Notice { rule: row.get(2), lane: row.get(3), target: row.get(4), alert: row.get(5) },
            attempts: row.get::<_, i32>(6) as u32,
            age: Duration::try_from_secs_f64(row.get(7)).unwrap_or_default(),
        };
        Ok(self
            .query(sql, &[&(limit as i64), &lasting.as_secs_f64(), &AT_ONCE_TO_A_TARGET, &AT_ONCE_OF_A_PROJECT])
            .await?
            .iter()
            .map(claimed)
            .collect())
    }

    /// For a try that takes long.
    pub async fn keep_claim(&self, id: i64, lasting: Duration) -> Result<()> {
        let sql = "UPDATE outbox SET next_at = now() + $2 * interval '1 second' WHERE id = $1 AND claimed";
        self.execute(sql, &[&id, &lasting.as_secs_f64()]).await
    }

    /// Sends a target nothing for as long as it has asked or, if it did not say, for longer each time.
    pub async fn pause_target(&self, project: &str, target: &str, asked: Option<Duration>) -> Result<()> {
        let sql = "
            INSERT INTO paused_targets AS p VALUES ($1, sha256(convert_to($2, 'UTF8')), now() + coalesce($3::float8, 5) * interval '1 second')
            ON CONFLICT (project, target) DO UPDATE SET refusals = p.refusals + (p.until <= now())::integer, until = greatest(
                p.until, now() + coalesce($3, CASE WHEN p.until <= now() THEN least(5 * 2 ^ least(p.refusals, 7), 600) END, 0) * interval '1 second')";
        self.execute(sql, &[&project, &target, &asked.map(|asked| asked.as_secs_f64())]).await
    }

    pub async fn resume_target(&self, project: &str, target: &str) -> Result<()> {
        let sql = "DELETE FROM paused_targets WHERE (project, target) = ($1, sha256(convert_to($2, 'UTF8'))) AND until <= now()";
        self.execute(sql, &[&project, &target]).await
    }

    pub async fn postpone_notice(&self, id: i64, by: Duration) -> Result<()> {
        let sql = "UPDATE outbox SET claimed = false, next_at = now() + $2 * interval '1 second' WHERE id = $1";
        self.execute(sql, &[&id, &by.as_secs_f64()]).await?;
        self.hints().send([Hint::Outbox]);
        Ok(())
    }

    /// For one that was delivered, or given up.
    pub async fn drop_notice(&self, id: i64) -> Result<()> {
        self.execute("DELETE FROM outbox WHERE id = $1", &[&id]).await?;
        self.hints().send([Hint::Outbox]);
        Ok(())
    }
}
