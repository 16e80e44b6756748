//! TLS 1.3 between Outrigger's processes, in which a role counts only under the CA that may issue it.

use std::sync::{Arc, LazyLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig,
    SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{
        ParsedCertificate, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};

use crate::{Error, Peer, PeerRole, authority::KeyedCertificate};

/// ring, with AES-128 and X25519 first. Those are the quickest.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        // Deprecated for lacking post-quantum key exchange. The provider that has it is a far larger C build.
        #[allow(deprecated)]
        let mut provider = crypto::ring::default_provider();
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// Without P-384. A rustls server chooses that whenever it has it, which costs a round trip and several times the CPU.
fn server_provider() -> Arc<CryptoProvider> {
    let mut provider = CryptoProvider::clone(&provider());
    provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    Arc::new(provider)
}

/// The certificates of a PEM file; one at least.
pub fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(outrigger_text::unmarked(pem).as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| Error::new("it is not a certificate in PEM"))
}

fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(outrigger_text::unmarked(pem).as_bytes())
        .map_err(|_| Error::new("the key is not a private key in PEM"))
}

pub fn roots(bundle: &str) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(bundle).map_err(Error::of("a CA bundle"))? {
        roots.add(certificate).map_err(Error::of("a CA bundle"))?;
    }
    Ok(Arc::new(roots))
}

fn issued_by(bundle: &str) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    WebPkiClientVerifier::builder_with_provider(roots(bundle)?, provider()).build().map_err(Error::of("a CA bundle"))
}

/// The CA of `bundle` under which this chain is good now, in PEM.
pub fn issuer(chain: &[CertificateDer<'_>], bundle: &str) -> Result<String, Error> {
    let verify = |bundle: &str| {
        let verified = issued_by(bundle)?.verify_client_cert(&chain[0], &chain[1..], UnixTime::now());
        verified.map_err(Error::of("its own CA bundle does not accept it"))
    };
    verify(bundle)?;
    let mut cas = certificates(bundle)?.into_iter().map(|der| to_pem(&der));
    cas.find(|ca| verify(ca).is_ok()).ok_or_else(|| Error::new("no one CA of its bundle accepts it"))
}

pub(crate) fn to_pem(certificate: &[u8]) -> String {
    format!(
        "-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n",
        data_encoding::BASE64_MIME.encode(certificate)
    )
}

/// For a service's gRPC listener. A caller need not show a certificate, but one that it shows must be good.
pub fn server(own: &KeyedCertificate, services_ca: &str, machines_ca: &str) -> Result<ServerConfig, Error> {
    let callers = Callers { services: issued_by(services_ca)?, machines: issued_by(machines_ca)? };
    let mut config = ServerConfig::builder_with_provider(server_provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(Error::of("TLS"))?
        .with_client_cert_verifier(Arc::new(callers))
        .with_single_cert(certificates(&own.certificate)?, private_key(&own.key)?)
        .map_err(Error::of("the certificate and its key"))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would skip the check of a certificate that has since expired.
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// For a listener that browsers and any HTTP client call.
pub fn web_server(own: &KeyedCertificate) -> Result<ServerConfig, Error> {
    let key = CertifiedKey::from_der(certificates(&own.certificate)?, private_key(&own.key)?, &provider());
    showing(key.map_err(Error::of("the certificate and its key"))?, &[b"h2", b"http/1.1"])
}

/// What a node asks the edge for, in place of HTTP/2, to have a tunnel of bare TLS.
pub const TUNNEL_PROTOCOL: &[u8] = b"outrigger-tunnel/1";

/// What the CLI offers beside HTTP/1.1, to be shown the certificate from the server's own CA. It is never chosen.
pub const OWN_CA_PROTOCOL: &[u8] = b"outrigger-own-ca";

/// What a CA asks for when it checks a name by RFC 8737.
pub const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

/// For that handshake alone. rustls cannot parse such a certificate, so it is not matched with its key.
pub fn challenge_server(own: &KeyedCertificate) -> Result<ServerConfig, Error> {
    let key = provider().key_provider.load_private_key(private_key(&own.key)?).map_err(Error::of("a key"))?;
    showing(CertifiedKey::new(certificates(&own.certificate)?, key), &[ACME_PROTOCOL])
}

fn showing(key: CertifiedKey, protocols: &[&[u8]]) -> Result<ServerConfig, Error> {
    let mut config = ServerConfig::builder_with_provider(server_provider())
        .with_safe_default_protocol_versions()
        .map_err(Error::of("TLS"))?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(config)
}

/// Whether a certificate is for this name or address, and has not expired.
pub fn covers(leaf: &CertificateDer<'_>, name: &str) -> bool {
    let (Ok(parsed), Ok(name)) = (ParsedCertificate::try_from(leaf), ServerName::try_from(name)) else { return false };
    rustls::client::verify_server_name(&parsed, &name).is_ok()
        && crate::expiry(leaf).is_some_and(|expiry| expiry > std::time::SystemTime::now())
}

/// For dialling the service of one role, and no other that shares its host.
pub fn client(services_ca: &str, role: PeerRole, own: Option<&KeyedCertificate>) -> Result<ClientConfig, Error> {
    let chain = WebPkiServerVerifier::builder_with_provider(roots(services_ca)?, provider())
        .build()
        .map_err(Error::of("a CA bundle"))?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(Error::of("TLS"))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Server::Service { chain, role }));
    let mut config = match own {
        None => builder.with_no_client_auth(),
        Some(own) => builder
            .with_client_auth_cert(certificates(&own.certificate)?, private_key(&own.key)?)
            .map_err(Error::of("the certificate and its key"))?,
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// For fetching the CA itself, which is then checked against its hash. It trusts any server, so send it nothing.
pub fn client_for_pinned_content() -> Result<ClientConfig, Error> {
    foreign_client(Trust::Anyone, None)
}

/// The three methods that both kinds of verifier have, and that ours leave to the provider.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            crypto::verify_tls12_signature(message, cert, signed, &provider().signature_verification_algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            crypto::verify_tls13_signature(message, cert, signed, &provider().signature_verification_algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            provider().signature_verification_algorithms.supported_schemes()
        }
    };
}

