//! The worker's one loop. Attempts go on through any break of the session.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    FutureExt, Stream, StreamExt,
    future::{BoxFuture, Fuse},
};
use outrigger_dial::{Backoff, Failure};
use outrigger_identity::PeerRole;
use outrigger_machine::{Machine, Outage, version};
use outrigger_proto::v1::{
    Assignment, Hello, IngressMessage, assignment::Work, ingress_message::Message as Reply, worker_message::Message,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tonic::Status;

use crate::{
    Context, Stop, Worker,
    attempt::{self, Controls, Event},
    clock,
    ledger::{Key, Ledger},
    offers::CHALLENGE_INTERVAL,
    secrets::Secrets,
    session::Session,
};

/// More than one, so that a slow link is kept busy. What arrives meanwhile goes into the next.
const REPORTS_IN_FLIGHT: usize = 4;
/// A receipt that takes longer shows that output is piling up on the link, where renewals wait behind it.
const CONGESTED: Duration = Duration::from_secs(1);
/// A worker with more output than this to send asks for no more work.
const LARGE_BACKLOG_BYTES: u64 = 16 * 1024 * 1024;
const TICK: Duration = Duration::from_millis(250);

/// After its attempts have ended, how long a worker that shuts down tries to report them.
const FAREWELL: Duration = Duration::from_secs(2);

/// A session that has not answered a report in this time may be dead without our knowing.
const STALLED: Duration = Duration::from_secs(2);

/// What becomes of the attempts when a worker leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// All are stopped.
    Stop,
    /// Commands go on, for the next process to adopt. Handlers are stopped.
    Restart,
    /// Commands go on, and handlers are waited for.
    Upgrade,
}

impl Departure {
    fn stops(self, assignment: &Assignment) -> bool {
        self == Self::Stop || (self == Self::Restart && matches!(assignment.work, Some(Work::Handler(_))))
    }
}

enum Link {
    Connecting(BoxFuture<'static, (Box<Session>, Backoff)>),
    Open(Box<Session>, Backoff),
}

enum News {
    Connected(Box<Session>, Backoff),
    Message(Result<Option<IngressMessage>, Status>),
}

impl Link {
    async fn next(&mut self) -> News {
        match self {
            Self::Connecting(connecting) => {
                let (session, backoff) = connecting.await;
                News::Connected(session, backoff)
            }
            Self::Open(session, _) => News::Message(session.inbox.message().await),
        }
    }
}

/// `failure` is why the last session ended, if there was one.
fn connect(machine: Machine, mut backoff: Backoff, mut failure: Option<Failure>) -> Link {
    Link::Connecting(Box::pin(async move {
        let (mut told, mut outage) = (String::new(), Outage::default());
        loop {
            if let Some(failure) = failure {
                if failure.reason != told {
                    tracing::warn!("the worker is not connected, and keeps trying: {}", failure.reason);
                }
                tokio::join!(backoff.wait(), machine.refresh_after(&failure, &mut outage));
                told = failure.reason;
            }
            match Session::open(&machine).await {
                Ok(session) => {
                    backoff.connected();
                    return (Box::new(session), backoff);
                }
                Err(why) => failure = Some(why),
            }
        }
    }))
}

struct Engine {
    worker: Worker,
    ledger: Ledger,
    link: Link,
    attempts: JoinSet<()>,
    events: mpsc::UnboundedSender<Event>,
    departure: Option<Departure>,
    /// Tells this process from one that has a copy of its keys.
    instance: Bytes,
    /// Output is sent only while fewer reports than this are in flight.
    window: usize,
    is_backed_up: bool,
}

pub async fn run(worker: Worker, departures: impl Stream<Item = Departure>) {
    let (events, mut inbox) = mpsc::unbounded_channel();
    let link = connect(worker.machine.clone(), worker.machine.backoff(), None);
    let ledger = Ledger::open(worker.machine.dir().join("spool"));
    let machine = worker.machine.clone();
    let mut engine = Engine {
        worker,
        ledger,
        link,
        attempts: JoinSet::new(),
        events,
        departure: None,
        instance: Bytes::from_owner(outrigger_identity::random::<16>()),
        window: 1,
        is_backed_up: false,
    };
    for (assignment, deadline, work) in std::mem::take(&mut engine.worker.adopted) {
        if let Some((key, assignment, controls)) = engine.ledger.adopt(assignment, deadline) {
            engine.begin(key, assignment, controls, Ok(work), Secrets::default());
        }
    }
    let (mut revoked, mut is_revoked) = (pin!(machine.revoked().fuse()), false);
    let mut confirming: Fuse<BoxFuture<'_, ()>> = Fuse::terminated();
    let (mut departures, mut ticked, mut leave_at) = (pin!(departures.fuse()), Instant::now(), None);
    loop {
        let tick =
            ticked + if engine.ledger.is_empty() && engine.departure.is_none() { CHALLENGE_INTERVAL / 4 } else { TICK };
        tokio::select! {
            news = engine.link.next() => engine.hear(news),
            Some(event) = inbox.recv() => engine.note(event),
            Some(departure) = departures.next() => {
                engine.departure = Some(departure);
                engine.ledger.shut_down(|assignment| departure.stops(assignment));
            }
            () = &mut revoked => {
                is_revoked = true;
                engine.ledger.shut_down(|_| true);
            }
            () = &mut confirming => {}
            () = sleep_until(tick) => {
                engine.is_backed_up = engine.ledger.unsent_bytes() > LARGE_BACKLOG_BYTES;
                ticked = Instant::now();
                engine.ledger.renew(clock::now(), false);
                if matches!(engine.link, Link::Connecting(_)) || engine.ledger.oldest_wait(clock::now()) > STALLED {
                    engine.ledger.spill();
                }
            }
        }
        // Let the attempts that can run now do so, and take all that has arrived: it goes into one report.
        tokio::task::yield_now().await;
        std::iter::from_fn(|| inbox.try_recv().ok()).for_each(|event| engine.note(event));
        while engine.attempts.try_join_next().is_some() {}
        engine.speak();

        if is_revoked && engine.attempts.is_empty() {
            is_revoked = false;
            confirming = machine.confirm_stopped(engine.ledger.fences()).boxed().fuse();
        }
        if let Some(departure) = engine.departure {
            let (left, other) = engine.ledger.left_and_other();
            if engine.attempts.len() <= if departure == Departure::Stop { 0 } else { left }
                && (other == 0 || Instant::now() > *leave_at.get_or_insert(Instant::now() + FAREWELL))
            {
                return engine.ledger.spill();
            }
        }
    }
}

impl Engine {
    fn note(&mut self, event: Event) {
        match event {
            Event::Output(key, stream, data) => self.ledger.output(key, stream, &data),
            Event::Placed(key, chunk) => self.ledger.place(key, &chunk),
            Event::Ended(key, end) => self.ledger.ended(key, end),
        }
    }

