//! Whose a database is. No command may take over one that holds something else, or another deployment.

use anyhow::{bail, ensure};
use outrigger_identity::{signing::Signer, token::Peppers};
use tokio_postgres::Client;

use crate::{Db, Error, Result, Target};

/// What a database can know a deployment's keys by. Keys are rotated one at a time, so any one will do.
pub struct KeyIds {
    peppers: Vec<String>,
    /// The public halves.
    signing_keys: Vec<Vec<u8>>,
}

impl KeyIds {
    pub fn of(peppers: &Peppers, signer: &Signer) -> Self {
        Self { peppers: peppers.ids(), signing_keys: signer.public_keys().into_iter().map(Into::into).collect() }
    }
}

/// Null while no control has served the database.
const KNOWS_KEYS: &str = "
    SELECT CASE WHEN EXISTS (SELECT FROM tokens) THEN
        EXISTS (SELECT FROM receipt_keys WHERE key = ANY($2)) OR EXISTS (SELECT FROM tokens WHERE pepper = ANY($1)) END";

/// Refuses a database if giving it to these logins would lock someone else out. `keys` are absent where the command
/// cannot see them. The last login is the owner's.
pub async fn check_free(admin: &Target, logins: &[Target], keys: Option<&KeyIds>) -> anyhow::Result<()> {
    let (client, _connection) = admin.connect_to_prepare().await?;
    let sql = "
        SELECT datname::text, EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('outrigger', 'receipt_keys'))
            AND to_regnamespace('outrigger_restoring') IS NULL,
            datdba IS NOT DISTINCT FROM to_regrole('outrigger_owner'),
            (SELECT min(datname::text) FROM pg_database WHERE datdba = to_regrole('outrigger_owner')), (
            SELECT min(c.oid::regclass::text) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_|information_schema$|outrigger$)'
              AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')))
        FROM pg_database WHERE datname = current_database()";
    let row = client.query_one(sql, &[]).await.map_err(Error::from)?;
    let (name, has_schema, is_owned): (&str, bool, bool) = (row.get(0), row.get(1), row.get(2));
    if has_schema {
        let is_ours = match knows(&client, keys).await? {
            Some(is_ours) => is_ours,
            None => !is_owned || any_connects(logins).await,
        };
        ensure!(
            is_ours,
            "database {name} belongs to another Outrigger deployment, whose keys these are not, and was left as it is; \
             give an empty database, and check that OUTRIGGER_DATABASE_URL is not set by mistake"
        );
    }
    if is_owned {
        return Ok(());
    }
    if let Some(table) = row.get::<_, Option<&str>>(4) {
        bail!("database {name} is not empty: it has the table {table}; give Outrigger a database of its own");
    }
    if let Some(other) = row.get::<_, Option<&str>>(3)
        && !any_connects(&logins[logins.len().saturating_sub(1)..]).await
    {
        bail!(
            "database {other} on this server is another Outrigger's, and this one would take the passwords of its roles; \
             use another server, or drop that database"
        );
    }
    Ok(())
}

async fn knows(client: &Client, keys: Option<&KeyIds>) -> Result<Option<bool>> {
    let Some(keys) = keys else { return Ok(None) };
    Ok(client.query_one(KNOWS_KEYS, &[&keys.peppers, &keys.signing_keys]).await?.get(0))
}

async fn any_connects(logins: &[Target]) -> bool {
    for login in logins {
        if login.connect().await.is_ok() {
            return true;
        }
    }
    false
}

impl Db {
    /// Makes the database know these keys, unless it is another deployment's. Says whether it is this one's.
    pub async fn claim(&self, keys: &KeyIds) -> Result<bool> {
        let known: Option<bool> = self.query_one(KNOWS_KEYS, &[&keys.peppers, &keys.signing_keys]).await?.get(0);
        if known == Some(false) {
            return Ok(false);
        }
        let sql = "INSERT INTO receipt_keys VALUES ($1) ON CONFLICT DO NOTHING";
        self.execute(sql, &[&keys.signing_keys[0]]).await.map(|()| true)
    }
}
