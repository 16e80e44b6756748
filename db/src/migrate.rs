//! Bringing the schema and the grants up to date.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::{Client, Transaction};

use crate::{Error, Role, Target, evidence};

/// Every file of `migrations/`, in order. A released migration is never edited.
const MIGRATIONS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/migrations.rs"));

pub const SCHEMA_VERSION: i32 = MIGRATIONS.len() as i32;

/// How a migration begins if the programs from before it can go on working after it.
const ADDITIVE: &str = "-- Additive";

/// A migration that waits for a table holds up every service that asks for that table after it. So it waits only briefly,
/// lets them through, and tries again.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '1s'";
const PAUSE: Duration = Duration::from_secs(2);
const TRIES: usize = 100;

/// The oldest schema version whose programs can work with a database that has these migrations.
fn works_with(migrations: &[(&str, &str)]) -> i32 {
    migrations.iter().rposition(|(_, sql)| !sql.starts_with(ADDITIVE)).map_or(1, |index| index as i32 + 1)
}

/// Every file of `functions/`, by its name.
const FUNCTIONS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/functions.rs"));

/// Makes two calls at once take turns. The key is "outrigge" in ASCII.
const TAKE_TURN: &str = "SELECT pg_advisory_xact_lock(8031453519459477349)";

pub(crate) async fn begin(client: &mut Client) -> Result<Transaction<'_>, Error> {
    let transaction = client.transaction().await?;
    transaction.batch_execute(TAKE_TURN).await?;
    Ok(transaction)
}

/// How far a database has come.
pub struct Progress {
    /// 0 if it has no schema.
    pub schema: i32,
    /// Whether any machine counts on finding the server where it is.
    pub has_machines: bool,
}

pub async fn progress(target: &Target) -> anyhow::Result<Progress> {
    let (client, _connection) = target.connect_to_prepare().await?;
    let sql = "SELECT FROM pg_tables WHERE (schemaname, tablename) = ('outrigger', 'migrations')";
    if client.query_opt(sql, &[]).await.map_err(Error::from)?.is_none() {
        return Ok(Progress { schema: 0, has_machines: false });
    }
    let sql = "SELECT max(version), EXISTS (SELECT FROM machines WHERE revoked_at IS NULL) FROM migrations";
    let row = client.query_one(sql, &[]).await.map_err(Error::from)?;
    Ok(Progress { schema: row.get(0), has_machines: row.get(1) })
}

/// Applies the migrations that the database lacks, installs the functions and resets the grants, all in one transaction.
/// Gives the names of those that it applied.
pub async fn migrate(owner: &Target) -> anyhow::Result<Vec<&'static str>> {
    ensure!(
        owner.login().0 == Role::Owner.name(),
        "migrations run as role {}, not {}",
        Role::Owner.name(),
        owner.login().0
    );
    let (mut client, _connection) = owner.connect_to_prepare().await?;
    for _ in 1..TRIES {
        match try_migrate(&mut client).await {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Locked(_))) => {
                // Dropping the transaction has only queued its rollback.
                client.batch_execute("").await.map_err(Error::from)?;
                tokio::time::sleep(PAUSE).await;
            }
            result => return result,
        }
    }
    try_migrate(&mut client)
        .await
        .context("a table stayed in use for minutes, as it does during a backup; nothing was changed")
}

