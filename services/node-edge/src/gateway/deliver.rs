//! Bringing a request to one origin. It goes to another node only while no origin has seen it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use outrigger_access::Grant;
use outrigger_model::kinds::Queue;
use outrigger_proto::v1::{RequestHead, ResponseHead};
use outrigger_tunnel::{Broken, Receiver, Seen, Sender, UDP};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Gateway, refusal::Refusal, tally::Tally, upload::Upload};
use crate::{
    directory::Target,
    queue::{self, NoSlot, Slot},
    slots::{SeatId, Standing, Want},
};

/// The pauses before a busy node is asked again.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// A request that an origin has answered.
pub struct Answered {
    pub seat: SeatId,
    pub slot: Option<Slot>,
    pub head: ResponseHead,
    /// What has been read of the body.
    pub start: Bytes,
    pub body: Receiver,
    /// For a request that may become a connection.
    pub sender: Option<Sender>,
    pub upload: Option<AbortOnDropHandle<Option<Upload>>>,
}

/// If it fails, the upload comes back where it can be sent again.
pub async fn attempt(slot: &Slot, head: RequestHead, upload: Upload) -> Result<Answered, (Broken, Option<Upload>)> {
    let (has_body, seat, start) = (!head.end && head.upgrade.is_empty(), slot.seat.clone(), Bytes::new());
    let (sender, mut body) = match slot.request(head).await {
        Ok(halves) => halves,
        Err(broken) => return Err((broken, Some(upload))),
    };
    if !has_body {
        return match body.response().await {
            Ok(head) => Ok(Answered { seat, slot: None, head, start, body, sender: Some(sender), upload: None }),
            Err(broken) => Err((broken, Some(upload))),
        };
    }
    // It goes on beside the reply, and ends with it.
    let upload = AbortOnDropHandle::new(tokio::spawn(upload.send(sender)));
    match body.response().await {
        Ok(head) => {
            let upload = Some(upload).filter(|upload| !upload.is_finished());
            Ok(Answered { seat, slot: None, head, start, body, sender: None, upload })
        }
        Err(broken) if broken.seen == Seen::Perhaps => Err((broken, None)),
        Err(broken) => Err((broken, upload.await.ok().flatten())),
    }
}

impl Target {
    pub(super) fn describe(&self) -> String {
        match self.providers.keys().next() {
            Some(name) if self.model.is_empty() => format!("provider {name}"),
            _ => format!("model {}", self.model),
        }
    }

    pub(super) fn failed(&self, broken: &Broken) -> Refusal {
        Refusal::new(StatusCode::BAD_GATEWAY, format!("{}: {broken}", self.describe()))
    }
}

/// Why a request has no answer.
pub enum Undelivered {
    /// No origin has seen it. `tried` says whether any node was asked.
    NoSlot { refusal: Refusal, tried: bool },
    /// It broke off at a seat, whose origin may have seen it.
    Broke(Refusal, SeatId),
    /// The fault is the caller's.
    Refused(Refusal),
}

impl From<Undelivered> for Refusal {
    fn from(undelivered: Undelivered) -> Self {
        match undelivered {
            Undelivered::NoSlot { refusal, .. } | Undelivered::Broke(refusal, _) | Undelivered::Refused(refusal) => {
                refusal
            }
        }
    }
}

/// One request's tries at one target.
pub struct Trip<'a> {
    pub project: &'a str,
    pub grant: Option<&'a Grant>,
    pub target: &'a Target,
    pub want: Arc<Want>,
    /// The seats in `want.except` that are there only because they are out of rotation.
    pub out: HashSet<SeatId>,
    /// Whether those are tried once no other is left.
    pub takes_last_resort: bool,
    pub queue: Queue,
    pub standing: Standing,
}

impl Trip<'_> {
    pub fn exclude(&mut self, seat: SeatId) {
        self.out.remove(&seat);
        Arc::make_mut(&mut self.want).except.insert(seat);
    }

    /// Lets it have the seats that are out of rotation. Says whether there are any.
    pub fn readmit(&mut self) -> bool {
        let out = std::mem::take(&mut self.out);
        Arc::make_mut(&mut self.want).except.retain(|seat| !out.contains(seat));
        !out.is_empty()
    }
}

