//! Secrets and traffic go only where someone chose.
//!
//! A provider, and work that names a secret, may leave its placement out while one machine alone could take it. It is then
//! tied to that machine, so that none which joins later gets it.

use std::{collections::HashMap, time::Duration};

use outrigger_db::{
    Batcher, Db, Hint,
    writes::{Apply, Mode},
};
use outrigger_model::{
    Invalid, Kind,
    kinds::{RunSpec, Work},
};
use outrigger_proto::Reason;
use outrigger_runtime::{Lifecycle, Pace};
use serde_json::{Value, json};
use tonic::Status;

use crate::resources::admit::{self, Admitted};

const POLL: Duration = Duration::from_secs(5);
const NAMES_SHOWN: usize = 5;

/// What needs a placement, and has none.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Unplaced {
    Provider,
    Secrets(Work),
}

impl Unplaced {
    pub fn of(spec: &RunSpec) -> Option<Self> {
        spec.lacks_placement().then(|| Self::Secrets(spec.work()))
    }
}

/// A machine's name, none if no machine could take it yet, or why a person must choose.
pub type Choice = Result<Option<String>, String>;

/// Asks the database once for each kind of work.
pub struct Choices<'a> {
    db: &'a Db,
    project: &'a str,
    known: HashMap<Unplaced, Choice>,
}

impl<'a> Choices<'a> {
    pub fn new(db: &'a Db, project: &'a str) -> Self {
        Self { db, project, known: HashMap::new() }
    }

    pub async fn only_machine(&mut self, unplaced: &Unplaced) -> outrigger_db::Result<Choice> {
        if let Some(known) = self.known.get(unplaced) {
            return Ok(known.clone());
        }
        let (work, what, flags) = match unplaced {
            Unplaced::Provider => (None, "it is a provider", ""),
            Unplaced::Secrets(work) => (Some(work), "it names a secret", " (--machine, --on, --cluster or --anywhere)"),
        };
        let choice = match &self.db.candidates(self.project, work).await?[..] {
            [] | [(_, false)] => Ok(None),
            [(name, true)] => Ok(Some(name.clone())),
            several => {
                let names: Vec<_> = several.iter().take(NAMES_SHOWN).map(|(name, _)| name.as_str()).collect();
                let more = if several.len() > NAMES_SHOWN { " and more" } else { "" };
                Err(format!(
                    "{what}, so choose where it goes: give machine, labels or cluster, or anywhere: true{flags}; it could go to {}{more}",
                    names.join(", ")
                ))
            }
        };
        self.known.insert(unplaced.clone(), choice.clone());
        Ok(choice)
    }

    /// Ties it to its only machine, or refuses it. `prefix` stands before the field that an error names.
    pub async fn settle(&mut self, one: &mut Admitted, prefix: &str) -> Result<(), Status> {
        let Some(unplaced) = &one.unplaced else { return Ok(()) };
        match self.only_machine(unplaced).await? {
            Ok(Some(machine)) => pin(self.project, one, &machine).map_err(crate::runs::invalid),
            Ok(None) => {
                one.item.unplaced = true;
                Ok(())
            }
            Err(why) => {
                let field = format!("{prefix}spec.placement");
                Err(Reason::Invalid.with_fields(format!("{field}: {why}"), [(field, why)]))
            }
        }
    }
}

fn pin(project: &str, one: &mut Admitted, machine: &str) -> Result<(), Invalid> {
    let mut spec: Value = outrigger_model::parse_json(&one.item.spec, "spec")?;
    spec["placement"] = json!({"machine": machine});
    one.item.spec = one.item.kind.canonical_spec(&spec.to_string())?;
    if one.item.kind == Kind::Run {
        let (name, labels) = (one.item.name.clone(), one.item.labels.clone());
        let (revision, mode) = (one.item.revision, one.item.mode);
        *one = admit::Template::new(project, &outrigger_model::parse_spec(&one.item.spec)?).run(mode, name, labels);
        one.item.revision = revision;
    }
    one.was_pinned = true;
    Ok(())
}

/// Ties what was applied before any machine could take it to the first that can.
pub fn start(lifecycle: &Lifecycle, db: &Db) {
    let (fleet, db, writer) = (db.hints().receiver(Hint::Fleet), db.clone(), Batcher::new(db));
    let writer = std::sync::Arc::new(writer);
    lifecycle.tasks.every("first placements", lifecycle.admission.clone(), POLL, Some(fleet), move || {
        let (db, writer) = (db.clone(), writer.clone());
        async move { round(&db, &writer).await }
    });
}

async fn round(db: &Db, writer: &Batcher<Apply>) -> anyhow::Result<Pace> {
    for (project, stored) in db.unplaced().await? {
        let mut one = admit::unchecked(&project, &stored.into_wire(&project), Mode::Update)?;
        let Some(unplaced) = &one.unplaced else { continue };
        if let Ok(Some(machine)) = Choices::new(db, &project).only_machine(unplaced).await? {
            pin(&project, &mut one, &machine)?;
            let (confined_to, traceparent) = Default::default();
            let call = Apply { actor: "control".into(), confined_to, traceparent, items: vec![one.item] };
            writer.call(&project, call).await?;
        }
    }
    Ok(Pace::Idle)
}
