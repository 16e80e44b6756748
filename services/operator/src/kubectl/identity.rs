//! The node's certificate, and the keys by which it knows control's word. All of it is only in memory.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_client::Client;
use outrigger_dial::Backoff;
use outrigger_identity::{
    Error, PeerRole,
    authority::{KeyedCertificate, certificate_request, generate_key},
    signing, tls,
};
use outrigger_proto::v1::{KubernetesCaller, Membership, Signed};
use parking_lot::Mutex;
use tokio::time::timeout;

/// The least time between two renewals that a failure asks for.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// An address, a CA or a signing key that has changed is learnt within this time, if no failure tells of it.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub struct Identity {
    control: Client,
    key: String,
    request: Vec<u8>,
    membership: Mutex<Arc<Membership>>,
    refreshed_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Identity {
    /// Waits for control. The mirror says why, if that takes long.
    pub async fn new(control: &Client) -> Result<Self, Error> {
        let key = generate_key()?;
        let (request, membership, refreshed_at) = (certificate_request(&key)?, Mutex::default(), Default::default());
        let identity = Self { control: control.clone(), key, request, membership, refreshed_at };
        identity.renew_at_last().await;
        Ok(identity)
    }

    fn membership(&self) -> Arc<Membership> {
        self.membership.lock().clone()
    }

    async fn renew(&self) -> bool {
        let patience = crate::timeouts(&self.control).get();
        let Ok(Ok(membership)) = timeout(patience, self.control.certify_node(self.request.clone())).await else {
            return false;
        };
        *self.membership.lock() = membership.into();
        true
    }

    async fn renew_at_last(&self) {
        let mut backoff = Backoff::up_to(crate::timeouts(&self.control).longest_backoff());
        while !self.renew().await {
            backoff.wait().await;
        }
    }

    pub async fn keep_renewed(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_millis(self.membership().renew_after_ms).min(LONGEST_WAIT)).await;
            self.renew_at_last().await;
        }
    }

    /// Renews now, unless that was tried in the last moments.
    pub async fn refresh(&self) {
        let mut refreshed_at = self.refreshed_at.lock().await;
        if refreshed_at.is_none_or(|at| at.elapsed() > REFRESH_INTERVAL) {
            self.renew().await;
            *refreshed_at = Some(Instant::now());
        }
    }

    pub fn way_to_edge(&self) -> Result<(String, rustls::ClientConfig), Error> {
        let membership = self.membership();
        let own = KeyedCertificate { certificate: membership.certificate.clone(), key: self.key.clone() };
        let address = membership.endpoints.clone().unwrap_or_default().node_edge;
        Ok((address, tls::client(&membership.ca_bundle, PeerRole::NodeEdge, Some(&own))?))
    }

    /// The caller, if control signed it for this cluster. Control may have a new key.
    pub async fn verify(&self, signed: &Signed) -> Option<KubernetesCaller> {
        let verify = || {
            let own = self.membership();
            let caller = signing::verify::<KubernetesCaller>(signed, &own.signing_keys).ok()?;
            (caller.project == own.project && caller.cluster == own.cluster).then_some(caller)
        };
        if let Some(caller) = verify() {
            return Some(caller);
        }
        self.refresh().await;
        verify()
    }
}
