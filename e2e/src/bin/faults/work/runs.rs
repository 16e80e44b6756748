//! Runs of every sort, schedules of the server and of each machine, and the reading of their logs.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, future::try_join_all};
use jiff::Timestamp;
use outrigger_client::{
    Client, EventType, Filter, Kind, LogEvent, NewRun, Reason, Reference, Resource,
    kinds::{JobStatus, Phase, RunStatus},
};
use rand::{RngExt, rngs::StdRng};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{MissedTickBehavior, interval, sleep},
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{POLL, Work, insist};
use crate::{
    history::{Digest, Output, SERVER, Task},
    world::SITES,
};

const CALLERS: usize = 2;
const RUNS_A_CALL: usize = 6;
/// By chance they would bunch, and a table keeps the size of its worst minute. So the callers take turns.
const CALLS_A_LARGE_OUTPUT: usize = 50;
const SCRIPT: &str = r#"note() { echo "$OUTRIGGER_RUN $OUTRIGGER_ATTEMPT $1" >>LEDGER; }
note begin
beat=0
while [ $beat -lt $1 ]; do beat=$((beat + 1)); echo "$OUTRIGGER_RUN $beat"; note beat; sleep 0.1; done
[ $2 = 0 ] || seq $2
echo "$OUTRIGGER_RUN"
note end
[ $OUTRIGGER_ATTEMPT -gt $3 ]"#;

struct Runs<'a> {
    work: &'a Work,
    script: String,
    /// For each run that is tied to a machine: its kind of work, and when its call began.
    probes: RefCell<HashMap<String, (String, Timestamp)>>,
    /// Takes the runs of the schedules, whose logs are to be read.
    unread: RefCell<Option<mpsc::UnboundedSender<String>>>,
}

fn schedule_of(firer: &str) -> String {
    format!("the schedule of {firer}")
}

/// Each run that a machine fires adds to this file.
pub fn marks_of(machine: &str) -> String {
    format!("fired-by-{machine}")
}

fn draw(dice: &mut StdRng) -> Task {
    let task = Task { is_repeatable: dice.random(), ..Task::default() };
    match dice.random_range(0..500) {
        0..5 => Task { beats: dice.random_range(10..60), ..task },
        7..9 => Task { beats: 30, is_cancelled: true, ..task },
        // One that is not repeatable would hold the key for minutes while its machine is away.
        9..12 => Task { beats: 2, is_exclusive: true, is_repeatable: true, ..task },
        12..22 => Task { failures: 1, ..task },
        _ => task,
    }
}

