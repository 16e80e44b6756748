//! Showing a rollout: each line with its machine's name, a bar of progress, and a closing table.

use std::cell::RefCell;

use futures::{TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use outrigger_client::{
    Client, Filter, Kind, Reference, Resource,
    kinds::{Phase, RunStatus},
};
use outrigger_model::{Duration, names::PARENT_LABEL};

use super::{
    children::{Children, STREAMS},
    exact::{Exact, Loss},
    follow::{Reading, Shown},
    lines,
};
use crate::output::{columns::text, note, table};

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
    let machine = machine_of(&child);
    let exact = if is_exact { Exact::of(&serde_json::from_value(child.spec)?) } else { Exact::default() };
    let loss = lines::show(client, &child.metadata.name, &format!("{machine}: "), reading, exact, bar).await?;
    Ok(loss.map(|(loss, what)| (loss, format!("on {machine}, {what}"))))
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
    let ended = parent_ends(client, name, &bar);

    let losses = RefCell::new(Vec::new());
    let show_one = async |child, follow| {
        let loss = show_child(client, child, Reading { follow, ..reading }, is_exact, &bar).await?;
        losses.borrow_mut().extend(loss);
        anyhow::Ok(())
    };
    let mut shown = Children::default();
    if follow {
        shown.follow(client, &filter, ended, |child| show_one(child, true)).await?;
    }
    bar.finish_and_clear();

    let parent = client.get(&Reference::new(Kind::Run, name)).await?;
    anyhow::ensure!(
        !follow || parent.status_as::<RunStatus>()?.phase.is_final(),
        "lost sight of run {name}, which goes on"
    );
    let mut children = client.list(&filter).await?.items;
    children.sort_by_key(machine_of);
    let rest = stream::iter(children.iter().filter(|child| shown.is_left(child)).cloned().map(Ok));
    rest.try_for_each_concurrent(if follow { STREAMS } else { 1 }, |child| show_one(child, false)).await?;

    let progress = parent.status_as::<RunStatus>()?.rollout.unwrap_or_default();
    let gone = shown.gone_of_rollout(progress);
    if gone > 0 {
        let what = format!(
            "{gone} of the {} children of run {name} went, by a delete or by retention, so their output is gone",
            progress.total
        );
        losses.borrow_mut().push((Loss::Removed, what));
    }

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
