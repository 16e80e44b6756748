//! Secrets: storing their values, reading them for a run, and moving them to a new key.

use std::collections::BTreeMap;

use outrigger_db::{Db, Result, architectures::KeptSecret};
use outrigger_identity::vault::{Encrypted, Vault};
use outrigger_proto::v1;
use outrigger_runtime::Reloading;

const MAX_BYTES_FOR_A_RUN: usize = 64 * 1024;

#[derive(Clone)]
pub struct Secrets {
    db: Db,
    vault: Reloading<Vault>,
}

fn context(project: &str, name: &str) -> String {
    format!("{project}/{name}")
}

impl Secrets {
    pub fn new(db: &Db, vault: Reloading<Vault>) -> Self {
        Self { db: db.clone(), vault }
    }

    pub fn encrypt(&self, project: &str, name: &str, value: &[u8]) -> anyhow::Result<Encrypted> {
        Ok(self.vault.get().encrypt(value, &context(project, name))?)
    }

    /// The values for a run's `secrets`, or why it cannot have them.
    pub async fn for_run(
        &self,
        project: &str,
        wanted: &BTreeMap<String, String>,
    ) -> Result<Result<v1::Secrets, String>> {
        let (stored, vault) = (
            self.db.secrets(project, &wanted.values().map(String::as_str).collect::<Vec<_>>()).await?,
            self.vault.get(),
        );
        let values = wanted.iter().map(|(variable, name)| {
            let found = stored.iter().find(|secret| secret.name == *name);
            let found = found
                .ok_or_else(|| format!("secret {name} has no value; set it with `outrigger secret set {name}`"))?;
            let value = vault
                .decrypt(&found.value, &context(project, name))
                .map_err(|error| format!("secret {name} cannot be read: {error}"))?;
            Ok((variable.clone(), bytes::Bytes::from(value)))
        });
        Ok(values.collect::<Result<BTreeMap<_, _>, String>>().and_then(|values| {
            match values.values().map(|value| value.len()).sum::<usize>() {
                bytes if bytes > MAX_BYTES_FOR_A_RUN => {
                    Err(format!("its secrets have {bytes} bytes, which is more than the limit of 64 KiB in all"))
                }
                _ => Ok(v1::Secrets { values }),
            }
        }))
    }

    /// A value that control uses itself, without what an editor or a shell put around it; or why it cannot be had.
    pub async fn text(&self, project: &str, name: &str) -> Result<Result<String, String>> {
        let found = self.for_run(project, &BTreeMap::from([(String::new(), name.to_owned())])).await?;
        Ok(found.map(|found| found.values[""].clone()).and_then(|value| {
            let text = outrigger_text::decode(&value).map_err(|_| "its secret is not text".to_owned())?;
            Ok(text.trim().to_owned())
        }))
    }

    /// A value of control's own, to be stored beside the secrets. Its name has a slash, so no run can name it.
    pub fn keep(&self, project: &str, name: String, value: &[u8]) -> anyhow::Result<KeptSecret> {
        let Encrypted { key, bytes } = self.encrypt(project, &name, value)?;
        Ok(KeptSecret { name, key, ciphertext: bytes })
    }

    /// Those values, where there are any; or why one cannot be read.
    pub async fn kept<const N: usize>(
        &self,
        project: &str,
        names: [String; N],
    ) -> Result<anyhow::Result<[Option<Vec<u8>>; N]>> {
        let (stored, mut values) =
            (self.db.secrets(project, &names.each_ref().map(String::as_str)).await?, [const { None }; N]);
        for (name, value) in names.iter().zip(&mut values) {
            let found = stored.iter().find(|secret| secret.name == *name);
            match found.map(|found| self.vault.get().decrypt(&found.value, &context(project, name))).transpose() {
                Ok(found) => *value = found,
                Err(error) => return Ok(Err(anyhow::anyhow!("{name} cannot be read: {error}"))),
            }
        }
        Ok(Ok(values))
    }

    /// Moves some of the secrets that are under an older key to the first one.
    pub async fn rotate(&self) -> Result<()> {
        let (vault, mut moved) = (self.vault.get(), 0);
        if vault.older_keys().is_empty() {
            return Ok(());
        }
        for secret in self.db.secrets_under(&vault.older_keys()).await? {
            let context = context(&secret.project, &secret.name);
            match vault.decrypt(&secret.value, &context).and_then(|value| vault.encrypt(&value, &context)) {
                Ok(new) => {
                    self.db.reencrypt_secret(&secret, &new).await?;
                    moved += 1;
                }
                Err(error) => tracing::warn!(secret = context, %error, "a secret cannot be moved to the new key"),
            }
        }
        if moved > 0 {
            tracing::info!(moved, "moved secrets to the new key");
        }
        Ok(())
    }
}
