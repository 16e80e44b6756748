//! Control's signatures on what other services only carry.

use bytes::Bytes;
use outrigger_proto::v1::{Batch, KubernetesCaller, NodeConfig, Orders, Program, Signed};
use prost::Message;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::{Error, keyring};

/// A message that travels signed. Its name is signed with it, so that one kind cannot pass for another.
pub trait Signable: Message + Default {
    const NAME: &str;
}

impl Signable for Batch {
    const NAME: &str = "outrigger.v1.Batch";
}

impl Signable for NodeConfig {
    const NAME: &str = "outrigger.v1.NodeConfig";
}

impl Signable for KubernetesCaller {
    const NAME: &str = "outrigger.v1.KubernetesCaller";
}

impl Signable for Orders {
    const NAME: &str = "outrigger.v1.Orders";
}

/// The release key signs this one, and not control.
impl Signable for Program {
    const NAME: &str = "outrigger.v1.Program";
}

fn signed_bytes(name: &str, payload: &[u8]) -> Vec<u8> {
    [name.as_bytes(), &[0], payload].concat()
}

/// A ring of Ed25519 keys. The first signs, and machines are told to trust them all.
pub struct Signer(Vec<Ed25519KeyPair>, [u8; 32]);

impl Signer {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let seeds = keyring::parse(text)?;
        let keys = seeds.iter().map(|seed| Ed25519KeyPair::from_seed_unchecked(seed));
        Ok(Self(keys.collect::<Result<_, _>>().map_err(Error::of("a signing key"))?, seeds[0]))
    }

    /// The first key is the SSH CA too. What is signed of a certificate begins with a zero byte, as none of our names does.
    pub fn ssh_seed(&self) -> &[u8; 32] {
        &self.1
    }

    pub fn public_keys(&self) -> Vec<Bytes> {
        self.0.iter().map(|key| Bytes::copy_from_slice(key.public_key().as_ref())).collect()
    }

    pub fn sign<M: Signable>(&self, message: &M) -> Signed {
        let payload = message.encode_to_vec();
        Signed { signature: self.sign_bytes(M::NAME, &payload).into(), payload: payload.into() }
    }

    /// `name` says what sort of thing it is.
    pub fn sign_bytes(&self, name: &str, payload: &[u8]) -> Vec<u8> {
        self.0[0].sign(&signed_bytes(name, payload)).as_ref().to_vec()
    }
}

/// Reads a file such as `release.pub`, which has a key on each line, in hex.
pub fn public_keys_in(text: &str) -> Vec<Bytes> {
    let decode = |line: &str| data_encoding::HEXLOWER_PERMISSIVE.decode(line.trim().as_bytes()).ok();
    text.lines().filter_map(decode).filter(|key| !key.is_empty()).map(Bytes::from).collect()
}

pub fn is_signed(name: &str, payload: &[u8], signature: &[u8], keys: &[impl AsRef<[u8]>]) -> bool {
    let bytes = signed_bytes(name, payload);
    keys.iter().any(|key| UnparsedPublicKey::new(&ED25519, key).verify(&bytes, signature).is_ok())
}

/// The message, if one of these keys signed it.
pub fn verify<M: Signable>(signed: &Signed, keys: &[impl AsRef<[u8]>]) -> Result<M, Error> {
    if !is_signed(M::NAME, &signed.payload, &signed.signature, keys) {
        return Err(Error::new("control did not sign it"));
    }
    M::decode(signed.payload.clone()).map_err(Error::of("it cannot be decoded"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_key_one_payload_and_one_kind() {
        let [ours, other] = [(); 2].map(|()| Signer::parse(&crate::random_hex::<32>()).unwrap());
        let keys = ours.public_keys();
        let batch = Batch::default();
        let signed = ours.sign(&batch);
        assert_eq!(verify(&signed, &keys), Ok(batch.clone()));
        assert!(verify::<Batch>(&other.sign(&batch), &keys).is_err());
        assert!(verify::<NodeConfig>(&signed, &keys).is_err());
        let payload = Batch { machine_uid: "m".into(), ..batch }.encode_to_vec().into();
        assert!(verify::<Batch>(&Signed { payload, ..signed }, &keys).is_err());
    }
}
