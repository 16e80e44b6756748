//! Acting as one of the stack's own processes, with its keys.

use std::{net::Ipv4Addr, sync::Arc};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use outrigger_client::{Client, NewToken, Role};
use outrigger_identity::{PeerRole, authority::KeyedCertificate, tls};
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};
use tonic::{Status, service::Routes, transport::Channel};
use tower::ServiceExt;

use crate::{Stack, in_time};

impl Stack {
    pub fn service_keys(&self, role: PeerRole) -> KeyedCertificate {
        let pem = self.read(&format!("{role}/tls.pem"));
        KeyedCertificate { certificate: pem.clone(), key: pem }
    }

    /// The `machine.json` of an agent's directory.
    pub fn machine_record(dir: impl AsRef<std::path::Path>) -> Value {
        serde_json::from_slice(&std::fs::read(dir.as_ref().join("machine.json")).expect("a joined agent"))
            .expect("JSON")
    }

    pub fn machine_keys(dir: impl AsRef<std::path::Path>) -> KeyedCertificate {
        let certificate = Self::machine_record(&dir)["certificate"].as_str().expect("a certificate").to_owned();
        KeyedCertificate { certificate, key: std::fs::read_to_string(dir.as_ref().join("machine.key")).expect("a key") }
    }

    pub fn dial(&self, service: PeerRole, own: Option<&KeyedCertificate>) -> Channel {
        let config = Arc::new(tls::client(&self.read("ca.pem"), service, own).expect("a TLS config"));
        outrigger_dial::channel(
            &self.fact(&format!("/processes/{service}/grpc")),
            outrigger_dial::Route::Direct,
            move || config.clone(),
        )
        .expect("a channel")
    }

    /// A new token's secret. An empty project is the default one, and an empty cluster is all.
    pub async fn token(&self, role: Role, project: &str, cluster: &str) -> String {
        let mut new = NewToken::new(role);
        new.cluster = cluster.into();
        self.client.clone().in_project(project).create_token(new).await.expect("a token").1
    }

    /// The secret of a token that `token create` makes with these flags.
    pub async fn token_with(&self, flags: &[&str]) -> String {
        self.cli(&[&["token", "create"], flags].concat()).await.ok().trim().to_owned()
    }

    pub fn spawn_as(&self, token: &str, arguments: &[&str]) -> crate::Process {
        crate::Process::start(self.command(arguments).env("OUTRIGGER_TOKEN", token))
    }

    /// Runs a command line, whose words have no spaces, with another token.
    pub async fn cli_as(&self, token: &str, line: &str) -> crate::Finished {
        self.spawn_as(token, &line.split(' ').collect::<Vec<_>>()).finish().await
    }

    /// A client with connections of its own.
    pub fn client_as(&self, token: &str) -> Client {
        Client::new(outrigger_client::Config::read(self.path("cli.toml")).expect("a config").with_token(token))
            .expect("a client")
    }
}

/// Calls any method with one encoded message, and gives the first message of its answer, or its refusal.
pub async fn call(channel: Channel, path: &str, token: Option<&str>, message: &[u8]) -> Result<Bytes, Status> {
    let body = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
    let mut request = http::Request::post(path).header("content-type", "application/grpc").header("te", "trailers");
    if let Some(token) = token {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    let request = request.body(tonic::body::Body::new(Full::from(body))).expect("a request");
    let (head, mut body) =
        in_time(path, channel.oneshot(request)).await.map_err(|error| Status::from_error(error.into()))?.into_parts();
    if let Some(status) = Status::from_header_map(&head.headers) {
        return Err(status);
    }
    match in_time(path, body.frame()).await.transpose()?.map(data_or_status) {
        Some(Ok(data)) => Ok(data.slice(5.min(data.len())..)),
        Some(Err(status)) if status.code() != tonic::Code::Ok => Err(status),
        _ => Ok(Bytes::new()),
    }
}

fn data_or_status(frame: hyper::body::Frame<Bytes>) -> Result<Bytes, Status> {
    frame.into_data().map_err(|frame| {
        frame.trailers_ref().and_then(Status::from_header_map).unwrap_or_else(|| Status::unknown("no status"))
    })
}

/// A server of the test's own, which has taken over a service: it has that one's keys, and is advertised in its place.
pub struct Impostor {
    listener: Option<TcpListener>,
    pub address: String,
    server: JoinSet<()>,
}

impl Impostor {
    pub async fn bind() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a port");
        Self {
            address: listener.local_addr().expect("its address").to_string(),
            listener: Some(listener),
            server: JoinSet::new(),
        }
    }

    pub fn serve(&mut self, stack: &Stack, own: &KeyedCertificate, routes: Routes) {
        let config =
            tls::server(own, &stack.read("ca.pem"), &stack.read("control/machines-ca.pem")).expect("a TLS config");
        self.listen(config, routes.into_axum_router());
    }

    /// Serves HTTPS, to anyone.
    pub fn serve_web(&mut self, own: &KeyedCertificate, router: axum::Router) {
        self.listen(tls::web_server(own).expect("a TLS config"), router);
    }

    fn listen(&mut self, config: tokio_rustls::rustls::ServerConfig, routes: axum::Router) {
        let (tls, listener) =
            (tokio_rustls::TlsAcceptor::from(Arc::new(config)), self.listener.take().expect("it serves once"));
        self.server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, service) = (tls.accept(stream), TowerToHyperService::new(routes.clone()));
                connections.spawn(async move {
                    let Ok(stream) = handshake.await else { return };
                    let _ = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service)
                        .await;
                });
            }
        });
    }
}
