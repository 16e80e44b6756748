//! Bringing a request to an origin, by another node if need be, and its reply back.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::OptionFuture};
use http::{
    StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use outrigger_access::Grant;
use outrigger_model::{
    kinds::{ProviderSpec, Queue},
    names::ends_in_api_version,
};
use outrigger_proto::v1::{RequestHead, ResponseHead};
use outrigger_tunnel::{Broken, Receiver, Seen, Sender, bridge};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    Answer, Call, Gateway, heads,
    meter::Meter,
    mount::Mount,
    reply::{Refusal, Reply, Tally, Tunnelled},
    upload::Upload,
};
use crate::{
    queue::{self, NoSlot, Slot},
    records::Account,
    slots::{Standing, Want},
};

/// The pauses before a busy node is asked again.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// How much of a refusal is read to see what it refuses.
const REFUSAL_BYTES: usize = 16 * 1024;

pub enum Destination {
    /// Any of them. The first one's queue applies.
    Providers {
        all: BTreeMap<String, Arc<ProviderSpec>>,
        model: String,
    },
    Machine {
        machine: Uuid,
        name: String,
    },
}

pub struct Journey {
    pub project: String,
    /// Absent for a public provider.
    pub grant: Option<Arc<Grant>>,
    /// What the grant must go on reaching.
    pub callees: Vec<super::rights::Callee>,
    pub destination: Destination,
    pub head: RequestHead,
    pub upload: Upload,
    /// The part of the path that chose the provider.
    pub prefix: String,
    /// For OpenAI's routes.
    pub meter: Option<Meter>,
    /// The caller's own body, with its length, if `upload` asks for usage too.
    pub plain: Option<(usize, Upload)>,
}

/// A request that an origin has answered.
struct Answered {
    head: ResponseHead,
    /// What has been read of the body.
    start: Bytes,
    body: Receiver,
    /// For a request that may become a connection.
    sender: Option<Sender>,
    upload: Option<AbortOnDropHandle<Option<Upload>>>,
}

impl Answered {
    /// Whether the origin may have refused the request only for the `stream_options` that the gateway added.
    async fn refuses_options(&mut self) -> Result<bool, Broken> {
        if self.head.status != 400 {
            return Ok(self.head.status == 422);
        }
        let mut start = Vec::new();
        while start.len() < REFUSAL_BYTES
            && let Some(frame) = self.body.frame().await
        {
            start.extend(frame?.into_data().unwrap_or_default());
        }
        let text = String::from_utf8_lossy(&start);
        let names_them = text.contains("stream_options") || text.contains("include_usage");
        self.start = start.into();
        Ok(names_them)
    }
}

impl Destination {
    fn url_of(&self, provider: &str) -> &str {
        match self {
            Self::Providers { all, .. } => all.get(provider).map_or("", |spec| &spec.url),
            Self::Machine { .. } => "",
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Providers { all, model } if model.is_empty() => {
                format!("provider {}", all.keys().next().map_or("", |name| name))
            }
            Self::Providers { model, .. } => format!("model {model}"),
            Self::Machine { name, .. } => format!("machine {name}"),
        }
    }

    fn failed(&self, broken: &Broken) -> Refusal {
        Refusal::new(StatusCode::BAD_GATEWAY, format!("{}: {broken}", self.describe()))
    }
}

/// If it fails, the upload comes back where it can be sent again.
async fn attempt(slot: &Slot, head: RequestHead, upload: Upload) -> Result<Answered, (Broken, Option<Upload>)> {
    let has_body = !head.end && head.upgrade.is_empty();
    let (sender, mut body) = match slot.request(head).await {
        Ok(halves) => halves,
        Err(broken) => return Err((broken, Some(upload))),
    };
    if !has_body {
        return match body.response().await {
            Ok(head) => Ok(Answered { head, start: Bytes::new(), body, sender: Some(sender), upload: None }),
            Err(broken) => Err((broken, Some(upload))),
        };
    }
    // It goes on beside the reply, and ends with it.
    let upload = AbortOnDropHandle::new(tokio::spawn(upload.send(sender)));
    match body.response().await {
        Ok(head) => Ok(Answered {
            head,
            start: Bytes::new(),
            body,
            sender: None,
            upload: Some(upload).filter(|upload| !upload.is_finished()),
        }),
        Err(broken) if broken.seen == Seen::Perhaps => Err((broken, None)),
        Err(broken) => Err((broken, upload.await.ok().flatten())),
    }
}

