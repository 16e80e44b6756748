//! A request to a model goes from node to node, and from target to target, until one serves it. Asking twice does no harm.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http_body_util::BodyExt;
use outrigger_access::Grant;
use outrigger_model::names::ends_in_api_version;
use outrigger_proto::v1::RequestHead;
use outrigger_tunnel::{Broken, headers::header};

use super::{
    Gateway,
    deliver::{Answered, Trip, Undelivered},
    endpoints::path_at_origin,
    intake::Held,
    meter::Meter,
    prefixes::Chain,
    prompt::Template,
    refusal::Refusal,
    tally::Tally,
    upload::Upload,
};
use crate::{directory::Target, slots::SeatId};

/// A prompt that brings a server down must not reach all of them.
const TRIES_A_TARGET: usize = 3;
/// A stored response is asked for at so many seats.
const SEARCH_A_TARGET: usize = 64;
/// How long the head of a reply is held back for its first byte, while another seat could still take the request.
const FIRST_BYTE_PATIENCE: Duration = Duration::from_secs(10);
/// A seat has failed a caller who leaves after waiting this long for it.
const HUNG: Duration = Duration::from_secs(30);
/// How much of a refusal is read to see what it refuses.
const REFUSAL_BYTES: usize = 16 * 1024;
/// And how much of a reply, to see whether it is an error.
const ERROR_BYTES: usize = 1024;

/// What every try of one request has.
pub struct Inference<'a> {
    pub grant: &'a Grant,
    pub address: std::net::IpAddr,
    pub targets: &'a [Target],
    /// Its target is the caller's path and query.
    pub head: RequestHead,
    /// Absent if it has none.
    pub body: Option<(Template, Arc<Held>)>,
    /// The caller's own body, if `body` asks for usage too.
    pub plain: Option<Template>,
    /// Absent unless it goes by its prefix. Also says whether its conversation goes on.
    pub chain: Option<(Chain, bool)>,
    /// It needs a stored response, which only one seat has.
    pub is_search: bool,
    /// That seat, if it is known.
    pub only: Option<SeatId>,
}

enum Verdict {
    Served,
    /// The origin may have refused only the `stream_options` that the gateway added.
    RefusesOptions,
    /// It does not have the route, the model or the response. That is no failure of its own.
    Lacks,
    Failed,
}

/// The most telling of the failures so far, with its target.
struct Failure<'a> {
    outcome: Result<(Answered, &'a Target), Refusal>,
    weight: u8,
}

#[derive(Default)]
struct Failures<'a> {
    best: Option<Failure<'a>>,
    /// Those that have failed the request. They are at fault only if another can serve it.
    suspects: Vec<(SeatId, &'a Target)>,
}

impl<'a> Failures<'a> {
    /// An origin's own error says more than the gateway's, and that more than a 404 or a lack of nodes.
    fn note(&mut self, weight: u8, mut outcome: Result<(Answered, &'a Target), Refusal>) {
        outcome.iter_mut().for_each(|(answered, _)| answered.slot = None);
        if self.best.as_ref().is_none_or(|best| best.weight < weight) {
            self.best = Some(Failure { outcome, weight });
        }
    }
}

/// Blames the seat that is being waited for, if it is dropped too late.
struct Vigil<'a> {
    gateway: &'a Gateway,
    model: &'a str,
    asked: Option<(SeatId, Instant)>,
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        if let Some((seat, _)) = self.asked.as_ref().filter(|(_, since)| since.elapsed() > HUNG) {
            self.gateway.blame(seat, self.model);
        }
    }
}

impl Answered {
    /// A server that streams has sent its 200 before its model fails.
    fn begins_with_error(&self) -> bool {
        let kind = self.head.headers.iter().find(|header| header.name == CONTENT_TYPE.as_str());
        let mut meter = Meter::new(false, 0);
        meter.begin(kind.and_then(|kind| str::from_utf8(&kind.value).ok()).unwrap_or_default());
        meter.pass(self.start.slice(..self.start.len().min(ERROR_BYTES)));
        meter.has_error() && !meter.has_streamed_text()
    }

    /// Reads on until it has so many bytes of the body, or all.
    async fn read_start(&mut self, bytes: usize) -> Result<(), Broken> {
        while self.start.len() < bytes
            && let Some(frame) = self.body.frame().await
        {
            let data = frame?.into_data().unwrap_or_default();
            self.start = if self.start.is_empty() { data } else { [&self.start[..], &data].concat().into() };
        }
        Ok(())
    }
}

impl Inference<'_> {
    fn request(&self, target: &Target) -> (RequestHead, Upload) {
        let mut head = self.head.clone();
        let Some((template, memory)) = &self.body else { return (head, Upload::default()) };
        let body = template.with(&target.model);
        head.headers.push(header(CONTENT_LENGTH.as_str(), body.iter().map(Bytes::len).sum::<usize>().to_string()));
        (head, Upload::whole(body, memory.clone()))
    }

    async fn judge(&self, answered: &mut Answered, has_other_way: bool) -> Result<Verdict, Broken> {
        let names_options = |start: &[u8]| {
            ["stream_options", "include_usage"].iter().any(|it| memchr::memmem::find(start, it.as_bytes()).is_some())
        };
        match answered.head.status {
            400 if self.plain.is_some() => answered.read_start(REFUSAL_BYTES).await?,
            200 if has_other_way => {
                tokio::time::timeout(FIRST_BYTE_PATIENCE, answered.read_start(1)).await.unwrap_or(Ok(()))?
            }
            _ => {}
        }
        Ok(match answered.head.status {
            422 if self.plain.is_some() => Verdict::RefusesOptions,
            400 if self.plain.is_some() && names_options(&answered.start) => Verdict::RefusesOptions,
            400 if self.is_search => Verdict::Lacks,
            404 | 405 | 501 => Verdict::Lacks,
            200 if self.body.is_some() && answered.begins_with_error() => Verdict::Failed,
            429 | 500.. => Verdict::Failed,
            _ => Verdict::Served,
        })
    }
}

