//! Accepting connections, for gRPC and for HTTP.

use std::{convert::Infallible, error::Error, io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use anyhow::anyhow;
use futures::future::BoxFuture;
use http::{Request, Response};
use hyper::body::{Body, Incoming};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use outrigger_dial as dial;
use outrigger_identity::{Peer, tls::TUNNEL_PROTOCOL};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpSocket,
    sync::Notify,
};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::{
    Credentials, Lifecycle, WebTls,
    accept::{Sockets, Tls},
    connection_limit::{ConnectionLimiter, Place},
    gather::Gathering,
    handoff,
    tasks::until,
};

/// How long a connection may take over its handshake, or over the head of a request.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;
const STREAMS_PER_CONNECTION: u32 = 4096;
const PROBE_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 64 * 1024;

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub address: SocketAddr,
    /// From a certificate that TLS has verified.
    pub peer: Option<Peer>,
    pub secure: bool,
    /// A router chose the listener, by the name in the handshake.
    pub is_routed: bool,
}

/// In a reply's extensions: its connection is to take no more requests, so that the caller dials another replica.
#[derive(Clone, Copy)]
pub(crate) struct Farewell;

type BareTunnels = Arc<dyn Fn(Peer, dial::Secured) -> BoxFuture<'static, ()> + Send + Sync>;

pub struct Listener {
    sockets: Sockets,
    tls: Option<Tls>,
    /// If not the service's.
    limiter: Option<ConnectionLimiter>,
    gathers: bool,
    bare_tunnels: Option<BareTunnels>,
    closing: Option<CancellationToken>,
}

impl Listener {
    /// `section` is the one of the config that gave the address, and names the socket in `connections.handoff_dir`.
    pub fn bind(lifecycle: &Lifecycle, section: &str, address: SocketAddr) -> anyhow::Result<Self> {
        let setting = format!("{section}.listen");
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let port = bind().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => anyhow!("{address} is in use; stop what listens there, or change {setting}"),
            _ => anyhow!("cannot listen on {address} ({setting}): {error}"),
        })?;
        let handoff = lifecycle.handoff_dir.as_ref().map(|dir| {
            handoff::listen(&dir.join(section))
                .map_err(|error| anyhow!("cannot listen in {} (connections.handoff_dir): {error}", dir.display()))
        });
        let sockets = Sockets { port, handoff: handoff.transpose()? };
        Ok(Self { sockets, tls: None, limiter: None, gathers: false, bare_tunnels: None, closing: None })
    }

    pub fn with_tls(self, tls: Option<Arc<WebTls>>) -> Self {
        Self { tls: tls.map(Tls::Web), ..self }
    }

    /// One that has no TLS also takes that, with the service's own certificate. kubectl sends a token in no other way.
    pub fn offering_tls(self, credentials: &Credentials) -> Self {
        Self { tls: self.tls.or_else(|| Some(Tls::Offered(credentials.clone()))), ..self }
    }

    pub(crate) fn with_credentials(self, credentials: &Credentials) -> Self {
        Self { tls: Some(Tls::Service(credentials.clone())), ..self }
    }

    /// For TLS connections on which many streams each send a little at the same time.
    pub fn gathering(self) -> Self {
        Self { gathers: true, ..self }
    }

    /// `carry` gets each connection that asks for a tunnel of bare TLS, and has shown a certificate.
    pub fn with_bare_tunnels<F>(self, carry: impl Fn(Peer, dial::Secured) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self { bare_tunnels: Some(Arc::new(move |peer, stream| Box::pin(carry(peer, stream)))), ..self }
    }

    /// For the probes, which must answer when the service has all the connections that it can hold.
    pub(crate) fn apart(self) -> Self {
        Self { limiter: Some(ConnectionLimiter::for_passers_by(PROBE_CONNECTIONS)), ..self }
    }

    /// Gives what closes it ahead of the stop's last step. Requests in flight still finish.
    pub fn closer(&mut self, lifecycle: &Lifecycle) -> CancellationToken {
        self.closing.get_or_insert_with(|| lifecycle.closing.child_token()).clone()
    }

    pub fn serve_router(self, lifecycle: &Lifecycle, router: axum::Router) {
        self.serve(lifecycle, move |caller, mut request| {
            request.extensions_mut().insert(caller);
            let router = router.clone();
            async move { router.oneshot(request).await.unwrap_or_else(|never| match never {}) }
        });
    }

    /// Answers requests until the last step of the service's stop.
    pub fn serve<H, F, B>(mut self, lifecycle: &Lifecycle, handle: H)
    where
        H: Fn(Caller, Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        let (connections, closing) = (lifecycle.connections.clone(), self.closer(lifecycle));
        let closed = closing.clone();
        let http = Arc::new(Protocols::new(lifecycle.timeouts));
        let limiter = self.limiter.take().unwrap_or_else(|| lifecycle.limiter.clone());
        let proxies = lifecycle.proxies.clone();
        let accept = async move {
            loop {
                let arrival = match self.sockets.accept().await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        // Most likely the process is out of files, and accepting again at once would spin.
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                let Some(place) = limiter.enter().await else {
                    tracing::debug!("a connection is over connections.limit");
                    continue;
                };
                let (http, handle, closing) = (http.clone(), handle.clone(), closing.clone());
                let (tls, gathers, proxies) = (self.tls.clone(), self.gathers, proxies.clone());
                let (evicted, bare_tunnels) = (place.evicted.clone(), self.bare_tunnels.clone());
                connections.spawn(until(evicted, async move {
                    let identify = async {
                        let (stream, caller) = arrival.identify(&proxies).await?;
                        let tls = match tls {
                            Some(tls) if tls.is_for(&stream).await? => Some(tls),
                            _ => None,
                        };
                        io::Result::Ok((stream, caller, tls))
                    };
                    let Ok(Ok((stream, caller, tls))) = tokio::time::timeout(HANDSHAKE_TIMEOUT, identify).await else {
                        return;
                    };
                    let Some(tls) = tls else { return converse(&http, stream, caller, handle, closing, place).await };
                    // It gave up while it waited to be accepted, and a handshake would only make the next one late too.
                    if dial::Path::of(&stream).is_ok_and(|path| path.has_peer_left) {
                        return;
                    }
                    let address = caller.address;
                    // Boxed, so that a connection does not keep the room that its handshake took.
                    match tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(tls.accept(stream))).await {
                        Ok(Ok(Some(stream))) => {
                            let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                            let caller =
                                Caller { peer: leaf.and_then(|leaf| Peer::claimed_by(leaf)), secure: true, ..caller };
                            if stream.get_ref().1.alpn_protocol() != Some(TUNNEL_PROTOCOL) {
                                converse(&http, Gathering::new(stream, gathers), caller, handle, closing, place).await;
                            } else if let Some((carry, peer)) = bare_tunnels.zip(caller.peer) {
                                place.settle();
                                closing.run_until_cancelled(carry(peer, stream.into())).await;
                            }
                        }
                        Ok(Ok(None)) => {}
                        Ok(Err(error)) => tracing::debug!(%address, %error, "a handshake failed"),
                        Err(_) => tracing::debug!(%address, "a handshake took too long"),
                    }
                }));
                // Those that have begun go first. So when a whole fleet dials, it waits in the kernel's queue, and no
                // more handshakes begin than there is CPU to finish.
                tokio::task::yield_now().await;
            }
        };
        lifecycle.connections.spawn(async move { _ = closed.run_until_cancelled(accept).await });
    }
}

