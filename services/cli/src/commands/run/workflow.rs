//! Showing a workflow's run: each line after its step's name, a note as each step starts and ends, and a closing table.

use std::{cell::RefCell, collections::HashSet, convert::Infallible, future::pending, time::Duration};

use anyhow::{Context, anyhow};
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use indicatif::ProgressBar;
use outrigger_client::{
    Client, Filter, Kind, Labels, Reason, Reference, Resource, RunSearch,
    kinds::{Graph, Phase, RunSpec, RunStatus, Step, StepPhase, StepStatus, WorkflowRun},
};
use outrigger_model::{
    names::{PARENT_LABEL, STEP_LABEL, WORKFLOW_LABEL},
    unknown_name,
};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep},
};

use super::{
    children::{Children, STREAMS},
    exact::{Exact, Loss},
    follow::{Reading, Shown},
    lines, steps,
};
use crate::{
    commands::{patience::patiently, rights::reach_all},
    output::{columns::text, note},
};

/// The run is read this often even if no change is heard of, and never more often than `LEAST_POLL`.
const POLL: Duration = Duration::from_secs(1);
const LEAST_POLL: Duration = Duration::from_millis(50);
/// A shorter wait needs no reason.
const LONG_WAIT: Duration = Duration::from_secs(3);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const PAGE: u32 = 500;

/// All that is kept of a step's run until its turn, since there may be 10,000.
struct Part {
    run: String,
    name: String,
}

impl Part {
    fn of(run: Resource) -> Self {
        Self { name: text(&run.spec["step"]["part"]), run: run.metadata.name }
    }
}

fn runs(selector: String) -> Filter {
    Filter::new(Kind::Run).selector(selector)
}

struct View<'a> {
    client: &'a Client,
    run: &'a str,
    workflow: &'a WorkflowRun,
    reading: Reading,
    is_exact: bool,
    status: watch::Sender<RunStatus>,
    /// For the runs of all steps that have several. Any other step has a stream of its own, so a fan-out cannot hide it.
    streams: Semaphore,
    told: RefCell<HashSet<String>>,
    losses: RefCell<Vec<(Loss, String)>>,
}

