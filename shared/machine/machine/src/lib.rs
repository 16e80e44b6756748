//! A machine's identity: the directory that holds it, its join, and its renewals. This crate is not public.

mod artifacts;
mod blobs;
mod directory;
mod inspect;
mod outage;
pub mod version;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub use blobs::Transfer;
use outrigger_dial::{Backoff, Dialling, Failure, Route, Timeouts, explain, is_transient};
use outrigger_identity::{
    PeerRole,
    authority::{KeyedCertificate, certificate_request},
    join::{self, JoinToken},
    sealing::SealingKey,
    signing::{self, Signable},
    tls,
};
use outrigger_model::Labels;
use outrigger_proto::v1::{
    ConfirmStoppedRequest, Fence, JoinRequest, Membership, RenewRequest, Signed,
    machine_service_client::MachineServiceClient,
};
use parking_lot::Mutex;
use tonic::{Code, Status, transport::Channel};

use crate::directory::{Directory, Record};
pub use crate::{outage::Outage, version::version};

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The least time between two renewals that a failure asks for.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

/// The same, once control has refused one. Each refusal is a row of the audit log.
const REFUSED_INTERVAL: Duration = Duration::from_secs(300);
/// The same, for a refusal that an owner is about to lift, such as a restore's hold.
const HELD_INTERVAL: Duration = Duration::from_secs(30);
const UNKNOWN: &str =
    "control does not know this machine, or has revoked it; to join again, use an empty --dir and a new join token";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Identity(#[from] outrigger_identity::Error),
    /// It may work later.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
}

impl Error {
    fn of_call(status: &Status, refused: &str) -> Self {
        match status.code() {
            Code::Unauthenticated => Self::Refused(refused.to_owned()),
            _ if is_transient(status) || matches!(status.code(), Code::ResourceExhausted | Code::Internal) => {
                Self::Unreachable(explain(status))
            }
            _ => Self::Refused(explain(status)),
        }
    }
}

/// How a machine that has not joined yet is to.
pub struct Joining {
    pub token: String,
    pub name: String,
    pub labels: Labels,
}

/// How a machine reaches the services.
#[derive(Default)]
pub struct Reach {
    /// In place of the address that it remembers.
    pub control: Option<String>,
    pub timeouts: Timeouts,
}

impl Reach {
    fn dialling(&self) -> Dialling {
        Dialling { timeouts: self.timeouts, ..Route::Environment.into() }
    }
}

#[derive(Clone)]
pub struct Machine(Arc<Shared>);

struct Shared {
    directory: Directory,
    record: Mutex<Arc<Record>>,
    reach: Reach,
    next_refresh: tokio::sync::Mutex<Option<Instant>>,
    /// Control has said so. That it does not know the machine is not enough: it may be serving the wrong database.
    is_revoked: tokio::sync::watch::Sender<bool>,
    /// The services that this process has had a session with.
    reached: tokio::sync::watch::Sender<Vec<PeerRole>>,
}

async fn in_time<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable("control did not answer")))
}

/// Shows no certificate, since the machine's may have expired.
fn control(reach: &Reach, address: &str, ca_bundle: &str) -> Result<MachineServiceClient<Channel>, Error> {
    let config = Arc::new(tls::client(ca_bundle, PeerRole::Control, None)?);
    Ok(MachineServiceClient::new(outrigger_dial::channel(address, reach.dialling(), move || config.clone())?))
}

async fn join(reach: &Reach, directory: &Directory, joining: &Joining) -> Result<Membership, Error> {
    let token = JoinToken::decode(&joining.token)?;
    let served =
        outrigger_dial::fetch(&token.web, "/ca.pem", Route::Environment, tls::client_for_pinned_content()?).await;
    let ca = join::pinned(&served.map_err(|error| Error::Unreachable(error.to_string()))?, &token.ca_sha256)?;
    let request = JoinRequest {
        secret: token.secret,
        name: joining.name.clone(),
        labels: joining.labels.clone(),
        certificate_request: certificate_request(&directory.key)?.into(),
        sealing_key: directory.sealing_key.public().into(),
        version: version().into(),
    };
    let refused = "the join token was refused: it may be used up, expired or revoked; make another with `outrigger join-token create`";
    let response = in_time(control(reach, &token.control, &ca)?.join(request))
        .await
        .map_err(|status| Error::of_call(&status, refused))?;
    Ok(response.into_inner().membership.unwrap_or_default())
}

