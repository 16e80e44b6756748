//! The keys that only control holds.

use anyhow::Context;
use outrigger_identity::{
    authority::Authority,
    files,
    signing::{self, Signer},
    token::{FirstOwner, Peppers},
    vault::Vault,
};
use outrigger_runtime::{Lifecycle, Reloading};

use crate::config::Config;

#[derive(Clone)]
pub struct Keys {
    pub peppers: Reloading<Peppers>,
    pub signer: Reloading<Signer>,
    pub vault: Reloading<Vault>,
    pub machines_ca: Reloading<Authority>,
    pub first_owner: Option<FirstOwner>,
    release_keys_file: std::path::PathBuf,
}

impl Keys {
    pub fn load(lifecycle: &Lifecycle, config: &Config) -> anyhow::Result<Self> {
        let files = &config.keys;
        let ca = [&config.tls.machines_ca, &files.machines_ca_key_file];
        let first_owner =
            files.first_owner_file.as_ref().map(|file| anyhow::Ok(files::read(&file.relative())?.parse()?));
        Ok(Self {
            peppers: Reloading::load(lifecycle, "api_pepper", [&files.api_pepper_file], |[ring]| Peppers::parse(ring))?,
            signer: Reloading::load(lifecycle, "signing_key", [&files.signing_key_file], |[ring]| Signer::parse(ring))?,
            vault: Reloading::load(lifecycle, "secret_key", [&files.secret_key_file], |[ring]| Vault::parse(ring))?,
            machines_ca: Reloading::load(lifecycle, "machines_ca_key", ca, |[bundle, key]| {
                Authority::load(bundle, key)
            })?,
            first_owner: first_owner.transpose().context("keys.first_owner_file")?,
            release_keys_file: files.signing_key_file.relative().with_file_name("release.pub"),
        })
    }

    /// The public half of the release key. It is read for each use, so it may come later.
    pub fn release_keys(&self) -> std::io::Result<Vec<bytes::Bytes>> {
        Ok(signing::public_keys_in(&files::read(&self.release_keys_file)?))
    }
}
