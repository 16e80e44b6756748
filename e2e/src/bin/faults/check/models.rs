//! Models.

use anyhow::ensure;

use crate::history::{Completion, History};

/// A stream that ends well is one whole answer to its own prompt, however many origins were tried.
pub fn replies(history: &History) -> anyhow::Result<()> {
    for Completion { prompt, reply } in &history.completions {
        let due = Completion::events(prompt).concat();
        ensure!(reply.as_ref().is_none_or(|reply| *reply == due), "{prompt:?} got the wrong reply {reply:?}");
    }
    Ok(())
}