    fn begin(
        &mut self,
        key: Key,
        assignment: Arc<Assignment>,
        controls: Arc<Controls>,
        work: Result<crate::Work, String>,
        secrets: Secrets,
    ) {
        let (secrets, events) = (secrets.into(), self.events.clone());
        let context = Context { key, assignment, controls, secrets, events, traceparent: String::new() };
        self.attempts.spawn(attempt::run(work, context));
    }

    fn hear(&mut self, news: News) {
        let result = match news {
            News::Connected(session, backoff) => {
                tracing::info!("the worker is connected");
                self.worker.machine.note_reached(PeerRole::WorkerIngress);
                let Worker { slots, handlers, commands, .. } = &self.worker;
                let handlers = handlers.keys().cloned().collect();
                session.hello(Hello {
                    version: version().into(),
                    slots: *slots,
                    commands: commands.is_some(),
                    handlers,
                    held: self.ledger.fences(),
                    more: false,
                    instance: self.instance.clone(),
                    capabilities: self.worker.capabilities.clone(),
                });
                self.ledger.rewind();
                self.link = Link::Open(session, backoff);
                Ok(())
            }
            News::Message(Ok(Some(message))) => self.handle(message).map_err(Failure::other),
            News::Message(Ok(None)) => Err(Failure::outage("the ingress ended the session")),
            News::Message(Err(status)) => Err(status.into()),
        };
        if let (Err(failure), Link::Open(_, backoff)) = (result, &mut self.link) {
            let backoff = std::mem::replace(backoff, self.worker.machine.backoff());
            self.link = connect(self.worker.machine.clone(), backoff, Some(failure));
        }
    }

    fn handle(&mut self, message: IngressMessage) -> Result<(), String> {
        let (Link::Open(session, _), now) = (&mut self.link, clock::now()) else { return Ok(()) };
        match message.message {
            // What is not started goes back to the queue when the session closes.
            Some(Reply::Offer(_)) if self.departure.is_some() => {}
            Some(Reply::Offer(offer)) => {
                session
                    .offer(&self.worker.machine, offer, now)?
                    .into_iter()
                    .for_each(|assignment| self.ledger.offered(assignment, now));
            }
            Some(Reply::Receipt(receipt)) => {
                let is_congested = self.ledger.oldest_wait(now) > CONGESTED;
                self.window = if is_congested { self.window - 1 } else { self.window + 1 }.clamp(1, REPORTS_IN_FLIGHT);
                for (key, assignment, controls) in self.ledger.receipt(&receipt) {
                    let work = match &assignment.work {
                        Some(Work::Handler(handler)) => self.worker.handlers.get(&handler.name).cloned(),
                        Some(Work::Command(_) | Work::Script(_)) => self.worker.commands.clone(),
                        None => None,
                    };
                    if self.departure.is_some_and(|departure| departure.stops(&assignment)) {
                        controls.stop(Stop::Shutdown);
                    }
                    let (work, secrets) = match Secrets::open(self.worker.machine.sealing_key(), &assignment) {
                        Ok(secrets) => {
                            (work.ok_or_else(|| "this worker cannot do this kind of work".to_owned()), secrets)
                        }
                        Err(why) => (Err(why), Secrets::default()),
                    };
                    self.begin(key, assignment, controls, work, secrets);
                }
            }
            Some(Reply::RenewNow(_)) => {
                session.answer();
                self.ledger.renew(now, true);
            }
            // From a newer ingress.
            Some(Reply::Welcome(_)) | None => {}
        }
        Ok(())
    }

    fn speak(&mut self) {
        let (Link::Open(session, _), now) = (&mut self.link, clock::now()) else { return };
        let free = if self.departure.is_some() || self.is_backed_up {
            0
        } else {
            (self.worker.slots as usize).saturating_sub(self.ledger.busy())
        };
        session.demand(free as u64, now);
        loop {
            let report = match self.ledger.reports_in_flight() {
                in_flight if in_flight < self.window => self.ledger.report(session.message_limit, now),
                ..REPORTS_IN_FLIGHT => self.ledger.urgent_report(session.message_limit, now),
                _ => None,
            };
            let Some(report) = report else { return };
            session.send(Message::Report(report));
        }
    }
}
