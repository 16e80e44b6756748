//! The HTTP clients of one origin. Whatever host a request names, they dial that origin.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::Uri;
use http_body_util::{Either, Empty};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::legacy::{
        self,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use outrigger_dial::{bare, within_timeout};
use outrigger_tunnel::Receiver;
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsConnector;
use tokio_util::either;

use super::dialler::Dialler;

/// Shorter than the 5 seconds after which many servers close an idle connection, so that we rarely race them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Servers take at least 100 on one connection of HTTP/2, and would make the rest wait behind streams that never end.
const STREAMS: usize = 96;
/// The connection's window holds those of all its streams, so that a caller who stalls holds up no other.
const STREAM_WINDOW: u32 = 1024 * 1024;

pub type Upload = Either<Receiver, Empty<Bytes>>;
pub type Client = legacy::Client<Connector, Upload>;

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

/// Where an origin listens.
#[derive(Clone)]
pub enum Address {
    Host(Uri),
    Path(String),
}

impl Address {
    pub async fn dial(&self, dialler: &Dialler) -> io::Result<either::Either<TcpStream, UnixStream>> {
        Ok(match self {
            Self::Host(url) => either::Either::Left(dialler.dial(url).await?),
            Self::Path(path) => either::Either::Right(dialler.dial_socket(path).await?),
        })
    }
}

#[derive(Clone)]
pub struct Connector {
    pub dialler: Dialler,
    pub address: Address,
    pub tls: Option<Arc<ClientConfig>>,
}

impl tower::Service<Uri> for Connector {
    type Response = Dialled;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Dialled>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self { dialler, address, tls } = self.clone();
        async move {
            let socket = address.dial(&dialler).await?;
            let (Some(tls), Address::Host(url)) = (tls, address) else {
                return Ok(Dialled { socket: TokioIo::new(Box::new(socket)), is_http2: false });
            };
            let name = bare(url.host().unwrap_or_default()).to_owned().try_into().map_err(io::Error::other)?;
            let secured = within_timeout(TlsConnector::from(tls).connect(name, socket)).await?;
            let is_http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok(Dialled { socket: TokioIo::new(Box::new(secured)), is_http2 })
        }
        .boxed()
    }
}

pub struct Dialled {
    socket: TokioIo<Box<dyn Socket>>,
    is_http2: bool,
}

impl Connection for Dialled {
    fn connected(&self) -> Connected {
        if self.is_http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl Read for Dialled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl Write for Dialled {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

fn client(connector: Connector, is_only_http2: bool) -> Arc<Client> {
    let client = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(256)
        // Printers, cameras and routers write heads that only a browser would take.
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http2_only(is_only_http2)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(STREAMS as u32 * STREAM_WINDOW)
        .http2_max_header_list_size(256 * 1024)
        .build(connector);
    Arc::new(client)
}

pub struct Clients {
    pub http1: Arc<Client>,
    /// It offers HTTP/2 too, if there is TLS.
    offering: Connector,
    /// Each has one connection of HTTP/2, and is held by each request on that.
    http2: Mutex<Vec<Arc<Client>>>,
}

impl Clients {
    pub fn new(connector: Connector) -> Self {
        let mut offering = connector.clone();
        offering
            .tls
            .iter_mut()
            .for_each(|tls| Arc::make_mut(tls).alpn_protocols = vec![b"h2".into(), b"http/1.1".into()]);
        Self { http1: client(connector, false), offering, http2: Mutex::default() }
    }

    /// With TLS, it falls back on HTTP/1.1. Hold it until the reply has ended.
    pub fn http2(&self) -> Arc<Client> {
        let mut all = self.http2.lock();
        all.iter().find(|client| Arc::strong_count(client) <= STREAMS).cloned().unwrap_or_else(|| {
            let another = client(self.offering.clone(), self.offering.tls.is_none());
            all.push(another.clone());
            another
        })
    }
}
