//! Requests that name their provider, or a port of a machine. No origin sees one of these twice.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    Method, StatusCode,
    header::{ACCEPT_ENCODING, COOKIE},
};
use http_body::Body;
use hyper::body::Incoming;
use outrigger_access::Grant;
use outrigger_model::{
    kinds::ProviderSpec,
    names::{OPEN_PATH, quoted},
};
use outrigger_tunnel::{Seen, TCP, UDP, headers::header};

use super::{
    Answer, Call, Gateway, browser,
    carry::Return,
    deliver::{Undelivered, attempt},
    demand::Demand,
    heads, intake,
    meter::{BYTES_A_TOKEN, Meter},
    prompt::{as_text, fields_of},
    refusal::Refusal,
    rights::Callee,
    route::ToProvider,
    tally::Tally,
    upload::Upload,
};
use crate::{directory::Target, queue::Slot, slots::SeatId};

/// A body that is larger holds files, whose size says nothing of their tokens.
const MAX_ESTIMATED_BYTES: u64 = 512 * 1024;
/// A node that moves to another replica is there within this time.
const MOVE_PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);

fn check_upgrade(name: &str, spec: &ProviderSpec, upgrade: &str, grant: Option<&Grant>) -> Result<(), Refusal> {
    let own = if spec.is_udp() { UDP } else { TCP };
    let has_budget = grant.is_some_and(|grant| grant.limits.budget > 0);
    if !spec.is_http() && upgrade != own {
        let why = format!("provider {name} is not HTTP; reach it with `outrigger forward {name} PORT`");
        Err(Refusal::new(StatusCode::BAD_REQUEST, why))
    } else if spec.is_http() && upgrade == UDP {
        Err(Refusal::new(StatusCode::BAD_REQUEST, format!("provider {name} takes no datagrams")))
    } else if spec.is_http() && upgrade == TCP && grant.is_none_or(|grant| grant.limits.rate > 0) {
        // One connection could carry any number of requests, with any headers.
        Err(Refusal::new(StatusCode::FORBIDDEN, "a connection to an HTTP provider needs a token that has no rate"))
    } else if spec.has_models() && has_budget && !upgrade.is_empty() {
        Err(Refusal::new(
            StatusCode::FORBIDDEN,
            "a connection's tokens cannot be counted, so it needs a token that has no budget",
        ))
    } else {
        Ok(())
    }
}

impl Gateway {
    /// For a request that may reach a model. That of a token with a budget is read whole, to see what it asks for.
    async fn metered(
        &self,
        body: Incoming,
        target: &str,
        grant: Option<&Grant>,
        tally: &mut Tally,
    ) -> Result<Upload, Refusal> {
        let (input, upload) = match grant.filter(|grant| grant.limits.budget > 0) {
            None => (
                body.size_hint().lower().min(MAX_ESTIMATED_BYTES).div_ceil(BYTES_A_TOKEN as u64) as u32,
                Upload::streamed(body),
            ),
            Some(grant) => {
                let (body, memory) = intake::read(body, &self.memory, grant.account()).await?;
                let text = as_text(body.clone());
                let mut demand = Demand::of(&text, &fields_of(&text).unwrap_or_default());
                // A picture has a background too.
                let path = target.split('?').next().unwrap_or_default();
                demand.is_background &= !["/images/generations", "/images/edits"].iter().any(|it| path.ends_with(it));
                tally.reservation = self.reserve(grant, demand).await?;
                (demand.input, Upload::whole([body, Bytes::new(), Bytes::new()], Arc::new(memory)))
            }
        };
        tally.meter = Some(Meter::new(false, input).only_if_model_wrote());
        Ok(upload)
    }

