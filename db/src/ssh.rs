//! ssh sessions and their recordings.

use std::{collections::HashMap, time::Duration};

use outrigger_model::{Kind, Labels, kinds::Phase};
use outrigger_proto::v1::LogChunk;
use postgres_types::Json;
use uuid::Uuid;

use crate::{Db, Hint, Result, apply::Note, cancellation::Abandoned, machines::revocation_reason};

/// How often it is written down that a machine still has a session.
const NOTE_EVERY: Duration = Duration::from_secs(5);

pub struct NewSession<'a> {
    pub machine: Uuid,
    pub name: &'a str,
    pub labels: Labels,
    pub spec: String,
    pub note: Note,
    pub actor: String,
    pub token: &'a str,
    pub login: &'a str,
    pub is_recorded: bool,
}

/// One whose end its machine has not told yet.
pub struct Session {
    pub run: i64,
    pub token: String,
    pub login: String,
    pub is_recorded: bool,
    /// Why it is to end: it was cancelled, or its run has ended without it.
    pub stop: Option<String>,
}

pub struct SessionEnd {
    pub phase: Phase,
    pub reason: String,
    pub exit_code: Option<i32>,
    pub stdout: Option<&'static str>,
    pub lasted_ms: Option<i64>,
}

impl Db {
    /// Says whether it began, which it does not if its machine has `most` running.
    pub async fn begin_session(&self, project: &str, new: NewSession<'_>, most: i32) -> Result<bool> {
        let NewSession { machine, name, labels, spec, note, actor, token, login, is_recorded } = new;
        let sql = "SELECT begin_session($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
        let values: crate::pool::Params<'_> =
            &[&project, &machine, &name, &Json(labels), &spec, &note, &actor, &token, &login, &is_recorded, &most];
        let has_begun: bool = self.query_one(sql, values).await?.get(0);
        if has_begun {
            self.hints().changed(project, [Kind::Run]);
        }
        Ok(has_begun)
    }

    /// A machine's sessions with these names, which it has just told of.
    pub async fn heard_sessions(&self, machine: Uuid, names: &[&str]) -> Result<HashMap<String, Session>> {
        let sql = "
            WITH own AS (
                SELECT r.name, s.run, s.token, s.login, s.is_recorded, coalesce(s.stop, CASE WHEN r.phase <> 'Running' THEN r.reason END)
                FROM ssh_sessions s, LATERAL (SELECT * FROM runs WHERE id = s.run OFFSET 0) r WHERE s.machine = $1 AND r.name = ANY($2)
            ), noted AS (
                UPDATE ssh_sessions SET heard_at = now() WHERE run = ANY(ARRAY(
                    SELECT run FROM ssh_sessions WHERE run = ANY(ARRAY(SELECT run FROM own)) AND heard_at < now() - $3 * interval '1 second'
                    FOR UPDATE SKIP LOCKED))
            )
            SELECT * FROM own";
        let rows = self.query(sql, &[&machine, &names, &NOTE_EVERY.as_secs_f64()]).await?;
        let session = |row: &tokio_postgres::Row| Session {
            run: row.get(1),
            token: row.get(2),
            login: row.get(3),
            is_recorded: row.get(4),
            stop: row.get(5),
        };
        Ok(rows.iter().map(|row| (row.get(0), session(row))).collect())
    }

    pub async fn append_recording(&self, project: &str, run: i64, chunks: &[LogChunk]) -> Result<()> {
        let (attempts, streams): (Vec<_>, Vec<_>) = chunks.iter().map(|it| (it.attempt as i32, it.stream)).unzip();
        let (data, times): (Vec<_>, Vec<_>) = chunks.iter().map(|it| (&it.data[..], it.written_ms)).unzip();
        let ends: Vec<_> = chunks.iter().map(|it| it.offset as i64 + it.data.len() as i64).collect();
        let sql = "SELECT append_output($1, run, true, $3, $4, $5, $6, $7)
                   FROM (SELECT run FROM ssh_sessions WHERE run = $2 FOR UPDATE) locked";
        self.execute(sql, &[&project, &run, &attempts, &ends, &streams, &data, &times]).await?;
        self.hints().send([Hint::Run(run)]);
        Ok(())
    }

    pub async fn end_session(&self, project: &str, run: i64, end: &SessionEnd) -> Result<()> {
        let SessionEnd { phase, reason, exit_code, stdout, lasted_ms } = end;
        let sql = "SELECT end_session($1, $2, $3, $4, $5, $6, $7)";
        self.execute(sql, &[&project, &run, &phase.as_str(), reason, exit_code, stdout, lasted_ms]).await?;
        self.hints().send([Hint::Run(run)]);
        self.hints().changed(project, [Kind::Run]);
        Ok(())
    }

    /// Ends the runs of some sessions whose machine is revoked, or has not told of them within `patience`.
    /// Their recordings can still be added to. Says whether it ended any.
    pub async fn abandon_silent_sessions(&self, patience: Duration) -> Result<bool> {
        let sql = "
            SELECT m.project, s.run, m.name, m.revoked_at IS NOT NULL, s.stop
            FROM ssh_sessions s, LATERAL (SELECT * FROM machines WHERE uid = s.machine OFFSET 0) m
            WHERE (m.revoked_at IS NOT NULL OR extract(epoch FROM now() - s.heard_at)::float8 > $1)
              AND (SELECT phase FROM runs WHERE id = s.run) = 'Running' LIMIT 256";
        let rows = self.query(sql, &[&patience.as_secs_f64()]).await?;
        let ended = rows.iter().map(|row| {
            let silent = format!("machine {} was cut off from control", row.get::<_, &str>(2));
            let (phase, reason) = match row.get::<_, Option<&str>>(4) {
                _ if row.get(3) => (Phase::Lost, revocation_reason(row.get(2))),
                Some(why) => (Phase::Cancelled, format!("{why}; {silent}")),
                None => (Phase::Lost, silent),
            };
            Abandoned { project: row.get(0), run: row.get(1), phase, reason }
        });
        self.abandon(ended.collect()).await
    }
}
