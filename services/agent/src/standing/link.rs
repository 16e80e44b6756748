//! The connection to control: orders come down it, and reports, runs and logs go up.

use std::{cell::Cell, convert::Infallible, rc::Rc, time::Duration};

use outrigger_dial::Failure;
use outrigger_identity::PeerRole;
use outrigger_machine::Outage;
use outrigger_model::kinds::to_json;
use outrigger_proto::v1::{
    AppendDaemonLogRequest, FiredRun, FollowOrdersRequest, GetProgramRequest, MachineReport, OrderedUpgrade,
    RecordFiredRequest, ReportMachineRequest, end::Stdout, standing_service_client::StandingServiceClient,
    upgrade_report::State,
};
use outrigger_worker::add_reason;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Response, Status, transport::Channel};

use super::{
    Standing,
    facts::{Sample, Sampler},
    fetch,
    journal::{Record, Shared},
};
use crate::log::{self, Position};

type Client = StandingServiceClient<Channel>;

/// For a call that may carry 1 MiB over a slow link. A link that is dead is noticed sooner, by its pings.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);
const WINDOW_BYTES: u32 = 2 * 1024 * 1024;
const MAX_ORDERS_BYTES: usize = 64 * 1024 * 1024;
const OUTPUT_PER_CALL: usize = 256 * 1024;
const RUNS_PER_CALL: usize = 256;
/// The least time between two calls of a kind, unless there is a backlog.
const PACE: Duration = Duration::from_millis(200);
const LOG_PACE: Duration = Duration::from_millis(500);
/// An answer that took longer says too little of the time.
const PROMPT: Duration = Duration::from_secs(2);
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);
const RESAVE: Duration = Duration::from_secs(10);
/// As in Debian's cron, a clock that goes back by more was wrong, and its due times count anew.
const CORRECTION_MS: i64 = 3 * 3_600_000;

async fn call<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Failure> {
    match timeout(CALL_TIMEOUT, call).await.map_err(|_| Failure::outage("control did not answer"))? {
        Err(status) if status.code() == Code::Unimplemented => Err(Failure::outage("control is older than this agent")),
        answer => Ok(answer?.into_inner()),
    }
}

/// What outlasts a connection.
struct Link {
    standing: Rc<Standing>,
    sample: watch::Sender<Option<Sample>>,
    interval: Cell<Duration>,
    /// The digest of the program that is being fetched, and as much of it as has come.
    fetched: Cell<(String, Vec<u8>)>,
    /// By its id, an upgrade that waits for ssh sessions.
    waits_until: Cell<Option<(String, Instant)>>,
}

/// One entry's part of a call.
struct Sent {
    record: Shared,
    changes: u64,
    through: Position,
    /// With this control has all of it.
    is_last: bool,
    runs: usize,
}

/// Adds what control lacks of an entry. Its end goes only with the last of its output.
fn add_record(shared: &Shared, runs: &mut Vec<FiredRun>, room: &mut usize) -> Option<Sent> {
    let Record { entry, log, changes, changes_sent, .. } = &mut *shared.borrow_mut();
    let has_begun = entry.has_ended() || !entry.run.attempts.is_empty();
    if !has_begun || (!entry.has_ended() && changes == changes_sent && !log.has_unsent()) {
        return None;
    }
    let (chunks, through) = log.unsent(*room);
    let mut run = entry.run.clone();
    *room = room.saturating_sub(
        chunks.iter().map(|chunk| chunk.data.len() + 32).sum::<usize>() + prost::Message::encoded_len(&run),
    );
    run.output = chunks.into_iter().map(log::of_attempt).collect();
    let is_last = entry.has_ended() && through == log.end;
    if entry.has_ended() && !is_last {
        (run.phase, run.reason) = Default::default();
    } else if let Some(end) =
        run.attempts.last_mut().and_then(|last| last.end.as_mut()).filter(|_| is_last && log.bytes < entry.log_bytes)
    {
        add_reason(end, "part of its output is lost, since its file on the machine was damaged");
        end.set_stdout(Stdout::Cut);
        run.reason = end.reason.clone();
    }
    runs.extend(entry.also_skipped.iter().map(|due_ms| FiredRun { due_ms: *due_ms, ..run.clone() }));
    runs.push(run);
    Some(Sent { record: shared.clone(), changes: *changes, through, is_last, runs: entry.also_skipped.len() + 1 })
}