/// Control holds the machines' CA, and must not be able to make a service's certificate with it.
#[derive(Debug)]
struct Callers {
    services: Arc<dyn ClientCertVerifier>,
    machines: Arc<dyn ClientCertVerifier>,
}

impl ClientCertVerifier for Callers {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let peer = Peer::claimed_by(leaf).ok_or(CertificateError::UnknownIssuer)?;
        let verifier = if PeerRole::NODES.contains(&peer.role) { &self.machines } else { &self.services };
        verifier.verify_client_cert(leaf, chain, now)
    }

    handshake_signatures!();
}

#[derive(Debug)]
enum Server {
    Service {
        chain: Arc<WebPkiServerVerifier>,
        role: PeerRole,
    },
    /// Under a CA that a user gave.
    Own {
        chain: Arc<WebPkiServerVerifier>,
        bundle: Vec<CertificateDer<'static>>,
        checks_name: bool,
    },
    Any,
}

/// As OpenSSL has it: a certificate that is itself in the bundle needs no chain, even if it calls itself a CA, and one with
/// no alternative name is known by its common name. `openssl req -x509` makes such a one.
fn verify_as_openssl(
    verified: Result<ServerCertVerified, rustls::Error>,
    is_in_bundle: bool,
    leaf: &CertificateDer<'_>,
    name: Option<&ServerName<'_>>,
    now: UnixTime,
) -> Result<ServerCertVerified, rustls::Error> {
    use CertificateError::{BadEncoding, Expired, NotValidForName, NotValidForNameContext};
    let lacks_only_name =
        matches!(verified, Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })));
    if verified.is_ok() || !(is_in_bundle || lacks_only_name) {
        return verified;
    }
    let (_, parsed) = x509_parser::parse_x509_certificate(leaf).map_err(|_| BadEncoding)?;
    let validity = parsed.validity();
    if !(validity.not_before.timestamp()..=validity.not_after.timestamp()).contains(&(now.as_secs() as i64)) {
        return Err(Expired.into());
    }
    let mut common_names = parsed.subject().iter_common_name().filter_map(|own| own.as_str().ok());
    if let Some(name) = name
        && !(matches!(parsed.subject_alternative_name(), Ok(None))
            && common_names.any(|own| own.eq_ignore_ascii_case(&name.to_str())))
    {
        rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
    }
    Ok(ServerCertVerified::assertion())
}

