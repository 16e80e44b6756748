//! One worker's stream, from its hello to its close.

use std::time::Duration;

use outrigger_db::{
    Hint,
    reports::Reports,
    sessions::{Opening, SessionChange, SessionEvent},
};
use outrigger_model::Capability;
use outrigger_proto::{
    Reason,
    v1::{
        Hello, IngressMessage, Offer, RenewNow, Report, Signed, Welcome, WorkerMessage,
        ingress_message::Message as Reply, worker_message::Message,
    },
};
use outrigger_runtime::{Counted, grpc::unauthenticated};
use tokio::sync::{Notify, mpsc};
use tonic::{Status, Streaming};

use crate::{
    MAX_REPLY_BYTES, Shared,
    auth::AuthenticatedWorker,
    observed::{self, Ends},
    registry::MAX_CREDIT,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a newcomer asks again for a session whose holder is yet to answer.
const CONTEST_POLL: Duration = Duration::from_millis(250);
const MAX_HANDLERS: usize = 256;
const MAX_HELD: usize = 4 * MAX_CREDIT as usize;
/// How many reports are read ahead, and so go into one call.
const REPORTS_AHEAD: usize = 8;
const OFFER_PART_BYTES: usize = MAX_REPLY_BYTES - 1024;

type Outbox = mpsc::Sender<Result<IngressMessage, Status>>;

fn violation(what: &str) -> Status {
    Reason::Invalid.status(what)
}

fn gone() -> Status {
    Status::cancelled("the worker closed its stream")
}

async fn send(outbox: &Outbox, reply: Reply) -> Result<(), Status> {
    outbox.send(Ok(IngressMessage { message: Some(reply) })).await.map_err(|_| gone())
}

async fn change(shared: &Shared, worker: &AuthenticatedWorker, event: SessionEvent) -> outrigger_db::Result<Opening> {
    let _call = shared.calls.acquire().await;
    let change = SessionChange { replica: shared.registry.replica(), machine: worker.machine, event };
    shared.sessions.call(&worker.project, change).await
}

pub async fn serve(
    shared: &Shared,
    worker: AuthenticatedWorker,
    mut inbound: Streaming<WorkerMessage>,
    outbox: Outbox,
) {
    let admission = &shared.lifecycle.admission;
    let hello = tokio::select! {
        hello = tokio::time::timeout(HELLO_TIMEOUT, greet(shared, &mut inbound, &outbox)) => hello.unwrap_or_else(|_| Err(violation("no Hello came"))),
        cause = admission.withdrawn() => Err(cause.status()),
    };
    let open = async {
        let hello = hello?;
        loop {
            match change(shared, &worker, SessionEvent::Open(hello.clone())).await? {
                Opening::Opened(id) => return Ok(id),
                Opening::Contested => tokio::time::sleep(CONTEST_POLL).await,
                Opening::Refused => return Err(unauthenticated()),
                Opening::Clone => {
                    tracing::warn!(machine = worker.name, project = worker.project, "refused a clone");
                    return Err(Reason::AlreadyExists.status(format!(
                        "this agent is a clone: another with the same keys is machine {}; give this one an empty --dir and a new join token, or restart it if the other is gone for good",
                        worker.name
                    )));
                }
            }
        }
    };
    let id = match open.await {
        Ok(id) => id,
        Err(status) => return drop(outbox.try_send(Err(status))),
    };
    tracing::info!(machine = worker.name, project = worker.project, "a worker connected");

    let (batches, _counted) = (shared.registry.insert(id), Counted::on(&shared.observed.sessions));
    let (reports, waiting) = mpsc::channel(REPORTS_AHEAD);
    let session = Session { shared, worker: &worker, id, outbox: &outbox, spoke: Notify::new() };
    let end = tokio::select! {
        Err(status) = session.read(inbound, reports) => status,
        Err(status) = session.record(waiting) => status,
        Err(status) = session.offer(batches) => status,
        Err(status) = session.defend() => status,
        status = shared.auth.follow_peppers(&worker) => status,
        cause = admission.withdrawn() => cause.status(),
    };
    shared.registry.remove(id);
    tracing::info!(machine = worker.name, project = worker.project, reason = end.message(), "a worker disconnected");
    let _ = outbox.try_send(Err(end));
    drop(outbox);
    if let Err(error) = change(shared, &worker, SessionEvent::Close(id)).await {
        tracing::debug!(%error, "a session could not be closed");
    }
}

async fn greet(shared: &Shared, inbound: &mut Streaming<WorkerMessage>, outbox: &Outbox) -> Result<Hello, Status> {
    send(outbox, Reply::Welcome(Welcome { message_limit: shared.message_limit as u32 })).await?;
    let mut next = async || match inbound.message().await?.and_then(|message| message.message) {
        Some(Message::Hello(hello)) => Ok(hello),
        _ => Err(violation("a session starts with Hello")),
    };
    let mut hello = next().await?;
    loop {
        if u64::from(hello.slots) > MAX_CREDIT || hello.handlers.len() > MAX_HANDLERS || hello.held.len() > MAX_HELD {
            return Err(violation(&format!(
                "a worker has at most {MAX_CREDIT} slots, {MAX_HANDLERS} handlers and {MAX_HELD} held attempts"
            )));
        }
        if hello.handlers.iter().any(|name| name.len() > 317) {
            return Err(violation("a handler's name is too long"));
        }
        let is_name = |name: &String| name.len() <= Capability::MAX_NAME_BYTES && !name.contains(char::is_control);
        if hello.capabilities.len() > Capability::MAX_COUNT || !hello.capabilities.iter().all(is_name) {
            return Err(violation("a worker declares up to 128 capabilities, each with up to 64 bytes of plain text"));
        }
        if hello.instance.len() > 32 {
            return Err(violation("an instance has 32 bytes at most"));
        }
        if !hello.more {
            return Ok(hello);
        }
        let more = next().await?;
        hello.handlers.extend(more.handlers);
        hello.held.extend(more.held);
        hello.more = more.more;
    }
}

/// Each of its loops runs until the session fails.
struct Session<'a> {
    shared: &'a Shared,
    worker: &'a AuthenticatedWorker,
    id: i64,
    outbox: &'a Outbox,
    /// Told of each message from the worker.
    spoke: Notify,
}

