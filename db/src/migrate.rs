//! Making the roles, and bringing the schema and the grants up to date.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use tokio_postgres::{Client, Transaction};

use crate::{Error, Role, Target};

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

async fn begin(client: &mut Client) -> Result<Transaction<'_>, Error> {
    let transaction = client.transaction().await?;
    transaction.batch_execute(TAKE_TURN).await?;
    Ok(transaction)
}

/// Does what only a superuser can: makes the roles that `logins` connect as, with their passwords,
/// gives the database to the owner, and takes the large-object functions from PUBLIC.
pub async fn prepare(admin: &Target, logins: &[Target]) -> anyhow::Result<()> {
    let (mut client, _connection) = admin.connect().await?;
    let transaction = begin(&mut client).await?;
    let run = async |sql: String| transaction.batch_execute(&sql).await.map_err(Error::from);
    for role in Role::ALL.map(Role::name) {
        if transaction
            .query_opt("SELECT FROM pg_roles WHERE rolname = $1", &[&role])
            .await
            .map_err(Error::from)?
            .is_none()
        {
            run(format!("CREATE ROLE {role} LOGIN")).await?;
        }
    }
    for (role, password) in logins.iter().map(Target::login) {
        ensure!(Role::ALL.map(Role::name).contains(&role), "{role:?} is not one of Outrigger's roles");
        // The server is sent only the verifier, so its log cannot show the password.
        if let Some(password) = password {
            run(format!("ALTER ROLE {role} PASSWORD {}", escape_literal(&scram_sha_256(password)))).await?;
        }
    }
    let names = "SELECT current_database()::text, string_agg(oid::regprocedure::text, ', ') FROM pg_proc
                 WHERE pronamespace = 'pg_catalog'::regnamespace AND proname ~ '^(lo_.*|loread|lowrite)$'";
    let names = transaction.query_one(names, &[]).await.map_err(Error::from)?;
    run(format!("ALTER DATABASE {} OWNER TO outrigger_owner", escape_identifier(names.get(0)))).await?;
    run(format!("REVOKE EXECUTE ON FUNCTION {} FROM PUBLIC", names.get::<_, &str>(1))).await?;
    Ok(transaction.commit().await.map_err(Error::from)?)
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
    let (mut client, _connection) = owner.connect().await?;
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
    let granted = serde_json::Value::from_iter(granted);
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
