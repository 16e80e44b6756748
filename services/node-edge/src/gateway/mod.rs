//! The HTTP gateway: it checks a caller, gets a slot, and streams both ways.

mod access;
mod browser;
mod carry;
mod heads;
mod meter;
mod models;
mod mount;
mod prompt;
mod reply;
mod rights;
mod route;
mod upload;

/// For the fuzzer.
pub mod parsers {
    pub use super::{meter::Meter, prompt::Prompt, route::Route};
}

use std::{pin::pin, sync::Arc, time::Instant};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION, request::Parts};
use hyper::body::Incoming;
use outrigger_model::names::quoted;
use outrigger_runtime::{CallPermit, Caller, Metrics};
use outrigger_telemetry::{TraceStep, parent_in, step};
use outrigger_tunnel::TCP;
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use self::{
    access::Rates,
    carry::{Destination, Journey},
    reply::{Refusal, Reply},
    rights::Callee,
    route::{Route, ToProvider},
    upload::Upload,
};
use crate::Edge;

pub struct Gateway {
    edge: Arc<Edge>,
    /// With a dot before it.
    domain: Option<String>,
    rates: Rates,
    memory: prompt::Memory,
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
}

type Answer = Result<Response<Reply>, Refusal>;

impl Gateway {
    pub fn new(edge: &Arc<Edge>, domain: Option<&str>) -> Self {
        let metrics = &edge.lifecycle.metrics;
        let requests = metrics.register(
            "gateway_requests",
            "Requests to the gateway, by the class of their status",
            Family::<_, Counter>::default(),
        );
        Self {
            edge: edge.clone(),
            domain: domain.map(|domain| format!(".{}", domain.to_ascii_lowercase())),
            rates: Rates::default(),
            memory: prompt::Memory::default(),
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
        let (route, version) = (Route::of(heads::host(&parts), self.domain.as_deref(), &parts.uri), parts.version);
        let is_openai = matches!(route, Some(Route::Models(_)));
        let admission = &self.edge.lifecycle.admission;
        let answer = async {
            let permit = admission.admit_even_if_stopping().map_err(|cause| Refusal::unavailable(cause.message))?;
            let call = Call { caller, parts, step: step.clone(), permit };
            match route {
                _ if call.parts.method == Method::CONNECT => {
                    Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "the gateway takes no CONNECT"))
                }
                _ if self.is_misdirected(&call) => {
                    Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, "this connection is the gateway's"))
                }
                Some(Route::Provider(route)) => self.provider(call, route, body).await,
                Some(Route::Models(_)) if call.parts.method == Method::OPTIONS => {
                    Ok(heads::preflight(&call.parts.headers).map(|()| Reply::own("")))
                }
                Some(Route::Models(path)) => Box::pin(self.models(call, path, body)).await,
                Some(Route::Port { machine, port }) => Box::pin(self.port(call, machine, port)).await,
                None => Err(Refusal::new(StatusCode::NOT_FOUND, "providers are at /p/NAME/, and models at /v1/")),
            }
        };
        let mut response = step.over(pin!(answer)).await.unwrap_or_else(|refusal| refusal.into_response(is_openai));
        if is_openai {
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

    async fn provider(&self, mut call: Call, route: ToProvider, body: Incoming) -> Answer {
        if route.has_own_host() && call.parts.uri.path() == outrigger_model::names::OPEN_PATH {
            return Box::pin(self.sign_in(&call, &route)).await;
        }
        let spec = self.edge.directory.provider(&route.project, &route.provider);
        let is_public = spec.as_ref().is_some_and(|spec| spec.public);
        let callee = Callee::provider(&route.provider, !is_public && spec.as_ref().is_some_and(|spec| spec.is_tcp()));
        let may_sign_in = route.has_own_host() && browser::is_navigation(&call.parts);
        // A first visit is no failure.
        if may_sign_in
            && !is_public
            && !call.parts.headers.contains_key(http::header::COOKIE)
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
        let head = heads::request(&mut call, route.target.clone(), &route.prefix, &body)?;
        let is_limited = grant.as_ref().is_none_or(|grant| grant.limits.rate > 0);
        match (spec.is_tcp(), head.upgrade == TCP) {
            (true, false) => {
                let why =
                    format!("provider {0} is not HTTP; reach it with `outrigger forward {0} PORT`", route.provider);
                return Err(Refusal::new(StatusCode::BAD_REQUEST, why));
            }
            // One connection could carry any number of requests, with any headers.
            (false, true) if is_limited => {
                return Err(Refusal::new(
                    StatusCode::FORBIDDEN,
                    "a connection to an HTTP provider needs a token that has no rate",
                ));
            }
            _ => {}
        }
        let destination = Destination::Providers { all: [(route.provider, spec)].into(), model: String::new() };
        let journey = Journey {
            project: route.project,
            grant,
            callees: vec![callee],
            destination,
            head,
            upload: Upload::streamed(body),
            prefix: route.prefix,
            meter: None,
            plain: None,
        };
        self.carry(call, journey).await
    }

    async fn port(&self, mut call: Call, name: String, port: Option<u16>) -> Answer {
        let grant = self.authenticate(&mut call, None).await?;
        let callee = port.map_or_else(|| Callee::ssh(&name), |port| Callee::port(&name, port));
        self.check_reaches(&mut call, &grant, &callee).await?;
        let mut head = heads::request(&mut call, "/".into(), "", &http_body_util::Empty::<bytes::Bytes>::new())?;
        if head.upgrade != TCP {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "a machine's port is reached with `outrigger forward`"));
        }
        self.rates.spend(&grant)?;
        (head.port, head.ssh) = (port.unwrap_or_default().into(), port.is_none());
        let machine = self.edge.directory.find_machine(&grant.project, &grant.cluster, &name);
        let machine = machine
            .ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("there is no machine {}", quoted(&name))))?;
        let (project, destination) = (grant.project.clone(), Destination::Machine { machine, name });
        self.carry(
            call,
            Journey {
                project,
                grant: Some(grant),
                callees: vec![callee],
                destination,
                head,
                upload: Upload::default(),
                prefix: String::new(),
                meter: None,
                plain: None,
            },
        )
        .await
    }
}
