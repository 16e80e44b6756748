//! Carrying one request to its origin, and the reply back.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
};
use http_body_util::{Either, Empty};
use hyper::body::{Body, Incoming};
use hyper_util::rt::TokioIo;
use outrigger_dial::{ResetUnlessEnded, root_cause};
use outrigger_identity::{sealing::SealingKey, tls};
use outrigger_model::{Capability, names::socket_of};
use outrigger_proto::v1::{self, RequestHead, ResponseHead};
use outrigger_telemetry::{parent_in, step};
use outrigger_tunnel::{Broken, Receiver, Seen, Sender, TCP, UDP, bridge, datagrams, headers, protocol_of};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::either;

use super::{
    clients::{Address, Client, Clients, Connector, Upload},
    dialler::Dialler,
};

/// Where Anthropic's API takes its key.
const API_KEY: http::HeaderName = http::HeaderName::from_static("x-api-key");
/// How long an origin has to take the last bytes of a connection that has broken.
pub const LAST_BYTES: Duration = Duration::from_secs(5);

pub struct Origin {
    provider: String,
    /// In lower case.
    scheme: String,
    /// What a request's target comes after: a URL of HTTP, with no slash at its end.
    base: String,
    address: Address,
    preserve_host: bool,
    /// For `Authorization`.
    authorization: Option<HeaderValue>,
    dialler: Dialler,
    clients: Clients,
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
        if !given.error.is_empty() && given.needs != Capability::AnyOrigin.to_string() {
            return Err(given.error.clone());
        }
        let (scheme, rest) = given.url.trim_end_matches('/').split_once("://").ok_or("its URL cannot be read")?;
        let scheme = scheme.to_ascii_lowercase();
        let (address, base) = match socket_of(&given.url) {
            Some(path) => (dialler.check_socket(path).map(|()| Address::Path(path.into())), "http://localhost".into()),
            None => {
                let base = format!("{}://{rest}", if scheme == "https" { "https" } else { "http" });
                let url: Uri = base.parse().map_err(|error| format!("its URL cannot be read: {error}"))?;
                (dialler.check(&url).map(|()| Address::Host(url)), base)
            }
        };
        let address = address.map_err(|error| error.to_string())?;
        let tls = match &*scheme {
            "https" if given.ca.is_empty() => {
                Some(tls::web_client(tls::system_roots()).map_err(|error| error.to_string())?)
            }
            "https" => Some(tls::web_client_under(&given.ca).map_err(|error| format!("spec.ca: {error}"))?),
            _ => None,
        };
        let clients =
            Clients::new(Connector { dialler: dialler.clone(), address: address.clone(), tls: tls.map(Arc::new) });
        let authorization = (!sealed_token.is_empty()).then(|| {
            let token = key
                .open(sealed_token, &format!("provider/{}", given.provider))
                .map_err(|error| format!("its token: {error}"))?;
            HeaderValue::from_bytes(&[b"Bearer ", token.trim_ascii()].concat())
                .map_err(|_| "its token has a control character in it".to_owned())
        });
        Ok(Self {
            provider: given.provider.clone(),
            scheme,
            base,
            address,
            preserve_host: given.preserve_host,
            authorization: authorization.transpose()?,
            dialler: dialler.clone(),
            clients,
        })
    }

    pub async fn reach(&self) -> io::Result<()> {
        self.address.dial(&self.dialler).await.map(drop)
    }

    /// The node's own request. It fails unless the status is 2xx or 3xx.
    pub async fn get(&self, path: &str) -> Result<Incoming, String> {
        let head = RequestHead { method: "GET".into(), target: path.into(), end: true, ..RequestHead::default() };
        let (client, request) = self.request(head, Either::Right(Empty::new()))?;
        let response = client.request(request).await.map_err(|error| root_cause(&error))?;
        match response.status().as_u16() {
            200..400 => Ok(response.into_body()),
            status => Err(format!("GET {path} gave {status}")),
        }
    }

    pub async fn exchange(&self, head: RequestHead, body: Receiver, reply: &mut Sender) -> Result<(), Broken> {
        let (upload, connection) = match head.upgrade.as_str() {
            UDP if self.scheme == "udp" => return self.relay_datagrams(body, reply).await,
            _ if self.scheme == "udp" => return Err(unseen("a udp:// provider takes only datagrams")),
            // Plain bytes could ask for any path.
            TCP if has_path(&self.base) => {
                return Err(unseen("a provider whose URL has a path is reached only over HTTP"));
            }
            TCP => {
                return match self.address.dial(&self.dialler).await {
                    Ok(either::Either::Left(tcp)) => connect(Ok(ResetUnlessEnded::from(tcp)), body, reply).await,
                    other => connect(other, body, reply).await,
                };
            }
            upgrade if protocol_of(upgrade).is_some() => (Either::Right(Empty::new()), Some(body)),
            "" => (Either::Left(body), None),
            _ => return Err(unseen("the node does not know that upgrade")),
        };
        let (client, mut request) = match self.request(head, upload) {
            Ok(both) => both,
            Err(why) => {
                let headers = vec![headers::header("content-type", "text/plain; charset=utf-8")];
                reply.respond(ResponseHead { status: 400, headers, end: false }).await?;
                return reply.pipe(http_body_util::Full::<Bytes>::from(why + "\n")).await;
            }
        };
        let step =
            step!(parent_in(request.headers()), "origin", otel.kind = "client", outrigger.provider = self.provider);
        step.pass_on(request.headers_mut());
        let response = client.request(request).await.map_err(|error| {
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

    async fn relay_datagrams(&self, body: Receiver, reply: &mut Sender) -> Result<(), Broken> {
        let Address::Host(url) = &self.address else { return Err(unseen("it has no address")) };
        let socket =
            self.dialler.dial_udp(url).await.map_err(|error| unseen(&format!("the origin failed: {error}")))?;
        let (ours, theirs) = tokio::io::duplex(datagrams::MAX_BYTES);
        tokio::join!(connect(Ok(ours), body, reply), datagrams::relay(theirs, socket)).0
    }

    /// With the client that is to send it.
    fn request(&self, head: RequestHead, body: Upload) -> Result<(Arc<Client>, Request<Upload>), String> {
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
        let kind = headers.get(CONTENT_TYPE).map_or(&b""[..], HeaderValue::as_bytes);
        let is_grpc = kind == b"application/grpc" || kind.starts_with(b"application/grpc+");
        // HTTP/2 has no upgrades.
        let is_http1 = protocol.is_some() || !(is_grpc || ["https", "h2c"].contains(&&*self.scheme));
        // Nor has it a Host beside the authority.
        let host = if is_http1 && self.preserve_host { None } else { headers.remove(HOST) };
        if let Some(own) = &self.authorization {
            headers.insert(AUTHORIZATION, own.clone());
            if headers.contains_key("anthropic-version")
                && let Ok(mut key) = HeaderValue::from_bytes(&own.as_bytes()["Bearer ".len()..])
            {
                key.set_sensitive(true);
                headers.insert(API_KEY, key);
            }
        }
        let mut set = |name, value| headers.append(name, HeaderValue::from_static(value));
        if head.wants_trailers {
            set(TE, "trailers");
            // For HTTP/2, hyper would drop the header that this names.
            if is_http1 {
                set(CONNECTION, "te");
            }
        }
        if let Some(protocol) = protocol {
            set(CONNECTION, "upgrade");
            headers.insert(UPGRADE, protocol);
        } else if !head.end && !headers.contains_key(CONTENT_LENGTH) {
            // Without this, hyper takes it that a GET has no body.
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        if let Some(host) = host.filter(|_| self.preserve_host) {
            let mut parts = request.uri().clone().into_parts();
            parts.authority = Some(host.as_bytes().try_into().map_err(|_| "the host is malformed")?);
            *request.uri_mut() = Uri::from_parts(parts).map_err(|_| "the host is malformed")?;
        }
        Ok((if is_http1 { self.clients.http1.clone() } else { self.clients.http2() }, request))
    }
}

fn has_path(base: &str) -> bool {
    base.matches('/').count() > 2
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
    if !below.starts_with('/') || (has_path(base) && climbs()) {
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
