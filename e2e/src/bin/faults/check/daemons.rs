//! Daemons.

use anyhow::{Context, ensure};

use super::one_at_a_time;
use crate::history::{History, Victim};

/// A machine runs one process of its daemon at a time, and a new one only when the supervisor of the last was killed.
pub fn starts(history: &History) -> anyhow::Result<()> {
    for (machine, lines) in &history.daemons {
        one_at_a_time(lines).with_context(|| format!("the daemon on {machine}"))?;
        let kills = history.kills.iter().filter(|kill| kill.machine == *machine && kill.victim == Victim::Supervisors);
        let (starts, kills) = (lines.iter().filter(|line| line.word == "begin").count(), kills.count());
        ensure!(starts <= kills + 1, "the daemon on {machine} was interrupted: {starts} starts, after {kills} kills");
    }
    Ok(())
}
