//! Drives the runs of workflows: reads one, has its next move decided, and commits that. Every replica does so.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Context as _;
use outrigger_db::{
    Db, Hint,
    owned_runs::{Begin, Moves, NewRun, Owner},
    workflows::{DueWorkflow, EndedStep, PAGE, StepRun, WorkflowMove},
};
use outrigger_model::kinds::{Graph, Phase, RunSpec, RunStatus, StepPhase, StepStatus, to_json};
use outrigger_runtime::Pace;
use parking_lot::Mutex;

use super::{
    decide::{Decision, Situation, Start, failure_before},
    step_runs::{Parent, Prepared},
};
use crate::{
    features::{
        context::Context,
        placement::{Need, Placer},
    },
    store::sweep,
};

/// A step's end sends a hint. Its start does not, and shows in its workflow within this time.
const POLL: Duration = Duration::from_millis(500);
/// The most runs, and bytes of their specs, that one move makes for one step.
const RUNS_PER_MOVE: usize = 256;
const BYTES_PER_MOVE: usize = 1024 * 1024;
const MAX_REMEMBERED: usize = 64;

struct Driver {
    db: Db,
    placer: Arc<Placer>,
    /// By run and step. Reading a long list anew for every few items would make each cost more the more there are.
    lists: Mutex<HashMap<(i64, usize), Arc<Prepared>>>,
}

pub fn start(context: &Context, placer: Arc<Placer>) {
    let driver = Arc::new(Driver { db: context.db.clone(), placer, lists: Mutex::default() });
    context.every("workflows", POLL, &[Hint::Steps, Hint::Turns], move |_| driver.clone().round());
}

/// What a move does with its workflow's runs.
struct Batch {
    moves: Moves,
    /// Of each that it queues.
    needs: Vec<Arc<Need>>,
}

impl Batch {
    fn add(&mut self, (run, need): (NewRun, Option<Arc<Need>>), begin: Begin) {
        self.moves.add(run, begin);
        self.needs.extend(need);
    }
}

fn result_of(run: &StepRun, statuses: &[StepStatus]) -> EndedStep {
    EndedStep {
        run: run.run,
        step: statuses[run.step].name.clone(),
        part: run.item.map(|item| item.to_string()).unwrap_or_default(),
    }
}

impl Driver {
    /// A move that leaves more to do sends the hint for the next round.
    async fn round(self: Arc<Self>) -> outrigger_db::Result<Pace> {
        let mut after = 0;
        loop {
            let page = self.db.due_workflows(after).await?;
            let (mut read, began) = (0, Instant::now());
            for due in &page {
                match self.advance(due).await {
                    Ok(runs) => read += runs,
                    Err(error) => {
                        tracing::warn!(project = due.project, run = due.run.name, %error, "a move of a workflow failed")
                    }
                }
            }
            // A move reads every run that is under way. As many as are by default need no rest.
            if read > RUNS_PER_MOVE {
                tokio::time::sleep(sweep::rest(began.elapsed(), read - RUNS_PER_MOVE)).await;
            }
            match page.get(PAGE - 1) {
                Some(last) => after = last.id,
                None => return Ok(Pace::Idle),
            }
        }
    }

    /// Gives how many runs it read.
    async fn advance(&self, due: &DueWorkflow) -> anyhow::Result<usize> {
        let (spec, status): (RunSpec, RunStatus) = (due.run.parse_spec()?, due.run.parse_status()?);
        if status.phase.is_final() {
            return Ok(self.db.forget_workflow(due).await.map(|()| 0)?);
        }
        let workflow = spec.workflow.as_deref().context("its spec has no steps")?;
        anyhow::ensure!(workflow.steps.len() == status.steps.len(), "its status has other steps than its spec");
        let (parent, graph) = (Parent { due, spec: &spec, workflow, status: &status }, Graph::of(&workflow.steps)?);
        let (key, key_limit) = spec.concurrency.as_ref().map(|it| (it.key.clone(), i64::from(it.limit))).unzip();
        let mut next = WorkflowMove { key, key_limit, phase: Phase::Running.as_str(), ..WorkflowMove::default() };
        let mut statuses = status.steps.clone();

        let runs = due.step_runs()?;
        let mut batch = Batch { moves: Moves::of(Owner::parent_run(due.id)), needs: Vec::new() };
        match workflow.resumes.as_ref().filter(|_| due.began_at.is_none()) {
            Some(earlier) => self.resume(parent, earlier, &graph, &statuses, &mut next).await?,
            None => self.decide(parent, &graph, &mut statuses, &runs, &mut batch, &mut next).await?,
        }
        self.db
            .move_workflow(due, &WorkflowMove { steps: to_json(&statuses), moves: batch.moves.into_rows(), ..next })
            .await?;
        self.placer.queued(batch.needs.into_iter(), due.now);
        Ok(runs.len())
    }