    pub(super) async fn provider(self: &Arc<Self>, mut call: Call, route: ToProvider, body: Incoming) -> Answer {
        if route.has_own_host() && call.parts.uri.path() == OPEN_PATH {
            return Box::pin(self.sign_in(&call, &route)).await;
        }
        let spec = self.edge.directory.provider(&route.project, &route.provider);
        let is_public = spec.as_ref().is_some_and(|spec| spec.public);
        let callee = Callee::provider(&route.provider, !is_public && spec.as_ref().is_some_and(|spec| !spec.is_http()));
        let may_sign_in = route.has_own_host() && browser::is_navigation(&call.parts);
        // A first visit is no failure.
        if may_sign_in
            && !is_public
            && !call.parts.headers.contains_key(COOKIE)
            && let Some(redirect) = self.send_to_sign_in(&route)
        {
            return Ok(redirect);
        }
        let grant = match self.admit_to(&mut call, &route, is_public, &callee).await {
            Err(refusal) if may_sign_in && refusal.is_unauthenticated() => {
                return self.send_to_sign_in(&route).ok_or(refusal);
            }
            admitted => admitted?,
        };
        let spec = spec.ok_or_else(|| route.unknown())?;
        grant.as_ref().map_or(Ok(()), |grant| call.count_in(&self.requests_in_progress, grant))?;
        let mut tally = Tally::new(self, &route.project, grant.as_deref());
        let mut head = heads::request(&mut call, route.target.clone(), &route.prefix, &body)?;
        check_upgrade(&route.provider, &spec, &head.upgrade, grant.as_deref())?;
        let upload = if spec.has_models() && call.parts.method == Method::POST {
            head.headers.retain(|header| header.name != ACCEPT_ENCODING.as_str());
            head.headers.push(header(ACCEPT_ENCODING.as_str(), "identity"));
            Box::pin(self.metered(body, &head.target, grant.as_deref(), &mut tally)).await?
        } else {
            Upload::streamed(body)
        };
        let upload = upload.ended_by_silence(self.patience_at(&spec));

        let target = Target { providers: [(route.provider, spec.clone())].into(), model: String::new() };
        let mut trip = self.trip(&route.project, grant.as_deref(), call.caller.address.ip(), &target);
        let mut revocation = self.revocation(grant.as_ref(), vec![callee]);
        let deliver = async {
            let delivered = self.deliver(&mut trip, |_| head.clone(), upload, &mut tally).await;
            match &delivered {
                Ok(answered) if matches!(answered.head.status, 500 | 502..=504) => self.blame(&answered.seat, ""),
                Ok(answered) => tally.on_trial = Some((answered.seat.clone(), String::new())),
                Err(Undelivered::Broke(_, seat)) => self.blame(seat, ""),
                Err(_) => {}
            }
            Ok(delivered?)
        };
        let answered = revocation.unless(deliver).await.inspect_err(|refusal| tally.answered(refusal.status))?;
        let (prefix, is_shared) = (&route.prefix, !route.prefix.is_empty());
        self.carry_back(
            call,
            answered,
            Return { provider: Some(&spec), prefix, is_shared, upgrade: &head.upgrade, revocation, tally },
        )
    }

    pub(super) async fn port(self: &Arc<Self>, mut call: Call, name: String, port: Option<u16>) -> Answer {
        let grant = self.authenticate(&mut call, None).await?;
        let callee = port.map_or_else(|| Callee::ssh(&name), |port| Callee::port(&name, port));
        self.check_reaches(&mut call, &grant, &callee).await?;
        let mut head = heads::request(&mut call, "/".into(), "", &http_body_util::Empty::<Bytes>::new())?;
        if head.upgrade != TCP {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "a machine's port is reached with `outrigger forward`"));
        }
        call.count_in(&self.requests_in_progress, &grant)?;
        self.rates.spend(&grant)?;
        (head.port, head.ssh) = (port.unwrap_or_default().into(), port.is_none());
        let machine = self.edge.directory.find_machine(&grant.project, &grant.cluster, &name);
        let machine = machine
            .ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("there is no machine {}", quoted(&name))))?;
        let mut revocation = self.revocation(Some(&grant), vec![callee]);
        let connect = async {
            let began = std::time::Instant::now();
            loop {
                let place = self.edge.directory.place(machine);
                let place = place
                    .ok_or_else(|| Refusal::unavailable(format!("machine {name} has no node: it is not connected")))?;
                let slot = Slot::free(&place, SeatId { machine, provider: "".into() });
                match attempt(&slot, head.clone(), Upload::default()).await.map_err(|(broken, _)| broken) {
                    Err(broken) if broken.seen == Seen::NotYet && began.elapsed() < MOVE_PATIENCE => {
                        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                    }
                    other => {
                        return other.map_err(|broken| {
                            Refusal::new(StatusCode::BAD_GATEWAY, format!("machine {name}: {broken}"))
                        });
                    }
                }
            }
        };
        let answered = revocation.unless(connect).await?;
        let mut tally = Tally::new(self, &grant.project, Some(&grant));
        tally.is_seen = true;
        self.carry_back(
            call,
            answered,
            Return { provider: None, prefix: "", is_shared: false, upgrade: TCP, revocation, tally },
        )
    }
}
