//! Carrying one request to the API server as its caller, and the reply back.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE},
};
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::client::ConfigExt;
use outrigger_dial::root_cause;
use outrigger_model::kubernetes::{self, USER_PREFIX};
use outrigger_proto::v1::{AdmitCallerResponse as Verdict, RequestHead, ResponseHead};
use outrigger_tunnel::{
    Accepted, Broken, Receiver, Sender, bridge,
    headers::{self, header},
    protocol_of,
};
use percent_encoding::percent_decode_str;
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use super::{Node, created};

const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");
const IMPERSONATE_GROUP: HeaderName = HeaderName::from_static("impersonate-group");
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Well under the 90 seconds after which the API server closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the cluster has to take the last bytes of a connection that has broken.
const LAST_BYTES: Duration = Duration::from_secs(5);

type Upload = Either<Receiver, Full<Bytes>>;

/// With the operator's own credential. Unlike kube's client, it streams a body, and sends nothing twice.
pub struct ApiServer(BoxCloneSyncService<Request<Upload>, Response<Incoming>, BoxError>);

impl ApiServer {
    pub fn new(config: &kube::Config) -> kube::Result<Self> {
        let mut connector = HttpConnector::new();
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_keepalive(Some(IDLE_TIMEOUT));
        let client = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(config.rustls_https_connector_with_connector(connector)?);
        let layers = ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(config.auth_layer()?);
        Ok(Self(BoxCloneSyncService::new(layers.map_err(BoxError::from).service(client))))
    }
}

/// Answered with a `Status`, unless a reply has begun.
enum Failure {
    Refused(u16, String),
    Broken(Broken),
}

impl From<Broken> for Failure {
    fn from(broken: Broken) -> Self {
        Self::Broken(broken)
    }
}

/// Whether a pod, a service or a kubelet answers there, and not the API server.
pub fn is_proxied(path: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy();
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    parts.windows(3).any(|parts| matches!(parts, ["pods" | "services" | "nodes", _, "proxy"]))
}

/// What the audit log is to say, unless it is only a read. The query of an exec has its command.
fn for_audit(method: &Method, uri: &Uri, is_upgrade: bool) -> Option<String> {
    let (path, query) = (uri.path(), uri.query().unwrap_or_default());
    let text = match is_upgrade {
        true => format!("{method} {path}?{}", percent_decode_str(&query.replace('+', " ")).decode_utf8_lossy()),
        false if [Method::GET, Method::HEAD].contains(method) => return None,
        false => {
            // A DELETE that has a body takes its options from that alone, and an origin behind a proxy knows of none.
            let heeds_query = method != Method::DELETE && !is_proxied(path);
            let is_dry = heeds_query && query.split('&').any(|it| it == "dryRun=All");
            format!("{method} {path}{}", if is_dry { " (dry run)" } else { "" })
        }
    };
    Some(text.trim_end_matches('?').to_owned())
}

/// With nothing in it that says who is calling.
fn anonymous(head: RequestHead, body: Upload) -> Option<Request<Upload>> {
    let mut request = Request::new(body);
    let is_below_root = head.target.starts_with('/') && head.target.len() < 32 * 1024;
    *request.uri_mut() = Uri::builder().path_and_query(head.target).build().ok().filter(|_| is_below_root)?;
    // TRACE would have the operator's credential said back.
    *request.method_mut() = head.method.parse().ok().filter(|it| ![Method::CONNECT, Method::TRACE].contains(it))?;
    let headers = request.headers_mut();
    *headers = headers::from_wire(head.headers).ok()?;
    let is_claim = |name: &&HeaderName| ["impersonate-", "x-remote-"].iter().any(|it| name.as_str().starts_with(it));
    let claims: Vec<_> = headers.keys().filter(is_claim).cloned().chain([AUTHORIZATION, HOST]).collect();
    claims.into_iter().for_each(|name| _ = headers.remove(name));
    // A length that is not the body's would put the start of a request of the edge's own on a connection that is kept.
    headers.remove(CONTENT_LENGTH);
    match head.upgrade.as_str() {
        "" if head.end => {}
        "" => _ = headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
        upgrade => {
            headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
            headers.insert(UPGRADE, protocol_of(upgrade)?.parse().ok()?);
        }
    }
    Some(request)
}

impl Node {
    /// Those of a caller's groups that this operator allows.
    fn groups_of(&self, verdict: &Verdict) -> Vec<&String> {
        self.groups.iter().filter(|group| verdict.all_groups || verdict.groups.contains(group)).collect()
    }