async fn try_migrate(client: &mut Client) -> anyhow::Result<Vec<&'static str>> {
    let transaction = begin(client).await?;
    let run = async |sql: &str| transaction.batch_execute(sql).await.map_err(Error::from);
    run(LOCK_TIMEOUT).await?;
    crate::restore::check_whole(&transaction).await?;
    run("CREATE SCHEMA IF NOT EXISTS outrigger;
         CREATE TABLE IF NOT EXISTS migrations (
             version integer PRIMARY KEY, name text NOT NULL, applied_at timestamptz NOT NULL DEFAULT now())")
    .await?;
    let state = transaction
        .query_one("SELECT coalesce(max(version), 0), current_database()::text FROM migrations", &[])
        .await
        .map_err(Error::from)?;
    let found: i32 = state.get(0);
    if found > SCHEMA_VERSION {
        bail!("the schema is too new: it has version {found}, and this release knows {SCHEMA_VERSION}");
    }

    let mut applied = Vec::new();
    for (version, (name, sql)) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > found) {
        run(sql).await.with_context(|| format!("migration {name}"))?;
        transaction
            .execute("INSERT INTO migrations (version, name) VALUES ($1, $2)", &[&version, name])
            .await
            .map_err(Error::from)?;
        applied.push(*name);
    }
    install_functions(&transaction).await?;
    crate::restore::finish(&transaction).await?;
    run(&grants(&escape_identifier(state.get(1)))).await.context("the grants")?;
    let granted =
        Role::SERVICES.map(|role| (role.name(), role.grants().iter().map(ToString::to_string).collect::<Vec<_>>()));
    let sql = "UPDATE migrations SET works_with = $2, grants = $3 WHERE version = $1";
    let public = Vec::from_iter(evidence::privileges(&transaction, evidence::PUBLIC).await?);
    let granted = serde_json::Value::from_iter(granted.into_iter().chain([(evidence::PUBLIC, public)]));
    transaction.execute(sql, &[&SCHEMA_VERSION, &works_with(MIGRATIONS), &granted]).await.map_err(Error::from)?;
    transaction.commit().await.map_err(Error::from)?;
    Ok(applied)
}

/// Replaces each function in place, so that a call of it that is under way goes on, and drops those that have no file.
async fn install_functions(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let run = async |sql: &str| transaction.batch_execute(sql).await.map_err(Error::from);
    // Replacing a function gives its row a new place.
    let places = "SELECT coalesce(array_agg(oid || ctid::text), '{}') FROM pg_proc WHERE pronamespace = 'outrigger'::regnamespace";
    let before: Vec<String> = transaction.query_one(places, &[]).await.map_err(Error::from)?.get(0);
    // A function may call one that comes after it.
    run("SET LOCAL check_function_bodies = off").await?;
    for (name, sql) in FUNCTIONS {
        run(sql).await.with_context(|| format!("function {name}"))?;
    }
    let untouched = "SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
                     WHERE pronamespace = 'outrigger'::regnamespace AND prokind = 'f' AND oid || ctid::text = ANY($1)";
    if let Some(stale) =
        transaction.query_one(untouched, &[&before]).await.map_err(Error::from)?.get::<_, Option<&str>>(0)
    {
        run(&format!("DROP FUNCTION {stale}")).await?;
    }
    Ok(())
}

fn grants(database: &str) -> String {
    let services = Role::SERVICES.map(Role::name).join(", ");
    let objects = ["ALL TABLES IN SCHEMA", "ALL SEQUENCES IN SCHEMA", "ALL ROUTINES IN SCHEMA", "SCHEMA"]
        .map(|class| format!("{class} outrigger"));
    let mut sql = String::new();
    for object in objects.into_iter().chain([format!("DATABASE {database}")]) {
        sql += &format!("REVOKE ALL ON {object} FROM PUBLIC, {services} CASCADE;\n");
    }
    sql += &format!("GRANT CONNECT ON DATABASE {database} TO {services};\n");
    for role in Role::SERVICES {
        sql.extend(role.grants().iter().map(|grant| format!("GRANT {grant} TO {};\n", role.name())));
    }
    sql
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn older_programs_work_back_to_the_last_migration_that_is_not_additive() {
        let [breaking, additive] = [("", "-- Drops a table."), ("", "-- Additive: a new table.")];
        assert_eq!(works_with(&[breaking, breaking]), 2);
        assert_eq!(works_with(&[breaking, breaking, additive, additive]), 2);
        assert_eq!(works_with(&[breaking, additive, breaking, additive]), 3);
    }
}