    /// The first move of a retry takes over what the earlier run made: of the steps that are kept, and of the items and
    /// machines of the first that are not.
    async fn resume(
        &self,
        Parent { due, workflow, .. }: Parent<'_>,
        earlier: &str,
        graph: &Graph,
        statuses: &[StepStatus],
        next: &mut WorkflowMove,
    ) -> outrigger_db::Result<()> {
        next.resumes = self.db.find_run(&due.project, earlier).await?.map(|(id, _)| id);
        if next.resumes.is_none() {
            (next.phase, next.reason) =
                (Phase::Failed.as_str(), Some(format!("run {earlier}, whose steps it was to keep, has been deleted")));
        }
        let stands =
            statuses.iter().zip(&graph.needs).filter(|(_, needs)| needs.iter().all(|need| statuses[*need].kept));
        let stands = stands.filter(|(status, _)| !workflow.undone.contains(&status.name));
        (next.kept, next.due) = (stands.map(|(status, _)| status.name.clone()).collect(), Some(due.now));
        Ok(())
    }

    async fn decide(
        &self,
        parent: Parent<'_>,
        graph: &Graph,
        statuses: &mut [StepStatus],
        runs: &[StepRun],
        batch: &mut Batch,
        next: &mut WorkflowMove,
    ) -> outrigger_db::Result<()> {
        let Parent { due, spec, workflow, .. } = parent;
        let ends_at = spec.timeout.map(|timeout| due.began_at.unwrap_or(due.now) + timeout.get());
        let timed_out = spec.timeout.filter(|_| ends_at.is_some_and(|time| time <= due.now));
        let situation = Situation { workflow, graph, stop: due.stop.as_deref(), timed_out, now: due.now };
        let Decision { moves: decided, starts } = situation.decide(statuses, runs);

        let mut wakes: Vec<SystemTime> =
            ends_at.into_iter().chain(runs.iter().filter_map(|run| run.deadline)).collect();
        wakes.retain(|time| *time > due.now);
        next.ended = runs.iter().filter(|run| run.phase.is_final()).map(|run| result_of(run, statuses)).collect();
        next.running = runs.iter().filter(|run| run.phase == Phase::Running).count() as i32;
        // Outputs are read from the results, so those are stored before a step that needs them starts.
        let is_fresh = |name: &String| next.ended.iter().any(|ended| name.split('.').next() == Some(&ended.step));
        for start in starts {
            let step = &workflow.steps[start.step];
            match step.env_from.values().chain(&step.for_each).any(is_fresh) {
                true => wakes.push(due.now),
                false => wakes.extend(self.start(parent, graph, start, statuses, batch).await?),
            }
        }
        decided.into_iter().for_each(|(run, what)| batch.moves.push(run, what));
        let waiting = statuses.iter().find(|status| status.phase == StepPhase::Waiting);
        next.reason = waiting.map(|status| format!("step {} waits for approval", status.name));
        if let Some((phase, reason)) = situation.end(statuses) {
            (next.phase, next.reason) = (phase.as_str(), reason);
            self.lists.lock().retain(|(run, _), _| *run != due.id);
        }
        next.due = wakes.into_iter().min();
        Ok(())
    }

    /// Gives when to look again, though no run has changed.
    async fn start(
        &self,
        parent: Parent<'_>,
        graph: &Graph,
        Start { step, next, room }: Start,
        statuses: &mut [StepStatus],
        batch: &mut Batch,
    ) -> outrigger_db::Result<Option<SystemTime>> {
        let (now, key) = (parent.due.now, (parent.due.id, step));
        let known = self.lists.lock().get(&key).cloned();
        let prepared = match known {
            Some(known) => Ok(known),
            None => {
                parent.prepare(&self.db, statuses, step, failure_before(graph, statuses, step)).await?.map(Arc::new)
            }
        };
        let status = &mut statuses[step];
        let prepared = match prepared {
            Ok(prepared) => prepared,
            Err(why) => {
                (status.phase, status.reason) = (StepPhase::Failed, why);
                return Ok(Some(now));
            }
        };
        let Some(items) = &prepared.items else {
            let (run, need) = parent.new_run(step, &prepared, None);
            let (is_approval, deadline) = (parent.workflow.steps[step].approval.is_some(), run.deadline);
            status.run.clone_from(&run.name);
            status.phase = if is_approval { StepPhase::Waiting } else { StepPhase::Queued };
            batch.add((run, need), if is_approval { Begin::Held { reason: None } } else { Begin::Queued });
            return Ok(deadline);
        };

        status.phase = StepPhase::Running;
        let counts = status.items.get_or_insert_default();
        counts.total = items.len() as u32;
        let (page, mut made) = (room.min((BYTES_PER_MOVE / prepared.spec_bytes).clamp(1, RUNS_PER_MOVE)), 0);
        for item in next..items.len() {
            if prepared.done.contains(&item) {
                counts.succeeded += 1;
            } else if made == page {
                break;
            } else {
                made += 1;
                batch.add(parent.new_run(step, &prepared, Some(item)), Begin::Queued);
            }
        }
        let mut lists = self.lists.lock();
        if lists.len() >= MAX_REMEMBERED && !lists.contains_key(&key) {
            lists.clear();
        }
        lists.insert(key, prepared.clone());
        Ok((made < room).then_some(now))
    }
}
