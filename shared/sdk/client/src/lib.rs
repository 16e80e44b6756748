//! A client for Outrigger.
//!
//! ```no_run
//! use futures::TryStreamExt;
//! use outrigger_client::{Client, LogEvent, NewRun, kinds::RunSpec};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::from_env()?;
//! let run = client.submit(NewRun::new(&RunSpec::command(["uname", "-a"]))).await?;
//! let mut logs = client.logs(&run.name, true);
//! while let Some(event) = logs.try_next().await? {
//!     match event {
//!         LogEvent::Stdout(data) => print!("{}", String::from_utf8_lossy(&data)),
//!         LogEvent::Ended(run) => println!("{}", run.phase()),
//!         _ => {}
//!     }
//! }
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod access;
mod alerts;
mod architectures;
mod artifacts;
mod config;
mod error;
mod machines;
mod mirror;
mod nodes;
mod people;
mod releases;
mod resources;
mod runs;
mod sets;
mod ssh;
mod status;
mod watch;
mod workflows;

use std::{sync::Arc, time::Duration};

pub use access::{AuditSearch, Identity, NewJoinToken, NewToken};
pub use artifacts::ArtifactEvent;
pub use config::Config;
pub use error::{Error, Result};
use outrigger_dial::{Dialling, Resending, Route, Timeouts};
use outrigger_identity::{PeerRole, tls};
pub use outrigger_model::{
    Kind, Labels, Metadata, MirroredKind, Resource, Role,
    artifacts::Artifacts,
    kinds,
    views::{Artifact, Outputs},
};
pub use outrigger_proto::{
    Reason,
    v1::{
        AuditEntry, BeginSignInResponse as SignInCode, CallerLimits, CreateJoinTokenResponse as Invitation,
        DaemonChunk, Endpoints, GrantSshResponse as SshGrant, JoinToken, Person, Program, RefreshResponse as Refreshed,
        Release, Right, ServiceStatus, SignOutResponse as SignedOut, Signed, StateVersion, Submitted, TestedTarget,
        Token, UsageTotal, refresh_response::Outcome as RefreshOutcome, service_status::State as ServiceState,
    },
};
pub use people::Question;
pub use resources::{Applied, Filter, Outcome, Page, Reference, RunSearch};
pub use runs::{LogEvent, NewRun};
pub use sets::{ApplyOptions, ApplyReport, Preview};
use tonic::{
    Request, Response, Status,
    metadata::{Ascii, MetadataValue},
    transport::Channel,
};
pub use watch::{Event, EventType};

const CALL_TIMEOUT: Duration = Duration::from_secs(70);

/// A handle on one Outrigger, as one token. It connects on first use, and its clones share the connections.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    project: String,
    traceparent: Option<MetadataValue<Ascii>>,
    on_watch_break: Option<OnBreak>,
}

type OnBreak = Arc<dyn Fn(Option<&Error>) + Send + Sync>;

struct Shared {
    config: Config,
    authorization: MetadataValue<Ascii>,
    control: Channel,
    watch: Channel,
    /// The lesser token for watch, and when to trade for a new one.
    viewer: tokio::sync::Mutex<Option<(MetadataValue<Ascii>, tokio::time::Instant)>>,
}

fn bearer(token: &str) -> Result<MetadataValue<Ascii>> {
    let mut value: MetadataValue<Ascii> =
        format!("Bearer {token}").parse().map_err(|_| Error::config("the token holds characters that no token has"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn dial(config: &Config, role: PeerRole, address: &str) -> Result<Channel> {
    let tls = Arc::new(tls::client(&config.ca, role, None).map_err(Error::config)?);
    let timeouts =
        Timeouts::new(config.connection_timeout).map_err(|why| Error::config(format!("connection_timeout: {why}")))?;
    outrigger_dial::channel(address, Dialling { timeouts, ..Route::Environment.into() }, move || tls.clone())
        .map_err(Error::config)
}

impl Client {
    /// Must be called inside a tokio runtime.
    pub fn new(config: Config) -> Result<Self> {
        let control = dial(&config, PeerRole::Control, &config.endpoints.control)?;
        let watch = dial(&config, PeerRole::Watch, &config.endpoints.watch)?;
        let shared =
            Shared { authorization: bearer(config.token())?, config, control, watch, viewer: Default::default() };
        Ok(Self { shared: Arc::new(shared), project: String::new(), traceparent: None, on_watch_break: None })
    }

    /// With the config that [`Config::load`] finds.
    pub fn from_env() -> Result<Self> {
        Self::new(Config::load()?)
    }

    /// Acts in this project, rather than in the token's own.
    pub fn in_project(self, project: impl Into<String>) -> Self {
        Self { project: project.into(), ..self }
    }

    /// Puts its calls, and the runs that they start, into a trace. `traceparent` is as in W3C Trace Context.
    pub fn in_trace(self, traceparent: &str) -> Self {
        Self { traceparent: traceparent.parse().ok().filter(|_| !traceparent.is_empty()), ..self }
    }

    /// Has `notice` called with the error when a watch is cut off and cannot resume at once, and with none when it has.
    pub fn on_watch_break(self, notice: impl Fn(Option<&Error>) + Send + Sync + 'static) -> Self {
        Self { on_watch_break: Some(Arc::new(notice)), ..self }
    }

    /// What it was made from.
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    fn control(&self) -> Resending {
        Resending(self.shared.control.clone())
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", self.shared.authorization.clone());
        if let Some(parent) = &self.traceparent {
            request.metadata_mut().insert("traceparent", parent.clone());
        }
        request
    }
}

/// Waits for a call's answer, but not for ever.
async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let answer = tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .map_err(|_| Error::unreachable("the server did not answer in time"))?;
    Ok(answer?.into_inner())
}
