//! Drives rollouts: makes their children, gives each its turn, and ends the parent. Every replica does so.

mod decide;

use std::time::{Duration, Instant};

use outrigger_db::{
    Db, Hint, Result, Stored,
    owned_runs::{Begin, Moves, NewRun, Owner},
    rollouts::{Parent, RolloutStep},
};
use outrigger_model::{
    kinds::{MachinePhase, Offline, Phase, Rollout, RunSpec, RunStatus},
    names::{JOB_LABEL, PARENT_LABEL},
};
use outrigger_runtime::Pace;

use self::decide::Situation;
use crate::{
    features::{
        context::Context,
        placement::{Template, run_name},
    },
    store::sweep,
};

const POLL: Duration = Duration::from_secs(1);
/// The most children, and bytes of their specs, that one step makes or moves.
const CHILDREN_PER_STEP: usize = 1000;
const BYTES_PER_STEP: usize = 2 * 1024 * 1024;
/// How many held children a step looks at beyond those that it could release.
const LOOK_AHEAD: usize = 100;

pub fn start(context: &Context) {
    context.every("rollouts", POLL, &[Hint::Turns], |context| round(context.db, context.uptime.away_after()));
}

/// A step that changes something sends the hint for the next round.
async fn round(db: Db, away_after: Duration) -> Result<Pace> {
    let mut after = 0;
    loop {
        let parents = db.rollouts(after).await?;
        let Some(last) = parents.last() else { return Ok(Pace::Idle) };
        after = last.id;
        let (mut read, began) = (0, Instant::now());
        for parent in &parents {
            match advance(&db, parent, away_after).await {
                Ok(children) => read += children,
                Err(error) => {
                    tracing::warn!(project = parent.project, run = parent.run.name, %error, "a step of a rollout failed")
                }
            }
        }
        // A step reads every child that is under way, and each child that ends asks for a step.
        tokio::time::sleep(sweep::rest(began.elapsed(), read)).await;
    }
}

/// Gives how many children it read.
async fn advance(db: &Db, parent: &Parent, away_after: Duration) -> anyhow::Result<usize> {
    let mut spec: RunSpec = parent.run.parse_spec()?;
    let status: RunStatus = parent.run.parse_status()?;
    let mut moves = Moves::of(Owner::parent_run(parent.id));
    let rollout = spec.rollout.take().unwrap_or_default();
    let situation =
        Situation { rollout: &rollout, stop: parent.stop.as_deref(), past_deadline: parent.past_deadline, away_after };
    let page = (BYTES_PER_STEP / parent.run.spec.len()).clamp(1, CHILDREN_PER_STEP);

    let mut step = RolloutStep { progress: status.rollout.unwrap_or_default(), ..RolloutStep::default() };
    if let (Some(after), None) = (&parent.listed, &parent.stop) {
        let machines = db.machines_after(&parent.project, after, page).await?;
        step.listed = machines.get(page - 1).map(|last| last.name.clone());
        for machine in machines {
            if let Some(child) = child(parent, &spec, &rollout, machine)? {
                moves.add(child, Begin::Held { reason: None });
                step.progress.total += 1;
            }
        }
        // One that it names, and that is gone or no longer matches, has no child.
        if let (None, Some(named)) = (&step.listed, &rollout.machines) {
            let wanted = named.iter().filter(|name| spec.step.as_ref().is_none_or(|step| !step.done.contains(*name)));
            let missing = (wanted.count() as u32).saturating_sub(step.progress.total);
            step.progress.total += missing;
            step.progress.skipped += missing;
        }
    }
    let held = rollout.max_parallel.map_or(page, |most| page.min(most as usize + LOOK_AHEAD));
    let children = db.children(parent, &spec.work(), held, rollout.offline == Some(Offline::Wait)).await?;
    for (run, next) in situation.moves(&mut step.progress, &children) {
        moves.push(run, next);
    }
    step.moves = moves.into_rows();
    step.end = situation.end(&step.progress).filter(|_| step.listed.is_none());

    if parent.listed.is_some() || !step.moves.is_empty() || step.end.is_some() || status.phase == Phase::Queued {
        db.step_rollout(parent, &step).await?;
    }
    Ok(children.len())
}

fn child(parent: &Parent, spec: &RunSpec, rollout: &Rollout, machine: Stored) -> Result<Option<NewRun>> {
    let uid = machine.uid;
    let (site, status) = machine.into_machine()?;
    let is_chosen =
        spec.placement.matches(&site) && rollout.machines.as_ref().is_none_or(|only| only.contains(&site.name));
    let is_done = spec.step.as_ref().is_some_and(|step| step.done.contains(&site.name));
    // One that has never connected has not said what it can do. One whose node alone has connected is no worker.
    let is_unknown = status.worker.since.is_none() && status.node.since.is_none();
    let may_be_able = is_unknown || status.worker.can(&spec.work());
    if !is_chosen || is_done || status.phase == MachinePhase::Revoked || !may_be_able {
        return Ok(None);
    }
    let (mut spec, mut labels) = (spec.clone(), parent.run.labels.0.clone());
    // A label that is taken off the machine later must not strand the child.
    spec.placement.labels.clear();
    if let Some(step) = &mut spec.step {
        (step.part, step.done) = (site.name.clone(), Default::default());
    }
    spec.placement.machine = Some(site.name);
    labels.insert(PARENT_LABEL.into(), parent.run.name.clone());
    let of_step = spec.step.as_ref().map(|step| step.prefix());
    let name = run_name(of_step.as_ref().or(labels.get(JOB_LABEL)).map_or("", String::as_str), "");
    Ok(Some(NewRun {
        parent: Some(parent.id),
        machine: Some(uid),
        ..Template::new(&parent.project, &spec).owned_run(name, labels)
    }))
}