impl Gateway {
    /// Tries the seats of one target, while `tries` lasts. Gives nothing if the next target is to be tried.
    async fn try_target<'a>(
        &self,
        request: &mut Inference<'a>,
        (trip, tries): &mut (Trip<'a>, usize),
        failures: &mut Failures<'a>,
        tally: &mut Tally,
    ) -> Result<Option<Answered>, Refusal> {
        let (target, project) = (trip.target, trip.project);
        let seats = self.edge.directory.seats(project, &trip.want);
        if let Some(only) = &request.only {
            seats.iter().filter(|seat| *seat != only).for_each(|seat| trip.exclude(seat.clone()));
        }
        let goes_by_prefix = seats.len() > 1 && request.only.is_none();
        if let Some((chain, goes_on)) = request.chain.as_ref().filter(|_| goes_by_prefix) {
            Arc::make_mut(&mut trip.want).affinities = self.prefixes.affinities(chain, *goes_on, &target.model, &seats);
        }
        let has_other_way = request.only.is_none() && (seats.len() + trip.out.len() > 1 || request.targets.len() > 1);
        while *tries > 0 {
            let ((head, upload), mut vigil) =
                (request.request(target), Vigil { gateway: self, model: &target.model, asked: None });
            let for_origin = |seat: &SeatId| {
                vigil.asked = Some((seat.clone(), Instant::now()));
                let has_version = target.providers.get(&*seat.provider).is_some_and(|it| ends_in_api_version(&it.url));
                let (path, query) = head.target.split_at(head.target.find('?').unwrap_or(head.target.len()));
                RequestHead { target: [path_at_origin(path, has_version), query].concat(), ..head.clone() }
            };
            let delivered = self.deliver(trip, for_origin, upload, tally).await;
            vigil.asked = None;
            let (seat, failure) = match delivered {
                Err(Undelivered::Refused(refusal)) => return Err(refusal),
                Err(Undelivered::NoSlot { refusal, tried }) => {
                    // A stored response may be just where it could not be asked for.
                    failures.note(if tried { 2 } else { 0 }, Err(refusal));
                    return Ok(None);
                }
                Err(Undelivered::Broke(refusal, seat)) => (seat, Err(refusal)),
                Ok(mut answered) => match request.judge(&mut answered, has_other_way).await {
                    Ok(Verdict::Served) => {
                        if let Some((chain, _)) =
                            request.chain.as_ref().filter(|_| goes_by_prefix && answered.head.status == 200)
                        {
                            self.prefixes.note(chain, &target.model, &seats, &answered.seat);
                        }
                        return Ok(Some(answered));
                    }
                    Ok(Verdict::RefusesOptions) => {
                        request.body = request.plain.take().zip(request.body.take().map(|(_, memory)| memory));
                        continue;
                    }
                    Ok(Verdict::Lacks) => {
                        *tries -= 1;
                        trip.exclude(answered.seat.clone());
                        failures.note(1, Ok((answered, target)));
                        continue;
                    }
                    Ok(Verdict::Failed) => (answered.seat.clone(), Ok((answered, target))),
                    Err(broken) => (answered.seat, Err(target.failed(&broken))),
                },
            };
            *tries -= 1;
            self.metrics.retried(project, &target.model);
            trip.exclude(seat.clone());
            failures.suspects.push((seat, target));
            failures.note(if failure.is_ok() { 4 } else { 3 }, failure);
        }
        Ok(None)
    }

    /// Seats that are out of rotation come last, after those of every target.
    pub(super) async fn infer<'a>(
        &self,
        mut request: Inference<'a>,
        tally: &mut Tally,
    ) -> Result<(Answered, &'a Target), Refusal> {
        let (grant, mut failures) = (request.grant, Failures::default());
        let tries = if request.is_search { SEARCH_A_TARGET } else { TRIES_A_TARGET };
        let trip = |target| Trip {
            takes_last_resort: false,
            ..self.trip(&grant.project, Some(grant), request.address, target)
        };
        let mut trips: Vec<_> = request.targets.iter().map(|target| (trip(target), tries)).collect();
        for is_last_resort in [false, true] {
            for trip in &mut trips {
                if is_last_resort && !trip.0.readmit() {
                    continue;
                }
                let target = trip.0.target;
                tally.account.model.clone_from(&target.model);
                if let Some(answered) = self.try_target(&mut request, trip, &mut failures, tally).await? {
                    if answered.head.status < 400 {
                        let suspects: HashSet<_> =
                            failures.suspects.iter().map(|(seat, it)| (seat, &it.model)).collect();
                        suspects.into_iter().for_each(|(seat, model)| self.blame(seat, model));
                        tally.on_trial = Some((answered.seat.clone(), target.model.clone()));
                    }
                    return Ok((answered, target));
                }
            }
        }
        let outcome = failures.best.map_or_else(|| Err(Refusal::unavailable("no node has it")), |best| best.outcome);
        let (provider, target) = match &outcome {
            Ok((answered, target)) => (Some(answered.seat.provider.to_string()), Some(*target)),
            Err(_) => (None, request.targets.first()),
        };
        provider.into_iter().for_each(|provider| tally.account.provider = provider);
        target.into_iter().for_each(|target| tally.account.model.clone_from(&target.model));
        outcome
    }
}