impl Session<'_> {
    async fn read(&self, mut inbound: Streaming<WorkerMessage>, reports: mpsc::Sender<Report>) -> Result<(), Status> {
        loop {
            let message = inbound.message().await?.ok_or_else(gone)?.message;
            self.spoke.notify_waiters();
            match message {
                Some(Message::Demand(demand)) if demand.challenge.len() > 64 => {
                    return Err(violation("a challenge has 64 bytes at most"));
                }
                Some(Message::Demand(demand)) => self.shared.registry.demand(self.id, &demand),
                Some(Message::Report(report)) => reports.send(report).await.map_err(|_| gone())?,
                Some(Message::Hello(_)) => return Err(violation("a session has one Hello")),
                // From a newer worker.
                None => {}
            }
        }
    }

    /// Whenever another process wants the session, has the worker show that it lives.
    async fn defend(&self) -> Result<(), Status> {
        let mut contests = self.shared.db.hints().subscribe(Hint::Contested(self.id));
        loop {
            contests.next().await;
            let spoke = self.spoke.notified();
            send(self.outbox, Reply::RenewNow(RenewNow {})).await?;
            spoke.await;
            change(self.shared, self.worker, SessionEvent::Answer(self.id)).await?;
        }
    }

    /// One call at a time, and none after a failure: an end must never be recorded without the output before it.
    async fn record(&self, mut waiting: mpsc::Receiver<Report>) -> Result<(), Status> {
        loop {
            let mut reports = Vec::new();
            if waiting.recv_many(&mut reports, REPORTS_AHEAD).await == 0 {
                return Err(gone());
            }
            let ends = Ends::of(&reports);
            let receipts = {
                let _call = self.shared.calls.acquire().await;
                self.shared.reports.call(&self.worker.project, Reports { session: self.id, reports }).await?
            };
            self.shared.observed.recorded(ends, &receipts);
            for receipt in receipts {
                send(self.outbox, Reply::Receipt(receipt)).await?;
            }
        }
    }

    async fn offer(&self, mut batches: mpsc::Receiver<Signed>) -> Result<(), Status> {
        let mut stops = self.shared.db.hints().subscribe(Hint::Stop(self.id));
        loop {
            let batch = tokio::select! {
                batch = batches.recv() => batch,
                () = stops.next() => {
                    send(self.outbox, Reply::RenewNow(RenewNow {})).await?;
                    continue;
                }
            };
            let batch = batch
                .ok_or_else(|| Reason::Superseded.status("the session was replaced, or the machine was revoked"))?;
            let _steps = observed::offered(&batch, &self.worker.name);
            let Signed { mut payload, signature } = batch;
            while payload.len() > OFFER_PART_BYTES {
                send(self.outbox, Reply::Offer(Offer { part: payload.split_to(OFFER_PART_BYTES), ..Offer::default() }))
                    .await?;
            }
            send(self.outbox, Reply::Offer(Offer { part: payload, signature })).await?;
        }
    }
}