impl Gateway {
    /// Callers with no token take turns by their `address`.
    pub(super) fn trip<'a>(
        &self,
        project: &'a str,
        grant: Option<&'a Grant>,
        address: std::net::IpAddr,
        target: &'a Target,
    ) -> Trip<'a> {
        let providers: Vec<_> = target.providers.keys().cloned().collect();
        let out = self.breaker.out(&providers, &target.model, std::time::Instant::now());
        let want = Want {
            providers,
            model: target.model.clone(),
            cluster: grant.map(|grant| grant.cluster.clone()).unwrap_or_default(),
            caller: grant.map_or_else(|| address.to_string(), |grant| grant.account().to_owned()),
            except: out.clone(),
            affinities: Default::default(),
        };
        let queue = target.providers.values().next().map(|spec| spec.queue.clone()).unwrap_or_default();
        let standing = Standing::New(queue.limit);
        Trip { project, grant, target, want: Arc::new(want), out, takes_last_resort: true, queue, standing }
    }

    pub(super) fn blame(&self, seat: &SeatId, model: &str) {
        if self.breaker.failed(seat, model, std::time::Instant::now()) {
            let machine = self.edge.directory.machine_name(seat.machine);
            tracing::warn!(provider = &*seat.provider, machine, model, "a node keeps failing, and is out of rotation");
        }
    }

    pub(super) fn credit(&self, seat: &SeatId, model: &str) {
        if self.breaker.succeeded(seat, model) {
            let machine = self.edge.directory.machine_name(seat.machine);
            tracing::info!(provider = &*seat.provider, machine, model, "a node is back in rotation");
        }
    }

    fn no_slot(&self, trip: &Trip<'_>, why: NoSlot) -> Refusal {
        let what = trip.target.describe();
        match why {
            NoSlot::QueueFull => {
                Refusal::too_many(format!("{what} is at its capacity, and its queue is full"), Duration::ZERO)
                    .code("queue_full")
            }
            NoSlot::TimedOut => Refusal::unavailable(format!("{what} had no free slot within {}", trip.queue.timeout))
                .code("queue_timeout"),
            NoSlot::NoNode => {
                let why = self.edge.directory.why_none(trip.project, &trip.want);
                Refusal::unavailable(format!("{what} has no node: {why}")).code("no_node")
            }
        }
    }

    /// `head` is called for each seat that is asked.
    pub(super) async fn deliver(
        &self,
        trip: &mut Trip<'_>,
        mut head: impl FnMut(&SeatId) -> RequestHead,
        mut upload: Upload,
        tally: &mut Tally,
    ) -> Result<Answered, Undelivered> {
        let (deadline, target) = (Instant::now() + trip.queue.timeout.get(), trip.target);
        let (mut pause, mut failure) = (FIRST_PAUSE, None);
        loop {
            let slot = tokio::select! {
                biased;
                slot = queue::slot(&self.edge.directory, trip.project, &trip.want, trip.standing, deadline) => slot,
                broken = upload.read_ahead() => {
                    return Err(Undelivered::Refused(Refusal::new(StatusCode::BAD_REQUEST, broken.to_string())));
                }
            };
            let slot = match slot {
                Ok(slot) => slot,
                Err(NoSlot::NoNode) if trip.takes_last_resort && trip.readmit() => continue,
                Err(why) => {
                    let refusal =
                        failure.as_ref().map_or_else(|| self.no_slot(trip, why), |broken| target.failed(broken));
                    return Err(Undelivered::NoSlot { refusal, tried: failure.is_some() || why != NoSlot::NoNode });
                }
            };
            if trip.grant.is_some_and(|grant| self.edge.access.is_withdrawn(grant)) {
                return Err(Undelivered::Refused(super::carry::revoked()));
            }
            let was_seen = std::mem::replace(&mut tally.is_seen, true);
            (tally.account.provider, trip.standing) = (slot.seat.provider.to_string(), Standing::Returning);
            self.breaker.begin(&slot.seat, &target.model, std::time::Instant::now());
            let head = head(&slot.seat);
            // A flow of datagrams has no end that a drain could wait for.
            let holds_slot = head.upgrade != UDP;
            let broken;
            (broken, upload) = match attempt(&slot, head, upload).await {
                Ok(answered) => return Ok(Answered { slot: holds_slot.then_some(slot), ..answered }),
                Err((broken, Some(upload))) if broken.seen != Seen::Perhaps => (broken, upload),
                Err((broken, _)) => return Err(Undelivered::Broke(target.failed(&broken), slot.seat)),
            };
            tally.is_seen = was_seen;
            if broken.seen == Seen::Never {
                self.blame(&slot.seat, &target.model);
                trip.exclude(slot.seat);
                failure = Some(broken);
            } else if Instant::now() + pause < deadline {
                // The slot is kept meanwhile, so that the next in line does not ask the same node.
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            } else {
                return Err(Undelivered::NoSlot { refusal: self.no_slot(trip, NoSlot::TimedOut), tried: true });
            }
        }
    }
}
