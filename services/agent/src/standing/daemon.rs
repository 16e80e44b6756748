//! Keeps each daemon running: starts it, asks after its health, starts it again, and goes back from a version that fails.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    fs,
    future::pending,
    rc::Rc,
    time::Duration,
};

use futures::FutureExt;
use outrigger_identity::files;
use outrigger_model::kinds::DaemonSpec;
use outrigger_proto::v1::{DaemonReport, OrderedDaemon, Output, Stream, VersionedSpec};
use outrigger_worker::clock::now as uptime;
use prost::Message;
use tokio::{task::JoinSet, time::sleep};

use super::{Standing, orders::Held};
use crate::{
    commands::{
        Supervisor,
        adoption::{Found, Tag},
    },
    log::Log,
    supervisor::{Launch, Order, SAFE_STEP_BYTES, Stop},
};

const TICK: Duration = Duration::from_millis(500);
/// A new version that ends this often before it is proven has failed, and any that does so in a row is down.
const FAILURES: u32 = 3;
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A process that lasted this long starts the count of failures over.
const STEADY: Duration = Duration::from_secs(60);
/// It is asked this often until it is first healthy. With no check, it must last this long to count as healthy.
const SOON: Duration = Duration::from_secs(1);
/// Time for the edges to stop sending it requests, before it is stopped.
const WITHDRAWAL: Duration = Duration::from_millis(500);
const LOG_BYTES: u64 = 1024 * 1024;

/// What the next agent needs to go on with a daemon's process. It may only gain fields.
#[derive(Clone, Message)]
pub struct DaemonTag {
    #[prost(string, tag = 1)]
    uid: String,
    #[prost(message, required)]
    running: VersionedSpec,
    /// Its `start` in the log.
    #[prost(int64)]
    start: i64,
    /// As it was when the process began.
    #[prost(message, required)]
    report: DaemonReport,
}

/// What control is to hear of one daemon.
pub struct Slot {
    pub uid: String,
    pub report: DaemonReport,
    pub log: Log,
}

struct Process {
    supervisor: Supervisor,
    user: String,
    tag: DaemonTag,
    /// On the lease's clock.
    began: Duration,
    is_adopted: bool,
}

enum Ended {
    /// It is no longer wanted.
    Stopped,
    Exited(String),
    /// It was stopped for not getting healthy in time.
    Unhealthy(String),
}

struct Keeper {
    standing: Rc<Standing>,
    name: String,
    slot: Rc<RefCell<Slot>>,
    /// In a row.
    failures: u32,
    /// The version that it runs has been proven at some time.
    was_proven: bool,
    /// For each version that it may still run, orders with the values that its secrets had.
    secrets: RefCell<HashMap<String, Rc<Held>>>,
}

impl Keeper {
    fn change(&self, change: impl FnOnce(&mut DaemonReport)) {
        let report = &mut self.slot.borrow_mut().report;
        let before = report.clone();
        change(report);
        if *report != before {
            self.standing.has_news.notify_one();
            let name = &self.name;
            self.standing
                .setup
                .healthy
                .send_if_modified(|all| if report.is_healthy { all.insert(name.clone()) } else { all.remove(name) });
        }
    }

    fn ordered(&self) -> Option<OrderedDaemon> {
        let (held, uid) = (self.standing.held(), &self.slot.borrow().uid);
        let ordered = held.daemons(self.standing.clock.now()).find(|daemon| daemon.uid == *uid).cloned();
        ordered.filter(|_| !self.standing.setup.stop.is_cancelled())
    }

    /// The version to run, and how long that must be healthy to be proven.
    fn choice(&self) -> Option<(VersionedSpec, Duration)> {
        let OrderedDaemon { wanted, fallback, min_healthy_ms, .. } = self.ordered()?;
        let wanted = wanted?;
        let back = fallback.filter(|_| self.slot.borrow().report.failed_version == wanted.version);
        if back.is_none() {
            self.change(|report| (report.failed_version, report.failure) = Default::default());
        }
        Some((back.unwrap_or(wanted), Duration::from_millis(min_healthy_ms)))
    }

