//! Commands over ssh.

use std::collections::HashMap;

use anyhow::ensure;

use crate::history::{History, Line};

/// A command runs once at most, on its machine, and as one session's run. One that succeeded gave its whole output.
///
/// A session may be recorded whose command never ran, since control's answer to the machine can be lost.
pub fn commands(history: &History) -> anyhow::Result<()> {
    let (seen, mut ran, mut sessions) = (&history.ssh, HashMap::new(), HashMap::<&str, Vec<&str>>::new());
    for line in &seen.ledger {
        ensure!(ran.insert(line.attempt, line).is_none(), "command {} ran twice", line.attempt);
    }
    for entry in &seen.audit {
        let (_, text) = entry.detail.split_once(": ").unwrap_or_default();
        sessions.entry(text).or_default().extend(entry.targets.iter().filter_map(|target| target.strip_prefix("run/")));
    }
    for command in &seen.commands {
        ensure!(command.output.is_none_or(|output| output == command.due_output()), "wrong output of {command:?}");
        let Some(Line { run, word: machine, .. }) = ran.remove(&command.id) else {
            ensure!(command.output.is_none(), "{command:?} succeeded, and never ran");
            continue;
        };
        let runs = sessions.remove(command.text.as_str()).unwrap_or_default();
        ensure!(runs == [run.as_str()], "{command:?} ran as {run}, and has not that one session, but {runs:?}");
        let recorded = seen.runs.get(run).or(history.status(run)).map(|status| &status.machine);
        ensure!(recorded.is_some(), "{command:?} has no run");
        ensure!(*machine == command.machine && recorded == Some(machine), "{command:?} was on another machine");
    }
    ensure!(ran.is_empty(), "these ran, and nobody asked for them: {:?}", ran.values());
    Ok(())
}