impl Link {
    fn machine_report(&self) -> MachineReport {
        let Standing { setup, journal, daemons, trouble, .. } = &*self.standing;
        let held = self.standing.held();
        let jobs: std::collections::BTreeSet<_> = held.jobs.values().map(|job| job.wanted.version.clone()).collect();
        let mut earlier = journal.borrow().versions();
        earlier.extend(held.on_disk.1.iter().cloned());
        MachineReport {
            version: outrigger_machine::version().into(),
            arch: std::env::consts::ARCH.into(),
            trouble: trouble.borrow().clone(),
            serial: held.on_disk.0,
            earlier_jobs: earlier.difference(&jobs).cloned().collect(),
            jobs: jobs.into_iter().collect(),
            daemons: daemons.borrow().values().map(|slot| slot.borrow().report.clone()).collect(),
            upgrade: setup.upgrades.report(),
            ssh: Some(setup.ssh.report()),
            digest: setup.upgrades.digest.clone(),
            users: setup.accounts.as_ref().map(|accounts| accounts.names()).unwrap_or_default(),
        }
    }

    /// Gives what it has told.
    async fn report(&self, client: &mut Client) -> Result<MachineReport, Failure> {
        let Standing { clock, journal, setup, .. } = &*self.standing;
        let (Sample { facts, usage }, report) =
            (self.sample.borrow().clone().unwrap_or_default(), self.machine_report());
        let request = ReportMachineRequest {
            report: Some(report.clone()),
            facts: to_json(&facts),
            usage: to_json(&usage),
            clock_ms: jiff::Timestamp::now().as_millisecond(),
        };
        let began = Instant::now();
        let answer = call(client.report_machine(request)).await?;
        self.interval.set(Duration::from_millis(answer.again_after_ms.max(1000)));
        if began.elapsed() < PROMPT || !clock.is_from_control() {
            let moved = clock.set(answer.now_ms);
            if moved < -CORRECTION_MS {
                tracing::warn!("this machine's clock had been {} minutes ahead", -moved / 60_000);
                journal.borrow_mut().pull_back(-moved, clock.now());
            }
        }
        setup.upgrades.note_reported(report.upgrade.as_ref());
        Ok(report)
    }

    async fn keep_reporting(&self, mut client: Client, mut told: MachineReport) -> Result<Infallible, Failure> {
        let (mut samples, mut told_at) = (self.sample.subscribe(), Instant::now());
        loop {
            let is_due = tokio::select! {
                () = self.standing.has_news.notified() => false,
                _ = samples.changed() => true,
                // A look at the machine may hang.
                () = tokio::time::sleep_until(told_at + 2 * self.interval.get()) => true,
            };
            if is_due || self.machine_report() != told {
                (told, told_at) = (self.report(&mut client).await?, Instant::now());
                sleep(PACE).await;
            }
        }
    }

    async fn keep_sampling(&self) -> Infallible {
        let mut sampler = Sampler::default();
        loop {
            self.sample.send_replace(Some(sampler.sample().await));
            let began = Instant::now();
            while began.elapsed() < self.interval.get() {
                sleep(self.interval.get() / 8).await;
            }
        }
    }

    async fn follow_orders(&self, mut client: Client) -> Result<Infallible, Failure> {
        let mut updates = call(client.follow_orders(FollowOrdersRequest {})).await?;
        let mut unsaved = None;
        loop {
            let update = tokio::select! {
                update = updates.message() => update?.ok_or_else(|| Failure::outage("control ended the orders"))?,
                () = sleep(RESAVE), if unsaved.is_some() => unsaved.take().unwrap_or_default(),
            };
            match self.standing.take_orders(update.clone()) {
                Ok(is_saved) => unsaved = (!is_saved).then_some(update),
                Err(why) => {
                    self.report(&mut client).await?;
                    return Err(Failure::other(why));
                }
            }
            self.standing.is_briefed.cancel();
        }
    }