impl Machine {
    pub fn has_joined(dir: &Path) -> std::io::Result<bool> {
        Directory::has_joined(dir)
    }

    /// Opens a machine's directory, and keeps others out of it. If the machine has not joined, it asks `joining` how,
    /// and keeps trying while the server cannot be reached.
    pub async fn open(
        dir: &Path,
        reach: Reach,
        joining: impl FnOnce() -> Result<Joining, Error>,
    ) -> Result<Self, Error> {
        let (directory, record) = match Directory::has_joined(dir)? {
            true => {
                let directory = Directory::open(dir)?;
                let record = Record::read(dir)?;
                (directory, record)
            }
            false => {
                let joining = joining()?;
                let (directory, mut backoff) = (Directory::open(dir)?, Backoff::up_to(Duration::from_secs(10)));
                let membership = loop {
                    match join(&reach, &directory, &joining).await {
                        Err(Error::Unreachable(why)) => tracing::warn!("cannot join yet, and will try again: {why}"),
                        result => break result?,
                    }
                    backoff.wait().await;
                };
                directory.pin_release_keys(&membership.release_keys)?;
                let record = Record::from(membership);
                directory.save(&record)?;
                tracing::info!(name = record.name, cluster = record.cluster, project = record.project, "joined");
                (directory, record)
            }
        };
        Ok(Self(Arc::new(Shared {
            directory,
            record: Mutex::new(Arc::new(record)),
            reach,
            next_refresh: Default::default(),
            is_revoked: Default::default(),
            reached: Default::default(),
        })))
    }

    fn record(&self) -> Arc<Record> {
        self.0.record.lock().clone()
    }

    pub fn dir(&self) -> &Path {
        &self.0.directory.path
    }

    pub fn uid(&self) -> String {
        self.record().uid.clone()
    }

    pub fn name(&self) -> String {
        self.record().name.clone()
    }

    pub fn worker_credential(&self) -> &str {
        &self.0.directory.credential
    }

    pub fn sealing_key(&self) -> &SealingKey {
        &self.0.directory.sealing_key
    }

    /// How often its directory has been opened.
    pub fn starts(&self) -> u32 {
        self.0.directory.starts
    }

    /// For its tries at a service.
    pub fn backoff(&self) -> Backoff {
        Backoff::up_to(self.0.reach.timeouts.longest_backoff())
    }

    pub fn timeouts(&self) -> Timeouts {
        self.0.reach.timeouts
    }

    /// The message, if control signed it.
    pub fn verify<M: Signable>(&self, signed: &Signed) -> Result<M, outrigger_identity::Error> {
        signing::verify(signed, &self.record().signing_keys())
    }

    /// Control's, which sign SSH certificates too.
    pub fn signing_keys(&self) -> Vec<Vec<u8>> {
        self.record().signing_keys()
    }

    /// The seed of its SSH host key. That comes from its own key, so it needs no file, and stays the same.
    pub fn ssh_seed(&self) -> [u8; 32] {
        outrigger_identity::sha256(format!("outrigger ssh host key\0{}", self.0.directory.key.trim()).as_bytes())
    }

    /// Those that may sign an agent program for it.
    pub fn release_keys(&self) -> std::io::Result<Vec<bytes::Bytes>> {
        self.0.directory.release_keys()
    }

    pub fn note_reached(&self, service: PeerRole) {
        self.0.reached.send_if_modified(|all| (!all.contains(&service)).then(|| all.push(service)).is_some());
    }

    pub fn reached(&self) -> tokio::sync::watch::Receiver<Vec<PeerRole>> {
        self.0.reached.subscribe()
    }

    /// A channel, with a connection of its own, that shows the machine's certificate.
    pub fn dial(&self, role: PeerRole, window: Option<u32>) -> Result<Channel, Error> {
        let usual = self.0.reach.dialling();
        let (how, (address, config)) =
            (Dialling { window: window.unwrap_or(usual.window), ..usual }, self.way_to(role)?);
        let config = Arc::new(config);
        Ok(outrigger_dial::channel(&address, how, move || config.clone())?)
    }

    /// The address of a service, and TLS with the machine's certificate.
    pub fn way_to(&self, role: PeerRole) -> Result<(String, rustls::ClientConfig), Error> {
        let record = self.record();
        let own = KeyedCertificate { certificate: record.certificate.clone(), key: self.0.directory.key.clone() };
        let address = match role {
            PeerRole::NodeEdge => &record.node_edge,
            PeerRole::Control => self.0.reach.control.as_ref().unwrap_or(&record.control),
            _ => &record.worker_ingress,
        };
        Ok((address.clone(), tls::client(&record.ca_bundle, role, Some(&own))?))
    }

