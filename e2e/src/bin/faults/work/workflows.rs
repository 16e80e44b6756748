//! One workflow after another, each with steps on every machine, which write a ledger of their own.

use std::{fs::File, io::Write, time::Duration};

use anyhow::Context;
use futures::TryStreamExt;
use jiff::Timestamp;
use outrigger_client::{
    ArtifactEvent, Client, Filter, Kind, NewRun, Reason, Reference, Resource,
    kinds::{Phase, RunSpec, RunStatus, StepPhase},
};
use outrigger_e2e::sha256_hex;
use outrigger_model::names::PARENT_LABEL;
use rand::RngExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{POLL, Work, insist};
use crate::history::{ITEMS, StepRun, Workflow};

const NAME: &str = "relay";
const KIND: &str = "workflows";
const LEDGER: &str = "steps";
const PAUSE: Duration = Duration::from_secs(1);

const SCRIPT: &str = r#"set -e
note() { echo "$OUTRIGGER_RUN $OUTRIGGER_ATTEMPT $1" >>LEDGER; }
digest() { sha256sum <"$1" | cut -c -64; }
note begin
WORK
note end"#;
/// The artifact has three parts, so that a fault can come between them, and no two attempts make the same bytes.
const MAKE: &str = r#"head -c 2500000 /dev/urandom >"$OUTRIGGER_ARTIFACTS/data"
made=$(digest "$OUTRIGGER_ARTIFACTS/data")
echo "DIGEST=$made" >>"$OUTRIGGER_OUTPUT"
echo "ITEMS=[$LIST]" >>"$OUTRIGGER_OUTPUT"
note "made=$made""#;
/// It does not fail on wrong bytes, since a second attempt would hide them.
const VERIFY: &str = r#"note "given=$DIGEST"
note "read=$(digest "$OUTRIGGER_INPUTS/make/data")""#;

