//! Outbound connections: gRPC channels over our own TLS, and how soon to try again. This crate is not public.

mod failure;
mod fetch;
mod path;
mod proxy;
mod resend;
mod reset;
mod retry;
mod socket;
mod timeouts;

use std::{error::Error, io, sync::Arc};

pub use failure::Failure;
pub use fetch::{exchange, fetch};
use http::{Uri, uri::Authority};
use hyper_util::rt::TokioIo;
pub use path::{Path, slows_on_loss, tune};
pub use proxy::{Route, addresses, is_loopback};
pub use resend::Resending;
pub use reset::ResetUnlessEnded;
pub use retry::Backoff;
use rustls::{ClientConfig, pki_types::ServerName};
pub use socket::Socket;
pub use timeouts::Timeouts;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

/// HTTP/2's own flow control is kept wide, since the protocols above it bound what is in flight.
pub const WINDOW: u32 = 16 * 1024 * 1024;
pub const FRAME: u32 = 64 * 1024;

/// Either end of a connection whose handshake is done.
pub type Secured = tokio_rustls::TlsStream<Socket>;

/// How a channel connects. A route alone gives the usual.
#[derive(Clone, Copy, Debug)]
pub struct Dialling {
    pub route: Route,
    /// HTTP/2's, for the whole connection.
    pub window: u32,
    /// What the server's certificate must name, if not the host that is dialled.
    pub name: Option<&'static str>,
    pub timeouts: Timeouts,
}

impl From<Route> for Dialling {
    fn from(route: Route) -> Self {
        Self { route, window: 2 * WINDOW, name: None, timeouts: Timeouts::default() }
    }
}

/// A channel to `HOST:PORT` with a connection of its own, made on first use and again after a break.
/// `tls` is asked for each connection, so that a renewed certificate is used from then on.
pub fn channel(
    address: &str,
    how: impl Into<Dialling>,
    tls: impl Fn() -> Arc<ClientConfig> + Send + Sync + 'static,
) -> io::Result<Channel> {
    let how @ Dialling { window, timeouts, .. } = how.into();
    let authority = parse_address(address)?;
    let uri = |scheme| {
        Uri::builder().scheme(scheme).authority(authority.clone()).path_and_query("/").build().map_err(io::Error::other)
    };
    // tonic must not see https as the target, or it would want to do the TLS itself.
    let endpoint = Endpoint::from(uri("http")?)
        .origin(uri("https")?)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(window)
        .max_frame_size(FRAME)
        .http2_keep_alive_interval(timeouts.ping())
        .keep_alive_timeout(timeouts.ping())
        .keep_alive_while_idle(true);
    Ok(endpoint.connect_with_connector_lazy(tower::service_fn(move |_: Uri| {
        let (authority, tls) = (authority.clone(), tls());
        async move { connect(&authority, how, tls).await.map(TokioIo::new) }
    })))
}

/// One connection, with its handshake done.
pub async fn connect(authority: &Authority, how: Dialling, tls: Arc<ClientConfig>) -> io::Result<TlsStream<Socket>> {
    let (host, port) = (authority.host(), authority.port_u16().unwrap_or(443));
    let connect = async { secure(how.route.connect(host, port).await?, how.name.unwrap_or(host), tls).await };
    let connected = within(how.timeouts, connect).await;
    connected
        .map_err(|error| io::Error::new(error.kind(), format!("cannot connect to {authority}: {}", advised(&error))))
}

/// A failure to connect, with what to do about it.
pub fn advised(error: &io::Error) -> String {
    use rustls::CertificateError::{ExpiredContext, NotValidYetContext};
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
            "its certificate is from an unknown CA; if the server's CA was replaced, log in or join again".into()
        }
        Some(rustls::Error::InvalidCertificate(NotValidYetContext { .. })) => {
            "its certificate is not valid yet, so this machine's clock is behind or the server's is ahead; set the clock".into()
        }
        Some(rustls::Error::InvalidCertificate(ExpiredContext { .. })) => {
            "its certificate has expired, or this machine's clock is ahead; set the clock, or renew it on the server".into()
        }
        _ => error.to_string(),
    }
}

/// Checks that `address` is `HOST:PORT`.
pub fn parse_address(address: &str) -> io::Result<Authority> {
    let authority = address.parse::<Authority>().ok().filter(|authority| authority.port().is_some());
    authority.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is not HOST:PORT")))
}

pub async fn secure(stream: TcpStream, host: &str, tls: Arc<ClientConfig>) -> io::Result<TlsStream<Socket>> {
    let name = ServerName::try_from(bare(host).to_owned()).map_err(io::Error::other)?;
    TlsConnector::from(tls).connect(name, Socket::new(stream)).await
}

/// Bounds the making of a connection.
pub async fn within_timeout<T>(connect: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    within(Timeouts::default(), connect).await
}

async fn within<T>(timeouts: Timeouts, connect: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(timeouts.connect(), connect).await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
}

/// A URL's host, without the brackets of an IPv6 address.
pub fn bare(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

/// Whether the same call may work later: the service said so, or the connection failed.
pub fn is_transient(status: &Status) -> bool {
    status.code() == Code::Unavailable || is_transport(status)
}

/// Whether the connection failed, so that the error is not the service's own answer.
pub fn is_transport(status: &Status) -> bool {
    // tonic gives no source when a reply stops short, as it does if a stream is reset with no error.
    let cut_short =
        ["protocol error: missing grpc-status trailer", "Unexpected EOF decoding stream", "Missing response message"];
    status.source().is_some() || cut_short.iter().any(|start| status.message().starts_with(start))
}

/// An error in a line that people can read.
pub fn explain(status: &Status) -> String {
    if is_transport(status) { root_cause(status) } else { status.message().to_owned() }
}

/// The innermost cause of an error. The layers around it only say that they are layers.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string();
    // rustls words this for programmers, and h2 passes on only its text.
    if cause.contains("close_notify") { "the connection closed".into() } else { cause }
}

#[cfg(test)]
mod tests {
    use tonic::{
        Streaming,
        codec::{DecodeBuf, Decoder},
    };

    use super::*;

    struct Unread;

    impl Decoder for Unread {
        type Item = ();
        type Error = Status;

        fn decode(&mut self, _: &mut DecodeBuf<'_>) -> Result<Option<()>, Status> {
            Ok(Some(()))
        }
    }

    #[tokio::test]
    async fn a_reply_that_stops_short_is_a_break_and_no_answer() {
        for body in ["", "\0\0\0\0\x09half"] {
            let mut reply = Streaming::new_response(Unread, body.to_owned(), http::StatusCode::OK, None, None);
            let status = reply.message().await.expect_err("it has no end");
            assert!(is_transient(&status), "{status:?}");
        }
        assert!(!is_transient(&Status::internal("a stored value cannot be read")));
    }
}
