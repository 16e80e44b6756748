//! Certificate authorities. Services have one and machines another; every key is ECDSA P-256.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SanType, SerialNumber,
};

use crate::{Error, Peer, random};

const DAY: Duration = Duration::from_secs(86_400);
/// Certificates start in the past, so that a machine whose clock is behind still accepts them.
const BACKDATED: Duration = DAY.saturating_mul(2);
/// The start of 2026, in seconds. A clock that shows less is wrong.
pub const EARLIEST: Duration = Duration::from_secs(1_767_225_600);
const CA_LIFETIME: Duration = DAY.saturating_mul(3650);
pub const SERVICE_LIFETIME: Duration = DAY.saturating_mul(365);

/// A certificate and its private key, in PEM.
#[derive(Clone)]
pub struct KeyedCertificate {
    pub certificate: String,
    pub key: String,
}

impl KeyedCertificate {
    /// From one text that holds both.
    pub fn of(pem: &str) -> Self {
        Self { certificate: pem.to_owned(), key: pem.to_owned() }
    }
}

pub struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    /// Makes a new CA.
    pub fn create(name: &str) -> Result<KeyedCertificate, Error> {
        // The suffix tells a CA from its successor, while a bundle holds both.
        let mut params = params(&format!("{name} {}", crate::random_hex::<4>()), &[], CA_LIFETIME)?;
        // A CA lasts, so it must still work once a clock that was ahead has been set right.
        params.not_before = params.not_before.min((SystemTime::UNIX_EPOCH + EARLIEST).into());
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.extended_key_usages.clear();
        let key = new_key()?;
        let certificate = params.self_signed(&key).map_err(Error::of("cannot make a CA"))?;
        Ok(KeyedCertificate { certificate: certificate.pem(), key: key.serialize_pem() })
    }

    /// Finds, in a bundle, the CA whose key this is.
    pub fn load(bundle: &str, key: &str) -> Result<Self, Error> {
        let key = KeyPair::from_pem(key).map_err(Error::of("the CA's key"))?;
        let holds_key = |der: &[u8]| {
            x509_parser::parse_x509_certificate(der)
                .is_ok_and(|(_, ca)| ca.public_key().raw == key.subject_public_key_info())
        };
        let certificate = crate::tls::certificates(bundle)?.into_iter().find(|der| holds_key(der));
        let certificate =
            certificate.ok_or_else(|| Error::new("the CA's key belongs to no certificate of its bundle"))?;
        Issuer::from_ca_cert_der(&certificate, key).map(Self).map_err(Error::of("the CA's certificate"))
    }

    /// Makes a key and a certificate for a server at these hosts, which is `peer` if it is one of ours.
    pub fn issue(&self, peer: Option<Peer>, hosts: &[String], lifetime: Duration) -> Result<KeyedCertificate, Error> {
        let key = new_key()?;
        Ok(KeyedCertificate { certificate: self.sign(&key, peer, hosts, lifetime)?, key: key.serialize_pem() })
    }

    /// Certifies a key that its holder keeps.
    pub fn certify(&self, key: &ProvenKey, peer: Peer, lifetime: Duration) -> Result<String, Error> {
        self.sign(&key.0, Some(peer), &[], lifetime)
    }

    fn sign(
        &self,
        key: &impl PublicKeyData,
        peer: Option<Peer>,
        hosts: &[String],
        lifetime: Duration,
    ) -> Result<String, Error> {
        let mut params = params(peer.map_or("server", |peer| peer.role.as_str()), hosts, lifetime)?;
        params.use_authority_key_identifier_extension = true;
        if let Some(peer) = peer {
            params.subject_alt_names.push(SanType::URI(peer.uri().try_into().map_err(Error::of("a peer's name"))?));
        }
        Ok(params.signed_by(key, &self.0).map_err(Error::of("cannot sign a certificate"))?.pem())
    }
}

fn params(name: &str, hosts: &[String], lifetime: Duration) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(hosts).map_err(Error::of("a host name"))?;
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()));
    params.not_before = (SystemTime::now() - BACKDATED).into();
    params.not_after = (SystemTime::now() + lifetime).into();
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    if !hosts.is_empty() {
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    }
    Ok(params)
}

fn new_key() -> Result<KeyPair, Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(Error::of("cannot make a key"))
}

/// A new private key, in PEM.
pub fn generate_key() -> Result<String, Error> {
    Ok(new_key()?.serialize_pem())
}

/// A PKCS #10 request for a key, in DER.
pub fn certificate_request(key: &str) -> Result<Vec<u8>, Error> {
    let key = KeyPair::from_pem(key).map_err(Error::of("the machine's key"))?;
    let request = CertificateParams::default().serialize_request(&key).map_err(Error::of("cannot make a request"))?;
    Ok(request.der().to_vec())
}

/// A new key in PEM, and a request in DER that a public CA certify it for a host.
pub fn request_for_host(host: &str) -> Result<(String, Vec<u8>), Error> {
    let (key, mut params) = (new_key()?, CertificateParams::new([host.to_owned()]).map_err(Error::of("a host name"))?);
    params.distinguished_name = rcgen::DistinguishedName::new();
    let request = params.serialize_request(&key).map_err(Error::of("cannot make a request"))?;
    Ok((key.serialize_pem(), request.der().to_vec()))
}

/// The certificate that answers a CA's challenge of a host, by RFC 8737.
pub fn answer_challenge(host: &str, digest: &[u8; 32]) -> Result<KeyedCertificate, Error> {
    let (key, mut params) = (new_key()?, params("challenge", &[host.to_owned()], DAY)?);
    params.custom_extensions.push(rcgen::CustomExtension::new_acme_identifier(digest));
    let certificate = params.self_signed(&key).map_err(Error::of("cannot answer a challenge"))?;
    Ok(KeyedCertificate { certificate: certificate.pem(), key: key.serialize_pem() })
}

/// A public key whose holder signed a request for it.
pub struct ProvenKey(rcgen::PublicKey);

impl ProvenKey {
    /// Checks a request's signature. Whatever else it asks for is dropped.
    pub fn from_request(der: &[u8]) -> Result<Self, Error> {
        let request =
            CertificateSigningRequestParams::from_der(&der.into()).map_err(Error::of("the certificate request"))?;
        if *request.public_key.algorithm() != PKCS_ECDSA_P256_SHA256 {
            return Err(Error::new("the certificate request must be for an ECDSA P-256 key"));
        }
        Ok(Self(request.public_key))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }
}
