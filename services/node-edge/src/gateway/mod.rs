//! The HTTP gateway: it checks a caller, chooses a node, and streams both ways.

mod reply;
mod route;

use std::{sync::Arc, time::Instant};

use http::{
    HeaderName, HeaderValue, Request, Response, StatusCode, Version,
    header::{AUTHORIZATION, CONTENT_SECURITY_POLICY, EXPECT, HOST, LOCATION},
    request::Parts,
};
use http_body::Body;
use hyper::body::Incoming;
use outrigger_access::{Access, Grant};
use outrigger_identity::token::{Token, bearer};
use outrigger_proto::v1::RequestHead;
use outrigger_runtime::{Attribution, Caller, Lifecycle, Metrics};
use outrigger_telemetry::{Step, parent_in, step};
use outrigger_tunnel::{
    Broken,
    headers::{self, header},
};
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use self::{
    reply::{Refusal, Reply},
    route::Route,
};
use crate::directory::{Choice, Directory};

const OWN_AUTHORIZATION: HeaderName = HeaderName::from_static("outrigger-authorization");

pub struct Gateway {
    lifecycle: Lifecycle,
    access: Access,
    directory: Arc<Directory>,
    /// By the first digit of the status.
    requests: [Counter; 5],
    durations: Histogram,
}

impl Gateway {
    pub fn new(lifecycle: &Lifecycle, access: Access, directory: Arc<Directory>) -> Self {
        let metrics = &lifecycle.metrics;
        let requests = metrics.register(
            "gateway_requests",
            "Requests to the gateway, by the class of their status",
            Family::<_, Counter>::default(),
        );
        Self {
            lifecycle: lifecycle.clone(),
            access,
            directory,
            requests: ["1xx", "2xx", "3xx", "4xx", "5xx"]
                .map(|class| requests.get_or_create_owned(&[("status", class)])),
            durations: metrics.register(
                "gateway_request_duration_seconds",
                "Time to the head of a reply",
                Metrics::seconds(),
            ),
        }
    }

    pub async fn handle(self: Arc<Self>, caller: Caller, request: Request<Incoming>) -> Response<Reply> {
        let began = Instant::now();
        let parent = parent_in(request.headers());
        let step = step!(parent, "gateway", otel.kind = "server", http.request.method = request.method().as_str());
        let response = step.over(self.forward(caller, request, &step)).await.unwrap_or_else(Refusal::into_response);
        step.set("http.response.status_code", || i64::from(response.status().as_u16()));
        if response.status().is_server_error() {
            step.fail(response.status());
        }
        self.requests[usize::from(response.status().as_u16() / 100).min(5) - 1].inc();
        self.durations.observe(began.elapsed().as_secs_f64());
        response
    }

    /// Takes the caller's token out of the request, and checks it. A public provider needs none.
    async fn authorize(
        &self,
        caller: Caller,
        route: &Route<'_>,
        headers: &mut http::HeaderMap,
    ) -> Result<Option<Arc<Grant>>, Refusal> {
        let name = if headers.contains_key(OWN_AUTHORIZATION) { OWN_AUTHORIZATION } else { AUTHORIZATION };
        if self.directory.is_public(route.project, route.provider) {
            // Any other Authorization is the origin's business, but one of our tokens must not reach it.
            if name == OWN_AUTHORIZATION
                || headers.get(&name).and_then(|value| bearer(value.as_bytes())).and_then(Token::parse).is_some()
            {
                headers.remove(name);
            }
            return Ok(None);
        }
        let value = headers.remove(name);
        let secret = value.as_ref().and_then(|value| bearer(value.as_bytes())).unwrap_or_default();
        let grant = match self.access.cached(secret) {
            Some(grant) => grant,
            None => self.authenticate(caller, secret).await?,
        };
        if grant.project != route.project {
            let attribution = Attribution::default();
            attribution.set(&grant.project, format!("token/{}", grant.id));
            self.lifecycle.refused(caller, &attribution, "gateway", "the provider is in another project");
            return Err(route.unknown());
        }
        Ok(Some(grant))
    }

