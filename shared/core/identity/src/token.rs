//! Bearer tokens, and the peppered digests that are stored in their place.

use data_encoding::HEXLOWER;
use ring::hmac;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;

use crate::{Error, keyring, random_hex};

const PREFIX: &str = "otg_";
const ID_LENGTH: usize = 16;

/// `otg_ID_SECRET`. The id finds the stored digest, and is no secret.
#[derive(Clone, Debug)]
pub struct Token(SecretString);

impl Token {
    pub fn generate() -> Self {
        Self(format!("{PREFIX}{}_{}", random_hex::<{ ID_LENGTH / 2 }>(), random_hex::<32>()).into())
    }

    /// `None` if it does not have a token's shape.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, secret) = text.strip_prefix(PREFIX)?.split_once('_')?;
        let is_hex = |part: &str, length| {
            part.len() == length && part.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        };
        (is_hex(id, ID_LENGTH) && is_hex(secret, 64)).then(|| Self(text.into()))
    }

    pub fn id(&self) -> &str {
        &self.expose()[PREFIX.len()..][..ID_LENGTH]
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

/// The credential of an `Authorization` header's value.
pub fn bearer(header: &[u8]) -> Option<&str> {
    let (scheme, credential) = str::from_utf8(header).ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| credential.trim())
}

/// What is stored for a credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digest {
    /// The id of the pepper.
    pub pepper: String,
    pub bytes: Vec<u8>,
}

/// What control needs in order to accept the first owner's token, which `init` makes before there is a database.
/// Its file reads `ID:PEPPER:DIGEST`.
#[derive(Clone, Debug)]
pub struct FirstOwner {
    pub id: String,
    pub digest: Digest,
}

impl std::fmt::Display for FirstOwner {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}:{}:{}", self.id, self.digest.pepper, HEXLOWER.encode(&self.digest.bytes))
    }
}

impl std::str::FromStr for FirstOwner {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = || Error::new("it is not what `outrigger init` wrote");
        let [id, pepper, digest] = text.trim().split(':').collect::<Vec<_>>()[..] else { return Err(wrong()) };
        let bytes = HEXLOWER.decode(digest.as_bytes()).map_err(|_| wrong())?;
        Ok(Self { id: id.into(), digest: Digest { pepper: pepper.into(), bytes } })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Match {
    No,
    Yes,
    /// Under an older pepper. Store this digest in its place, so that the older one can go.
    Outdated(Digest),
}

/// A ring of peppers. The first makes digests, and any of them checks one.
pub struct Peppers(Vec<(String, hmac::Key)>);

impl Peppers {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let keys = keyring::parse(text)?;
        Ok(Self(keys.iter().map(|key| (keyring::id(key), hmac::Key::new(hmac::HMAC_SHA256, key))).collect()))
    }

    pub fn current_id(&self) -> &str {
        &self.0[0].0
    }

    pub fn ids(&self) -> Vec<String> {
        self.0.iter().map(|(id, _)| id.clone()).collect()
    }

    pub fn digest(&self, credential: &str) -> Digest {
        let (pepper, key) = &self.0[0];
        Digest { pepper: pepper.clone(), bytes: hmac::sign(key, credential.as_bytes()).as_ref().to_vec() }
    }

    /// Compares in constant time.
    pub fn check(&self, credential: &str, stored: &Digest) -> Match {
        let Some(index) = self.0.iter().position(|(id, _)| *id == stored.pepper) else { return Match::No };
        let digest = hmac::sign(&self.0[index].1, credential.as_bytes());
        match (bool::from(digest.as_ref().ct_eq(&stored.bytes)), index) {
            (false, _) => Match::No,
            (true, 0) => Match::Yes,
            (true, _) => Match::Outdated(self.digest(credential)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_reads_back_and_does_not_print() {
        let token = Token::generate();
        assert_eq!(Token::parse(token.expose()).unwrap().id(), token.id());
        assert!(Token::parse(&token.expose()[..40]).is_none());
        assert!(!format!("{token:?}").contains(&token.expose()[24..]));
    }

    #[test]
    fn a_digest_follows_the_ring_through_a_rotation() {
        let (old, new) = (random_hex::<32>(), random_hex::<32>());
        let [before, during, after] =
            [old.clone(), format!("{new}\n{old}"), new].map(|ring| Peppers::parse(&ring).unwrap());
        let stored = before.digest("secret");
        assert_eq!(before.check("secret", &stored), Match::Yes);
        assert_eq!(during.check("other", &stored), Match::No);
        assert_eq!(during.check("secret", &stored), Match::Outdated(after.digest("secret")));
        assert_eq!(after.check("secret", &stored), Match::No);
    }
}
