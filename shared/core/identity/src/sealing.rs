//! Sealing to a machine's own X25519 key with HPKE, so that what carries a secret cannot read it.

use hpke::{Deserializable, Kem as _, OpModeR, OpModeS, Serializable, aead::ChaCha20Poly1305, kdf::HkdfSha256};

use crate::{Error, keyring};

type Kem = hpke::kem::X25519HkdfSha256;

const INFO: &[u8] = b"outrigger.v1.Secrets";
pub const PUBLIC_KEY_BYTES: usize = 32;

/// The key that a machine keeps.
#[derive(Clone)]
pub struct SealingKey(<Kem as hpke::Kem>::PrivateKey);

impl SealingKey {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Ok(Self(Kem::derive_keypair(&keyring::parse(text)?[0]).0))
    }

    pub fn public(&self) -> Vec<u8> {
        Kem::sk_to_pk(&self.0).to_bytes().to_vec()
    }

    /// Opens what was sealed to this key with the same `context`.
    pub fn open(&self, sealed: &[u8], context: &str) -> Result<Vec<u8>, Error> {
        let open = || {
            let (encapsulated, ciphertext) = sealed.split_at_checked(PUBLIC_KEY_BYTES)?;
            let encapsulated = Deserializable::from_bytes(encapsulated).ok()?;
            hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, Kem>(
                &OpModeR::Base,
                &self.0,
                &encapsulated,
                INFO,
                ciphertext,
                context.as_bytes(),
            )
            .ok()
        };
        open().ok_or_else(|| Error::new("it was not sealed to this machine for this purpose"))
    }
}

/// What an assignment's secrets are sealed for, so that no other attempt can open them.
pub fn context(assignment: &outrigger_proto::v1::Assignment) -> String {
    format!("{}/{}", assignment.run, assignment.fence.unwrap_or_default().attempt)
}

/// What a secret in a machine's standing orders is sealed for.
pub fn standing_context(secret: &str) -> String {
    format!("secret/{secret}")
}

pub fn seal(public_key: &[u8], plaintext: &[u8], context: &str) -> Result<Vec<u8>, Error> {
    let key = Deserializable::from_bytes(public_key).map_err(Error::of("the machine's sealing key"))?;
    let (encapsulated, ciphertext) = hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, Kem>(
        &OpModeS::Base,
        &key,
        INFO,
        plaintext,
        context.as_bytes(),
    )
    .map_err(Error::of("the machine's sealing key"))?;
    Ok([&encapsulated.to_bytes()[..], &ciphertext].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_machine_opens_it_and_only_for_its_attempt() {
        let [ours, other] = [(); 2].map(|()| SealingKey::parse(&crate::random_hex::<32>()).unwrap());
        let sealed = seal(&ours.public(), b"value", "r-1/1").unwrap();
        assert_eq!(ours.open(&sealed, "r-1/1").unwrap(), b"value");
        assert!(ours.open(&sealed, "r-1/2").is_err());
        assert!(other.open(&sealed, "r-1/1").is_err());
    }
}