impl Gateway {
    /// Only a request that no origin has seen is tried again, or one that it refused for what the gateway added.
    async fn deliver(
        &self,
        call: &mut Call,
        journey: &mut Journey,
        tally: &mut Tally,
    ) -> Result<(Slot, Answered), Refusal> {
        let Journey { project, grant, destination, head, upload, meter, plain, .. } = journey;
        let (directory, mut upload) = (&self.edge.directory, std::mem::take(upload));
        let (providers, model, queue) = match &*destination {
            Destination::Providers { all, model } => {
                (all.keys().cloned().collect(), model.clone(), all.values().next().map(|spec| spec.queue.clone()))
            }
            Destination::Machine { .. } => Default::default(),
        };
        let Queue { limit, timeout, .. } = queue.unwrap_or_default();
        let mut want = Arc::new(Want {
            providers,
            model,
            cluster: grant.as_ref().map(|grant| grant.cluster.clone()).unwrap_or_default(),
            caller: grant
                .as_ref()
                .map_or_else(|| call.caller.address.ip().to_string(), |grant| grant.account().to_owned()),
            except: Vec::new(),
        });
        let deadline = Instant::now() + timeout.get();
        let mut standing = Standing::New(limit);
        let mut pause = FIRST_PAUSE;
        let mut failure = None;
        let timed_out = || {
            Refusal::unavailable(format!("{} had no free slot within {timeout}", destination.describe()))
                .code("queue_timeout")
        };
        loop {
            let slot = match &*destination {
                Destination::Providers { .. } => tokio::select! {
                    biased;
                    slot = queue::slot(directory, project, &want, standing, deadline) => slot,
                    broken = upload.read_ahead() => return Err(Refusal::new(StatusCode::BAD_REQUEST, broken.to_string())),
                },
                Destination::Machine { machine, .. } => {
                    let place = directory.place(*machine).filter(|_| failure.is_none());
                    place.map(|place| Slot::free(&place, *machine, String::new())).ok_or(NoSlot::NoNode)
                }
            };
            let slot = slot.map_err(|no_slot| match (no_slot, &failure) {
                (_, Some(broken)) => destination.failed(broken),
                (NoSlot::QueueFull, _) => Refusal::too_many(
                    format!("{} is at its capacity, and its queue is full", destination.describe()),
                    Duration::ZERO,
                )
                .code("queue_full"),
                (NoSlot::TimedOut, _) => timed_out(),
                (NoSlot::NoNode, _) => {
                    let why = if want.providers.is_empty() {
                        "it is not connected".into()
                    } else {
                        directory.why_none(project, &want)
                    };
                    Refusal::unavailable(format!("{} has no node: {why}", destination.describe())).code("no_node")
                }
            })?;
            if grant.as_ref().is_some_and(|grant| self.edge.access.is_withdrawn(grant)) {
                return Err(Refusal::new(StatusCode::UNAUTHORIZED, "the token was revoked while the request waited"));
            }
            tally.is_seen = true;
            tally.account.provider.clone_from(&slot.provider);
            let has_version = meter.is_some() && ends_in_api_version(destination.url_of(&slot.provider));
            let for_origin = |head: &RequestHead| {
                let mut head = head.clone();
                head.target.drain(..if has_version { "/v1".len() } else { 0 });
                head
            };
            let mut attempted = attempt(&slot, for_origin(head), upload).await;
            if let (Ok(answered), Some(_)) = (&mut attempted, &plain)
                && answered.refuses_options().await.map_err(|broken| destination.failed(&broken))?
                && let Some((length, own)) = plain.take()
            {
                drop(attempted);
                let lengths = head.headers.iter_mut().filter(|header| header.name == CONTENT_LENGTH.as_str());
                lengths.for_each(|header| header.value = length.to_string().into());
                attempted = attempt(&slot, for_origin(head), own).await;
            }
            let broken;
            (broken, upload) = match attempted {
                Ok(answered) => return Ok((slot, answered)),
                Err((broken, Some(upload))) if broken.seen != Seen::Perhaps => (broken, upload),
                Err((broken, _)) => return Err(destination.failed(&broken)),
            };
            (standing, tally.is_seen) = (Standing::Returning, false);
            if broken.seen == Seen::Never {
                Arc::make_mut(&mut want).except.push(slot.machine);
                failure = Some(broken);
            } else if Instant::now() + pause < deadline {
                // The slot is kept meanwhile, so that the next in line does not ask the same node.
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            } else {
                return Err(timed_out());
            }
        }
    }

