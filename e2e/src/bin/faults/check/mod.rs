//! The invariants, each as a function of a history.

mod architectures;
mod daemons;
mod kubernetes;
mod models;
pub mod planted;
mod runs;
mod ssh;
mod tunnels;
mod workflows;

use anyhow::{Context, anyhow};

use crate::history::{History, Line};

type Checker = fn(&History) -> anyhow::Result<()>;

const CHECKERS: [(&str, Checker); 19] = [
    ("runs", runs::phases),
    ("the ledger", runs::ledger),
    ("schedules", runs::schedule),
    ("logs", runs::logs),
    ("workflows", workflows::ends),
    ("steps", workflows::steps),
    ("outputs and artifacts", workflows::values),
    ("daemons", daemons::starts),
    ("watches", |history| {
        outrigger_e2e::check_watches(&history.writes, &history.watches).map_err(|fault| anyhow!(fault))
    }),
    ("tunnel bytes", tunnels::bytes),
    ("slots", tunnels::slots),
    ("applies", architectures::applies),
    ("receipts", architectures::receipts),
    ("the fleet's state", kubernetes::state),
    ("the fleet's order", kubernetes::order),
    ("kubectl's audit", kubernetes::audit),
    ("kubectl's identity", kubernetes::identity),
    ("ssh", ssh::commands),
    ("models", models::replies),
];

pub fn all(history: &History) -> anyhow::Result<()> {
    CHECKERS
        .into_iter()
        .try_for_each(|(name, check)| check(history).with_context(|| format!("an invariant of {name} is broken")))
}

/// Each attempt among these lines begins once, and writes nothing after the next has begun.
fn one_at_a_time<'a>(lines: impl IntoIterator<Item = &'a Line>) -> anyhow::Result<()> {
    let mut begun = Vec::new();
    for Line { run, attempt, word, .. } in lines {
        if word == "begin" {
            anyhow::ensure!(!begun.contains(&(run, attempt)), "attempt {attempt} of {run} began twice");
            begun.push((run, attempt));
        }
        anyhow::ensure!(
            begun.last() == Some(&(run, attempt)),
            "attempt {attempt} of {run} ran beside {:?}",
            begun.last()
        );
    }
    Ok(())
}
