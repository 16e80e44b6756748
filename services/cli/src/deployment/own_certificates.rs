//! The user's own certificates for the web and the gateway. A listener shows its `NAME.pem` as soon as that is there.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use outrigger_identity::{PeerRole, authority::KeyedCertificate, expiry, files, tls};
use serde::{Deserialize, Serialize};

use super::Deployment;

#[derive(Args)]
pub struct OwnCertificates {
    /// Your own certificate for the web, in PEM, with its chain. It is copied to control/web.pem; remove that to stop using it.
    #[arg(long, value_name = "FILE", requires = "web_key")]
    web_cert: Option<PathBuf>,
    /// Its key.
    #[arg(long, value_name = "FILE", requires = "web_cert")]
    web_key: Option<PathBuf>,
    /// Your own certificate for the gateway, which is copied to node-edge/gateway.pem.
    #[arg(long, value_name = "FILE", requires = "gateway_key")]
    gateway_cert: Option<PathBuf>,
    /// Its key.
    #[arg(long, value_name = "FILE", requires = "gateway_cert")]
    gateway_key: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OwnCertificate {
    certificate: PathBuf,
    key: PathBuf,
}

/// The listeners that can have one, by their service and their file in its folder.
pub const OWN_FILES: [(PeerRole, &str); 2] = [(PeerRole::Control, "web.pem"), (PeerRole::NodeEdge, "gateway.pem")];

impl OwnCertificates {
    /// In the order of [`OWN_FILES`], once each is known to work.
    pub fn given(&self) -> anyhow::Result<[Option<OwnCertificate>; 2]> {
        let check = |certificate: &Option<PathBuf>, key: &Option<PathBuf>| {
            let Some((certificate, key)) = certificate.as_ref().zip(key.as_ref()) else { return Ok(None) };
            let own = OwnCertificate { certificate: std::path::absolute(certificate)?, key: std::path::absolute(key)? };
            own.read().map(|_| Some(own))
        };
        Ok([check(&self.web_cert, &self.web_key)?, check(&self.gateway_cert, &self.gateway_key)?])
    }
}

impl OwnCertificate {
    /// The chain with its key.
    fn read(&self) -> anyhow::Result<String> {
        let own = KeyedCertificate { certificate: files::read(&self.certificate)?, key: files::read(&self.key)? };
        tls::web_server(&own).with_context(|| format!("{} and {}", self.certificate.display(), self.key.display()))?;
        Ok([own.certificate, own.key].join("\n"))
    }

    /// A listener would not show one that fails this.
    pub fn check_is_for(&self, host: &str) -> anyhow::Result<()> {
        let (leaf, file) = (tls::certificates(&self.read()?)?.remove(0), self.certificate.display());
        ensure!(expiry(&leaf) > Some(std::time::SystemTime::now()), "{file} has expired");
        ensure!(tls::covers(&leaf, host), "{file} is not a certificate for {host}");
        Ok(())
    }

    pub fn is_newer_than(&self, file: &std::path::Path) -> bool {
        let changed = |file: &std::path::Path| file.metadata().and_then(|file| file.modified()).ok();
        changed(file).is_some_and(|copied| changed(&self.certificate) > Some(copied))
    }

    pub fn copy_to(&self, deployment: &Deployment, (service, file): (PeerRole, &str)) -> anyhow::Result<()> {
        Ok(files::write_private(&deployment.of(service, file), self.read()?)?)
    }
}