    async fn record_runs(&self, mut client: Client) -> Result<Infallible, Failure> {
        let Standing { journal, has_records, has_news, .. } = &*self.standing;
        loop {
            let (mut runs, mut room, mut sent) = (Vec::new(), OUTPUT_PER_CALL, Vec::new());
            let oldest = journal.borrow_mut().oldest();
            let mut has_more = false;
            for record in &oldest {
                has_more = room == 0 || runs.len() + record.borrow().entry.also_skipped.len() >= RUNS_PER_CALL;
                if has_more {
                    break;
                }
                sent.extend(add_record(record, &mut runs, &mut room));
            }
            if runs.is_empty() {
                has_records.notified().await;
                continue;
            }
            let mut refusals = call(client.record_fired(RecordFiredRequest { runs })).await?.refusals.into_iter();
            for Sent { record, changes, through, is_last, runs } in sent {
                let record = &mut *record.borrow_mut();
                if let Some(why) = refusals.by_ref().take(runs).max().filter(|why| !why.is_empty()) {
                    tracing::error!(
                        job = record.entry.job,
                        "control does not record a run that this machine fired: {why}"
                    );
                }
                record.changes_sent = changes;
                record.log.note_sent(through);
                if is_last {
                    journal.borrow_mut().forget(record);
                }
            }
            has_news.notify_one();
            if !has_more && room > 0 {
                sleep(PACE).await;
            }
        }
    }

    async fn send_daemon_logs(&self, mut client: Client) -> Result<Infallible, Failure> {
        let mut orders = self.standing.orders.subscribe();
        loop {
            let slots: Vec<_> = self.standing.daemons.borrow().values().cloned().collect();
            if slots.is_empty() && self.standing.held().orders.daemons.is_empty() {
                let _ = orders.changed().await;
            }
            for slot in slots.iter().filter(|slot| slot.borrow().log.has_unsent()) {
                let (chunks, through) = slot.borrow_mut().log.unsent(OUTPUT_PER_CALL);
                let daemon_uid = slot.borrow().uid.clone();
                call(client.append_daemon_log(AppendDaemonLogRequest { daemon_uid, chunks })).await?;
                slot.borrow_mut().log.note_sent(through);
            }
            sleep(LOG_PACE).await;
        }
    }

    /// The wait counts from its first beginning, though the link to control breaks meanwhile.
    async fn await_sessions(&self, order: &OrderedUpgrade) {
        let Standing { setup, has_news, .. } = &*self.standing;
        let known = self.waits_until.take().filter(|(id, _)| *id == order.id);
        let until = known.as_ref().map_or(Instant::now() + Duration::from_millis(order.sessions_wait_ms), |it| it.1);
        self.waits_until.set(Some((order.id.clone(), until)));
        if setup.ssh.has_clients() {
            let limit = outrigger_model::Duration::from_millis(order.sessions_wait_ms);
            if known.is_none() {
                setup.ssh.announce(format!(
                    "This machine's agent is to be upgraded, which ends this session within {limit}."
                ));
            }
            setup.upgrades.note(
                &order.id,
                State::Fetching,
                format!("it waits up to {limit} for its ssh sessions to end"),
            );
            has_news.notify_one();
            let _ = tokio::time::timeout_at(until, setup.ssh.vacated()).await;
        }
    }

