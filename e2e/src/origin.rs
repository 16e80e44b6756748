//! A web server on loopback, and a client for one.

use std::net::Ipv4Addr;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::in_time;

pub struct Origin {
    pub url: String,
    _server: AbortOnDropHandle<()>,
}

impl Origin {
    pub async fn serve(router: axum::Router) -> Self {
        Self::on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a port"), router)
    }

    pub fn on(listener: TcpListener, router: axum::Router) -> Self {
        let url = format!("http://{}", listener.local_addr().expect("its address"));
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serve(stream, router.clone()));
            }
        });
        Self { url, _server: AbortOnDropHandle::new(server) }
    }

    /// On a unix socket. `router` gets the caller's process id, so that one URL can stand for a box behind each agent.
    pub fn at_socket(path: &str, router: impl Fn(u32) -> axum::Router + Send + 'static) -> Self {
        let listener = UnixListener::bind(path).expect("a socket");
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let caller = stream.peer_cred().ok().and_then(|caller| caller.pid()).expect("the caller's process");
                connections.spawn(serve(stream, router(caller.unsigned_abs())));
            }
        });
        Self { url: format!("unix://{path}"), _server: AbortOnDropHandle::new(server) }
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: axum::Router) {
    let service = TowerToHyperService::new(router);
    _ = auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await;
}

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

/// Sends one request on a connection of its own, and reads the whole reply.
pub async fn send(request: http::request::Builder, body: impl Into<Body>) -> anyhow::Result<Reply> {
    in_time("a reply", async {
        let (parts, body) =
            Client::builder(TokioExecutor::new()).build_http().request(request.body(body.into())?).await?.into_parts();
        Ok(Reply { status: parts.status, headers: parts.headers, body: body.collect().await?.to_bytes() })
    })
    .await
}

/// The same, for a reply that may never end.
pub async fn status_of(request: http::request::Builder, body: impl Into<Body>) -> StatusCode {
    let reply =
        Client::builder(TokioExecutor::new()).build_http().request(request.body(body.into()).expect("a request"));
    in_time("a reply", reply).await.expect("a reply").status()
}

/// Bytes of every value, in which no block of a frame's size repeats.
pub fn pattern(length: usize) -> Bytes {
    let block: Vec<u8> = (0..1_000_003_u64)
        .map(|index| (index.wrapping_mul(index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect();
    Bytes::from(block.repeat(length.div_ceil(block.len()))).slice(..length)
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&outrigger_identity::sha256(bytes))
}
