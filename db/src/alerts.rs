//! What alerts are raised from, and the outbox that they leave through.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use outrigger_model::kinds::AlertEvent;
use postgres_types::{Json, ToSql};

use crate::{Db, Hint, Result, feed::Cursor, resources::Stored};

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
    pub async fn claim_notices(&self, limit: usize, lasting: Duration) -> Result<Vec<Claimed>> {
        let sql = "
            UPDATE outbox SET attempts = attempts + 1, next_at = now() + $2 * interval '1 second' WHERE id = ANY(ARRAY(
                SELECT id FROM outbox o WHERE next_at <= now() AND NOT EXISTS (SELECT FROM outbox e WHERE e.lane = o.lane AND e.id < o.id)
                ORDER BY attempts, id LIMIT $1 FOR UPDATE SKIP LOCKED))
            RETURNING id, project, rule, lane, target, alert, attempts, extract(epoch FROM now() - created_at)::float8";
        let claimed = |row: &tokio_postgres::Row| Claimed {
            id: row.get(0),
            project: row.get(1),
            notice: Notice { rule: row.get(2), lane: row.get(3), target: row.get(4), alert: row.get(5) },
            attempts: row.get::<_, i32>(6) as u32,
            age: Duration::try_from_secs_f64(row.get(7)).unwrap_or_default(),
        };
        Ok(self.query(sql, &[&(limit as i64), &lasting.as_secs_f64()]).await?.iter().map(claimed).collect())
    }

    pub async fn postpone_notice(&self, id: i64, by: Duration) -> Result<()> {
        let sql = "UPDATE outbox SET next_at = now() + $2 * interval '1 second' WHERE id = $1";
        self.execute(sql, &[&id, &by.as_secs_f64()]).await
    }

    /// For one that was delivered, or given up.
    pub async fn drop_notice(&self, id: i64) -> Result<()> {
        self.execute("DELETE FROM outbox WHERE id = $1", &[&id]).await?;
        self.hints().send([Hint::Outbox]);
        Ok(())
    }
}