    fn control(&self) -> Result<MachineServiceClient<Channel>, Error> {
        let (record, reach) = (self.record(), &self.0.reach);
        control(reach, reach.control.as_ref().unwrap_or(&record.control), &record.ca_bundle)
    }

    /// Waits until control says that the machine was revoked.
    pub async fn revoked(&self) {
        let _ = self.0.is_revoked.subscribe().wait_for(|is_revoked| *is_revoked).await;
    }

    /// Tells control that a revoked machine has stopped these attempts, and keeps trying while that cannot be reached.
    pub async fn confirm_stopped(&self, attempts: Vec<Fence>) {
        let (tokens, mut backoff): (Vec<_>, _) = (attempts.iter().map(|fence| fence.token).collect(), self.backoff());
        let confirm = async || {
            let certificate_request = certificate_request(&self.0.directory.key)?.into();
            let request =
                ConfirmStoppedRequest { machine_uid: self.uid(), certificate_request, tokens: tokens.clone() };
            in_time(self.control()?.confirm_stopped(request)).await.map_err(|status| Error::of_call(&status, ""))
        };
        while !tokens.is_empty() && matches!(confirm().await, Err(Error::Unreachable(_))) {
            backoff.wait().await;
        }
    }

    async fn renew(&self) -> Result<(), Error> {
        let record = self.record();
        let request = RenewRequest {
            machine_uid: record.uid.clone(),
            dry_run: false,
            certificate_request: certificate_request(&self.0.directory.key)?.into(),
        };
        let response = in_time(self.control()?.renew(request)).await.map_err(|status| {
            if outrigger_proto::Reason::of(&status) == Some(outrigger_proto::Reason::Revoked) {
                self.0.is_revoked.send_replace(true);
            }
            Error::of_call(&status, UNKNOWN)
        })?;
        let membership = response.into_inner().membership.unwrap_or_default();
        let pinned = self.0.directory.pin_release_keys(&membership.release_keys);
        let record = Arc::new(Record::from(membership));
        *self.0.record.lock() = record.clone();
        // It works from memory too, and a full disk must not cut the machine off.
        if let Err(error) = self.0.directory.save(&record).and(pinned) {
            tracing::warn!(%error, "cannot save the renewed certificate");
        }
        Ok(())
    }

    /// A new certificate, CA, signing key or address may mend a failure. An outage must last first, or a fleet that
    /// has lost one service would all call on control at once.
    pub async fn refresh_after(&self, failure: &Failure, outage: &mut Outage) {
        if !failure.is_outage || outage.has_lasted(Instant::now()) {
            self.refresh().await;
        }
    }

    /// Renews now, unless that was done in the last moments.
    pub async fn refresh(&self) {
        let Ok(mut next) = self.0.next_refresh.try_lock() else { return };
        if next.is_none_or(|next| Instant::now() >= next) {
            let mut pause = REFRESH_INTERVAL;
            match self.renew().await {
                Err(Error::Refused(why)) => {
                    tracing::error!("{why}");
                    pause = if why == UNKNOWN { REFUSED_INTERVAL } else { HELD_INTERVAL };
                }
                Err(error) => tracing::debug!(%error, "cannot renew"),
                Ok(()) => {}
            }
            *next = Some(Instant::now() + pause);
        }
    }

    /// Renews the certificate at each start but the first, and whenever that is due.
    pub async fn keep_renewed(&self) -> std::convert::Infallible {
        if self.starts() > 1 {
            self.refresh().await;
        }
        let new_backoff = || Backoff::up_to(Duration::from_secs(60));
        let mut backoff = new_backoff();
        loop {
            // The wall clock counts a suspend. Looking each minute makes up for its jumps.
            match self.record().renew_at().duration_since(SystemTime::now()) {
                Ok(left) => tokio::time::sleep(left.min(Duration::from_secs(60))).await,
                Err(_) => {
                    match self.renew().await {
                        Ok(()) => backoff = new_backoff(),
                        Err(error) => tracing::warn!("cannot renew the certificate yet: {error}"),
                    }
                    backoff.wait().await;
                }
            }
        }
    }
}