    /// The inner error is why the machine refuses the upgrade.
    async fn fetch(&self, client: &mut Client, order: &OrderedUpgrade) -> Result<Result<(), String>, Failure> {
        let setup = &self.standing.setup;
        let keys =
            setup.machine.release_keys().map_err(|error| format!("this machine has pinned no release key: {error}"));
        let program = match keys.and_then(|keys| fetch::admit(order, &keys)) {
            Ok(program) => program,
            Err(why) => return Ok(Err(why)),
        };
        loop {
            let (digest, mut file) = self.fetched.take();
            if digest != program.digest {
                file.clear();
            }
            if file.len() as u64 >= program.bytes {
                if let Err(why) = fetch::check(&program, &file) {
                    return Ok(Err(why));
                }
                self.fetched.set((digest, file));
                self.await_sessions(order).await;
                return Ok(setup.upgrades.store(order, &program, &self.fetched.take().1));
            }
            let request = GetProgramRequest { digest: program.digest.clone(), offset: file.len() as u64 };
            self.fetched.set((program.digest.clone(), file));
            let part = call(client.get_program(request)).await?.data;
            if part.is_empty() {
                return Ok(Err("control sent less of the program than was signed".into()));
            }
            let (digest, mut file) = self.fetched.take();
            file.extend_from_slice(&part);
            self.fetched.set((digest, file));
        }
    }

    async fn follow_upgrades(&self, mut client: Client) -> Result<Infallible, Failure> {
        let (mut orders, upgrades) = (self.standing.orders.subscribe(), &self.standing.setup.upgrades);
        // The orders on the disk may name one that has been called off.
        let _ = orders.changed().await;
        loop {
            let order = orders.borrow_and_update().orders.upgrade.clone();
            if let Some(order) = order.filter(|order| upgrades.may_begin(&order.id)) {
                upgrades.note(&order.id, State::Fetching, String::new());
                self.standing.has_news.notify_one();
                let withdrawn = orders.wait_for(|held| held.orders.upgrade.as_ref() != Some(&order));
                tokio::select! {
                    fetched = self.fetch(&mut client, &order) => if let Err(why) = fetched? {
                        tracing::error!("the upgrade is refused: {why}");
                        upgrades.note(&order.id, State::Refused, why);
                    },
                    _ = withdrawn => self.fetched.set(Default::default()),
                }
                self.standing.has_news.notify_one();
                continue;
            }
            let _ = orders.changed().await;
        }
    }

    async fn converse(&self, connected: impl FnOnce()) -> Result<Infallible, Failure> {
        let machine = &self.standing.setup.machine;
        let channel = machine.dial(PeerRole::Control, Some(WINDOW_BYTES)).map_err(Failure::other)?;
        let mut client = Client::new(channel).max_decoding_message_size(MAX_ORDERS_BYTES);
        let told = self.report(&mut client).await?;
        connected();
        machine.note_reached(PeerRole::Control);
        tokio::select! {
            biased;
            ended = self.follow_upgrades(client.clone()) => ended,
            ended = self.follow_orders(client.clone()) => ended,
            ended = self.keep_reporting(client.clone(), told) => ended,
            ended = self.record_runs(client.clone()) => ended,
            ended = self.send_daemon_logs(client) => ended,
        }
    }

    async fn keep_connected(&self) -> Infallible {
        let machine = &self.standing.setup.machine;
        let _ = timeout(SAMPLE_TIMEOUT, self.sample.subscribe().wait_for(Option::is_some)).await;
        let (mut backoff, mut told, mut outage) = (machine.backoff(), String::new(), Outage::default());
        loop {
            let connected = || {
                backoff.connected();
                outage = Outage::default();
            };
            let Err(failure) = self.converse(connected).await;
            self.standing.is_briefed.cancel();
            if failure.reason != told {
                tracing::warn!(
                    "the agent has no word from control, follows its last orders, and keeps trying: {}",
                    failure.reason
                );
            }
            tokio::join!(backoff.wait(), machine.refresh_after(&failure, &mut outage));
            told = failure.reason;
        }
    }
}

pub(super) async fn run(standing: Rc<Standing>) {
    let link = Link {
        standing,
        sample: Default::default(),
        interval: Duration::from_secs(8).into(),
        fetched: Cell::default(),
        waits_until: Cell::default(),
    };
    tokio::select! {
        never = link.keep_connected() => match never {},
        never = link.keep_sampling() => match never {},
        () = link.standing.setup.machine.revoked() => link.standing.drop_orders(),
    }
    std::future::pending().await
}
