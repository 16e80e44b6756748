//! The values of Secrets, which are only ever here encrypted.

use outrigger_identity::vault::Encrypted;
use outrigger_model::Kind;
use tokio_postgres::Row;

use crate::{Db, Result, architectures::KeptSecret};

pub struct StoredSecret {
    pub project: String,
    pub name: String,
    pub value: Encrypted,
}

fn secret(row: &Row) -> StoredSecret {
    StoredSecret {
        project: row.get("project"),
        name: row.get("name"),
        value: Encrypted { key: row.get("key"), bytes: row.get("ciphertext") },
    }
}

impl Db {
    /// Makes the Secret too, if there is none, and says whether it did.
    pub async fn set_secret(&self, secret: &StoredSecret, actor: &str) -> Result<bool> {
        let StoredSecret { project, name, value } = secret;
        let row = self
            .query_one("SELECT set_secret($1, $2, $3, $4, $5)", &[project, name, &value.key, &value.bytes, &actor])
            .await?;
        self.hints().changed(project, [Kind::Secret]);
        Ok(row.get(0))
    }

    pub async fn secrets(&self, project: &str, names: &[&str]) -> Result<Vec<StoredSecret>> {
        Ok(self
            .query("SELECT * FROM secrets WHERE project = $1 AND name = ANY($2)", &[&project, &names])
            .await?
            .iter()
            .map(secret)
            .collect())
    }

    /// Stores one of control's own, unless there is one of that name.
    pub async fn add_secret(&self, project: &str, KeptSecret { name, key, ciphertext }: &KeptSecret) -> Result<()> {
        let sql = "INSERT INTO secrets VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
        self.execute(sql, &[&project, name, key, ciphertext]).await
    }

    /// Some of those that are encrypted with one of these keys.
    pub async fn secrets_under(&self, keys: &[&str]) -> Result<Vec<StoredSecret>> {
        Ok(self
            .query("SELECT * FROM secrets WHERE key = ANY($1) LIMIT 100", &[&keys])
            .await?
            .iter()
            .map(secret)
            .collect())
    }

    /// Does nothing if the secret has been set since it was read.
    pub async fn reencrypt_secret(&self, old: &StoredSecret, new: &Encrypted) -> Result<()> {
        let sql = "UPDATE secrets SET key = $4, ciphertext = $5 WHERE (project, name, ciphertext) = ($1, $2, $3)";
        self.execute(sql, &[&old.project, &old.name, &old.value.bytes, &new.key, &new.bytes]).await
    }
}
