//! What every gRPC call passes first: admission, the limit on failed authentication, and the rule of its method.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, Response};
use http_body::{Body as HttpBody, Frame};

use outrigger_identity::PeerRole;
use outrigger_proto::{Reason, retry_later};
use outrigger_telemetry::{parent_in, step};
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use crate::{Attribution, Caller, Lifecycle, Unavailable, grpc::unauthenticated, intake::Intake, listener::Farewell};

/// These tell of the service's state, so they must answer in every state, and to anyone.
const ALWAYS_OPEN: [&str; 2] = ["/grpc.health.v1.", "/outrigger.v1.ProbeService/"];
/// The same, but its requests are a stream.
const REFLECTION: &str = "/grpc.reflection.";

/// Who may call a method.
#[derive(Clone, Copy, Debug)]
pub enum Who {
    /// Anyone gets as far as the handler, which checks the token or the proof that the call carries. It has one message.
    Bearer,
    /// A machine, by its certificate, within that machine's share. The call has one message.
    AnyMachine,
    /// The holders of these certificates.
    Peers(&'static [PeerRole]),
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub path: &'static str,
    who: Who,
    outlasts_drain: bool,
    begins_in_drain: bool,
}

impl Rule {
    /// If the method streams, its stream ends when admission is withdrawn, and its caller resumes elsewhere.
    pub const fn new(path: &'static str, who: Who) -> Self {
        Self { path, who, outlasts_drain: false, begins_in_drain: false }
    }

    /// For a stream that calls in flight depend on.
    pub const fn outlasting_drain(self) -> Self {
        Self { outlasts_drain: true, ..self }
    }

    /// The same, and one that may also begin while the service drains.
    pub const fn also_in_drain(self) -> Self {
        Self { begins_in_drain: true, ..self.outlasting_drain() }
    }

    fn check(&self, caller: Caller) -> Result<(), Status> {
        match (self.who, caller.peer) {
            (Who::Bearer, _) => Ok(()),
            (Who::Peers(roles), Some(peer)) if roles.contains(&peer.role) => Ok(()),
            (Who::AnyMachine, Some(peer)) if peer.role == PeerRole::Machine => Ok(()),
            (_, Some(peer)) => {
                Err(Reason::Forbidden.status(format!("a certificate of {} may not call this", peer.role)))
            }
            (_, None) => Err(unauthenticated()),
        }
    }
}

pub struct Guard {
    routes: Routes,
    rules: HashMap<&'static str, Rule>,
    lifecycle: Lifecycle,
    intake: Intake,
}

impl Guard {
    pub fn new(lifecycle: &Lifecycle, routes: Routes, rules: &[Rule], intake: Intake) -> Self {
        let rules = rules.iter().map(|rule| (rule.path, *rule)).collect();
        Self { routes, rules, lifecycle: lifecycle.clone(), intake }
    }

    pub async fn call(self: Arc<Self>, caller: Caller, mut request: Request<Body>) -> Response<Body> {
        let path = request.uri().path();
        let Some(rule) = self.rules.get(path) else {
            if ALWAYS_OPEN.iter().any(|prefix| path.starts_with(prefix)) {
                return self.read_and_route(caller, request).await;
            }
            if path.starts_with(REFLECTION) {
                return self.route(caller, request).await;
            }
            return Status::unimplemented("this service has no such method").into_http();
        };
        let (began, method) = (Instant::now(), &rule.path[1..]);
        let parent = parent_in(request.headers());
        let step = step!(parent, "grpc", otel.name = method, otel.kind = "server", rpc.system = "grpc");
        request.extensions_mut().insert(step.clone());
        let response = step.over(self.admit(rule, caller, request)).await.unwrap_or_else(Status::into_http);
        let code = response.extensions().get::<Status>().map_or(tonic::Code::Ok, Status::code);
        step.set("rpc.grpc.status_code", || code as i64);
        if matches!(code, tonic::Code::Internal | tonic::Code::Unavailable | tonic::Code::Unknown) {
            step.fail(code_name(code));
        }
        self.lifecycle.metrics.record_call(method, code_name(code), began.elapsed());
        response
    }