struct Protocols {
    /// With HTTP/2's smaller windows, which bound what it can send that nobody reads.
    for_stranger: auto::Builder<TokioExecutor>,
    /// The streams of services and machines bound themselves.
    for_peer: auto::Builder<TokioExecutor>,
}

impl Protocols {
    fn new(timeouts: dial::Timeouts) -> Self {
        let mut for_stranger = auto::Builder::new(TokioExecutor::new());
        for_stranger
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(6 * HANDSHAKE_TIMEOUT)
            .max_buf_size(4 * MAX_HEAD_BYTES);
        for_stranger
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(timeouts.ping())
            .keep_alive_timeout(timeouts.ping())
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_frame_size(dial::FRAME);
        let mut for_peer = for_stranger.clone();
        for_peer.http2().initial_stream_window_size(dial::WINDOW).initial_connection_window_size(2 * dial::WINDOW);
        Self { for_stranger, for_peer }
    }
}

async fn converse<H, F, B>(
    http: &Protocols,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    caller: Caller,
    handle: H,
    closing: CancellationToken,
    place: Place,
) where
    H: Fn(Caller, Request<Incoming>) -> F + Send + Sync + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (asked, closing) = (Arc::new(Notify::new()), closing.child_token());
    let service = hyper::service::service_fn({
        let (asked, closing) = (asked.clone(), Arc::new(closing.clone()));
        move |request| {
            asked.notify_one();
            let (response, closing) = (handle(caller, request), closing.clone());
            async move {
                let response = response.await;
                response.extensions().get::<Farewell>().inspect(|_| closing.cancel());
                Ok::<_, Infallible>(response)
            }
        }
    });
    let http = if caller.peer.is_some() { &http.for_peer } else { &http.for_stranger };
    let mut connection = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    // A stranger who never asks for anything may not keep a connection.
    let unwanted = async {
        if caller.peer.is_some() || tokio::time::timeout(HANDSHAKE_TIMEOUT, asked.notified()).await.is_ok() {
            place.settle();
            closing.cancelled().await;
        }
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = unwanted => connection.as_mut().graceful_shutdown(),
    }
    // The stop's last step bounds the others.
    let timeout = if closing.is_cancelled() { Duration::MAX } else { HANDSHAKE_TIMEOUT };
    let _ = tokio::time::timeout(timeout, connection).await;
}
