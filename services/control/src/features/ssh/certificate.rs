//! Control as an SSH CA. A certificate names a token, a machine and a user, and its serial number is when it was made.

use std::time::Duration;

use outrigger_identity::{random, signing::Signer};
use outrigger_model::ssh::MACHINE_OPTION;
use ssh_key::{Certificate, PrivateKey, PublicKey, certificate::Builder, private::Ed25519Keypair};
use uuid::Uuid;

pub const LIFE: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq, Eq)]
pub struct Claims {
    pub token: String,
    pub machine: Uuid,
    pub user: String,
    /// In seconds since 1970.
    pub issued_at: u64,
}

impl Claims {
    /// The machine judges the dates by its own clock, which may be wrong either way. [`Self::read`] judges by control's.
    pub fn sign(&self, signer: &Signer, key: &PublicKey, minutes_ahead: u64) -> ssh_key::Result<String> {
        let expires_at = self.issued_at + LIFE.as_secs() + 60 * minutes_ahead.min(u32::MAX.into());
        let mut builder = Builder::new(random::<16>(), key.key_data().clone(), 0, expires_at)?;
        builder.serial(self.issued_at)?.key_id(&self.token)?.valid_principal(&self.user)?;
        builder.critical_option(MACHINE_OPTION, self.machine.to_string())?;
        builder.sign(&PrivateKey::from(Ed25519Keypair::from_seed(signer.ssh_seed())))?.to_openssh()
    }

    /// Of a certificate that was shown to this machine at this time.
    pub fn read(signer: &Signer, text: &str, machine: Uuid, shown_at: u64) -> Result<Self, &'static str> {
        let is_ours = |certificate: &Certificate| {
            let key = certificate.signature_key().ed25519();
            key.is_some_and(|key| signer.public_keys().iter().any(|own| own[..] == key.0))
                && certificate.verify_signature().is_ok()
        };
        let certificate =
            Certificate::from_openssh(text).ok().filter(is_ours).ok_or("control did not sign the certificate")?;
        if certificate.critical_options().get(MACHINE_OPTION) != Some(&machine.to_string()) {
            return Err("the certificate is for another machine");
        } else if shown_at > certificate.serial() + LIFE.as_secs() {
            return Err("the certificate has expired");
        }
        let user = certificate.valid_principals().concat();
        Ok(Self { token: certificate.key_id().into(), machine, user, issued_at: certificate.serial() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_holds_for_one_ca_one_machine_and_five_minutes_whatever_the_machines_clock() {
        let [ours, other] = [(); 2].map(|()| Signer::parse(&outrigger_identity::random_hex::<32>()).unwrap());
        let key = PublicKey::from(Ed25519Keypair::from_seed(&random()).public);
        let (machine, issued_at) = (Uuid::new_v4(), 1_800_000_000);
        let claims = Claims { token: "t".into(), machine, user: "u".into(), issued_at };
        let text = claims.sign(&ours, &key, 60).unwrap();
        assert_eq!(Certificate::from_openssh(&text).unwrap().valid_before(), issued_at + 3900);
        assert_eq!(Claims::read(&ours, &text, machine, issued_at + 300), Ok(claims));
        for (signer, machine, at, why) in [
            (&ours, machine, issued_at + 301, "expired"),
            (&ours, Uuid::new_v4(), issued_at, "another machine"),
            (&other, machine, issued_at, "did not sign"),
        ] {
            assert!(Claims::read(signer, &text, machine, at).unwrap_err().contains(why));
        }
    }
}