    async fn exchange(&self, mut head: RequestHead, body: Receiver, reply: &mut Sender) -> Result<(), Failure> {
        let refused = |status, why: &str| Failure::Refused(status, why.to_owned());
        let _room = self
            .requests
            .try_acquire()
            .map_err(|_| refused(429, "the operator has all the requests that it can carry"))?;
        let signed = head.kubernetes_caller.take().unwrap_or_default();
        let caller = self.identity.verify(&signed).await;
        let caller = caller.ok_or_else(|| refused(401, "control has not signed this caller for this cluster"))?;
        let (upload, connection, name) = if created::is_worth_reading(&head) {
            let (body, created) = created::read(body).await.map_err(|why| refused(400, &why))?;
            (Either::Right(Full::new(body)), None, created.name)
        } else if head.upgrade.is_empty() {
            (Either::Left(body), None, String::new())
        } else {
            (Either::Right(Full::default()), Some(body), String::new())
        };
        let mut request = anonymous(head, upload).ok_or_else(|| refused(400, "the request cannot be passed on"))?;

        let verdict = match for_audit(request.method(), request.uri(), connection.is_some()) {
            Some(what) => {
                self.callers.record(&signed, format!("{what} {name}").trim_end().replace(char::is_control, " ")).await
            }
            None => self.callers.lately(&caller.token, &signed, false).await,
        };
        if !verdict.refusal.is_empty() {
            return Err(Failure::Refused(verdict.refusal_status as u16, verdict.refusal));
        }
        let groups = self.groups_of(&verdict);
        let user = (IMPERSONATE_USER, format!("{USER_PREFIX}{}", verdict.user));
        for (name, text) in groups.iter().map(|group| (IMPERSONATE_GROUP, (*group).clone())).chain([user]) {
            let value = HeaderValue::from_bytes(text.as_bytes())
                .map_err(|_| refused(403, "the caller's name cannot be passed on"))?;
            request.headers_mut().append(name, value);
        }
        let left_out = verdict.groups.iter().filter(|group| !groups.contains(group));
        let warnings = left_out
            .map(|group| format!("you are not in the group {group} here: this cluster's --kubectl does not name it"));
        let holds = |now: &Verdict| groups.iter().all(|group| self.groups_of(now).contains(group));
        tokio::select! {
            done = self.relay(request, connection, warnings.collect(), reply) => done,
            why = self.callers.withdrawn(&caller.token, &signed, holds) => Err(Broken::new(&why).into()),
        }
    }

    async fn relay(
        &self,
        request: Request<Upload>,
        connection: Option<Receiver>,
        warnings: Vec<String>,
        reply: &mut Sender,
    ) -> Result<(), Failure> {
        let is_of_api = !is_proxied(request.uri().path());
        let response = self.api.0.clone().oneshot(request).await;
        let response = response.map_err(|error| {
            Failure::Refused(503, format!("the cluster's API server did not answer: {}", root_cause(&*error)))
        })?;
        // The client would take it that its own credential is at fault.
        if response.status() == StatusCode::UNAUTHORIZED && is_of_api {
            return Err(Failure::Refused(503, "the cluster's API server refuses the operator's own credential".into()));
        }
        let connection = connection.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let (mut headers, end) =
            (headers::to_wire(response.headers()), connection.is_none() && response.body().is_end_stream());
        headers.extend(warnings.iter().map(|why| header("warning", kubernetes::warning(why))));
        reply.respond(ResponseHead { status: response.status().as_u16().into(), headers, end }).await?;
        Ok(match connection {
            Some(body) => {
                let upgraded = hyper::upgrade::on(response).await.map_err(|error| Broken::new(&root_cause(&error)))?;
                bridge(TokioIo::new(upgraded), reply, body).await
            }
            None if end => Ok(()),
            None => reply.pipe(response.into_body()).await,
        }?)
    }

    /// When the caller leaves, the request to the cluster is dropped.
    pub(super) async fn carry(&self, Accepted { head, body, mut reply }: Accepted) {
        let (broken, last_bytes) = (reply.broken(), if head.upgrade.is_empty() { Duration::ZERO } else { LAST_BYTES });
        let answer = async {
            match self.exchange(head, body, &mut reply).await {
                Err(Failure::Refused(status, why)) => {
                    let headers = vec![header("content-type", "application/json")];
                    reply.respond(ResponseHead { status: status.into(), headers, end: false }).await?;
                    reply.pipe(Full::<Bytes>::from(kubernetes::status(status, &why).to_string())).await
                }
                Err(Failure::Broken(broken)) => Err(broken),
                Ok(()) => Ok(()),
            }
        };
        let result = tokio::select! {
            biased;
            result = answer => result,
            () = async { broken.await; tokio::time::sleep(last_bytes).await } => Ok(()),
        };
        drop(result.map_err(|broken| reply.cancel(broken)));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_the_api_server_takes_for_a_dry_run_is_audited_as_one() {
        for (method, path, is_dry) in [
            ("PATCH", "/api/v1/namespaces/a/pods/b", true),
            ("POST", "/api/v1/namespaces/proxy/configmaps", true),
            ("DELETE", "/api/v1/namespaces/a/pods/b", false),
            ("POST", "/api/v1/namespaces/a/services/b/proxy/reset", false),
            ("POST", "/api/v1/nodes/b/%70roxy/run", false),
        ] {
            let uri = format!("{path}?dryRun=All").parse().unwrap();
            let said = super::for_audit(&method.parse().unwrap(), &uri, false).unwrap();
            assert_eq!(said.ends_with(" (dry run)"), is_dry, "{said}");
        }
    }
}
