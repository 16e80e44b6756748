//! Showing one run's output among that of others: in whole lines, each after a prefix.

use anyhow::Context;
use futures::TryStreamExt;
use indicatif::ProgressBar;
use outrigger_client::{Client, LogEvent};

use super::{
    exact::{Exact, Loss},
    follow::Reading,
};
use crate::{commands::patience::PAUSE, output::relay::Relay};

/// A longer line is broken, since each is held until it is whole.
const LINE_BYTES: usize = 8 * 1024 * 1024;

/// One stream of one run.
struct Lines<'a> {
    prefix: &'a str,
    unfinished: Vec<u8>,
    has_broken_one: bool,
}

impl Lines<'_> {
    /// The lines that are whole now, each after the prefix.
    fn take(&mut self, data: &[u8], is_last: bool) -> Vec<u8> {
        let mut whole = data.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| self.unfinished.len() + at + 1);
        self.unfinished.extend_from_slice(data);
        let is_too_long = self.unfinished.len() - whole >= LINE_BYTES;
        self.has_broken_one |= is_too_long;
        if is_last || is_too_long {
            whole = self.unfinished.len();
        }
        let lines = self.unfinished[..whole].split_inclusive(|byte| *byte == b'\n');
        let named = lines.flat_map(|line| [self.prefix.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"]);
        let named = named.collect::<Vec<_>>().concat();
        self.unfinished.drain(..whole);
        named
    }
}

/// Gives how its output differs from what it wrote, if it does.
pub async fn show(
    client: &Client,
    run: &str,
    prefix: &str,
    reading: Reading,
    mut exact: Exact,
    bar: &ProgressBar,
) -> anyhow::Result<Option<(Loss, String)>> {
    let (mut events, mut has_begun) = (reading.events(client, run), false);
    let [mut stdout, mut stderr] = [(); 2].map(|()| Lines { prefix, unfinished: Vec::new(), has_broken_one: false });
    let (mut own_out, mut own_err, mut ended) = (Relay::stdout(), Relay::stderr(), None);
    loop {
        let next = events.try_next().await;
        // The client resumes only a stream that has begun, and this one's turn may come while the server restarts.
        if reading.follow && !has_begun && next.as_ref().is_err_and(|error| error.is_transient()) {
            tokio::time::sleep(PAUSE).await;
            events = reading.events(client, run);
            continue;
        }
        has_begun = true;
        exact.pass(next?.context("the output ended early")?, |event| {
            let (out, err) = match event {
                LogEvent::Stdout(data) => (stdout.take(&data, false), Vec::new()),
                LogEvent::Stderr(data) => (Vec::new(), stderr.take(&data, false)),
                LogEvent::Result(value) => {
                    ([stdout.take(b"", true), stdout.take(value.to_string().as_bytes(), true)].concat(), Vec::new())
                }
                LogEvent::Attempt(number) => (
                    stdout.take(b"", true),
                    [stderr.take(b"", true), stderr.take(format!("--- attempt {number} ---").as_bytes(), true)]
                        .concat(),
                ),
                LogEvent::Ended(run) => {
                    ended = Some(run);
                    (stdout.take(b"", true), stderr.take(b"", true))
                }
                _ => return Ok(()),
            };
            bar.suspend(|| own_out.pass(&out).and_then(|()| own_err.pass(&err)))
        })?;
        if let Some(run) = ended {
            if stdout.has_broken_one {
                return Ok(Some((Loss::Cut, "a line of more than 8 MiB was broken in parts".into())));
            }
            return Ok(exact.loss(&run).map(|loss| (loss, loss.describe(&run))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_gets_its_prefix_once_however_it_arrives() {
        let mut lines = Lines { prefix: "m: ", unfinished: Vec::new(), has_broken_one: false };
        assert_eq!(lines.take(b"a", false), b"");
        assert_eq!(lines.take(b"b\n\nc", false), b"m: ab\nm: \n");
        assert_eq!(lines.take(b"", true), b"m: c\n");
        assert_eq!(lines.take(b"", true), b"");
        assert!(lines.take(&vec![b'x'; LINE_BYTES - 1], false).is_empty() && !lines.has_broken_one);
        assert!(lines.take(b"x", false).len() == LINE_BYTES + 4 && lines.has_broken_one);
    }
}