fn spec(work: &Work) -> anyhow::Result<Value> {
    let ledger = work.file(LEDGER)?;
    let on = |site: usize, script: &str, mut step: Value| {
        step["script"] = SCRIPT.replace("WORK", script).replace("LEDGER", &ledger).into();
        step["placement"] = json!({"machine": work.world.sites[site].name});
        step["retry"] = json!({"attempts": 2, "backoff": "1s"});
        step
    };
    let each = json!({"name": "each", "needs": ["make"], "inputs": [], "forEach": "make.ITEMS", "maxParallel": 2});
    let verify = json!({"name": "verify", "needs": ["make", "each", "ask"], "envFrom": {"DIGEST": "make.DIGEST"}});
    let steps = [
        on(0, MAKE, json!({"name": "make", "env": {"LIST": ITEMS.join(",")}})),
        on(1, r#"note "given=$OUTRIGGER_ITEM""#, each),
        json!({"name": "ask", "needs": ["make"], "approval": {"message": "Go on?"}}),
        on(2, VERIFY, verify),
        on(1, "", json!({"name": "tidy", "needs": ["verify"], "when": "always"})),
    ];
    Ok(json!({"steps": steps}))
}

/// A try that was given up may have arrived, and a run may end meanwhile.
fn unless_too_late<T>(answer: outrigger_client::Result<T>) -> outrigger_client::Result<()> {
    match answer {
        Err(error) if matches!(error.reason(), Some(Reason::Refused | Reason::Conflict)) => Ok(()),
        answer => answer.map(drop),
    }
}

/// Until its end. It is cancelled once the step `cancel_at` has its turn, and is otherwise approved.
async fn follow(work: &Work, client: &Client, run: &str, cancel_at: Option<&str>) -> anyhow::Result<RunStatus> {
    let (own, mut steps) = (Reference::new(Kind::Run, run), Vec::new());
    let (mut asked_before, mut has_answered) = (Timestamp::now(), false);
    loop {
        let asked = Timestamp::now();
        let status: RunStatus = insist(async || client.get(&own).await).await.context("a workflow")?.status_as()?;
        if status.phase.is_final() {
            return Ok(status);
        } else if status.steps != steps {
            work.flowed(KIND, asked_before);
        }
        (steps, asked_before) = (status.steps, asked);
        let phase = |name: &str| steps.iter().find(|step| step.name == name).map(|step| step.phase).unwrap_or_default();
        match cancel_at {
            Some(step) if !has_answered && phase(step) != StepPhase::Pending => {
                unless_too_late(insist(async || client.cancel(run).await).await).context("a cancel")?;
                has_answered = true;
            }
            None if !has_answered && phase("ask") == StepPhase::Waiting => {
                // The ledger then shows whether a step began before the answer was sent.
                let line = format!("{run} 0 approved\n");
                File::options().append(true).open(work.world.dir.join(LEDGER))?.write_all(line.as_bytes())?;
                let approve = async || client.approve_step(run, Some("ask"), "").await;
                unless_too_late(insist(approve).await).context("an approval")?;
                has_answered = true;
            }
            _ => sleep(2 * POLL).await,
        }
    }
}

async fn step_runs(client: &Client, run: &str) -> anyhow::Result<Vec<StepRun>> {
    let filter = Filter::new(Kind::Run).selector(format!("{PARENT_LABEL}={run}"));
    let read = |run: Resource| {
        let status: RunStatus = run.status_as()?;
        let of = serde_json::from_value::<RunSpec>(run.spec)?.step.context("a workflow has a run of no step")?;
        anyhow::Ok(StepRun { name: run.metadata.name, step: of.name, part: of.part, status })
    };
    insist(async || client.list(&filter).await).await?.items.into_iter().map(read).collect()
}

/// Its SHA-256.
async fn read_artifact(client: &Client, run: &str) -> anyhow::Result<String> {
    let read = async || client.read_artifact(run, "make/data").try_collect::<Vec<_>>().await;
    let events = insist(read).await.with_context(|| format!("the artifact of {run}"))?;
    let data = |event: ArtifactEvent| if let ArtifactEvent::Data(part) = event { Some(part) } else { None };
    Ok(sha256_hex(&events.into_iter().filter_map(data).collect::<Vec<_>>().concat()))
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    let (client, mut dice, pause) = (work.world.client()?, work.pace.dice(KIND), work.pace.pause(PAUSE));
    let workflow = Resource::new(Kind::Workflow, NAME, spec(work)?);
    File::create(work.world.dir.join(LEDGER))?;
    work.expect(KIND);
    insist(async || client.apply(std::slice::from_ref(&workflow)).await).await.context("a workflow")?;
    // Faults are planted in one that succeeded, so there must be one.
    let (mut all, mut has_succeeded) = (Vec::new(), false);
    while !(work.is_over.get() && has_succeeded) {
        let cancel_at = ["make", "each", "ask"].get(dice.random_range(..15_usize)).copied().filter(|_| has_succeeded);
        let new = NewRun::of_workflow(NAME).key(format!("{NAME}-{}", all.len()));
        let run = insist(async || client.submit(new.clone()).await).await.context("a workflow's start")?.name;
        let status = follow(work, &client, &run, cancel_at).await?;
        let steps = step_runs(&client, &run).await?;
        let is_made = steps.iter().any(|it| it.step == "make" && it.status.phase == Phase::Succeeded);
        let artifact = if is_made { Some(read_artifact(&client, &run).await?) } else { None };
        has_succeeded |= status.phase == Phase::Succeeded;
        all.push(Workflow { run, is_cancelled: cancel_at.is_some(), status, steps, artifact });
        // Nothing is due during the pause, so the next fault need not wait for its end.
        let next = Timestamp::now() + pause;
        work.flowed(KIND, next);
        while Timestamp::now() < next && !work.is_over.get() {
            sleep(POLL).await;
        }
    }
    let lines = work.read_ledger(LEDGER)?;
    let mut history = work.history.borrow_mut();
    (history.workflows, history.steps) = (all, lines);
    Ok(())
}
