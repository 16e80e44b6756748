//! From a listening socket to a connection that is ready for HTTP: who called, and its TLS.

use std::{io, net::SocketAddr, sync::Arc, task::Poll};

use ipnet::IpNet;
use outrigger_dial::Socket;
use outrigger_identity::tls::{ACME_PROTOCOL, OWN_CA_PROTOCOL};
use rustls::server::Acceptor;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
};
use tokio_rustls::{LazyConfigAcceptor, TlsAcceptor, server::TlsStream};

use crate::{
    Caller, Credentials, WebTls, handoff,
    peek::{peek, take_proxy_header},
};

pub struct Sockets {
    pub port: TcpListener,
    /// Where a router hands over the connections that it has accepted.
    pub handoff: Option<UnixListener>,
}

pub enum Arrival {
    Direct(TcpStream),
    Routed(UnixStream),
}

impl Sockets {
    pub async fn accept(&self) -> io::Result<Arrival> {
        let direct = async { Ok(Arrival::Direct(self.port.accept().await?.0)) };
        let Some(handoff) = &self.handoff else { return direct.await };
        tokio::select! {
            direct = direct => direct,
            routed = handoff.accept() => Ok(Arrival::Routed(routed?.0)),
        }
    }
}

impl Arrival {
    /// Only `proxies` are believed when they name another caller.
    pub async fn identify(self, proxies: &[IpNet]) -> io::Result<(TcpStream, Caller)> {
        let (mut stream, is_routed) = match self {
            Self::Direct(stream) => (stream, false),
            Self::Routed(channel) => (handoff::receive(channel).await?, true),
        };
        let _ = outrigger_dial::tune(&stream);
        // A socket for both families shows an IPv4 caller as an IPv6 one.
        let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let mut address = canonical(stream.peer_addr()?);
        if proxies.iter().any(|proxy| proxy.contains(&address.ip())) {
            address = take_proxy_header(&mut stream).await?.map_or(address, canonical);
        }
        Ok((stream, Caller { address, peer: None, secure: false, is_routed }))
    }
}

#[derive(Clone)]
pub enum Tls {
    Service(Credentials),
    Web(Arc<WebTls>),
    /// Plain HTTP, unless the caller begins a handshake.
    Offered(Credentials),
}

impl Tls {
    pub async fn is_for(&self, stream: &TcpStream) -> io::Result<bool> {
        let handshake = u8::from(rustls::ContentType::Handshake);
        let begins_one = |bytes: &[u8]| bytes.first().map_or(Poll::Pending, |first| Poll::Ready(*first == handshake));
        Ok(!matches!(self, Self::Offered(_)) || peek(stream, begins_one).await?)
    }

    /// Gives nothing if it was only a CA's challenge.
    pub async fn accept(&self, stream: TcpStream) -> io::Result<Option<TlsStream<Socket>>> {
        let stream = Socket::new(stream);
        let web = match self {
            Self::Service(credentials) => {
                return TlsAcceptor::from(credentials.server()).accept(stream).await.map(Some);
            }
            Self::Offered(credentials) => {
                return TlsAcceptor::from(credentials.web_server()).accept(stream).await.map(Some);
            }
            Self::Web(web) => web,
        };
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let name = start.client_hello().server_name().map(str::to_owned);
        if !start.client_hello().alpn().is_some_and(|protocols| protocols.eq([ACME_PROTOCOL])) {
            let wants_own_ca =
                start.client_hello().alpn().is_some_and(|mut protocols| protocols.any(|it| it == OWN_CA_PROTOCOL));
            return start.into_stream(web.choose(name.as_deref(), wants_own_ca).await).await.map(Some);
        }
        if let Some(answer) = web.challenge(&name.unwrap_or_default()).await {
            start.into_stream(answer).await?.shutdown().await?;
        }
        Ok(None)
    }
}
