//! Carrying one request to its origin, and the reply back.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING, UPGRADE},
};
use http_body_util::{Either, Empty};
use hyper::body::{Body, Incoming};
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use outrigger_dial::root_cause;
use outrigger_identity::{sealing::SealingKey, tls};
use outrigger_proto::v1::{self, RequestHead, ResponseHead};
use outrigger_telemetry::{parent_in, step};
use outrigger_tunnel::{Broken, Receiver, Seen, Sender, TCP, bridge, headers, protocol_of};
use tokio::io::{AsyncRead, AsyncWrite};

use super::dialler::Dialler;

/// Shorter than the 5 seconds after which many servers close an idle connection, so that we rarely race them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// How long an origin has to take the last bytes of a connection that has broken.
pub const LAST_BYTES: Duration = Duration::from_secs(5);

type Upload = Either<Receiver, Empty<Bytes>>;

pub struct Origin {
    provider: String,
    /// With no slash at its end.
    base: String,
    url: Uri,
    preserve_host: bool,
    authorization: Option<HeaderValue>,
    dialler: Dialler,
    client: Client<HttpsConnector<Dialler>, Upload>,
}

fn unseen(why: &str) -> Broken {
    Broken::new(why).seen(Seen::Never)
}

/// Makes a request the connection that was dialled for it.
pub async fn connect(
    dialled: io::Result<impl AsyncRead + AsyncWrite>,
    body: Receiver,
    reply: &mut Sender,
) -> Result<(), Broken> {
    let stream = dialled.map_err(|error| unseen(&format!("the origin failed: {error}")))?;
    reply.respond(ResponseHead { status: 101, ..ResponseHead::default() }).await?;
    bridge(stream, reply, body).await
}

impl Origin {
    /// Or why it cannot be served.
    pub fn new(given: &v1::Origin, sealed_token: &[u8], key: &SealingKey, dialler: &Dialler) -> Result<Self, String> {
        if !given.error.is_empty() {
            return Err(given.error.clone());
        }
        let url: Uri = given.url.parse().map_err(|error| format!("its URL cannot be read: {error}"))?;
        dialler.check(&url).map_err(|error| error.to_string())?;
        let under = |roots| tls::web_client(roots).map_err(|error| error.to_string());
        let tls = match url.scheme_str() {
            Some("https") if given.ca.is_empty() => under(tls::system_roots())?,
            Some("https") => tls::web_client_under(&given.ca).map_err(|error| format!("spec.ca: {error}"))?,
            _ => under(Arc::new(rustls::RootCertStore::empty()))?,
        };
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(256)
            // Printers, cameras and routers write heads that only a browser would take.
            .http1_ignore_invalid_headers_in_responses(true)
            .http1_allow_spaces_after_header_name_in_responses(true)
            .http1_allow_obsolete_multiline_headers_in_responses(true)
            .build(HttpsConnector::from((dialler.clone(), tls)));
        let authorization = (!sealed_token.is_empty()).then(|| {
            let token = key
                .open(sealed_token, &format!("provider/{}", given.provider))
                .map_err(|error| format!("its token: {error}"))?;
            HeaderValue::from_bytes(&[b"Bearer ", token.trim_ascii()].concat())
                .map_err(|_| "its token has a control character in it".to_owned())
        });
        Ok(Self {
            provider: given.provider.clone(),
            base: given.url.trim_end_matches('/').to_owned(),
            url,
            preserve_host: given.preserve_host,
            authorization: authorization.transpose()?,
            dialler: dialler.clone(),
            client,
        })
    }

    pub async fn reach(&self) -> io::Result<()> {
        self.dialler.dial(&self.url).await.map(drop)
    }

    /// The node's own request. It fails unless the status is 2xx or 3xx.
    pub async fn get(&self, path: &str) -> Result<Incoming, String> {
        let head = RequestHead { method: "GET".into(), target: path.into(), end: true, ..RequestHead::default() };
        let request = self.request(head, Either::Right(Empty::new()))?;
        let response = self.client.request(request).await.map_err(|error| root_cause(&error))?;
        match response.status().as_u16() {
            200..400 => Ok(response.into_body()),
            status => Err(format!("GET {path} gave {status}")),
        }
    }