    /// For a token that is not known to be good.
    async fn authenticate(&self, caller: Caller, secret: &str) -> Result<Arc<Grant>, Refusal> {
        let throttle = &self.lifecycle.throttle;
        if let Some(wait) = throttle.wait(caller, secret.as_bytes(), Instant::now()) {
            return Err(Refusal::too_many("too many failed authentications", wait));
        }
        match self.access.check(secret).await {
            Ok(grant) => Ok(grant),
            Err(status) if status.code() == Code::Unauthenticated => {
                throttle.failed(caller, secret.as_bytes(), Instant::now());
                self.lifecycle.refused(caller, &Attribution::default(), "gateway", status.message());
                Err(Refusal::new(
                    StatusCode::UNAUTHORIZED,
                    "authentication failed; send a token with the role caller, as Authorization: Bearer TOKEN",
                ))
            }
            Err(status) => Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, status.message())),
        }
    }

    async fn forward(
        &self,
        caller: Caller,
        request: Request<Incoming>,
        step: &Step,
    ) -> Result<Response<Reply>, Refusal> {
        let unavailable = |why: String| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, why);
        let permit = self.lifecycle.admission.admit().map_err(|lack| unavailable(lack.message))?;
        let (mut parts, body) = request.into_parts();
        let uri = parts.uri.clone();
        let route = Route::of(&uri).ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "providers are at /p/NAME/"))?;
        let grant = self.authorize(caller, &route, &mut parts.headers).await?;
        let node = match self.directory.choose(
            route.project,
            route.provider,
            grant.as_ref().map_or("", |grant| &grant.cluster),
        ) {
            Choice::Node(node) => node,
            Choice::UnknownProvider => return Err(route.unknown()),
            Choice::NoNode(why) => return Err(unavailable(format!("provider {} has no node: {why}", route.provider))),
        };

        let bad_gateway =
            |broken: Broken| Refusal::new(StatusCode::BAD_GATEWAY, format!("provider {}: {broken}", route.provider));
        let (mut sender, mut receiver) = node.link.open().map_err(|broken| unavailable(broken.to_string()))?;
        step.set("outrigger.provider", || route.provider.to_owned());
        step.pass_on(&mut parts.headers);
        let has_body = !body.is_end_stream();
        sender.request(request_head(&route, parts, caller, !has_body)).await.map_err(bad_gateway)?;
        // It goes on beside the reply, and ends with it.
        let upload = has_body.then(|| AbortOnDropHandle::new(tokio::spawn(async move { _ = sender.pipe(body).await })));

        let head = receiver.response().await.map_err(bad_gateway)?;
        let status = u16::try_from(head.status)
            .ok()
            .and_then(|status| StatusCode::from_u16(status).ok())
            .filter(|status| !status.is_informational());
        let status =
            status.ok_or_else(|| Refusal::new(StatusCode::BAD_GATEWAY, "the origin's status is not a final one"))?;
        let mut response = Response::new(Reply::Tunnelled { body: receiver, _upload: upload, _permit: permit });
        *response.status_mut() = status;
        *response.headers_mut() = headers::from_wire(head.headers).map_err(bad_gateway)?;
        if let Some(location) =
            response.headers().get(LOCATION).and_then(|location| route.relocate(location.to_str().ok()?)?.parse().ok())
        {
            response.headers_mut().insert(LOCATION, location);
        }
        // Providers under /p/ share a browser origin, and one must not script another.
        response.headers_mut().append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        Ok(response)
    }
}

fn request_head(route: &Route<'_>, mut parts: Parts, caller: Caller, end: bool) -> RequestHead {
    let host = parts.headers.remove(HOST);
    let host = parts
        .uri
        .authority()
        .map(|authority| authority.as_str().as_bytes())
        .or(host.as_ref().map(HeaderValue::as_bytes));
    // The gateway answers this itself, when it first reads the body.
    parts.headers.remove(EXPECT);
    let mut headers = headers::to_wire(&parts.headers);
    // A caller could claim anything in these.
    headers.retain(|header| !header.name.starts_with("x-forwarded-") && header.name != "forwarded");
    headers.extend(host.into_iter().flat_map(|host| [header("host", host), header("x-forwarded-host", host)]));
    headers.extend([
        header("x-forwarded-for", caller.address.ip().to_canonical().to_string()),
        header("x-forwarded-proto", if caller.secure { "https" } else { "http" }),
        header("x-forwarded-prefix", route.prefix),
        header("via", if parts.version == Version::HTTP_2 { "2 outrigger" } else { "1.1 outrigger" }),
    ]);
    RequestHead {
        provider: route.provider.to_owned(),
        method: parts.method.to_string(),
        target: route.target.clone(),
        headers,
        end,
    }
}