    fn secrets_of(&self, version: &str, spec: &DaemonSpec) -> Rc<Held> {
        let (held, mut known) = (self.standing.held(), self.secrets.borrow_mut());
        let fallback = self.ordered().and_then(|ordered| ordered.fallback);
        known.retain(|other, _| other == version || fallback.as_ref().is_some_and(|it| it.version == *other));
        let has = |name: &String| held.secret(&self.standing.setup.machine, name).is_ok();
        if !known.contains_key(version) && !spec.secrets.is_empty() && spec.secrets.values().all(has) {
            known.insert(version.into(), held.clone());
        }
        known.get(version).cloned().unwrap_or(held)
    }

    fn write(&self, start: i64, output: Vec<Output>) {
        let log = &mut self.slot.borrow_mut().log;
        log.append(start, output);
        log.trim(LOG_BYTES);
    }

    /// A line of the agent's own, in the daemon's log.
    fn remark(&self, text: &str) {
        tracing::info!(daemon = self.name, "{text}");
        let now = jiff::Timestamp::from_millisecond(self.standing.clock.now()).unwrap_or_default();
        let data = format!("[outrigger, {now:.0}: {text}]\n").into();
        self.write(
            self.next_start(),
            vec![Output {
                fence: None,
                offset: 0,
                stream: Stream::Stderr.into(),
                data,
                written_ms: outrigger_proto::time::now_ms(),
            }],
        );
    }

    fn next_start(&self) -> i64 {
        self.standing.clock.now().max(self.slot.borrow().log.end.0 + 1)
    }

    async fn start(&self, running: VersionedSpec) -> Result<Process, String> {
        let spec: DaemonSpec =
            serde_json::from_str(&running.spec).map_err(|_| "its agent is too old to read it; upgrade it")?;
        let (uid, report) = (self.slot.borrow().uid.clone(), self.slot.borrow().report.clone());
        let secrets = self.secrets_of(&running.version, &spec);
        let tag = DaemonTag { uid, running, start: self.next_start(), report };
        let finish = |launch| Launch {
            tag: Tag { daemon: Some(tag.clone()), ..Tag::default() }.encode_to_vec(),
            stop_timeout_ms: spec.stop_timeout.unwrap_or_default().millis(),
            ..launch
        };
        let (supervisor, user) = self
            .standing
            .launch((&spec.process(), &secrets), &[("OUTRIGGER_DAEMON", self.name.clone())], finish)
            .await?;
        Ok(Process { supervisor, user, tag, began: uptime(), is_adopted: false })
    }

