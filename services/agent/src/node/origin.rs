//! Carrying one request to its origin, and the reply back.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use http::{
    Request, Uri,
    header::{HOST, LOCATION},
};
use hyper::body::Body;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use outrigger_dial::{bare, root_cause, within_timeout};
use outrigger_proto::v1::{self, RequestHead, ResponseHead};
use outrigger_telemetry::{parent_in, step};
use outrigger_tunnel::{Accepted, Receiver, Sender, headers};
use parking_lot::RwLock;
use tokio::net::{TcpStream, lookup_host};

use super::allow::{Allowed, allows};

/// Shorter than the 5 seconds after which many servers close an idle connection, so that we rarely race them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Origins {
    by_provider: RwLock<HashMap<String, Arc<v1::Origin>>>,
    client: Client<Dialler, Receiver>,
}

impl Origins {
    pub fn new(allowed: Vec<Allowed>) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        let client = builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(256)
            .build(Dialler(allowed.into()));
        Self { by_provider: RwLock::default(), client }
    }

    pub fn set(&self, origins: Vec<v1::Origin>) {
        *self.by_provider.write() =
            origins.into_iter().map(|origin| (origin.provider.clone(), Arc::new(origin))).collect();
    }

    pub fn names(&self) -> Vec<String> {
        self.by_provider.read().keys().cloned().collect()
    }

    /// When the caller leaves, the request to the origin is dropped.
    pub async fn serve(self: Arc<Self>, request: Accepted) {
        let Accepted { head, body, mut reply } = request;
        let broken = reply.broken();
        tokio::select! {
            biased;
            result = self.exchange(head, body, &mut reply) => drop(result.map_err(|reason| reply.cancel(&reason))),
            () = broken => {}
        }
    }

    async fn exchange(&self, head: RequestHead, body: Receiver, reply: &mut Sender) -> Result<(), String> {
        let origin = self.by_provider.read().get(&head.provider).cloned().ok_or("the node does not serve it")?;
        let mut request = request(&origin, head, body)?;
        let step =
            step!(parent_in(request.headers()), "origin", otel.kind = "client", outrigger.provider = origin.provider);
        step.pass_on(request.headers_mut());
        let response =
            self.client.request(request).await.map_err(|error| format!("the origin failed: {}", root_cause(&error)));
        let response = response.inspect_err(|why| step.fail(why))?;
        step.set("http.response.status_code", || i64::from(response.status().as_u16()));
        drop(step);
        let (mut parts, body) = response.into_parts();
        if let Some(location) =
            parts.headers.get(LOCATION).and_then(|location| below(&origin.url, location.to_str().ok()?)?.parse().ok())
        {
            parts.headers.insert(LOCATION, location);
        }
        let end = body.is_end_stream();
        let head =
            ResponseHead { status: parts.status.as_u16().into(), headers: headers::to_wire(&parts.headers), end };
        reply.respond(head).await.map_err(|broken| broken.to_string())?;
        if end { Ok(()) } else { reply.pipe(body).await.map_err(|broken| broken.to_string()) }
    }
}

/// A redirect to somewhere under a provider's URL, as a path from there. The caller cannot reach the URL itself.
fn below<'a>(url: &str, location: &'a str) -> Option<&'a str> {
    let base = url.trim_end_matches('/');
    let path = base.match_indices('/').nth(2).map_or("", |(start, _)| &base[start..]);
    [base, path].into_iter().find_map(|prefix| location.strip_prefix(prefix).filter(|rest| rest.starts_with('/')))
}

fn request(origin: &v1::Origin, head: RequestHead, body: Receiver) -> Result<Request<Receiver>, String> {
    let mut request = Request::new(body);
    *request.uri_mut() = target(&origin.url, &head.target)?;
    *request.method_mut() = head
        .method
        .parse()
        .ok()
        .filter(|method| method != http::Method::CONNECT)
        .ok_or("the method cannot be passed on")?;
    *request.headers_mut() = headers::from_wire(head.headers).map_err(|broken| broken.to_string())?;
    if !origin.preserve_host {
        request.headers_mut().remove(HOST);
    }
    Ok(request)
}

/// A provider's URL may end in a path, and no request may climb out of that.
fn target(url: &str, below: &str) -> Result<Uri, &'static str> {
    let base = url.trim_end_matches('/');
    let climbs = || {
        let path = below
            .split('?')
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase()
            .replace("%2e", ".")
            .replace("%2f", "/")
            .replace("%5c", "/");
        path.split(['/', '\\', ';']).any(|segment| segment == "..")
    };
    if !below.starts_with('/') || (base.matches('/').count() > 2 && climbs()) {
        return Err("the path leaves the provider's URL");
    }
    Uri::try_from([base, below].concat()).map_err(|_| "the path is malformed")
}

#[derive(Clone)]
struct Dialler(Arc<[Allowed]>);

impl Dialler {
    /// The rule is applied to the addresses that are dialled, so a name cannot resolve its way past it.
    async fn dial(self, uri: Uri) -> io::Result<TcpStream> {
        let (host, port) = (bare(uri.host().unwrap_or_default()), uri.port_u16().unwrap_or(80));
        let addresses: Vec<_> =
            lookup_host((host, port)).await?.filter(|address| allows(&self.0, host, *address)).collect();
        if addresses.is_empty() {
            return Err(io::Error::other(format!("the agent's --allow does not cover {host}:{port}")));
        }
        let stream = TcpStream::connect(&addresses[..]).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

impl tower::Service<Uri> for Dialler {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<io::Result<()>> {
        std::task::Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        within_timeout(self.clone().dial(uri)).map(|stream| stream.map(TokioIo::new)).boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::{below, target};

    #[test]
    fn a_redirect_within_the_provider_is_made_relative_to_it() {
        assert_eq!(below("http://a:1", "http://a:1/x/"), Some("/x/"));
        assert_eq!(below("http://a:1/app/", "/app/x"), Some("/x"));
        assert_eq!(below("http://a:1", "http://a:12/x"), None);
    }

    #[test]
    fn a_request_stays_below_the_providers_url() {
        assert_eq!(target("http://a:1/app/", "/x?y=../z").unwrap(), "http://a:1/app/x?y=../z");
        assert_eq!(target("http://a:1", "/../x").unwrap(), "http://a:1/../x");
        for below in ["/../x", "/a/%2E%2e/x", "/..%2fx", "/..;/x", "@other/"] {
            assert!(target("http://a:1/app", below).is_err(), "{below}");
        }
    }
}
