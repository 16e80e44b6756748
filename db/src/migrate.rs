//! Making the roles, and bringing the schema and the grants up to date.

use anyhow::{Context, bail, ensure};
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use tokio_postgres::{Client, Transaction};

use crate::{Error, Role, Target};

macro_rules! migrations {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../migrations/", $name, ".sql")))),*] };
}

/// In order. A released migration is never edited.
const MIGRATIONS: &[(&str, &str)] = migrations![
    "0001_resources",
    "0002_access",
    "0003_runs",
    "0004_machines",
    "0005_rollouts",
    "0006_schedules",
    "0007_alerts",
    "0008_apply",
    "0009_usage",
    "0010_mirror",
    "0011_architectures",
    "0012_safe_defaults",
    "0013_states",
];

pub const SCHEMA_VERSION: i32 = MIGRATIONS.len() as i32;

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
    let transaction = begin(&mut client).await?;
    let run = async |sql: &str| transaction.batch_execute(sql).await.map_err(Error::from);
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
    transaction.commit().await.map_err(Error::from)?;
    Ok(applied)
}

/// Replaces each function in place, so that a call of it that is under way goes on, and drops those that have no file.
async fn install_functions(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let run = async |sql: &str| transaction.batch_execute(sql).await.map_err(Error::from);
    // A function may call one that comes after it.
    run("SET LOCAL check_function_bodies = off").await?;
    for (name, sql) in FUNCTIONS {
        run(sql).await.with_context(|| format!("function {name}"))?;
    }
    let untouched = "SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
                     WHERE pronamespace = 'outrigger'::regnamespace AND prokind = 'f' AND xmin <> pg_current_xact_id()::xid";
    if let Some(stale) = transaction.query_one(untouched, &[]).await.map_err(Error::from)?.get::<_, Option<&str>>(0) {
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
