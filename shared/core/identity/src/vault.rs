//! Encryption of secrets at rest, with ChaCha20-Poly1305 under a ring of keys.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::{Error, keyring, random};

/// The first key encrypts, and any of them decrypts.
pub struct Vault(Vec<(String, LessSafeKey)>);

/// A value as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encrypted {
    /// The id of its key.
    pub key: String,
    /// The nonce, the ciphertext and the tag.
    pub bytes: Vec<u8>,
}

impl Vault {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let key = |bytes: [u8; 32]| {
            Ok((
                keyring::id(&bytes),
                LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &bytes).map_err(Error::of("a key"))?),
            ))
        };
        keyring::parse(text)?.into_iter().map(key).collect::<Result<_, _>>().map(Self)
    }

    /// The id of the key that encrypts.
    pub fn first_key(&self) -> &str {
        &self.0[0].0
    }

    /// The ids of the keys that only decrypt.
    pub fn older_keys(&self) -> Vec<&str> {
        self.0.iter().map(|(id, _)| id.as_str()).filter(|id| *id != self.0[0].0).collect()
    }

    /// `context` says whose value it is, so that it cannot be moved to another row.
    pub fn encrypt(&self, value: &[u8], context: &str) -> Result<Encrypted, Error> {
        let ((id, key), nonce, mut sealed) = (&self.0[0], random::<NONCE_LEN>(), value.to_vec());
        key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(context), &mut sealed)
            .map_err(Error::of("cannot encrypt"))?;
        Ok(Encrypted { key: id.clone(), bytes: [&nonce[..], &sealed].concat() })
    }

    pub fn decrypt(&self, encrypted: &Encrypted, context: &str) -> Result<Vec<u8>, Error> {
        let key = self.0.iter().find(|(id, _)| *id == encrypted.key);
        let (_, key) = key.ok_or_else(|| Error::new("its key is no longer in control's ring"))?;
        let open = || {
            let (nonce, sealed) = encrypted.bytes.split_first_chunk()?;
            Some(
                key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), &mut sealed.to_vec())
                    .ok()?
                    .to_vec(),
            )
        };
        open().ok_or_else(|| Error::new("its stored value is damaged"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_in_its_own_row_and_while_its_key_is_in_the_ring() {
        let (old, new) = (crate::random_hex::<32>(), crate::random_hex::<32>());
        let [before, during, after] =
            [old.clone(), format!("{new}\n{old}"), new].map(|ring| Vault::parse(&ring).unwrap());
        let stored = before.encrypt(b"value", "p/a").unwrap();
        assert_eq!(during.decrypt(&stored, "p/a").unwrap(), b"value");
        assert_eq!(during.older_keys(), [&stored.key]);
        assert!(during.decrypt(&stored, "other/a").is_err() && after.decrypt(&stored, "p/a").is_err());
    }
}
