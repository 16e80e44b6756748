//! Who is who in Outrigger: certificates, tokens, signatures and sealing. This crate is not public.

pub mod authority;
pub mod files;
pub mod join;
pub mod sealing;
pub mod signing;
pub mod tls;
pub mod token;
pub mod vault;

mod keyring;
mod peer;

pub use peer::{Peer, PeerRole, expiry, hosts_in};
use ring::rand::{SecureRandom, SystemRandom};

/// A key, a certificate or a token that cannot be used. It never holds the secret itself.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// For `map_err`: says what was being read or made.
    fn of<E: std::fmt::Display>(what: &str) -> impl Fn(E) -> Self + '_ {
        move |cause| Self(format!("{what}: {cause}"))
    }
}

/// Bytes from the operating system's secure source.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the operating system has a random source");
    bytes
}

/// The same, in hex.
pub fn random_hex<const N: usize>() -> String {
    data_encoding::HEXLOWER.encode(&random::<N>())
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&sha256(bytes))
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut digest = [0; 32];
    digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    digest
}