    pub(super) async fn carry(&self, mut call: Call, mut journey: Journey) -> Answer {
        let model = match &journey.destination {
            Destination::Providers { model, .. } => model.clone(),
            Destination::Machine { .. } => String::new(),
        };
        let token = journey.grant.as_ref().map(|grant| grant.account().to_owned()).unwrap_or_default();
        let account = Account { project: journey.project.clone(), token, provider: String::new(), model };
        let (records, began) = (self.edge.records.clone(), std::time::Instant::now());
        let mut tally = Tally { records, account, is_seen: false, meter: None, began, latency: None };
        let callees = std::mem::take(&mut journey.callees);
        let mut revoked =
            journey.grant.clone().map(|grant| super::rights::withdrawn(self.edge.clone(), grant, callees).boxed());
        let (slot, Answered { head, start, body, sender, upload }) = tokio::select! {
            biased;
            delivered = self.deliver(&mut call, &mut journey, &mut tally) => delivered?,
            Some(()) = OptionFuture::from(revoked.as_mut()) => {
                return Err(Refusal::new(StatusCode::UNAUTHORIZED, "the token was revoked while the request waited"));
            }
        };
        let Journey { destination, head: RequestHead { upgrade, .. }, prefix, mut meter, .. } = journey;
        call.step.set("outrigger.provider", || slot.provider.clone());
        let mount = Mount {
            url: destination.url_of(&slot.provider),
            host: heads::host(&call.parts),
            prefix: &prefix,
            path: call.parts.uri.path(),
            is_shared: !prefix.is_empty() || meter.is_some(),
        };
        let mut response = heads::response(head, &upgrade, &mount).map_err(|broken| destination.failed(&broken))?;
        if let Some(meter) = &mut meter {
            let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
            if meter.begin(kind.to_ascii_lowercase().starts_with("text/event-stream")) {
                response.headers_mut().remove(CONTENT_LENGTH);
            }
        }
        (tally.meter, tally.latency) = (meter, Some(began.elapsed()));

        let switch = sender
            .zip(call.parts.extensions.remove::<OnUpgrade>())
            .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let Some((mut sender, upgraded)) = switch else {
            let reply = Tunnelled {
                start,
                body,
                revoked,
                _upload: upload,
                _slot: slot,
                tally,
                trailers: None,
                _permit: call.permit,
            };
            return Ok(response.map(|()| Reply::tunnelled(reply, &self.edge.lifecycle.tasks)));
        };
        drop(tally);
        let (edge, permit) = (self.edge.clone(), call.permit);
        self.edge.lifecycle.tasks.spawn(async move {
            let _held = (slot, permit);
            let Ok(connection) = upgraded.await else { return };
            tokio::select! {
                _ = bridge(TokioIo::new(connection), &mut sender, body) => {}
                Some(()) = OptionFuture::from(revoked) => {}
                () = edge.last_call() => {}
            }
        });
        Ok(response.map(|()| Reply::own("")))
    }
}