    pub async fn exchange(&self, head: RequestHead, body: Receiver, reply: &mut Sender) -> Result<(), Broken> {
        let (upload, connection) = match head.upgrade.as_str() {
            // Plain bytes could ask for any path.
            TCP if self.url.path() != "/" => {
                return Err(unseen("a provider whose URL has a path is reached only over HTTP"));
            }
            TCP => return connect(self.dialler.dial(&self.url).await, body, reply).await,
            upgrade if protocol_of(upgrade).is_some() => (Either::Right(Empty::new()), Some(body)),
            "" => (Either::Left(body), None),
            _ => return Err(unseen("the node does not know that upgrade")),
        };
        let mut request = match self.request(head, upload) {
            Ok(request) => request,
            Err(why) => {
                let headers = vec![headers::header("content-type", "text/plain; charset=utf-8")];
                reply.respond(ResponseHead { status: 400, headers, end: false }).await?;
                return reply.pipe(http_body_util::Full::<Bytes>::from(why + "\n")).await;
            }
        };
        let step =
            step!(parent_in(request.headers()), "origin", otel.kind = "client", outrigger.provider = self.provider);
        step.pass_on(request.headers_mut());
        let response = self.client.request(request).await.map_err(|error| {
            let seen = if error.is_connect() { Seen::Never } else { Seen::Perhaps };
            Broken::new(&format!("the origin failed: {}", root_cause(&error))).seen(seen)
        });
        let response = response.inspect_err(|why| step.fail(why))?;
        step.set("http.response.status_code", || i64::from(response.status().as_u16()));
        drop(step);

        let connection = connection.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let end = connection.is_none() && response.body().is_end_stream();
        reply
            .respond(ResponseHead {
                status: response.status().as_u16().into(),
                headers: headers::to_wire(response.headers()),
                end,
            })
            .await?;
        match connection {
            Some(body) => {
                let upgraded = hyper::upgrade::on(response).await.map_err(|error| Broken::new(&root_cause(&error)))?;
                bridge(TokioIo::new(upgraded), reply, body).await
            }
            None if end => Ok(()),
            None => reply.pipe(response.into_body()).await,
        }
    }

    fn request(&self, head: RequestHead, body: Upload) -> Result<Request<Upload>, String> {
        let mut request = Request::new(body);
        *request.uri_mut() = target(&self.base, &head.target)?;
        *request.method_mut() = head
            .method
            .parse()
            .ok()
            .filter(|method| method != Method::CONNECT)
            .ok_or("the method cannot be passed on")?;
        // The origin would say the token back.
        if request.method() == Method::TRACE && self.authorization.is_some() {
            return Err("TRACE is not passed on with a provider's token".into());
        }
        let headers = request.headers_mut();
        *headers = headers::from_wire(head.headers).map_err(|broken| broken.to_string())?;
        let protocol = protocol_of(&head.upgrade)
            .map(HeaderValue::from_str)
            .transpose()
            .map_err(|_| "the upgrade is malformed")?;
        // The origin would take the start of the connection's next request for a body that never comes.
        if (head.end || protocol.is_some()) && headers.get(CONTENT_LENGTH).is_some_and(|length| length != "0") {
            headers.remove(CONTENT_LENGTH);
        }
        if !self.preserve_host {
            headers.remove(HOST);
        }
        if let Some(own) = &self.authorization {
            headers.insert(AUTHORIZATION, own.clone());
        }
        let mut set = |name, value| headers.append(name, HeaderValue::from_static(value));
        if head.wants_trailers {
            set(TE, "trailers");
            set(CONNECTION, "te");
        }
        if let Some(protocol) = protocol {
            set(CONNECTION, "upgrade");
            headers.insert(UPGRADE, protocol);
        } else if !head.end && !headers.contains_key(CONTENT_LENGTH) {
            // Without this, hyper takes it that a GET has no body.
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        Ok(request)
    }
}

/// A provider's URL may end in a path, and no request may climb out of that.
pub fn target(url: &str, below: &str) -> Result<Uri, &'static str> {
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

#[cfg(test)]
mod tests {
    use super::target;

    #[test]
    fn a_request_stays_below_the_providers_url() {
        assert_eq!(target("http://a:1/app/", "/x?y=../z").unwrap(), "http://a:1/app/x?y=../z");
        assert_eq!(target("http://a:1", "/../x").unwrap(), "http://a:1/../x");
        for below in ["/../x", "/a/%2E%2e/x", "/..%2fx", "/..;/x", "@other/"] {
            assert!(target("http://a:1/app", below).is_err(), "{below}");
        }
    }
}
