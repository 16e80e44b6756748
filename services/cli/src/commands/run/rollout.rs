//! Showing a rollout: each line with its machine's name, a bar of progress, and a closing table.

use std::{cell::RefCell, collections::HashSet};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use indicatif::{ProgressBar, ProgressStyle};
use outrigger_client::{
    Client, Filter, Kind, LogEvent, Reference, Resource,
    kinds::{Phase, RunStatus},
};
use outrigger_model::{Duration, names::PARENT_LABEL};

use super::{
    exact::{Exact, Loss},
    follow::{Reading, Shown},
};
use crate::output::{columns::text, note, relay::Relay, table};

/// How many children's output is read at once. That of the others waits at the server.
const STREAMS: usize = 64;
/// A longer line is broken, since each is held until it is whole.
const LINE_BYTES: usize = 8 * 1024 * 1024;

/// One stream of one machine.
struct Lines<'a> {
    machine: &'a str,
    unfinished: Vec<u8>,
    has_broken_one: bool,
}

impl Lines<'_> {
    /// The lines that are whole now, each with the machine's name.
    fn take(&mut self, data: &[u8], is_last: bool) -> Vec<u8> {
        let mut whole = data.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| self.unfinished.len() + at + 1);
        self.unfinished.extend_from_slice(data);
        let is_too_long = self.unfinished.len() - whole >= LINE_BYTES;
        self.has_broken_one |= is_too_long;
        if is_last || is_too_long {
            whole = self.unfinished.len();
        }
        let lines = self.unfinished[..whole].split_inclusive(|byte| *byte == b'\n');
        let named =
            lines.flat_map(|line| [self.machine.as_bytes(), b": ", line.strip_suffix(b"\n").unwrap_or(line), b"\n"]);
        let named = named.collect::<Vec<_>>().concat();
        self.unfinished.drain(..whole);
        named
    }
}

fn machine_of(child: &Resource) -> String {
    text(&child.spec["placement"]["machine"])
}

/// Gives how its output differs from what it wrote, if it does.
async fn show_child(
    client: &Client,
    child: Resource,
    reading: Reading,
    is_exact: bool,
    bar: &ProgressBar,
) -> anyhow::Result<Option<(Loss, String)>> {
    let (machine, mut events) = (machine_of(&child), reading.events(client, &child.metadata.name));
    let mut exact = if is_exact { Exact::of(&serde_json::from_value(child.spec)?) } else { Exact::default() };
    let [mut stdout, mut stderr] =
        [(); 2].map(|()| Lines { machine: &machine, unfinished: Vec::new(), has_broken_one: false });
    let (mut own_out, mut own_err, mut ended) = (Relay::stdout(), Relay::stderr(), None);
    loop {
        exact.pass(events.try_next().await?.context("the output ended early")?, |event| {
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
                return Ok(Some((Loss::Cut, format!("on {machine}, a line of more than 8 MiB was broken in parts"))));
            }
            return Ok(exact.loss(&run).map(|loss| (loss, format!("on {machine}, {}", loss.describe(&run)))));
        }
    }
}

/// Moves the bar until the parent has ended, and says what it waits for if that takes a while.
async fn parent_ends(client: &Client, name: &str, bar: &ProgressBar) -> anyhow::Result<()> {
    let has_ended = |parent: Option<&Resource>| {
        let Some(RunStatus { phase, rollout, .. }) = parent.and_then(|parent| parent.status_as().ok()) else {
            return true;
        };
        let progress = rollout.unwrap_or_default();
        bar.set_length(progress.total.into());
        bar.set_position(progress.ended().into());
        bar.set_message(format!("{} failed, {} skipped", progress.failed, progress.skipped));
        phase.is_final()
    };
    Ok(client.wait(&Reference::new(Kind::Run, name), has_ended).await.map(drop)?)
}

fn row(child: &Resource) -> [String; 6] {
    let status: RunStatus = child.status_as().unwrap_or_default();
    let took = status.attempts.first().zip(status.finished_at).map(|(first, end)| end.duration_since(first.started_at));
    let took = took.map(|took| Duration::from_millis(took.as_millis().max(0) as u64).to_string());
    let cells = [
        machine_of(child),
        status.phase.to_string(),
        text(&child.status["exitCode"]),
        took.unwrap_or_default(),
        child.metadata.name.clone(),
        status.reason,
    ];
    cells.map(|cell| if cell.is_empty() { "-".into() } else { cell })
}

pub async fn show(client: &Client, name: &str, reading: Reading, is_exact: bool) -> anyhow::Result<Shown> {
    let follow = reading.follow;
    let filter = Filter::new(Kind::Run).selector(format!("{PARENT_LABEL}={name}"));
    // It is drawn only on a terminal.
    let bar = if follow { ProgressBar::new(0) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} machines, {msg}")?);
    let ended = async { if follow { parent_ends(client, name, &bar).await } else { Ok(()) } };

    let losses = RefCell::new(Vec::new());
    let show_one = async |child, follow| {
        let loss = show_child(client, child, Reading { follow, ..reading }, is_exact, &bar).await?;
        losses.borrow_mut().extend(loss);
        anyhow::Ok(())
    };
    let mut shown = HashSet::new();
    let mut is_new = |child: &Resource| {
        let has_begun = child.status["attempts"].as_array().is_some_and(|attempts| !attempts.is_empty());
        has_begun && shown.insert(child.metadata.name.clone())
    };
    let mut changes = std::pin::pin!(client.watch(&filter, None).take_until(ended));
    if follow {
        let begun = changes.as_mut().err_into().try_filter_map(|event| ready(Ok(event.object.filter(&mut is_new))));
        begun.try_for_each_concurrent(STREAMS, |child| show_one(child, true)).await?;
    }
    bar.finish_and_clear();

    let parent = client.get(&Reference::new(Kind::Run, name)).await?;
    anyhow::ensure!(
        !follow || parent.status_as::<RunStatus>()?.phase.is_final(),
        "lost sight of run {name}, which goes on"
    );
    let mut children = client.list(&filter).await?.items;
    children.sort_by_key(machine_of);
    let rest = stream::iter(children.iter().filter(|child| is_new(child)).cloned().map(Ok));
    rest.try_for_each_concurrent(if follow { STREAMS } else { 1 }, |child| show_one(child, false)).await?;

    if !children.is_empty() {
        let headings = ["MACHINE", "PHASE", "EXIT", "TOOK", "RUN", "REASON"].map(str::to_owned);
        note(format_args!("\n{}", table([headings].into_iter().chain(children.iter().map(row)))));
    }
    let is_partial = children.iter().any(|child| child.phase() != Phase::Succeeded.as_str());
    if is_partial && [Phase::Failed, Phase::Succeeded].map(Phase::as_str).contains(&parent.phase()) {
        note(format_args!("`outrigger retry {name} --failed` runs it again where it did not succeed."));
    }
    Ok(Shown { run: parent, losses: losses.take() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_gets_its_machine_once_however_it_arrives() {
        let mut lines = Lines { machine: "m", unfinished: Vec::new(), has_broken_one: false };
        assert_eq!(lines.take(b"a", false), b"");
        assert_eq!(lines.take(b"b\n\nc", false), b"m: ab\nm: \n");
        assert_eq!(lines.take(b"", true), b"m: c\n");
        assert_eq!(lines.take(b"", true), b"");
        assert!(lines.take(&vec![b'x'; LINE_BYTES - 1], false).is_empty() && !lines.has_broken_one);
        assert!(lines.take(b"x", false).len() == LINE_BYTES + 4 && lines.has_broken_one);
    }
}
