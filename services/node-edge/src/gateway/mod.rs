//! The HTTP gateway: it checks a caller, gets a slot, and streams both ways.

mod access;
mod breaker;
mod browser;
mod carry;
mod deliver;
mod demand;
mod endpoints;
mod failover;
mod fleet;
mod form;
mod generations;
mod heads;
mod intake;
mod kubernetes;
mod meter;
mod models;
mod mount;
mod ports;
mod prefixes;
mod prompt;
mod providers;
mod refusal;
mod reply;
mod rights;
mod route;
mod scanner;
mod stall;
mod stored;
mod tally;
mod upload;

/// For the fuzzer.
pub mod parsers {
    pub use super::{form::parse as parse_form, meter::Meter, mount::Mount, prompt::Prompt, route::Route};
}

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION, request::Parts};
use hyper::body::Incoming;
use outrigger_access::Grant;
use outrigger_runtime::{CallPermit, Caller, Metrics, StreamLimit, StreamPermit};
use outrigger_telemetry::{TraceStep, parent_in, step};
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use self::{
    access::Rates,
    breaker::Breaker,
    prefixes::Prefixes,
    refusal::{Refusal, Shape},
    reply::Reply,
    route::Route,
    stored::Stored,
    tally::ModelMetrics,
};
pub use self::{fleet::Watches, ports::Ports};
use crate::{Edge, config};

/// How long a request waits for an edge that is starting.
const START_PATIENCE: Duration = Duration::from_secs(5);

pub struct Gateway {
    edge: Arc<Edge>,
    /// With a dot before it.
    domain: Option<String>,
    rates: Rates,
    memory: intake::Memory,
    breaker: Arc<Breaker>,
    routes_by_prefix: bool,
    prefixes: Prefixes,
    stored: Stored,
    watches: Arc<Watches>,
    requests_in_progress: StreamLimit,
    kubernetes_requests: StreamLimit,
    stall_timeout: Duration,
    metrics: ModelMetrics,
    /// By the first digit of the status.
    requests: [Counter; 5],
    durations: Histogram,
}

/// A request that has been admitted.
struct Call {
    caller: Caller,
    parts: Parts,
    step: TraceStep,
    permit: CallPermit,
    /// A token may have only so many at once.
    share: Option<StreamPermit>,
}

impl Call {
    fn count_in(&mut self, limit: &StreamLimit, grant: &Grant) -> Result<(), Refusal> {
        let share = limit.acquire(grant.account());
        self.share = Some(share.map_err(|status| Refusal::too_many(status.message(), Duration::ZERO))?);
        Ok(())
    }
}

type Answer = Result<Response<Reply>, Refusal>;

impl Gateway {
    pub(crate) fn new(edge: &Arc<Edge>, config: &config::Gateway, watches: Watches) -> Self {
        let metrics = &edge.lifecycle.metrics;
        let requests = metrics.register(
            "gateway_requests",
            "Requests to the gateway, by the class of their status",
            Family::<_, Counter>::default(),
        );
        let breaker = Arc::<Breaker>::default();
        let (out, judge) =
            (metrics.gauge("gateway_nodes_out", "Nodes that keep failing, and are out of rotation"), breaker.clone());
        metrics.on_scrape(move || std::future::ready(_ = out.set(judge.count_out(Instant::now()) as i64)));
        Self {
            edge: edge.clone(),
            domain: config.domain.as_ref().map(|domain| format!(".{}", domain.to_ascii_lowercase())),
            rates: Rates::default(),
            memory: intake::Memory::default(),
            breaker,
            routes_by_prefix: config.prefix_routing,
            prefixes: Prefixes::default(),
            stored: Stored::default(),
            watches: Arc::new(watches),
            requests_in_progress: StreamLimit::new("requests", config.requests_per_token.get()),
            stall_timeout: config.stall_timeout.get(),
            kubernetes_requests: StreamLimit::new("Kubernetes requests", kubernetes::REQUESTS_PER_TOKEN),
            metrics: ModelMetrics::new(metrics),
            requests: ["1xx", "2xx", "3xx", "4xx", "5xx"]
                .map(|class| requests.get_or_create_owned(&[("status", class)])),
            durations: metrics.register(
                "gateway_request_duration_seconds",
                "Time to the head of a reply",
                Metrics::seconds(),
            ),
        }
    }

    /// A browser reuses a connection for every name in its certificate, and a user's own may name the web too. A 421 has
    /// it connect anew, which lets the router choose.
    fn is_misdirected(&self, Call { caller, parts, .. }: &Call) -> bool {
        caller.is_routed && parts.uri.host().is_some() && parts.uri.host() == self.domain.as_ref().map(|it| &it[1..])
    }

    pub async fn handle(self: Arc<Self>, caller: Caller, request: Request<Incoming>) -> Response<Reply> {
        let (began, (parts, body)) = (Instant::now(), request.into_parts());
        let parent = parent_in(&parts.headers);
        let step = step!(parent, "gateway", otel.kind = "server", http.request.method = parts.method.as_str());
        let claimant = |host: &str| {
            self.edge.directory.entrances.borrow().hosts.get(host).map(|it| (it.project.clone(), it.name.clone()))
        };
        let (route, version) =
            (Route::of(heads::host(&parts), self.domain.as_deref(), claimant, &parts.uri), parts.version);
        let is_model_route = route == Some(Route::Models);
        let shape = Shape::of(&parts, route.as_ref());
        let admission = &self.edge.lifecycle.admission;
        let answer = async {
            // A balancer with no health checks sends requests from the moment that the port is open.
            let _ = tokio::time::timeout(START_PATIENCE, admission.working()).await;
            let permit = admission.admit_even_if_stopping().map_err(|cause| Refusal::unavailable(cause.message))?;
            let call = Call { caller, parts, step: step.clone(), permit, share: None };
            match route {
                _ if call.parts.method == Method::CONNECT => {
                    Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "the gateway takes no CONNECT"))
                }
                _ if self.is_misdirected(&call) => {
                    Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, "this connection is the gateway's"))
                }
                Some(Route::Provider(route)) => self.provider(call, route, body).await,
                Some(Route::Models) if call.parts.method == Method::OPTIONS => {
                    Ok(heads::preflight(&call.parts.headers).map(|()| Reply::own("")))
                }
                Some(Route::Models) => Box::pin(self.models(call, shape, body)).await,
                Some(Route::Port { machine, port }) => Box::pin(self.port(call, machine, port)).await,
                Some(Route::Kubernetes(route)) => Box::pin(self.kubernetes(call, route, body)).await,
                None => Err(Refusal::new(StatusCode::NOT_FOUND, "providers are at /p/NAME/, and models at /v1/")),
            }
        };
        let mut response = step.over(pin!(answer)).await.unwrap_or_else(|refusal| refusal.into_response(shape));
        if is_model_route {
            heads::allow_any_origin(response.headers_mut());
        }
        // The caller's next request then goes to another replica, and cannot cross this one's close.
        if version != Version::HTTP_2 && !response.status().is_informational() && admission.is_stopping() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        step.set("http.response.status_code", || i64::from(response.status().as_u16()));
        if response.status().is_server_error() {
            step.fail(response.status());
        }
        self.requests[usize::from(response.status().as_u16() / 100).min(5) - 1].inc();
        self.durations.observe(began.elapsed().as_secs_f64());
        response
    }
}
