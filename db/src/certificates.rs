//! The certificates that control orders by ACME.

use std::time::{Duration, SystemTime};

use outrigger_model::DEFAULT_PROJECT;
use tokio_postgres::Row;

use crate::{Db, Hint, Result, Stored, architectures::KeptSecret};

/// Listeners say which names they want more often than this.
macro_rules! is_wanted {
    () => {
        "wanted_at > now() - interval '2 minutes'"
    };
}

pub struct Certificate {
    pub name: String,
    /// Empty for the web and the gateway.
    pub project: String,
    pub expires_at: Option<SystemTime>,
    pub due_at: SystemTime,
    pub failures: u32,
    pub error: String,
}

fn certificate(row: &Row) -> Certificate {
    Certificate {
        name: row.get("name"),
        project: row.get("project"),
        expires_at: row.get("expires_at"),
        due_at: row.get("due_at"),
        failures: row.get::<_, i32>("failures") as u32,
        error: row.get("error"),
    }
}

/// The name of the secret that holds a chain and its key.
pub fn secret_of(name: &str) -> String {
    format!("certificate/{name}")
}

impl Db {
    /// Each with its project.
    pub async fn all_providers(&self) -> Result<Vec<(String, Stored)>> {
        let sql = "SELECT p.name, r.resource_of FROM projects p, LATERAL (
                       SELECT resource_of(r) FROM resources r WHERE (project, kind) = (p.name, 'Provider') OFFSET 0) r";
        Ok(self.query(sql, &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Has these names ordered, each for its project, and no longer the `unwanted` ones.
    pub async fn want_certificates(&self, names: &[&str], projects: &[&str], unwanted: &[&str]) -> Result<()> {
        let sql = concat!(
            "WITH new AS (SELECT FROM unnest($1::text[]) n WHERE NOT EXISTS (SELECT FROM certificates WHERE name = n AND ",
            is_wanted!(),
            ")), wanted AS (
                 INSERT INTO certificates AS c (name, project) SELECT * FROM unnest($1::text[], $2::text[]) ORDER BY 1
                 ON CONFLICT (name) DO UPDATE SET wanted_at = now() WHERE c.wanted_at < now() - interval '20 seconds'
             ), unwanted AS (UPDATE certificates SET wanted_at = 'epoch' WHERE name = ANY($3) AND wanted_at > 'epoch')
             SELECT FROM new LIMIT 1"
        );
        if self.query_opt(sql, &[&names, &projects, &unwanted]).await?.is_some() {
            self.hints().send([Hint::Certificates]);
        }
        Ok(())
    }

    pub async fn wanted_certificates(&self) -> Result<Vec<Certificate>> {
        let sql = concat!("SELECT * FROM certificates WHERE ", is_wanted!(), " ORDER BY project, name");
        Ok(self.query(sql, &[]).await?.iter().map(certificate).collect())
    }

    /// Of those of these names that have a certificate.
    pub async fn certificate_expiries(&self, names: &[&str]) -> Result<Vec<(String, SystemTime)>> {
        let sql = "SELECT name, expires_at FROM certificates WHERE name = ANY($1) AND expires_at > now()";
        Ok(self.query(sql, &[&names]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Takes the most pressing name that is due, for as long as `lease`. Every name is due for a CA that is new to it.
    pub async fn claim_certificate(&self, directory: &str, lease: Duration) -> Result<Option<Certificate>> {
        let sql = concat!(
            "UPDATE certificates SET directory = $1, due_at = now() + $2 * interval '1 second' WHERE name = (
                 SELECT name FROM certificates WHERE (due_at <= now() OR directory <> $1) AND ",
            is_wanted!(),
            " ORDER BY project <> '', expires_at, due_at LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING *"
        );
        Ok(self.query_opt(sql, &[&directory, &lease.as_secs_f64()]).await?.as_ref().map(certificate))
    }

    /// Makes the names that have failed due, since whoever starts control may have mended the cause.
    pub async fn retry_certificates(&self) -> Result<()> {
        self.execute(
            "UPDATE certificates SET due_at = now(), error = '' WHERE failures > 0 AND challenge IS NULL",
            &[],
        )
        .await?;
        self.hints().send([Hint::Certificates]);
        Ok(())
    }

    pub async fn set_challenge(&self, name: &str, digest: &[u8]) -> Result<()> {
        self.execute("UPDATE certificates SET challenge = $2 WHERE name = $1", &[&name, &digest]).await
    }

    pub async fn challenge(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let row = self.query_opt("SELECT challenge FROM certificates WHERE name = $1", &[&name]).await?;
        Ok(row.and_then(|row| row.get(0)))
    }

    pub async fn store_certificate(
        &self,
        name: &str,
        pem: &KeptSecret,
        expires_at: SystemTime,
        renew_in: Duration,
    ) -> Result<()> {
        let sql = "
            WITH kept AS (
                INSERT INTO secrets VALUES ($2, $3, $4, $5) ON CONFLICT (project, name) DO UPDATE SET key = $4, ciphertext = $5)
            UPDATE certificates SET expires_at = $6, due_at = now() + $7 * interval '1 second', challenge = NULL, failures = 0, error = ''
            WHERE name = $1";
        let seconds = renew_in.as_secs_f64();
        self.execute(sql, &[&name, &DEFAULT_PROJECT, &pem.name, &pem.key, &pem.ciphertext, &expires_at, &seconds])
            .await?;
        self.hints().send([Hint::Certificates]);
        Ok(())
    }

    /// The certificate that it has stays.
    pub async fn fail_certificate(&self, name: &str, error: &str, pause: Duration) -> Result<()> {
        let sql = "UPDATE certificates SET failures = failures + 1, error = $2, challenge = NULL,
                   due_at = now() + $3 * interval '1 second' WHERE name = $1";
        self.execute(sql, &[&name, &error, &pause.as_secs_f64()]).await
    }

    /// `secret` is the one that holds an account at a CA.
    pub async fn forget_account(&self, secret: &str) -> Result<()> {
        self.execute("DELETE FROM secrets WHERE (project, name) = ($1, $2)", &[&DEFAULT_PROJECT, &secret]).await
    }

    /// One that is no longer wanted is kept until it expires, so that a provider that comes back costs no new order.
    pub async fn forget_certificates(&self) -> Result<()> {
        let sql = concat!(
            "WITH gone AS (DELETE FROM certificates WHERE coalesce(expires_at, due_at) < now() AND NOT ",
            is_wanted!(),
            " RETURNING name) DELETE FROM secrets WHERE project = $1 AND name IN (SELECT $2 || name FROM gone)"
        );
        self.execute(sql, &[&DEFAULT_PROJECT, &secret_of("")]).await
    }
}