impl ServerCertVerifier for Server {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (chain, role) = match self {
            Self::Service { chain, role } => (chain, role),
            Self::Own { chain, bundle, checks_name } => {
                let verified = chain.verify_server_cert(leaf, rest, name, ocsp, now);
                return verify_as_openssl(verified, bundle.contains(leaf), leaf, checks_name.then_some(name), now);
            }
            Self::Any => return Ok(ServerCertVerified::assertion()),
        };
        let verified = chain.verify_server_cert(leaf, rest, name, ocsp, now)?;
        if Peer::claimed_by(leaf).is_none_or(|peer| peer.role != *role) {
            return Err(rustls::Error::General(format!("the server's certificate is not that of {role}")));
        }
        Ok(verified)
    }

    handshake_signatures!();
}

/// The CAs that this machine trusts.
pub fn system_roots() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
}

/// For a server that is not one of Outrigger's services.
pub fn web_client(roots: Arc<RootCertStore>) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// The same, for one whose CAs a user gave.
pub fn web_client_under(bundle: &str) -> Result<ClientConfig, Error> {
    foreign_client(Trust::Under { bundle, checks_name: true }, None)
}

/// Which servers a client accepts.
pub enum Trust<'a> {
    System,
    Under { bundle: &'a str, checks_name: bool },
    Anyone,
}

/// For a server that is not one of Outrigger's services, and that may ask for a certificate.
pub fn foreign_client(trust: Trust<'_>, own: Option<&KeyedCertificate>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(Error::of("TLS"))?;
    let builder = match trust {
        Trust::System => builder.with_root_certificates(system_roots()),
        Trust::Anyone => builder.dangerous().with_custom_certificate_verifier(Arc::new(Server::Any)),
        Trust::Under { bundle, checks_name } => {
            let chain = WebPkiServerVerifier::builder_with_provider(roots(bundle)?, provider()).build();
            let chain = chain.map_err(Error::of("a CA bundle"))?;
            let verifier = Server::Own { chain, bundle: certificates(bundle)?, checks_name };
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        }
    };
    let Some(own) = own else { return Ok(builder.with_no_client_auth()) };
    // rustls would refuse to show an X.509 v1 certificate, which `openssl x509 -req` makes and servers accept.
    let key =
        provider().key_provider.load_private_key(private_key(&own.key)?).map_err(Error::of("the client's key"))?;
    let shown = SingleCertAndKey::from(CertifiedKey::new(certificates(&own.certificate)?, key));
    Ok(builder.with_client_cert_resolver(Arc::new(shown)))
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, HandshakeKind, NamedGroup, ServerConnection};

    use super::*;
    use crate::authority::Authority;

    fn pass(from: &mut Connection, to: &mut Connection) {
        let mut bytes = Vec::new();
        while from.wants_write() {
            from.write_tls(&mut bytes).unwrap();
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            to.read_tls(&mut rest).unwrap();
            to.process_new_packets().unwrap();
        }
    }

    #[test]
    fn a_handshake_takes_one_round_trip_and_the_cheap_curve() {
        let ca = Authority::create("test").unwrap();
        let authority = Authority::load(&ca.certificate, &ca.key).unwrap();
        let own = authority.issue(None, &["localhost".into()], std::time::Duration::from_secs(60)).unwrap();
        for config in [server(&own, &ca.certificate, &ca.certificate), web_server(&own)] {
            let client =
                ClientConnection::new(client_for_pinned_content().unwrap().into(), "localhost".try_into().unwrap());
            let (mut client, mut server) =
                (client.unwrap().into(), ServerConnection::new(config.unwrap().into()).unwrap().into());
            pass(&mut client, &mut server);
            pass(&mut server, &mut client);
            assert_eq!(client.handshake_kind(), Some(HandshakeKind::Full));
            assert_eq!(client.negotiated_key_exchange_group().map(|group| group.name()), Some(NamedGroup::X25519));
        }
    }
}
