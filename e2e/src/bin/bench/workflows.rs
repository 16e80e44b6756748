//! What a step of a workflow costs: in a chain beside Temporal, and in a fan-out beside one a tenth as wide.

use std::{
    future::{pending, ready},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use outrigger_client::{
    Kind, NewRun, Reference, Resource,
    kinds::{Phase, RunStatus},
};
use outrigger_e2e::{PATIENCE, Stack};
use outrigger_worker::Worker;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    paced::millis,
    report::{Report, percentile},
    runs::SLOTS,
    start::Peer,
};

const CHAINS: u32 = 3;
const STEPS: u32 = 20;
const NARROW: usize = 1000;
const WIDE: usize = 10_000;
/// The handlers take the times, so asking seldom costs no precision, and takes little CPU from them.
const POLL: Duration = Duration::from_millis(100);

/// A stack with one worker. Its handler `mark` tells when it ran, and `item` is only counted.
struct Ours {
    _worker: AbortOnDropHandle<()>,
    stack: Stack,
    marks: mpsc::UnboundedReceiver<Instant>,
    items: Arc<AtomicUsize>,
}

impl Ours {
    async fn start() -> anyhow::Result<Self> {
        let stack = Stack::start_with(&["--no-agent"], &[]).await;
        let ((marked, marks), items) = (mpsc::unbounded_channel(), Arc::new(AtomicUsize::new(0)));
        let count = items.clone();
        let worker = Worker::join(stack.scratch("worker"), &stack.join_token("local").await, "worker").await?;
        let worker = worker.slots(SLOTS).handler("mark", move |context| {
            let outputs = context.input().as_u64().map(|width| json!({"ITEMS": Vec::from_iter(0..width)}));
            // Nobody listens once the benchmark has ended.
            let _ = marked.send(Instant::now());
            ready(Ok(outputs))
        });
        let worker = worker.handler("item", move |_| {
            count.fetch_add(1, Ordering::Relaxed);
            ready(Ok(()))
        });
        Ok(Self { _worker: AbortOnDropHandle::new(tokio::spawn(worker.run(pending()))), stack, marks, items })
    }

    /// Runs a workflow to its end, and gives the ms from each of its marks to the next.
    async fn gaps(&mut self, name: &str, steps: Value) -> anyhow::Result<Vec<f64>> {
        let (client, began) = (&self.stack.client, Instant::now());
        client.apply(&[Resource::new(Kind::Workflow, name, json!({"steps": steps}))]).await?;
        let run = Reference::new(Kind::Run, client.submit(NewRun::of_workflow(name)).await?.name);
        loop {
            sleep(POLL).await;
            let status: RunStatus = client.get(&run).await?.status_as()?;
            if status.phase == Phase::Succeeded {
                break;
            }
            ensure!(!status.phase.is_final() && began.elapsed() < PATIENCE, "{name} did not succeed: {status:?}");
        }
        let marks: Vec<_> = std::iter::from_fn(|| self.marks.try_recv().ok()).collect();
        Ok(marks.windows(2).map(|pair| millis(pair[1] - pair[0])).collect())
    }

    /// In ms. The handler does nothing, so its one mark is both its start and its end.
    async fn p50_between_steps(&mut self) -> anyhow::Result<f64> {
        let step = |index: u32| {
            let needs = Vec::from_iter(index.checked_sub(1).map(|before| format!("step-{before}")));
            json!({"name": format!("step-{index}"), "needs": needs, "handler": "mark"})
        };
        let mut gaps = Vec::new();
        for _ in 0..CHAINS {
            gaps.extend(self.gaps("chain", (0..STEPS).map(step).collect()).await?);
        }
        ensure!(gaps.len() == (CHAINS * (STEPS - 1)) as usize, "a step of a chain did not run once");
        Ok(percentile(&gaps, 50))
    }

    /// In ms. The time runs from the step before to the step after, since the cost of starting a workflow would
    /// weigh more on the narrow one.
    async fn for_each_item(&mut self, width: usize) -> anyhow::Result<f64> {
        let steps = json!([
            {"name": "list", "handler": "mark", "input": width},
            {"name": "each", "needs": ["list"], "forEach": "list.ITEMS", "handler": "item"},
            {"name": "after", "needs": ["each"], "handler": "mark"},
        ]);
        let gaps = self.gaps("fan-out", steps).await?;
        let handled = self.items.swap(0, Ordering::Relaxed);
        ensure!(handled == width, "{width} items were handled {handled} times");
        Ok(gaps.first().context("a step of a fan-out did not run")? / width as f64)
    }
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let mut ours = Ours::start().await?;
    let mut temporal = Peer::start(&ours.stack, "temporal-chain")?;
    // The first round warms each up.
    for round in 0..=rounds {
        let gaps = [temporal.p50(CHAINS, STEPS).await?, ours.p50_between_steps().await?];
        if round > 0 {
            report.of("One step's end to the next one's start, p50", "ms").beside("Temporal", gaps).at_most(0.5);
        }
    }
    temporal.stop().await?;
    ours.for_each_item(NARROW).await?;
    for _ in 0..rounds {
        let costs = [ours.for_each_item(NARROW).await?, ours.for_each_item(WIDE).await?];
        report.of("Each step of a fan-out to 10,000", "ms").beside("one to 1,000", costs).at_most(1.5);
    }
    Ok(())
}
