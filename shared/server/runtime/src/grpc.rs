//! A service's gRPC listener: its own methods behind the guard, and health, reflection and the probe beside them.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, Stream, future::BoxFuture};
use http::HeaderMap;
use outrigger_identity::{Peer, PeerRole, token};
use outrigger_proto::{
    DESCRIPTORS, Reason,
    v1::{
        ProbeRequest, ProbeResponse, ServiceStatus,
        probe_service_server::{ProbeService, ProbeServiceServer},
        service_status::State,
    },
};
use tonic::{Request, Response, Status, body::Body, service::Routes};
use tonic_health::ServingStatus;

use crate::{Caller, Credentials, Lifecycle, Listener, guard::Guard};
pub use crate::{
    guard::{Rule, Who},
    intake::{Intake, TokenCheck},
};

/// The most that a question to reflection may hold.
const MAX_QUESTION_BYTES: usize = 4096;

/// The reply of a method that streams.
pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Listens for gRPC. A method that has no rule cannot be called.
pub async fn serve(
    lifecycle: &Lifecycle,
    listener: Listener,
    credentials: &Credentials,
    routes: Routes,
    rules: &'static [Rule],
    intake: Intake,
) -> anyhow::Result<LocalChannel> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status("", ServingStatus::NotServing).await;
    let admission = lifecycle.admission.clone();
    lifecycle.tasks.spawn_loop("health", async move {
        loop {
            admission.admitting().await;
            health.set_service_status("", ServingStatus::Serving).await;
            admission.withdrawn().await;
            health.set_service_status("", ServingStatus::NotServing).await;
        }
    });

    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        let mut services: Vec<_> = rules.iter().filter_map(|rule| rule.path.split('/').nth(1)).collect();
        services.extend(["outrigger.v1.ProbeService", "grpc.health.v1.Health"]);
        services.dedup();
        services.into_iter().fold(builder, |builder, service| builder.with_service_name(service))
    };
    let routes = routes
        .add_service(health_service)
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_QUESTION_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_QUESTION_BYTES))
        .add_service(ProbeServiceServer::new(lifecycle.clone()));

    let guard = Arc::new(Guard::new(lifecycle, routes.prepare(), rules, intake));
    let listener = listener.with_credentials(credentials);
    let local = LocalChannel(guard.clone());
    listener.serve(lifecycle, move |caller, request| guard.clone().call(caller, request.map(Body::new)));
    Ok(local)
}

/// A way to a service's methods from inside its own process. Calls through it pass the guard, as all others do.
#[derive(Clone)]
pub struct LocalChannel(Arc<Guard>);

impl LocalChannel {
    /// A channel whose calls come from `caller`, with the credential and the trace that are in `headers`.
    pub fn for_caller(&self, caller: Caller, headers: &HeaderMap) -> CallerChannel {
        let passed = [http::header::AUTHORIZATION, http::HeaderName::from_static("traceparent")];
        let headers = passed.into_iter().filter_map(|name| headers.get(&name).cloned().map(|value| (name, value)));
        CallerChannel { guard: self.0.clone(), caller, headers: headers.collect() }
    }
}

/// See [`LocalChannel::for_caller`].
#[derive(Clone)]
pub struct CallerChannel {
    guard: Arc<Guard>,
    caller: Caller,
    headers: HeaderMap,
}

impl tower::Service<http::Request<Body>> for CallerChannel {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request.headers_mut().extend(self.headers.clone());
        self.guard.clone().call(self.caller, request).map(Ok).boxed()
    }
}

/// Who made a call.
pub fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    request.extensions().get().copied().ok_or_else(unauthenticated)
}

/// Where to note whom a call is from, for the audit log's entry if it is refused.
pub fn attribution<T>(request: &Request<T>) -> crate::Attribution {
    request.extensions().get().cloned().unwrap_or_default()
}

/// The parent for what follows from a call. Empty if it is in no trace.
pub fn traceparent<T>(request: &Request<T>) -> String {
    request.extensions().get().map(outrigger_telemetry::TraceStep::traceparent).unwrap_or_default()
}

/// The holder of the certificate that a call came with.
pub fn peer<T>(request: &Request<T>) -> Result<Peer, Status> {
    caller(request)?.peer.ok_or_else(unauthenticated)
}

/// The bearer credential that a call came with.
pub fn bearer<T>(request: &Request<T>) -> Result<&str, Status> {
    request
        .metadata()
        .get("authorization")
        .and_then(|value| token::bearer(value.as_encoded_bytes()))
        .ok_or_else(unauthenticated)
}

/// The one answer to every failed authentication, which tells nothing of why it failed.
pub fn unauthenticated() -> Status {
    Reason::Unauthenticated.status("authentication failed")
}

impl Lifecycle {
    /// The service's state, with its evidence.
    pub fn status(&self) -> ServiceStatus {
        let mut status = ServiceStatus { service: self.role.to_string(), ..ServiceStatus::default() };
        match self.evidence().and_then(|evidence| self.admission.fault().map_or(Ok(evidence), Err)) {
            Ok(evidence) => {
                status.set_state(State::Ready);
                status.evidence = evidence;
            }
            Err(cause) => {
                status.set_state(if cause.reason == Reason::Stopping { State::Stopped } else { State::Unavailable });
                cause.status().message().clone_into(&mut status.reason);
            }
        }
        status
    }
}

#[tonic::async_trait]
impl ProbeService for Lifecycle {
    async fn probe(&self, request: Request<ProbeRequest>) -> Result<Response<ProbeResponse>, Status> {
        let mut status = self.status();
        if caller(&request)?.peer.is_none_or(|peer| peer.role != PeerRole::Control) {
            status.evidence.clear();
        }
        Ok(Response::new(ProbeResponse { status: Some(status) }))
    }
}
