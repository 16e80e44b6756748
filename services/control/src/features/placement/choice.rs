//! Secrets and traffic go only where someone chose.
//!
//! A provider, and work that names a secret, may leave its placement out while one machine alone could take it. It is then
//! tied to that machine, so that none which joins later gets it.

use std::collections::HashMap;

use outrigger_db::Db;
use outrigger_model::kinds::{RunSpec, Work};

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
}