impl Runs<'_> {
    fn spec(&self, task: Task) -> Value {
        let [beats, count, failures] = [task.beats, task.count, task.failures].map(|number| number.to_string());
        let mut spec = json!({
            "command": ["sh", "-c", self.script, "job", beats, count, failures],
            "retry": {"attempts": 20, "backoff": "100ms", "onLost": task.is_repeatable},
        });
        if task.is_repeatable {
            spec["lostAfter"] = "5s".into();
        }
        if task.is_exclusive {
            spec["concurrency"] = json!({"key": "one"});
        }
        spec
    }

    /// The first run of each call is tied to a machine, to each in turn.
    async fn submit(&self, caller: usize, unread: mpsc::UnboundedSender<String>) -> anyhow::Result<()> {
        let Work { world, pace, history, is_over, .. } = self.work;
        let (client, mut dice) = (world.client()?, pace.dice(("runs", caller)));
        let mut turns = interval(Duration::from_secs((CALLERS * RUNS_A_CALL) as u64) / pace.rate);
        turns.set_missed_tick_behavior(MissedTickBehavior::Skip);
        for call in (0..).take_while(|_| !is_over.get()) {
            turns.tick().await;
            let (machine, began) = (&world.sites[(call + caller) % SITES].name, Timestamp::now());
            let mut tasks: Vec<_> = (0..RUNS_A_CALL).map(|_| draw(&mut dice)).collect();
            tasks[0] = Task::default();
            if call % CALLS_A_LARGE_OUTPUT == caller * CALLS_A_LARGE_OUTPUT / CALLERS {
                let is_repeatable = dice.random();
                tasks[1] = Task { beats: dice.random_range(5..30), count: 500_000, is_repeatable, ..Task::default() };
            }
            let mut specs: Vec<_> = tasks.iter().map(|task| self.spec(*task)).collect();
            specs[0]["placement"] = json!({"machine": machine});
            let new = |(index, spec)| {
                anyhow::Ok(NewRun::new(&serde_json::from_value(spec)?).key(format!("{caller}-{call}-{index}")))
            };
            let runs: Vec<_> = specs.into_iter().enumerate().map(new).collect::<Result<_, _>>()?;
            let names = insist(async || client.submit_all(runs.clone()).await).await.context("a submit")?;
            self.probes.borrow_mut().insert(names[0].name.clone(), (format!("runs on {machine}"), began));
            self.note_if_done(&names[0].name);
            for (run, task) in names.into_iter().zip(tasks) {
                history.borrow_mut().submitted.insert(run.name.clone(), task);
                unread.send(run.name)?;
            }
        }
        Ok(())
    }

    fn note_if_done(&self, run: &str) {
        let history = self.work.history.borrow();
        let Some(status) = history.status(run).filter(|status| status.phase == Phase::Succeeded) else { return };
        let probe = self.probes.borrow_mut().remove(run);
        probe
            .or(history.fired_by.get(run).map(|firer| schedule_of(firer)).zip(status.scheduled_at))
            .inspect(|(kind, began)| self.work.flowed(kind, *began));
    }

    async fn watch(&self) -> anyhow::Result<()> {
        let client = self.work.world.client()?;
        // From before the first run, so that no change is merged into an initial list.
        let filter = Filter::new(Kind::Run);
        let cursor = insist(async || client.page(&filter, 1, None).await).await?.cursor;
        let mut events = client.watch(&filter, Some(&cursor));
        self.firers().for_each(|firer| self.work.expect(&schedule_of(firer)));
        while let Some(event) = events.try_next().await.context("the watch of runs")? {
            let Some(run) = event.object.filter(|_| event.r#type != EventType::Deleted) else { continue };
            let change = (event.r#type, run.status_as::<RunStatus>()?);
            if change.1.scheduled_at.is_some() {
                let firer = run.metadata.labels.get("outrigger.dev/fired-by").map_or(SERVER, String::as_str);
                self.work.history.borrow_mut().fired_by.insert(run.metadata.name.clone(), firer.into());
                if let Some(unread) = self.unread.borrow().as_ref().filter(|_| event.r#type == EventType::Added) {
                    unread.send(run.metadata.name.clone())?;
                }
            }
            self.work.history.borrow_mut().changes.entry(run.metadata.name.clone()).or_default().push(change);
            self.note_if_done(&run.metadata.name);
        }
        anyhow::bail!("the watch of runs ended")
    }

    async fn reaches(&self, run: &str, is_wanted: impl Fn(Phase) -> bool) {
        while !self.work.history.borrow().status(run).is_some_and(|status| is_wanted(status.phase)) {
            sleep(4 * POLL).await;
        }
    }

    /// A slow run is followed live, and any other is read when it has ended.
    async fn read_log(&self, client: &Client, run: String) -> anyhow::Result<()> {
        let task = self.work.history.borrow().submitted.get(&run).copied().unwrap_or_default();
        if task.is_cancelled {
            self.reaches(&run, |phase| phase != Phase::Queued).await;
            match insist(async || client.cancel(&run).await).await {
                Err(error) if error.reason() == Some(Reason::Refused) => {}
                cancelled => drop(cancelled.context("a cancel")?),
            }
        } else if task.beats == 0 {
            self.reaches(&run, Phase::is_final).await;
        }
        let read = async || client.logs(&run, task.beats > 0).try_collect::<Vec<_>>().await;
        let mut attempts = vec![(1, Vec::new())];
        for event in insist(read).await.context("a log")? {
            match (event, attempts.last_mut()) {
                (LogEvent::Stdout(data) | LogEvent::Stderr(data), Some((_, bytes))) => bytes.extend(data),
                (LogEvent::Attempt(number), _) => attempts.push((number as usize, Vec::new())),
                _ => {}
            }
        }
        let outputs = attempts.into_iter().map(|(attempt, bytes)| Output {
            run: run.clone(),
            attempt,
            bytes: Digest::of(&bytes),
        });
        self.work.history.borrow_mut().outputs.extend(outputs);
        Ok(())
    }

    fn firers(&self) -> impl Iterator<Item = &str> {
        self.work.world.sites.iter().map(|site| &*site.name).chain([SERVER])
    }

    /// Returns when each machine has heard of it.
    async fn schedule(&self, client: &Client, is_suspended: bool) -> anyhow::Result<()> {
        for firer in self.firers() {
            let mut spec = self.spec(Task::default());
            spec["schedule"] = json!({"cron": "* * * * * *", "overlap": "allow", "suspend": is_suspended});
            if firer != SERVER {
                spec["command"][2] = format!("echo >>{}\n{}", self.work.file(&marks_of(firer))?, self.script).into();
                (spec["schedule"]["firedBy"], spec["placement"]) = ("machine".into(), json!({"machine": firer}));
            }
            let job = Resource::new(Kind::Job, firer.replace(' ', "-"), spec);
            insist(async || client.apply(std::slice::from_ref(&job)).await).await?;
            let has_heard = |status: JobStatus| {
                status.desired == Some((!is_suspended).into()) && status.machines.iter().all(|on| on.state == "Current")
            };
            let job = Reference::new(Kind::Job, &job.metadata.name);
            while firer != SERVER && !has_heard(insist(async || client.get(&job).await).await?.status_as()?) {
                sleep(4 * POLL).await;
            }
        }
        Ok(())
    }

    async fn drive(&self) -> anyhow::Result<()> {
        let (Work { history, flows, .. }, client) = (self.work, self.work.world.client()?);
        while !flows.borrow().contains_key(&schedule_of(SERVER)) {
            sleep(POLL).await;
        }
        let (unread, names) = mpsc::unbounded_channel();
        self.unread.replace(Some(unread.clone()));
        self.schedule(&client, false).await?;
        let from = Timestamp::now();
        let callers = async {
            try_join_all((0..CALLERS).map(move |caller| self.submit(caller, unread.clone()))).await?;
            let until = |firer: &str| (firer.to_owned(), (from, flows.borrow()[&schedule_of(firer)]));
            history.borrow_mut().scheduled = self.firers().map(until).collect();
            self.schedule(&client, true).await?;
            // A machine may tell of a run well after it has run.
            for line in self.work.read_ledger("ledger")?.iter().filter(|line| line.run.starts_with("site-")) {
                self.reaches(&line.run, Phase::is_final).await;
            }
            self.unread.take();
            Ok(())
        };
        let logs = UnboundedReceiverStream::new(names)
            .map(Ok)
            .try_for_each_concurrent(None, |run| self.read_log(&client, run));
        tokio::try_join!(callers, logs)?;

        // An architecture's runs come and go, and those of workflows and of ssh have checks of their own.
        let filter =
            Filter::new(Kind::Run).selector("!outrigger.dev/architecture,!outrigger.dev/workflow,!outrigger.dev/ssh");
        for run in insist(async || client.list(&filter).await).await?.items {
            self.reaches(&run.metadata.name, Phase::is_final).await;
        }
        let listed = insist(async || client.list(&filter).await).await?.items;
        let statuses = listed.into_iter().map(|run| Ok((run.metadata.name.clone(), run.status_as::<RunStatus>()?)));
        history.borrow_mut().listed = statuses.collect::<anyhow::Result<_>>()?;
        Ok(())
    }
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    work.world.sites.iter().for_each(|site| work.expect(&format!("runs on {}", site.name)));
    let script = SCRIPT.replace("LEDGER", &work.ledger()?);
    let runs = Runs { work, script, probes: RefCell::default(), unread: RefCell::default() };
    tokio::select! {
        ended = runs.drive() => ended,
        failed = runs.watch() => failed,
    }
}
