//! Fetching an attempt's inputs before its job, and storing its artifacts after it.

use std::{future::pending, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use anyhow::Context as _;
use outrigger_machine::{Machine, Transfer};
use outrigger_model::names::quoted;
use outrigger_proto::v1::{End, end::Outcome};
use outrigger_worker::{Context, Stop};
use tokio::sync::mpsc;

use super::folders::Folders;
use crate::supervisor::{Order, spoil};

/// A timeout is for the job, and not for storing what it has made.
const STORING_GRACE: Duration = Duration::from_secs(365 * 86_400);

/// It waits for control as long as the attempt may be cut off.
fn transfer<'a>(machine: &'a Machine, context: &Context) -> Transfer<'a> {
    let mut transfer = machine.transfer();
    transfer.patience = Duration::from_millis(context.assignment().lost_after_ms);
    transfer
}

/// Says once, in the attempt's output, why it stands still.
async fn explain<T>(transfer: &Transfer<'_>, what: &str, say: impl AsyncFnOnce(String)) -> T {
    let mut trouble = transfer.trouble.subscribe();
    if trouble.changed().await.is_ok() {
        let line = format!("[outrigger: it waits to {what}: {}]\n", *trouble.borrow());
        say(line).await;
    }
    pending().await
}

async fn fetch_all(transfer: &Transfer<'_>, context: &Context, folders: &Folders) -> anyhow::Result<()> {
    let (fence, mut token) = (context.assignment().fence, Some(String::new()));
    while let Some(page) = token.filter(|_| !folders.has_inputs()) {
        let (inputs, next) = transfer.inputs(fence, page).await.context("its inputs cannot be listed")?;
        for input in inputs {
            let fetch = async { anyhow::Ok(transfer.get_input(fence, &input, folders.input(&input)?).await?) };
            fetch.await.with_context(|| format!("its input {} cannot be fetched", quoted(&input.path)))?;
        }
        token = Some(next).filter(|next| !next.is_empty());
        if token.is_none() {
            folders.complete_inputs().context("its inputs cannot be handed over")?;
        }
    }
    Ok(())
}

/// Tells the supervisor to start the job, or why that has failed.
pub async fn fetch(machine: &Machine, context: &Context, folders: &Folders, orders: mpsc::UnboundedSender<Order>) {
    let transfer = transfer(machine, context);
    let say = async |remark| drop(orders.send(Order { remark, ..Order::default() }));
    let fetched = tokio::select! {
        biased;
        never = explain(&transfer, "fetch its inputs", say) => never,
        fetched = fetch_all(&transfer, context, folders) => fetched,
    };
    let why = fetched.err().map(|error| format!("{error:#}")).unwrap_or_default();
    let _ = orders.send(Order { prepared: Some(why), ..Order::default() });
}

async fn store_all(transfer: &Transfer<'_>, context: &Context, folders: &Arc<Folders>) -> anyhow::Result<()> {
    let own = folders.clone();
    for path in tokio::task::spawn_blocking(move || own.artifacts()).await?? {
        let (file, found) = folders.open(&path)?;
        let stored = transfer.put_artifact(context.assignment().fence, &path, file, found.mode() & 0o100 != 0).await;
        stored.with_context(|| quoted(&path))?;
    }
    Ok(())
}

/// Also after a failure, since a report may say why. An attempt has succeeded only once all are stored.
pub async fn store(machine: &Machine, context: &Context, folders: &Arc<Folders>, end: &mut End) {
    if matches!(end.outcome(), Outcome::Cancelled | Outcome::Lost) || folders.is_empty() {
        return;
    }
    context.extend_grace(STORING_GRACE);
    let transfer = transfer(machine, context);
    let stopped = async {
        match context.stopped().await {
            Stop::TimedOut => pending().await,
            Stop::Cancelled => Outcome::Cancelled,
            _ => Outcome::Lost,
        }
    };
    let (outcome, why) = tokio::select! {
        biased;
        never = explain(&transfer, "store its artifacts", async |line| context.stderr(line).await) => never,
        stored = store_all(&transfer, context, folders) => match stored {
            Ok(()) => return,
            Err(error) => (Outcome::Failed, format!("its artifacts cannot be stored: {error:#}")),
        },
        outcome = stopped => (outcome, "it was stopped before its artifacts were stored".into()),
    };
    spoil(end, outcome, &why);
}
