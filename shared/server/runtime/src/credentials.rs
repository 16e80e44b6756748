//! A service's own certificate, for listening and for dialling the others.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::SystemTime};

use anyhow::{Context, ensure};
use outrigger_dial::{Dialling, Route, Timeouts};
use outrigger_identity::{Peer, PeerRole, authority::KeyedCertificate, expiry, tls};
use rustls::{ClientConfig, ServerConfig};
use tonic::transport::Channel;

use crate::{Lifecycle, Reloading, config};

struct Loaded {
    server: Arc<ServerConfig>,
    web_server: Arc<ServerConfig>,
    clients: HashMap<PeerRole, Arc<ClientConfig>>,
    services_ca: String,
    issuer: String,
    expires: SystemTime,
}

#[derive(Clone)]
pub struct Credentials(Reloading<Loaded>, Timeouts);

impl Credentials {
    pub fn load(lifecycle: &Lifecycle, config: &config::Tls) -> anyhow::Result<Self> {
        let (role, metrics) = (lifecycle.role, lifecycle.metrics.clone());
        let files = [&config.certificate, &config.key, &config.services_ca, &config.machines_ca];
        let loaded = Reloading::load(lifecycle, "tls", files, move |[certificate, key, services_ca, machines_ca]| {
            let own = KeyedCertificate { certificate: certificate.clone(), key: key.clone() };
            let chain = tls::certificates(certificate).context("tls.certificate")?;
            ensure!(
                Peer::claimed_by(&chain[0]).is_some_and(|peer| peer.role == role),
                "tls.certificate is not that of {role}"
            );
            let issuer = tls::issuer(&chain, services_ca)
                .context("tls.certificate; `outrigger init --renew` makes a new one")?;
            let client = |role| anyhow::Ok((role, Arc::new(tls::client(services_ca, role, Some(&own))?)));
            let mut server = tls::server(&own, services_ca, machines_ca)?;
            server.alpn_protocols.extend((role == PeerRole::NodeEdge).then(|| tls::TUNNEL_PROTOCOL.into()));
            let loaded = Loaded {
                server: Arc::new(server),
                web_server: Arc::new(tls::web_server(&own)?),
                clients: PeerRole::SERVICES.into_iter().map(client).collect::<Result<_, _>>()?,
                services_ca: services_ca.clone(),
                issuer,
                expires: expiry(&chain[0]).context("tls.certificate has no expiry")?,
            };
            metrics.record_expiry("service", certificate);
            metrics.record_expiry("services_ca", &loaded.issuer);
            metrics.record_expiry("machines_ca", machines_ca);
            Ok(loaded)
        })?;
        let credentials = Self(loaded.clone(), lifecycle.timeouts);
        lifecycle.witness(move |evidence| {
            let expires = jiff::Timestamp::try_from(loaded.get().expires).unwrap_or(jiff::Timestamp::MAX);
            evidence.insert("certificate".into(), format!("expires {expires}"));
        });
        Ok(credentials)
    }

    pub(crate) fn server(&self) -> Arc<ServerConfig> {
        self.0.get().server.clone()
    }

    pub(crate) fn web_server(&self) -> Arc<ServerConfig> {
        self.0.get().web_server.clone()
    }

    /// The CAs of the services, in PEM.
    pub fn services_ca(&self) -> String {
        self.0.get().services_ca.clone()
    }

    /// The one of them that issued this service's certificate.
    pub fn issuer(&self) -> String {
        self.0.get().issuer.clone()
    }

    /// A channel to another service.
    pub fn dial(&self, role: PeerRole, address: &str) -> anyhow::Result<Channel> {
        self.channel(role, address, Route::Direct.into())
    }

    /// The same, on which no more than `window` bytes wait to be read.
    pub fn dial_narrow(&self, role: PeerRole, address: &str, window: u32) -> anyhow::Result<Channel> {
        self.channel(role, address, Dialling { window, ..Route::Direct.into() })
    }

    /// A channel to one replica of a service. Its certificate names the role, but need not name this address.
    pub fn dial_replica(&self, role: PeerRole, address: SocketAddr) -> anyhow::Result<Channel> {
        self.channel(role, &address.to_string(), Dialling { name: Some(role.as_str()), ..Route::Direct.into() })
    }

    fn channel(&self, role: PeerRole, address: &str, how: Dialling) -> anyhow::Result<Channel> {
        let (loaded, how) = (self.0.clone(), Dialling { timeouts: self.1, ..how });
        outrigger_dial::channel(address, how, move || loaded.get().clients[&role].clone())
            .with_context(|| format!("the address of {role}"))
    }
}