    /// Follows a process until it has ended.
    async fn attend(&mut self, Process { mut supervisor, user, tag, began, is_adopted }: Process) -> Ended {
        let (standing, name) = (self.standing.clone(), self.name.clone());
        let spec: DaemonSpec = serde_json::from_str(&tag.running.spec).unwrap_or_default();
        let check_after = |pause, secrets: Rc<Held>| {
            let (standing, name, spec) = (&standing, &name, &spec);
            async move {
                sleep(pause).await;
                let Some(health) = &spec.health else { return pending().await };
                standing.check_health(name, (spec, &secrets), health).await
            }
            .boxed_local()
        };
        let health = spec.health.clone().unwrap_or_default();
        let (mut check, mut ticks) =
            (check_after(Duration::ZERO, self.secrets_of(&tag.running.version, &spec)), tokio::time::interval(TICK));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut last_good, mut healthy_since, mut misses) = (uptime(), None, None::<u32>);
        let mut awaits_check = is_adopted && spec.health.is_some();
        // Once it is to end: how that counts, and when to tell it.
        let (mut ended, mut stop_at, mut told_safe) = (None, None, 0);
        loop {
            tokio::select! {
                news = supervisor.reports.next() => {
                    let safe_through = news.output.last().map_or(0, |last| last.offset + last.data.len() as u64);
                    self.write(tag.start, news.output);
                    if let Some(outcome) = news.outcome {
                        standing.pool.release(&user, supervisor, outcome.left_nothing);
                        let how = if outcome.end.exit_code == Some(0) { format!("it exited with code 0; {}", outcome.end.reason) } else { outcome.end.reason };
                        return ended.unwrap_or(Ended::Exited(how.trim_end_matches("; ").into()));
                    }
                    if safe_through >= told_safe + SAFE_STEP_BYTES {
                        told_safe = safe_through;
                        supervisor.orders.send(&Order { safe_through, ..Order::default() }).await;
                    }
                    continue;
                }
                checked = &mut check, if ended.is_none() => {
                    awaits_check = false;
                    match checked {
                        Ok(()) => {
                            // One that an earlier agent started has been up all along.
                            healthy_since.get_or_insert(if is_adopted && misses.is_none() { began } else { uptime() });
                            (last_good, misses) = (uptime(), Some(0));
                        }
                        Err(why) => {
                            misses = misses.map(|misses| misses + 1);
                            if misses != Some(1) {
                                healthy_since = None;
                                self.change(|report| (report.reason, report.is_down) = (why, report.is_down || misses >= Some(FAILURES)));
                            }
                        }
                    }
                    let pause = if misses.is_some() { health.interval.get() } else { health.interval.get().min(SOON) };
                    check = check_after(pause, self.secrets_of(&tag.running.version, &spec));
                }
                _ = ticks.tick() => {}
            }

            let now = uptime();
            if spec.health.is_none() && now >= began + SOON {
                (last_good, healthy_since) = (now, Some(began));
            }
            if ended.is_none() && standing.is_briefed.is_cancelled() {
                match self.choice().filter(|(chosen, _)| chosen.version == tag.running.version) {
                    None => ended = Some(Ended::Stopped),
                    Some(_) if now > last_good + health.deadline.get() => {
                        let why =
                            format!("it was not healthy for {}: {}", health.deadline, self.slot.borrow().report.reason);
                        ended = Some(Ended::Unhealthy(why));
                    }
                    Some(_) if awaits_check => {}
                    Some((_, min_healthy)) => self.note_health(healthy_since.map(|since| now >= since + min_healthy)),
                }
                if ended.is_some() {
                    self.note_health(None);
                    stop_at = Some(now + if healthy_since.is_some() { WITHDRAWAL } else { Duration::ZERO });
                }
            }
            if stop_at.take_if(|at| now >= *at).is_some() {
                supervisor.orders.send(&Stop::Cancelled.into()).await;
            }
        }
    }

    /// `is_proven` is absent while it is not healthy.
    fn note_health(&mut self, is_proven: Option<bool>) {
        self.was_proven |= is_proven == Some(true);
        self.change(|report| {
            (report.is_healthy, report.is_proven) = (is_proven.is_some(), is_proven == Some(true));
            report.is_unchecked = false;
            if report.is_proven {
                (report.is_down, report.reason) = (false, String::new());
            }
        });
    }

    /// Gives how long to wait before the next start.
    fn note_failure(&mut self, why: String, is_final: bool) -> Duration {
        self.failures += 1;
        let (is_down, version) = (is_final || self.failures >= FAILURES, self.slot.borrow().report.version.clone());
        let can_go_back =
            self.ordered().is_some_and(|it| it.fallback.is_some() && it.wanted.is_some_and(|it| it.version == version));
        if is_down && can_go_back && !self.was_proven {
            self.remark(&format!("{why}; the version from before is started in its place"));
            self.change(|report| (report.failed_version, report.failure) = (version, why));
            return Duration::ZERO;
        }
        let wait = SOON.saturating_mul(1 << (self.failures - 1).min(16)).min(LONGEST_BACKOFF);
        self.remark(&format!("{why}; it is started again in {wait:?}"));
        self.change(|report| {
            (report.reason, report.is_down) = (why, report.is_down || is_down);
            report.restarts += 1;
        });
        wait
    }

    /// Returns once the daemon is no longer wanted, and has stopped.
    async fn keep(mut self, mut adopted: Option<Process>) -> String {
        let mut orders = self.standing.orders.subscribe();
        loop {
            orders.mark_unchanged();
            let started = match adopted.take() {
                Some(process) => Ok(process),
                None => {
                    self.standing.is_briefed.cancelled().await;
                    let Some((chosen, _)) = self.choice() else { return self.name };
                    if chosen.version != self.slot.borrow().report.version {
                        (self.failures, self.was_proven) = (0, false);
                        self.change(|report| {
                            (report.version, report.restarts) = (chosen.version.clone(), 0);
                            (report.is_down, report.reason) = (false, String::new());
                        });
                    }
                    self.start(chosen).await
                }
            };
            let began = started.as_ref().map_or(uptime(), |process| process.began);
            let could_start = started.is_ok();
            let ended = match started {
                Ok(process) => self.attend(process).await,
                Err(why) => Ended::Exited(why),
            };
            self.note_health(None);
            let wait = match ended {
                Ended::Stopped => {
                    self.remark(&match self.choice() {
                        Some((next, _)) => format!("it was stopped, for version {}", next.version),
                        None => "it was stopped".into(),
                    });
                    continue;
                }
                Ended::Unhealthy(why) => self.note_failure(why, true),
                Ended::Exited(why) => {
                    self.failures = if uptime() >= began + STEADY { 0 } else { self.failures };
                    self.note_failure(why, false)
                }
            };
            let version = self.slot.borrow().report.version.clone();
            let has_cause = async {
                // New orders may bring what it lacked to start.
                while orders.changed().await.is_ok()
                    && could_start
                    && self.choice().is_some_and(|(chosen, _)| chosen.version == version)
                {}
            };
            self.standing.setup.stop.run_until_cancelled(tokio::time::timeout(wait, has_cause)).await;
        }
    }
}

