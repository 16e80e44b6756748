//! Runs that something owns. Jobs, rollouts, workflows and architectures all make, hold, release, stop and await their runs this way.
//!
//! An owner decides on [`Moves`], and commits them with its own step, in a function that checks the owner's version and
//! then calls `move_runs`. When an owned run ends, [`Hint::Turns`](crate::Hint::Turns) wakes the owners.

use std::time::SystemTime;

use outrigger_model::{Kind, Labels, kinds::Phase};
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Result, apply::Note};

/// How many runs one write cancels.
const PAGE: i32 = 256;

#[derive(Clone, Debug)]
pub struct Owner {
    kind: Kind,
    id: String,
    /// Whether it must see each of its runs end. Such a run stays its own until it says [`Move::Forget`].
    awaits: bool,
}

impl Owner {
    /// A job or a workflow, by its name, so that one which is deleted and applied again still waits for its earlier runs.
    pub fn named(kind: Kind, name: &str) -> Self {
        Self { kind, id: name.to_owned(), awaits: false }
    }

    pub fn parent_run(id: i64) -> Self {
        Self { kind: Kind::Run, id: id.to_string(), awaits: true }
    }

    pub fn architecture(uid: Uuid) -> Self {
        Self { kind: Kind::Architecture, id: uid.to_string(), awaits: true }
    }
}

/// A run that control makes by itself.
#[derive(Clone, Debug, Default, ToSql)]
#[postgres(name = "new_run")]
pub struct NewRun {
    pub name: String,
    pub labels: Json<Labels>,
    pub spec: String,
    pub scope: String,
    /// A rollout's parent has none.
    pub lane: Option<Uuid>,
    pub lost_after_ms: i64,
    /// The run whose trace it shares, and whose times too unless it has a `due`.
    pub parent: Option<i64>,
    /// The one machine that it is for.
    pub machine: Option<Uuid>,
    /// Now, if it is absent.
    pub due: Option<SystemTime>,
    pub scheduled_at: Option<SystemTime>,
    /// Its first attempt may not start after this.
    pub deadline: Option<SystemTime>,
    /// When to see whether it has started.
    pub check_at: Option<SystemTime>,
    /// A child has its parent's starter, parameters and overrides.
    pub note: Note,
    /// Of a step's run: the step's place in its workflow, and the number of its item.
    pub step: Option<i32>,
    pub item: Option<i32>,
}

/// How a new run begins.
pub enum Begin {
    Queued,
    /// It is in no queue until [`Move::Release`].
    Held {
        reason: Option<String>,
    },
    /// It is only a record that nothing ran.
    Skipped {
        reason: String,
    },
}

/// What an owner does with one of its runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    Release,
    /// Takes it out of the queue, if it is still there.
    Hold,
    /// Cancels it, whether it waits or runs.
    Stop(String),
    /// Ends it, if it is still Queued. A run that has made an attempt is never Skipped.
    End(Phase, String),
    /// Marks it as late if it has not started, and also those of its children whose machines are off.
    MarkLate,
    /// The owner has seen it end.
    Forget,
    /// Deletes it, with its logs.
    Delete,
}

#[derive(Debug, ToSql)]
#[postgres(name = "run_move")]
pub struct RunMove {
    owner_kind: String,
    owner: String,
    awaited: bool,
    action: &'static str,
    run: Option<i64>,
    phase: Option<&'static str>,
    reason: Option<String>,
    new_run: Option<NewRun>,
}

impl RunMove {
    pub(crate) fn only_queues_or_forgets(&self) -> bool {
        self.action == "forget" || (self.action == "add" && self.new_run.as_ref().is_some_and(|run| run.lane.is_some()))
    }
}

/// What one owner does in one step, in order.
pub struct Moves {
    owner: Owner,
    moves: Vec<RunMove>,
}

impl Moves {
    pub fn of(owner: Owner) -> Self {
        Self { owner, moves: Vec::new() }
    }

    fn row(&self, action: &'static str) -> RunMove {
        let Owner { kind, id, awaits } = &self.owner;
        RunMove {
            owner_kind: kind.to_string(),
            owner: id.clone(),
            awaited: *awaits,
            action,
            run: None,
            phase: None,
            reason: None,
            new_run: None,
        }
    }

    pub fn add(&mut self, run: NewRun, begin: Begin) {
        let (action, phase, reason) = match begin {
            Begin::Queued => ("add", None, None),
            Begin::Held { reason } => ("add_held", None, reason),
            Begin::Skipped { reason } => ("add_ended", Some(Phase::Skipped.as_str()), Some(reason)),
        };
        self.moves.push(RunMove { phase, reason, new_run: Some(run), ..self.row(action) });
    }

    pub fn push(&mut self, run: i64, what: Move) {
        let (action, phase, reason) = match what {
            Move::Release => ("release", None, None),
            Move::Hold => ("hold", None, None),
            Move::Stop(reason) => ("stop", None, Some(reason)),
            Move::End(phase, reason) => ("end", Some(phase.as_str()), Some(reason)),
            Move::MarkLate => ("mark_late", None, None),
            Move::Forget => ("forget", None, None),
            Move::Delete => ("delete", None, None),
        };
        self.moves.push(RunMove { run: Some(run), phase, reason, ..self.row(action) });
    }

    /// Cancels every run that the owner has so far.
    pub fn stop_all(&mut self, reason: String) {
        self.moves.push(RunMove { reason: Some(reason), ..self.row("stop_all") });
    }

    /// Forgets the owner's runs that are surely no longer at work.
    pub fn forget_stopped(&mut self) {
        self.moves.push(self.row("forget_stopped"));
    }

    pub fn into_rows(self) -> Vec<RunMove> {
        self.moves
    }
}

impl Db {
    /// For moves that are safe to repeat, and so need no check of their owner's version.
    pub async fn move_runs(&self, project: &str, moves: &[RunMove]) -> Result<()> {
        self.execute("SELECT append_feed($1, move_runs($1, next_revision($1), $2))", &[&project, &moves]).await?;
        self.owned_runs_moved(project, moves);
        Ok(())
    }

    pub(crate) fn owned_runs_moved<'a>(&self, project: &str, moves: impl IntoIterator<Item = &'a RunMove>) {
        self.runs_moved(project, moves.into_iter().filter_map(|one| one.run));
    }

    /// Cancels an owner's runs that wait, in writes of a bounded size. More may have been added by the time that it returns.
    pub async fn cancel_waiting_runs(&self, project: &str, owner: &Owner, reason: &str) -> Result<()> {
        let sql = "SELECT cardinality(c), append_feed($1, c) FROM cancel_waiting_runs($1, next_revision($1), $2, $3, $4, $5) c";
        while self.query_one(sql, &[&project, &owner.kind.as_str(), &owner.id, &reason, &PAGE]).await?.get::<_, i32>(0)
            == PAGE
        {}
        Ok(())
    }
}