impl View<'_> {
    fn is_untold(&self, what: &str) -> bool {
        self.told.borrow_mut().insert(what.to_owned())
    }

    fn note_once(&self, line: String) {
        if self.is_untold(&line) {
            note(line);
        }
    }

    /// Keeps `status` current.
    async fn track(&self) -> anyhow::Result<Infallible> {
        let (client, reference, began) = (self.client, Reference::new(Kind::Run, self.run), Instant::now());
        let filter = runs(format!("{WORKFLOW_LABEL}={},!{STEP_LABEL}", self.workflow.name));
        let cursor = patiently(|| client.page(&filter, 1, None)).await?.cursor;
        // The watch only says when to look, so nothing but promptness is lost if it fails.
        let objects =
            client.watch(&filter, Some(&cursor)).filter_map(|event| ready(event.ok().and_then(|it| it.object)));
        let own = objects.filter(|object| ready(object.metadata.name == self.run)).map(drop);
        let mut hints = own.chain(stream::pending()).ready_chunks(1024);
        loop {
            let status: RunStatus = patiently(|| client.get(&reference)).await?.status_as()?;
            let has_begun = status.steps.iter().any(|step| step.phase != StepPhase::Pending);
            if status.phase == Phase::Queued && !has_begun && !status.reason.is_empty() && began.elapsed() > LONG_WAIT {
                self.note_once(format!("run {} is still queued: {}", self.run, status.reason));
            }
            let has_ended = status.phase.is_final();
            self.status.send_replace(status);
            if has_ended {
                break;
            }
            sleep(LEAST_POLL).await;
            let _ = tokio::time::timeout(POLL, hints.next()).await;
        }
        drop(hints);
        pending().await
    }

    /// Waits until a step is in a phase that is wanted, or until there will be no more news of it.
    async fn until(&self, step: &Step, is_wanted: fn(StepPhase) -> bool) -> StepStatus {
        let of = |status: &RunStatus| {
            let found = status.steps.iter().find(|it| it.name == step.name);
            found.cloned().unwrap_or_else(|| StepStatus::pending(&step.name))
        };
        let mut changes = self.status.subscribe();
        if self.reading.follow {
            let _ = changes.wait_for(|status| status.phase.is_final() || is_wanted(of(status).phase)).await;
        }
        let status = changes.borrow();
        of(&status)
    }

    /// Does `work`, and meanwhile says why one of these runs waits, if it does so for long. Unless `is_queued`, the step is
    /// under way, and a run that has only just been queued is nothing to speak of.
    async fn explaining<T>(&self, step: &Step, filter: &Filter, is_queued: bool, work: impl Future<Output = T>) -> T {
        let mut search = RunSearch::default();
        search.phases = vec![Phase::Queued];
        let (mut work, mut wait, mut last) = (std::pin::pin!(work), LONG_WAIT, String::new());
        loop {
            let look = async {
                sleep(wait).await;
                self.client.search(filter, &search, 1, None).await
            };
            let page = tokio::select! {
                biased;
                done = &mut work => return done,
                page = look => page,
            };
            wait = (wait * 2).min(LONGEST_SILENCE);
            let Some(queued) = page.ok().and_then(|mut page| page.items.pop()) else { continue };
            let reason = text(&queued.status["reason"]);
            if (is_queued || queued.metadata.name == last) && !reason.is_empty() {
                self.note_once(format!("step {} is still queued: {reason}", step.name));
            }
            last = queued.metadata.name;
        }
    }

    /// Runs of a step were not found. That is a loss, unless the token's role may only be hiding them.
    async fn miss(&self, step: &Step, what: String) -> anyhow::Result<()> {
        let (client, name) = (self.client, &step.name);
        if !self.is_untold(&format!("not found: {name}")) {
            return Ok(());
        }
        let rights = patiently(|| client.who_am_i()).await?.rights;
        if reach_all(&rights, "get", Kind::Run, &Labels::new()) {
            let what = format!("output of step {name} is gone, by a delete or by retention: {what}");
            self.losses.borrow_mut().push((Loss::Removed, what));
        } else {
            note(format_args!("warning: output of step {name} is gone, or is hidden from you: {what}"));
        }
        Ok(())
    }

    /// Output that may not be read, or is gone, is no reason to lose sight of the rest.
    async fn pass_over_unreadable(&self, step: &Step, result: anyhow::Result<()>) -> anyhow::Result<()> {
        let Err(error) = result else { return Ok(()) };
        let (name, reason) = (&step.name, error.downcast_ref::<outrigger_client::Error>().and_then(|it| it.reason()));
        match reason {
            Some(Reason::NotFound) => return self.miss(step, error.to_string()).await,
            Some(Reason::Forbidden) => {}
            _ => return Err(error),
        }
        if self.is_untold("forbidden") {
            note(format_args!(
                "warning: the output of step {name} is not shown, nor any other that you may not read: {error}"
            ));
        }
        Ok(())
    }

    async fn show_part(&self, step: &Step, spec: &RunSpec, part: Part) -> anyhow::Result<()> {
        let (label, bar) = (steps::label(&step.name, &part.name), ProgressBar::hidden());
        let exact = if self.is_exact { Exact::of(spec) } else { Exact::default() };
        let shown = lines::show(self.client, &part.run, &format!("{label} | "), self.reading, exact, &bar).await;
        let kept = shown.map(|loss| {
            self.losses.borrow_mut().extend(loss.map(|(loss, what)| (loss, format!("in step {label}, {what}"))));
        });
        self.pass_over_unreadable(step, kept).await
    }

    async fn show_one_of_many(&self, step: &Step, spec: &RunSpec, part: Part) -> anyhow::Result<()> {
        let _turn = self.streams.acquire().await?;
        self.show_part(step, spec, part).await
    }

    /// Shows each item of a `forEach`, or each machine of the rollout whose run is `parent`.
    async fn show_parts(
        &self,
        step: &Step,
        spec: &RunSpec,
        filter: &Filter,
        parent: Option<&str>,
    ) -> anyhow::Result<()> {
        let (client, follow, mut children) = (self.client, self.reading.follow, Children::default());
        if follow {
            let ended = self.until(step, StepPhase::is_final);
            children.follow(client, filter, ended, |run| self.show_one_of_many(step, spec, Part::of(run))).await?;
        }
        // The counts are read before the list, so that it has every run that they count.
        let counts = match parent.map(|name| Reference::new(Kind::Run, name)) {
            Some(parent) => patiently(|| client.get(&parent)).await.map(|run| {
                let status: RunStatus = run.status_as().unwrap_or_default();
                status.rollout
            }),
            None => Ok(self.until(step, StepPhase::is_final).await.items),
        };
        let (mut rest, mut after) = (Vec::new(), None::<String>);
        loop {
            let token = after.as_deref();
            let page = patiently(|| client.page(filter, PAGE, token)).await?;
            rest.extend(page.items.into_iter().filter(|run| children.is_left(run)).map(Part::of));
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        rest.sort_by_cached_key(|part| (part.name.parse::<u32>().ok(), part.name.clone()));
        let at_once: usize = if follow { STREAMS } else { 1 };
        let rest = stream::iter(rest).map(anyhow::Ok);
        rest.try_for_each_concurrent(at_once, |part| self.show_one_of_many(step, spec, part)).await?;
        let counts = counts?.unwrap_or_default();
        let gone = match parent {
            Some(_) => children.gone_of_rollout(counts),
            None => children.gone_of_items(counts, self.workflow.resumes.is_some()),
        };
        if gone > 0 {
            self.miss(step, format!("{gone} of its {} runs cannot be found", counts.total)).await?;
        }
        Ok(())
    }

    /// Shows the output of a step that has begun.
    async fn show_output(&self, step: &Step, run: String, own: &Filter) -> anyhow::Result<()> {
        let job = step.job.as_ref().and_then(|job| self.workflow.jobs.get(job));
        let spec = job.map_or_else(|| step.run(), |job| job.spec.run());
        let shown = if step.for_each.is_some() {
            self.explaining(step, own, false, self.show_parts(step, &spec, own, None)).await
        } else if run.is_empty() {
            Ok(())
        } else if spec.rollout.is_some() {
            let children = runs(format!("{PARENT_LABEL}={run}"));
            self.explaining(step, &children, false, self.show_parts(step, &spec, &children, Some(run.as_str()))).await
        } else {
            self.explaining(step, own, false, self.show_part(step, &spec, Part { run, name: String::new() })).await
        };
        self.pass_over_unreadable(step, shown).await
    }

    async fn show_step(&self, step: &Step) -> anyhow::Result<()> {
        let own = runs(format!("{PARENT_LABEL}={},{STEP_LABEL}={}", self.run, step.name));
        self.until(step, |phase| phase != StepPhase::Pending).await;
        let begun = self.until(step, |phase| !matches!(phase, StepPhase::Pending | StepPhase::Queued));
        let now = self.explaining(step, &own, true, begun).await;
        match &step.approval {
            Some(approval) if now.phase == StepPhase::Waiting => note(steps::question(self.run, &step.name, approval)),
            // The output of a step that was kept is an earlier run's.
            None if !now.kept && (!now.run.is_empty() || now.items.is_some()) => {
                let has_run = matches!(now.phase, StepPhase::Running | StepPhase::Succeeded | StepPhase::Failed);
                if self.reading.follow && has_run {
                    note(format_args!("step {} started", step.name));
                }
                self.show_output(step, now.run, &own).await?;
            }
            _ => {}
        }
        let last = self.until(step, StepPhase::is_final).await;
        if last.phase.is_final() && (self.reading.follow || last.kept || (last.run.is_empty() && last.items.is_none()))
        {
            note(steps::ending(&last));
        }
        Ok(())
    }

    /// A step is shown only after those that it needs, however far the reading lags behind the work.
    async fn show_all(&self) -> anyhow::Result<()> {
        let graph = Graph::of(&self.workflow.steps).map_err(|invalid| anyhow!("{invalid}"))?;
        let shown = watch::Sender::new(vec![false; graph.order.len()]);
        let (graph, shown) = (&graph, &shown);
        let in_turn = |index: usize| async move {
            let mut changes = shown.subscribe();
            let _ = changes.wait_for(|shown| graph.needs[index].iter().all(|needed| shown[*needed])).await;
            self.show_step(&self.workflow.steps[index]).await?;
            shown.send_modify(|shown| shown[index] = true);
            anyhow::Ok(())
        };
        let at_once: Option<usize> = if self.reading.follow { None } else { Some(1) };
        stream::iter(graph.order.iter().copied()).map(anyhow::Ok).try_for_each_concurrent(at_once, in_turn).await?;
        if self.reading.follow {
            let mut changes = self.status.subscribe();
            let _ = changes.wait_for(|status| status.phase.is_final()).await;
        }
        Ok(())
    }
}