/// Returns once it has been told to stop, and its daemons have.
pub(super) async fn run(standing: &Rc<Standing>, found: Vec<Found>) {
    let (logs, mut keepers, mut orders) = (standing.dir.join("daemons"), JoinSet::new(), standing.orders.subscribe());
    let _ = files::create_private_dir(&logs);
    let keep = |keepers: &mut JoinSet<_>, uid: String, report: DaemonReport, adopted| {
        let name = report.name.clone();
        let slot = Rc::new(RefCell::new(Slot { log: Log::open(logs.join(&uid)), uid, report }));
        standing.daemons.borrow_mut().insert(name.clone(), slot.clone());
        standing.has_news.notify_one();
        keepers.spawn_local(
            Keeper {
                standing: standing.clone(),
                name,
                slot,
                failures: 0,
                was_proven: false,
                secrets: RefCell::default(),
            }
            .keep(adopted),
        );
    };

    // A supervisor that was done may have left its last process too. The latest of each name is the one that counts.
    let mut latest = HashMap::<String, Process>::new();
    for mut found in found {
        let (tag, began) =
            (found.tag.daemon.take(), uptime().saturating_sub(Duration::from_millis(found.greeting.age_ms)));
        let Some((tag, supervisor)) = tag.zip(found.attach().ok()) else { continue };
        if latest.get(&tag.report.name).is_none_or(|other| other.tag.start < tag.start) {
            latest.insert(
                tag.report.name.clone(),
                Process { supervisor, user: String::new(), tag, began, is_adopted: true },
            );
        }
    }
    for process in latest.into_values() {
        let report = DaemonReport { is_unchecked: true, ..process.tag.report.clone() };
        keep(&mut keepers, process.tag.uid.clone(), report, Some(process));
    }

    let stop = &standing.setup.stop;
    while !stop.is_cancelled() {
        let held = orders.borrow_and_update().clone();
        // One of the same name must have stopped first, since the two may need one port.
        for OrderedDaemon { name, uid, .. } in held.daemons(standing.clock.now()) {
            if !standing.daemons.borrow().contains_key(name) {
                keep(&mut keepers, uid.clone(), DaemonReport { name: name.clone(), ..DaemonReport::default() }, None);
            }
        }
        let running = standing.daemons.borrow().values().map(|slot| slot.borrow().uid.clone()).collect::<Vec<_>>();
        let needed: BTreeSet<_> =
            held.orders.daemons.iter().map(|daemon| &daemon.uid).chain(&running).map(|uid| logs.join(uid)).collect();
        let files = fs::read_dir(&logs).into_iter().flatten().flatten().map(|entry| entry.path());
        files.filter(|file| !needed.contains(file)).for_each(|file| _ = fs::remove_file(file));
        tokio::select! {
            _ = orders.changed() => {}
            Some(Ok(name)) = keepers.join_next() => {
                standing.daemons.borrow_mut().remove(&name);
                standing.has_news.notify_one();
            }
            () = stop.cancelled() => standing.is_briefed.cancel(),
        }
    }
    keepers.join_all().await;
}
