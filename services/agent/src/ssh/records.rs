//! What control is told of sessions, straight and under the machine's certificate. Its answer says which are to end.
//!
//! Until control has all of it, a session has a spool in `sessions/` that is named for its run, and then also `RUN.end`,
//! which is a `SessionNews`. On a full disk both stay in memory, since that is when someone needs to log in.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_dial::{Failure, Resending, explain};
use outrigger_identity::{PeerRole, files};
use outrigger_machine::{Machine, Outage};
use outrigger_proto::v1::{
    BeginSessionRequest, BeginSessionResponse, End, Output, RecordSessionsRequest, SessionNews, Stream,
    end::{Outcome, Stdout},
    ssh_service_client::SshServiceClient,
};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tonic::Code;

use crate::{
    log::{self, Log},
    supervisor::ending,
};

const MAX_SESSIONS: usize = 256;
const MAX_PER_CALL: usize = 1024;
/// With the time that a stop takes, a revocation holds within two seconds.
const PACE: Duration = Duration::from_millis(500);
const RECORDING_PER_CALL: usize = 256 * 1024;
/// A terminal pauses while this much of its recording waits for control.
const BACKLOG_BYTES: u64 = 32 * 1024 * 1024;
const BEGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// For a slow link. One that is dead is noticed sooner, by its pings.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The connection to control is closed after this long with no session.
const IDLE: Duration = Duration::from_secs(60);
const END: &str = "end";

async fn until_given(reason: &watch::Sender<Option<String>>) -> String {
    reason.subscribe().wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
}

/// The first reason stands.
fn give(reason: &watch::Sender<Option<String>>, why: &str) {
    reason.send_modify(|reason| _ = reason.get_or_insert_with(|| why.into()));
}

pub struct Record {
    pub run: String,
    path: PathBuf,
    began: Instant,
    limit: u64,
    /// A change is that control has taken some.
    log: watch::Sender<Log>,
    /// With no recording.
    last: Mutex<Option<SessionNews>>,
    stop: watch::Sender<Option<String>>,
    has_news: Arc<Notify>,
}

impl Record {
    /// Adds a line to its recording.
    pub fn append(&self, line: String) {
        self.log.send_if_modified(|log| {
            let (stream, written_ms) = (Stream::Stdout.into(), jiff::Timestamp::now().as_millisecond());
            log.append(1, vec![Output { fence: None, offset: log.end.1, stream, data: line.into(), written_ms }]);
            if log.end.1 >= self.limit {
                give(&self.stop, &format!("its recording has reached the limit of {} bytes", self.limit));
            }
            false
        });
    }

    /// Waits until more may be recorded.
    pub async fn room(&self) {
        let _ =
            self.log.subscribe().wait_for(|log| log.size() < BACKLOG_BYTES && log.end.1 < self.limit).await.map(drop);
    }

    /// Waits until it is to end, and gives why.
    pub async fn stopped(&self) -> String {
        until_given(&self.stop).await
    }

    pub fn finish(&self, end: End) {
        let lasted_ms = (self.began.elapsed().as_millis() as u64).max(1);
        let last = SessionNews { run: self.run.clone(), recording: Vec::new(), end: Some(end), lasted_ms };
        let _ = fs::write(self.path.with_extension(END), last.encode_to_vec());
        *self.last.lock() = Some(last);
        self.has_news.notify_one();
    }

    /// What control lacks, and how far its recording is sent with that.
    fn news(&self, room: &mut usize) -> (SessionNews, log::Position) {
        let mut taken = Default::default();
        self.log.send_if_modified(|log| {
            taken = log.unsent(*room);
            false
        });
        let (chunks, through) = taken;
        *room = room.saturating_sub(chunks.iter().map(|chunk| chunk.data.len() + 32).sum());
        let last = self.last.lock().clone().filter(|_| through == self.log.borrow().end);
        let recording = chunks.into_iter().map(log::of_attempt).collect();
        (SessionNews { run: self.run.clone(), recording, ..last.unwrap_or_default() }, through)
    }
}

pub struct Records {
    machine: Machine,
    dir: PathBuf,
    all: watch::Sender<BTreeMap<String, Arc<Record>>>,
    control: Mutex<Option<SshServiceClient<Resending>>>,
    /// Why no more begin.
    closed: watch::Sender<Option<String>>,
    has_news: Arc<Notify>,
}

