//! The four services and a private PostgreSQL, as separate processes on one machine. `dev` and `server` share this.

mod children;
mod exec;
mod listeners;
mod ports;
mod postgres;

use std::{
    fs::File,
    io,
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
pub use children::{OWN_PROGRAM, last_error};
pub use exec::Exec;
use http_body_util::BodyExt;
pub use listeners::{check_listeners, probe_addresses};
use outrigger_agent::users::User;
use outrigger_db::DatabaseUrl;
use outrigger_identity::{PeerRole, files, tls};
pub use ports::PortChoice;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    signal::unix::{SignalKind, signal},
};

use self::{children::Children, ports::Reserved, postgres::Postgres};
use crate::deployment::Deployment;

pub const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(50);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// Waits on a condition that nothing announces.
pub async fn until<T>(mut found: impl AsyncFnMut() -> Option<T>) -> T {
    loop {
        if let Some(found) = found().await {
            return found;
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Keeps a second stack out of a directory, for as long as the file is open. Gives nothing if one is there.
pub fn lock(dir: &Path, name: &str) -> io::Result<Option<File>> {
    files::create_private_dir(dir)?;
    let file = File::create(dir.join(name)).map_err(files::naming(dir))?;
    Ok(file.try_lock().is_ok().then_some(file))
}

/// What the `/readyz` at an address of this machine says, if it answers.
pub async fn readyz(address: SocketAddr) -> Option<Value> {
    let ask = async {
        let request = http::Request::get(format!("http://127.0.0.1:{}/readyz", address.port())).body(String::new())?;
        let (stream, tls) = (TcpStream::connect(address).await?, tls::client_for_pinned_content()?);
        let read = async |response: http::Response<_>| BodyExt::collect(response).await.map_err(io::Error::other);
        let body = outrigger_dial::exchange(stream, request, tls.into(), read).await?;
        anyhow::Ok(serde_json::from_slice(&body.to_bytes())?)
    };
    tokio::time::timeout(PROBE_TIMEOUT, ask).await.ok()?.ok()
}

pub struct Stack {
    pub deployment: Deployment,
    pub ports: Reserved,
    pub children: Children,
}

/// Why a service admits no requests, by its `/readyz`.
pub fn why_unready(readyz: Option<&Value>) -> Option<String> {
    let Some(answer) = readyz else { return Some("it does not answer".into()) };
    let parts = ["message", "detail"].into_iter().filter_map(|key| answer[key].as_str().filter(|it| !it.is_empty()));
    (answer["ready"] != true).then(|| Vec::from_iter(parts).join(": "))
}

impl Stack {
    pub fn new(deployment: Deployment, choice: PortChoice) -> anyhow::Result<Self> {
        files::create_private_dir(&deployment.path("logs"))?;
        let ports = Reserved::take(&deployment.path("ports.json"), choice)?;
        Ok(Self { ports, children: Children::new(deployment.path("logs")), deployment })
    }

    /// Does `work`, and then stops every child. Gives nothing if a signal came first.
    pub async fn run<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<Option<T>> {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let result = tokio::select! {
            result = work => result.map(Some),
            error = self.children.supervise() => Err(error),
            _ = interrupt.recv() => Ok(None),
            _ = terminate.recv() => Ok(None),
        };
        self.children.stop().await;
        result
    }

    /// Gives a superuser's URL, once the server answers. Root runs it as `user`, else as postgres or nobody.
    pub async fn start_postgres(&self, user: Option<User>) -> anyhow::Result<DatabaseUrl> {
        Postgres::find(&self.deployment, user)?.start(self.ports.postgres, &self.children).await
    }

    pub fn start_service(&self, service: PeerRole, user: Option<&User>) -> anyhow::Result<()> {
        let config = self.deployment.of(service, "config.toml");
        let arguments = vec!["serve".into(), service.as_str().into(), "--config".into(), config.into()];
        self.children.start_own(service.as_str(), arguments, user, None).context(service)
    }

    /// Waits until all four services admit requests.
    pub async fn ready(&self) -> anyhow::Result<()> {
        let began = Instant::now();
        let probes = probe_addresses(&self.deployment, self.ports.services);
        for (service, address) in PeerRole::SERVICES.into_iter().zip(probes) {
            while let Some(why) = why_unready(readyz(address).await.as_ref()) {
                if began.elapsed() > START_TIMEOUT {
                    let logs = self.deployment.path("logs");
                    bail!("{service} was not ready within {START_TIMEOUT:?}: {why}; see {}", logs.display());
                }
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(())
    }
}