/// With `only`, it shows that step alone, and ends when that does.
pub async fn show(
    client: &Client,
    name: &str,
    only: Option<&str>,
    reading: Reading,
    is_exact: bool,
) -> anyhow::Result<Shown> {
    let reference = Reference::new(Kind::Run, name);
    let first = patiently(|| client.get(&reference)).await?;
    let status: RunStatus = first.status_as()?;
    let spec: RunSpec = serde_json::from_value(first.spec)?;
    let workflow = spec.workflow.as_deref().with_context(|| format!("run {name} is not a workflow's"))?;
    let view = View {
        client,
        run: name,
        workflow,
        reading,
        is_exact,
        status: watch::Sender::new(status),
        streams: Semaphore::new(STREAMS),
        told: RefCell::default(),
        losses: RefCell::default(),
    };
    let showing = async {
        let Some(only) = only else { return view.show_all().await };
        let names: Vec<_> = workflow.steps.iter().map(|step| step.name.as_str()).collect();
        let step = workflow.steps.iter().find(|step| step.name == only);
        view.show_step(step.with_context(|| unknown_name("step", only, &names))?).await
    };
    tokio::select! {
        biased;
        shown = showing => shown?,
        Err(error) = view.track(), if reading.follow => return Err(error),
    }

    let run = patiently(|| client.get(&reference)).await?;
    let status: RunStatus = run.status_as()?;
    if only.is_none() && !status.steps.is_empty() {
        note(format_args!("\n{}", steps::table(&status.steps)));
        if status.phase.is_failure() {
            note(format_args!("`outrigger retry {name} --failed` runs it again from the steps that did not succeed."));
        }
    }
    Ok(Shown { run, losses: view.losses.take() })
}
