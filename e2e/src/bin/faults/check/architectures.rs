//! Applies, and receipts.

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;

use super::one_at_a_time;
use crate::history::{Architecture, History, Line};

/// With the version of each.
fn lines<'a>(history: &'a History, own: &'a Architecture) -> impl Iterator<Item = (&'a Line, u64)> {
    history.ledger.iter().filter_map(|line| {
        line.applies.as_ref().filter(|(name, _)| *name == own.name).map(|(_, version)| (line, *version))
    })
}

/// No two applies run at once, none is repeated, and each has an approval of its own.
pub fn applies(history: &History) -> anyhow::Result<()> {
    for own in &history.architectures {
        one_at_a_time(lines(history, own).map(|(line, _)| line))?;
        let mut unspent = own.approvals.clone();
        for (line, version) in lines(history, own).filter(|(line, _)| line.word == "begin") {
            let approval = unspent.iter().position(|approved| *approved == version);
            unspent.swap_remove(approval.with_context(|| format!("nobody approved {line:?}"))?);
        }
    }
    Ok(())
}

/// Each chain verifies, only ever grows, and tells of every apply.
pub fn receipts(history: &History) -> anyhow::Result<()> {
    for own in &history.architectures {
        let last = own.exports.last().context("there is no export")?;
        for export in own.exports.iter().rev() {
            outrigger_receipts::verify(export.join("\n").as_bytes(), &history.receipt_keys)
                .map_err(|why| anyhow!(why))?;
            ensure!(last.starts_with(&export[..export.len() - 1]), "the chain of {} was rewritten", own.name);
        }
        let receipts: Vec<Value> = last.iter().map(|line| serde_json::from_str(line)).collect::<Result<_, _>>()?;
        let approved =
            receipts.iter().filter(|receipt| receipt["approvedBy"].as_str().is_some_and(|by| !by.is_empty())).count();
        let applied = receipts.iter().filter(|receipt| receipt["outcome"] == "Applied").count();
        let [begun, ended] =
            ["begin", "end"].map(|word| lines(history, own).filter(|(line, _)| line.word == word).count());
        ensure!(begun <= approved, "{} began {begun} applies, and has receipts for {approved}", own.name);
        ensure!(applied <= ended, "{} finished {ended} applies, and has receipts for {applied}", own.name);
    }
    Ok(())
}
