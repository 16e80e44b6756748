//! What a certificate says of its holder, in a URI SAN of the form `outrigger://ROLE/UID`.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use uuid::Uuid;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum PeerRole {
    Control,
    WorkerIngress,
    NodeEdge,
    Watch,
    Machine,
    /// The node of a Kubernetes cluster's operator.
    Operator,
}

impl PeerRole {
    pub const SERVICES: [Self; 4] = [Self::Control, Self::WorkerIngress, Self::NodeEdge, Self::Watch];
    /// Those that control certifies, under the machines' CA.
    pub const NODES: [Self; 2] = [Self::Machine, Self::Operator];

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub role: PeerRole,
    pub uid: Uuid,
}

impl Peer {
    /// The node of the operator whose token has this id.
    pub fn of_operator(token: &str) -> Self {
        let digest = crate::sha256(format!("outrigger operator\0{token}").as_bytes());
        Self { role: PeerRole::Operator, uid: Uuid::from_bytes(std::array::from_fn(|index| digest[index])) }
    }

    /// Reads the claim of a certificate in DER. It proves nothing until TLS has verified that certificate.
    pub fn claimed_by(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(certificate).ok()?;
        let names = &certificate.subject_alternative_name().ok()??.value.general_names;
        let mut uris = names.iter().filter_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
        let (Some(uri), None) = (uris.next(), uris.next()) else { return None };
        let (role, uid) = uri.strip_prefix("outrigger://")?.split_once('/')?;
        let role = PeerRole::SERVICES.into_iter().chain(PeerRole::NODES).find(|known| known.as_str() == role)?;
        Some(Self { role, uid: uid.parse().ok()? })
    }

    pub(crate) fn uri(&self) -> String {
        format!("outrigger://{self}")
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.role, self.uid)
    }
}

/// The host names and IPv4 addresses that a certificate in DER is for.
pub fn hosts_in(certificate: &[u8]) -> Option<Vec<String>> {
    let (_, certificate) = parse_x509_certificate(certificate).ok()?;
    let names = &certificate.subject_alternative_name().ok()??.value.general_names;
    let hosts = names.iter().filter_map(|name| match name {
        GeneralName::DNSName(host) => Some((*host).to_owned()),
        GeneralName::IPAddress([a, b, c, d]) => Some(format!("{a}.{b}.{c}.{d}")),
        _ => None,
    });
    Some(hosts.collect())
}

/// When a certificate in DER expires.
pub fn expiry(certificate: &[u8]) -> Option<SystemTime> {
    let (_, certificate) = parse_x509_certificate(certificate).ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(certificate.validity().not_after.timestamp().try_into().ok()?))
}
