//! Lets all listeners share one port. It reads the name in each TLS handshake, and hands the connection to the listener
//! of that name. It holds no key.

use std::{
    convert::Infallible,
    io,
    path::PathBuf,
    sync::Arc,
    task::{
        Poll::{self, Pending, Ready},
        ready,
    },
    time::Duration,
};

use prometheus_client::metrics::gauge::Gauge;
use rustls::server::Acceptor;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use crate::{
    Tasks,
    connection_limit::ConnectionLimiter,
    handoff,
    listener::HANDSHAKE_TIMEOUT,
    peek::{peek, proxy_header},
    tasks::until,
};

/// The router holds a connection only until it is handed over.
const MAX_CONNECTIONS: usize = 4096;
const PAUSE: Duration = Duration::from_millis(100);
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
const NOT_TLS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: text/plain\r\n\r\n\
                         This port speaks TLS. Use https://\n";

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    /// With the name that it asks for, in lower case.
    Tls(Option<String>),
    Other,
}

/// A PROXY header is only passed over. The service decides whether to believe it.
pub fn opening(bytes: &[u8]) -> Poll<Opening> {
    let mut rest = &bytes[ready!(proxy_header(bytes)).0..];
    if rest.first().is_some_and(|first| *first != HANDSHAKE) {
        return Ready(Opening::Other);
    }
    let mut acceptor = Acceptor::default();
    while !rest.is_empty() {
        match acceptor.read_tls(&mut rest).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => {}
            Ok(Ok(Some(hello))) => return Ready(Opening::Tls(hello.client_hello().server_name().map(str::to_owned))),
            // A listener sends the proper alert.
            _ => return Ready(Opening::Tls(None)),
        }
    }
    Pending
}

async fn pass_on(mut stream: TcpStream, socket_of: &impl Fn(Option<&str>) -> PathBuf) -> io::Result<()> {
    let Opening::Tls(name) = peek(&stream, opening).await? else {
        stream.write_all(NOT_TLS).await?;
        stream.shutdown().await?;
        // Closing with a request unread would reset the connection, and lose the reply.
        return tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop);
    };
    let socket = socket_of(name.as_deref());
    // The callers of a service that is restarting wait for it.
    while handoff::send(&stream, &socket).await.is_err() {
        sleep(PAUSE).await;
    }
    Ok(())
}

/// `socket_of` gives the listener's socket, in its service's `connections.handoff_dir`, for a name.
pub async fn route(
    listener: TcpListener,
    socket_of: impl Fn(Option<&str>) -> PathBuf + Send + Sync + 'static,
) -> Infallible {
    let (tasks, socket_of) = (Tasks::new(), Arc::new(socket_of));
    let limiter = ConnectionLimiter::new(MAX_CONNECTIONS, Gauge::default());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        let (Some(place), socket_of) = (limiter.enter().await, socket_of.clone()) else { continue };
        tasks.spawn(until(place.evicted.clone(), async move {
            let _ = timeout(HANDSHAKE_TIMEOUT, pass_on(stream, &*socket_of)).await;
            drop(place);
        }));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn hello(name: &str) -> Vec<u8> {
        let mut config = outrigger_identity::tls::client_for_pinned_content().unwrap();
        config.max_fragment_size = Some(64);
        let mut client = rustls::ClientConnection::new(config.into(), name.to_owned().try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    #[test]
    fn the_name_is_read_only_from_a_whole_hello() {
        for header in [&b""[..], b"PROXY TCP4 192.0.2.7 192.0.2.1 4711 443\r\n"] {
            let bytes = [header, &hello("Watch.Example.com")].concat();
            assert!((0..bytes.len()).all(|cut| opening(&bytes[..cut]).is_pending()));
            assert_eq!(opening(&bytes), Ready(Opening::Tls(Some("watch.example.com".into()))));
        }
        assert_eq!(opening(&hello("192.0.2.1")), Ready(Opening::Tls(None)));
        assert_eq!(opening(b"GET / HTTP/1.1\r\n"), Ready(Opening::Other));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_opening_never_panics(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
            let mut bytes = [&b"PROXY UNKNOWN\r\n"[..], &hello("example.com")].concat();
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            let _ = opening(&bytes);
        }
    }
}
