//! The one string that a machine needs to join.

use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};

use crate::{Error, sha256_hex, tls};

const PREFIX: &str = "otj_";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JoinToken {
    pub web: String,
    pub control: String,
    pub ca_sha256: String,
    pub secret: String,
}

impl JoinToken {
    pub fn encode(&self) -> String {
        let json = serde_json::to_vec(self).expect("a struct of strings is JSON");
        format!("{PREFIX}{}", BASE64URL_NOPAD.encode(&json))
    }

    pub fn decode(text: &str) -> Result<Self, Error> {
        let text = outrigger_text::unmarked(text);
        let body = text.trim().strip_prefix(PREFIX);
        let body =
            body.ok_or_else(|| Error::new("that is not a join token; make one with `outrigger join-token create`"))?;
        let json = BASE64URL_NOPAD.decode(body.as_bytes()).ok();
        json.and_then(|json| serde_json::from_slice(&json).ok())
            .ok_or_else(|| Error::new("the join token is damaged or cut short; copy it again"))
    }
}

/// The SHA-256, in hex, of the first certificate of a bundle.
pub fn fingerprint(bundle: &str) -> Result<String, Error> {
    Ok(sha256_hex(&tls::certificates(bundle)?[0]))
}

/// The one certificate of a bundle that has this fingerprint, in PEM. Nothing vouches for the others.
pub fn pinned(bundle: &str, fingerprint: &str) -> Result<String, Error> {
    let is_pinned = |der: &[u8]| sha256_hex(der).eq_ignore_ascii_case(fingerprint);
    let found = tls::certificates(bundle)?.into_iter().find(|der| is_pinned(der));
    found.map(|der| tls::to_pem(&der)).ok_or_else(|| Error::new("the server's CA does not have the expected SHA-256"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authority::Authority;

    #[test]
    fn only_the_pinned_ca_of_a_bundle_is_trusted() {
        let [ours, other] = ["ours", "other"].map(|name| Authority::create(name).unwrap().certificate);
        let pin = fingerprint(&ours).unwrap();
        let trusted = pinned(&format!("{other}{ours}"), &pin).unwrap();
        assert_eq!(tls::certificates(&trusted), tls::certificates(&ours));
        assert!(pinned(&other, &pin).is_err());
    }

    #[test]
    fn a_join_token_survives_a_text_file_but_not_a_cut() {
        let token =
            JoinToken { web: "w".into(), control: "c".into(), ca_sha256: "h".into(), secret: "s".into() }.encode();
        assert_eq!(JoinToken::decode(&format!("\u{feff}{token}\r\n\r\n")).unwrap().secret, "s");
        assert!(JoinToken::decode(&token[..token.len() - 4]).is_err());
    }
}