impl Records {
    /// With what an earlier agent has left.
    pub fn open(machine: &Machine) -> Self {
        let (all, control, closed, has_news) = Default::default();
        let records =
            Self { machine: machine.clone(), dir: machine.dir().join("sessions"), all, control, closed, has_news };
        let names = fs::read_dir(&records.dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
        for run in names.filter_map(|name| name.into_string().ok()).filter(|name| !name.contains('.')) {
            let record = records.add(run, 0);
            let told =
                fs::read(record.path.with_extension(END)).ok().and_then(|bytes| SessionNews::decode(&*bytes).ok());
            let end =
                End { stdout: Stdout::Cut.into(), ..ending(Outcome::Lost, None, "its machine or its agent died") };
            let lost = SessionNews { end: Some(end), ..SessionNews::default() };
            *record.last.lock() = Some(told.filter(|told| told.end.is_some()).unwrap_or(lost));
        }
        records
    }

    fn add(&self, run: String, limit: u64) -> Arc<Record> {
        let (path, has_news) = (self.dir.join(&run), self.has_news.clone());
        let (log, stop) =
            (watch::Sender::new(Log::open(path.clone())), watch::Sender::new(self.closed.borrow().clone()));
        let record =
            Arc::new(Record { run, path, began: Instant::now(), limit, log, last: Mutex::default(), stop, has_news });
        self.all.send_modify(|all| _ = all.insert(record.run.clone(), record.clone()));
        record
    }

    fn control(&self) -> Result<SshServiceClient<Resending>, outrigger_machine::Error> {
        let mut known = self.control.lock();
        match &*known {
            Some(client) => Ok(client.clone()),
            None => {
                Ok(known.insert(SshServiceClient::new(Resending(self.machine.dial(PeerRole::Control, None)?))).clone())
            }
        }
    }

    pub async fn begin(&self, request: BeginSessionRequest) -> Result<Arc<Record>, String> {
        if let Some(why) = self.closed.borrow().clone() {
            return Err(why);
        } else if self.all.borrow().values().filter(|record| record.last.lock().is_none()).count() >= MAX_SESSIONS {
            return Err(format!("the machine has {MAX_SESSIONS} sessions, which is its limit"));
        }
        let mut control = self.control().map_err(|error| error.to_string())?;
        let answer = timeout(BEGIN_TIMEOUT, control.begin_session(request))
            .await
            .map_err(|_| "control does not answer the machine")?;
        let BeginSessionResponse { run, recording_limit } =
            answer.map(tonic::Response::into_inner).map_err(|status| {
                if status.code() == Code::PermissionDenied {
                    return status.message().into();
                }
                *self.control.lock() = None;
                format!("the machine cannot have control record it: {}", explain(&status))
            })?;
        outrigger_model::names::check_name(&run)?;
        let _ = files::create_private_dir(&self.dir).and_then(|()| fs::write(self.dir.join(&run), ""));
        Ok(self.add(run, recording_limit))
    }

    pub fn stop_all(&self, why: &str) {
        give(&self.closed, why);
        self.all.borrow().values().for_each(|record| give(&record.stop, why));
    }

    pub fn is_closed(&self) -> bool {
        self.closed.borrow().is_some()
    }

    /// Waits until no more begin, and gives why.
    pub async fn closed(&self) -> String {
        until_given(&self.closed).await
    }

    /// Waits until control has all of every session.
    pub async fn drained(&self) {
        let _ = self.all.subscribe().wait_for(BTreeMap::is_empty).await.map(drop);
    }

    /// Says whether more waits.
    async fn send(&self) -> Result<bool, Failure> {
        let mut records: Vec<_> = self.all.borrow().values().cloned().collect();
        // Those that go on come first, and the quiet before the loud.
        records.sort_by_cached_key(|record| (record.last.lock().is_some(), record.log.borrow().size()));
        let (has_more, mut room) = (records.len() > MAX_PER_CALL, RECORDING_PER_CALL);
        records.truncate(MAX_PER_CALL);
        let (sessions, sent): (Vec<_>, Vec<_>) = records.iter().map(|record| record.news(&mut room)).unzip();
        let are_last: Vec<_> = sessions.iter().map(|news| news.end.is_some()).collect();
        let mut control = self.control().map_err(Failure::other)?;
        let call = timeout(CALL_TIMEOUT, control.record_sessions(RecordSessionsRequest { sessions }));
        let stops = call.await.map_err(|_| Failure::outage("control did not answer"))??.into_inner().stops;
        for ((record, through), is_last) in records.iter().zip(sent).zip(are_last) {
            stops.get(&record.run).into_iter().for_each(|why| give(&record.stop, why));
            record.log.send_modify(|log| {
                log.note_sent(through);
                log.forget_sent();
            });
            if is_last {
                [record.path.clone(), record.path.with_extension(END)]
                    .iter()
                    .for_each(|path| _ = fs::remove_file(path));
                self.all.send_modify(|all| _ = all.remove(&record.run));
            }
        }
        Ok(has_more || room == 0)
    }

    pub async fn keep_sending(self: Arc<Self>) {
        let send = async {
            let (mut all, mut outage) = (self.all.subscribe(), Outage::default());
            loop {
                if timeout(IDLE, async { all.wait_for(|all| !all.is_empty()).await.map(drop) }).await.is_err() {
                    *self.control.lock() = None;
                    continue;
                }
                let _ = timeout(PACE, self.has_news.notified()).await;
                let failure = loop {
                    match self.send().await {
                        Ok(true) => {}
                        Ok(false) => break None,
                        Err(failure) => break Some(failure),
                    }
                };
                let Some(failure) = failure else {
                    outage = Outage::default();
                    continue;
                };
                tracing::debug!("control has not been told of the ssh sessions yet: {}", failure.reason);
                // What waits is to survive a loss of power, now that control does not take it.
                self.all.borrow().values().for_each(|record| _ = record.log.send_if_modified(|log| log.sync()));
                *self.control.lock() = None;
                tokio::join!(self.machine.refresh_after(&failure, &mut outage), tokio::time::sleep(PACE));
            }
        };
        tokio::select! {
            () = send => {}
            () = self.machine.revoked() => self.stop_all("its machine was revoked"),
        }
    }
}
