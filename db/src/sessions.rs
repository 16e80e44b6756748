//! The ingress's side of machines: their credentials and their worker sessions.

use std::time::Duration;

use outrigger_identity::token::Digest;
use outrigger_model::Kind;
use outrigger_proto::{time::millis, v1::Hello};
use postgres_types::ToSql;
use uuid::Uuid;

use crate::{Db, Hint, Result, batch::Batch};

/// A machine that is not revoked.
pub struct Enrolment {
    pub project: String,
    pub name: String,
    /// Absent until the worker has enrolled.
    pub credential: Option<Digest>,
}

#[derive(Debug)]
pub struct SessionChange {
    pub replica: Uuid,
    pub machine: Uuid,
    pub event: SessionEvent,
}

#[derive(Debug)]
pub enum SessionEvent {
    Open(Hello),
    /// The worker of a contested session has spoken.
    Answer(i64),
    Close(i64),
}

/// What became of a [`SessionEvent::Open`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Opened(i64),
    /// Another process holds the session, and has been asked whether it lives. Try again shortly.
    Contested,
    /// It does.
    Clone,
    /// The machine is revoked, or held.
    Refused,
}

#[derive(Debug, Default, ToSql)]
#[postgres(name = "session_change")]
struct Row<'a> {
    machine: Uuid,
    closes: Option<i64>,
    version: &'a str,
    slots: i32,
    commands: bool,
    handlers: &'a [String],
    held: Vec<i64>,
    instance: Option<&'a [u8]>,
    answers: Option<i64>,
    capabilities: &'a [String],
}

impl Batch for SessionChange {
    /// It means nothing for the other events.
    type Output = Opening;

    fn take<'a>(waiting: impl Iterator<Item = &'a Self>) -> usize {
        let mut first = None;
        waiting.take(256).take_while(|change| *first.get_or_insert(change.replica) == change.replica).count()
    }

    async fn run(db: &Db, project: &str, calls: &[Self]) -> Result<Vec<Opening>> {
        let rows = calls.iter().map(|Self { machine, event, .. }| match event {
            SessionEvent::Close(session) => Row { machine: *machine, closes: Some(*session), ..Row::default() },
            SessionEvent::Answer(session) => Row { machine: *machine, answers: Some(*session), ..Row::default() },
            SessionEvent::Open(hello) => Row {
                instance: Some(&*hello.instance).filter(|instance| !instance.is_empty()),
                answers: None,
                machine: *machine,
                closes: None,
                version: &hello.version,
                slots: hello.slots as i32,
                commands: hello.commands,
                handlers: &hello.handlers,
                capabilities: &hello.capabilities,
                held: hello.held.iter().map(|fence| fence.token).collect(),
            },
        });
        let rows = db
            .query(
                "SELECT * FROM change_sessions($1, $2, $3)",
                &[&project, &calls[0].replica, &rows.collect::<Vec<_>>()],
            )
            .await?;
        let (mut hints, mut openings) = (vec![Hint::Leases], Vec::new());
        for row in &rows {
            let (opening, hint) = match row.get(0) {
                Some("opened") => (Opening::Opened(row.get(1)), None),
                Some("replaced") => (Opening::Opened(row.get(1)), Some(Hint::Sessions)),
                Some("contested") => (Opening::Contested, Some(Hint::Contested(row.get(1)))),
                Some("clone") => (Opening::Clone, None),
                _ => (Opening::Refused, None),
            };
            openings.push(opening);
            hints.extend(hint);
        }
        db.hints().send(hints);
        db.hints().changed(project, [Kind::Machine]);
        Ok(openings)
    }
}

impl Db {
    pub async fn enrolment(&self, machine: Uuid) -> Result<Option<Enrolment>> {
        Ok(self.query_opt("SELECT * FROM worker_credential($1)", &[&machine]).await?.map(|row| Enrolment {
            project: row.get(0),
            name: row.get(1),
            credential: row.get::<_, Option<_>>(2).zip(row.get(3)).map(|(pepper, bytes)| Digest { pepper, bytes }),
        }))
    }

    /// Stores `new` only if `old` is what the machine has.
    pub async fn store_credential(&self, machine: Uuid, old: Option<&Digest>, new: &Digest) -> Result<()> {
        self.execute(
            "SELECT store_worker_credential($1, $2, $3, $4)",
            &[&machine, &old.map(|old| &old.bytes), &new.pepper, &new.bytes],
        )
        .await
    }

    /// Shows that a replica lives and how far behind its workers it is, and gives those of these sessions that have ended.
    pub async fn heartbeat(&self, replica: Uuid, lag: Duration, sessions: &[i64]) -> Result<Vec<i64>> {
        let lag = millis(lag) as i64;
        Ok(self.query_one("SELECT replica_heartbeat($1, $2, $3)", &[&replica, &lag, &sessions]).await?.get(0))
    }
}