    async fn admit(&self, rule: &Rule, caller: Caller, mut request: Request<Body>) -> Result<Response<Body>, Status> {
        let Lifecycle { admission, throttle, .. } = &self.lifecycle;
        let admitted = if rule.begins_in_drain { admission.admit_even_if_stopping() } else { admission.admit() };
        let _permit = match admitted {
            Err(cause) if cause.reason == Reason::Stopping => {
                let mut response = cause.status().into_http();
                response.extensions_mut().insert(Farewell);
                return Ok(response);
            }
            admitted => admitted.map_err(|cause| cause.status())?,
        };
        let (header, attribution) =
            (request.headers().get(http::header::AUTHORIZATION).cloned(), Attribution::default());
        let credential = header.as_ref().map_or(&[][..], |header| header.as_bytes());
        let throttled = |wait| retry_later("too many failed authentications", wait);
        throttle.admit(caller, credential).await.map_err(throttled)?;
        request.extensions_mut().insert(attribution.clone());
        let response = match rule.check(caller) {
            Err(status) => status.into_http(),
            Ok(()) => {
                let answer = async {
                    match (rule.who, caller.peer) {
                        (Who::Bearer, _) => self.read_and_route(caller, request).await,
                        (Who::AnyMachine, Some(machine)) => {
                            let answered = self.intake.in_turn(machine, request, |request| self.route(caller, request));
                            answered.await.unwrap_or_else(Status::into_http)
                        }
                        _ => self.route(caller, request).await,
                    }
                };
                tokio::select! {
                    biased;
                    response = answer => response,
                    cause = admission.outage() => return Err(cause.status()),
                }
            }
        };
        match response.extensions().get::<Status>() {
            None => throttle.succeeded(credential),
            Some(status) => {
                // A revoked machine has proved who it is, and must hear that it is to stop. So has a held token.
                if status.code() == tonic::Code::Unauthenticated
                    && !matches!(Reason::of(status), Some(Reason::Revoked | Reason::Held))
                    && let Some(wait) = throttle.failed(caller, credential)
                {
                    return Err(throttled(wait));
                }
                if is_refusal(status) {
                    self.lifecycle.refused(
                        caller,
                        &attribution,
                        rule.path.rsplit('.').next().unwrap_or_default(),
                        status.message(),
                    );
                }
            }
        }
        if rule.outlasts_drain || response.body().is_end_stream() {
            return Ok(response);
        }
        let admission = admission.clone();
        let withdrawn = async move { admission.withdrawn().await }.boxed();
        Ok(response.map(|body| Body::new(Admitted { body: Some(body), withdrawn })))
    }

    async fn read_and_route(&self, caller: Caller, request: Request<Body>) -> Response<Body> {
        match self.intake.read(request).await {
            Ok((request, _held)) => self.route(caller, request).await,
            Err(status) => status.into_http(),
        }
    }

    async fn route(&self, caller: Caller, mut request: Request<Body>) -> Response<Body> {
        request.extensions_mut().insert(caller);
        self.routes.clone().oneshot(request).await.unwrap_or_else(|never| match never {})
    }
}

/// Whether a well-formed call was turned down. One that was only wrong, or came at a bad time, is not audited.
fn is_refusal(status: &Status) -> bool {
    matches!(
        Reason::of(status),
        Some(
            Reason::Unauthenticated
                | Reason::Revoked
                | Reason::Held
                | Reason::Forbidden
                | Reason::Refused
                | Reason::AlreadyExists
                | Reason::Conflict
        )
    )
}

/// A reply that ends with the reason when admission is withdrawn. tonic's frames hold whole messages.
struct Admitted {
    body: Option<Body>,
    withdrawn: BoxFuture<'static, Unavailable>,
}

impl HttpBody for Admitted {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(context) {
            return Poll::Ready(frame);
        }
        let cause = ready!(self.withdrawn.poll_unpin(context));
        self.body = None;
        let mut trailers = HeaderMap::new();
        Poll::Ready(Some(cause.status().add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }
}

fn code_name(code: tonic::Code) -> &'static str {
    const NAMES: [&str; 17] = [
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    ];
    NAMES[code as usize]
}
