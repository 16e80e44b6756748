//! What an admin does once: making the roles, and giving them the database. It needs no superuser.

use anyhow::{anyhow, bail, ensure};
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};

use crate::{Error, Role, Target, connect::Connected, evidence::OLDEST_SERVER, migrate::begin};

const CREATE_DATABASE: &str = "CREATE DATABASE NAME ENCODING 'UTF8' LOCALE 'C' TEMPLATE template0";

impl Target {
    /// For a command: connects, and refuses a database that no service could use.
    pub(crate) async fn connect_to_prepare(&self) -> anyhow::Result<Connected> {
        let (client, connection) = self.connect().await.map_err(advised)?;
        self.check_sessions(&client).await?;
        let sql = "SELECT current_setting('server_version_num')::integer / 10000, current_setting('server_encoding'),
                          current_database()::text, to_regnamespace('outrigger') IS NOT NULL";
        let row = client.query_one(sql, &[]).await.map_err(Error::from)?;
        let (major, encoding, name, is_in_use): (i32, &str, &str, bool) =
            (row.get(0), row.get(1), row.get(2), row.get(3));
        ensure!(major >= OLDEST_SERVER, "PostgreSQL {major} is too old: {OLDEST_SERVER} or later is needed");
        ensure!(
            encoding == "UTF8" || is_in_use,
            "database {name} has the encoding {encoding}, and Outrigger needs UTF8; make one with: {CREATE_DATABASE}"
        );
        Ok((client, connection))
    }

    /// Checks what can be checked without changing anything, and gives the server's version and its clock.
    pub async fn examine(&self) -> anyhow::Result<(String, std::time::SystemTime)> {
        let (client, _connection) = self.connect_to_prepare().await?;
        let sql = "SELECT current_setting('server_version'), clock_timestamp()";
        let row = client.query_one(sql, &[]).await.map_err(Error::from)?;
        Ok((row.get(0), row.get(1)))
    }
}

fn advised(error: Error) -> anyhow::Error {
    let text = error.to_string();
    let advice = if text.contains("database \"") && text.contains("does not exist") {
        format!("make it with: {CREATE_DATABASE}")
    } else if text.contains("UnknownIssuer") {
        "give its CA in the URL, as sslrootcert=FILE".into()
    } else if text.contains("does not support TLS") {
        "turn TLS on there, or put sslmode=disable in the URL".into()
    } else {
        return error.into();
    };
    anyhow!("{text}; {advice}")
}

/// Makes the roles that `logins` connect as, with their passwords, and gives the database to the owner. A superuser
/// also takes the large-object functions from PUBLIC, which no one else can.
pub async fn prepare(admin: &Target, logins: &[Target]) -> anyhow::Result<()> {
    let (mut client, _connection) = admin.connect_to_prepare().await?;
    let transaction = begin(&mut client).await?;
    let sql = "
        SELECT quote_ident(current_user), datname::text, rolsuper, rolcreaterole, rolcreatedb, pg_has_role(datdba, 'USAGE'),
            datdba IS NOT DISTINCT FROM to_regrole('outrigger_owner'),
            ARRAY(SELECT rolname::text FROM pg_roles WHERE rolname ^@ 'outrigger_'),
            (SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
             WHERE pronamespace = 'pg_catalog'::regnamespace AND proname ~ '^(lo_.*|loread|lowrite)$'),
            EXISTS (SELECT FROM pg_namespace WHERE nspname = 'public' AND pg_has_role(nspowner, 'USAGE'))
        FROM pg_database, pg_roles WHERE datname = current_database() AND rolname = current_user";
    let found = transaction.query_one(sql, &[]).await.map_err(Error::from)?;
    let (user, database): (&str, String) = (found.get(0), escape_identifier(found.get(1)));
    let [is_superuser, makes_roles, makes_databases, owns_database, is_given] =
        [2, 3, 4, 5, 6].map(|column| found.get::<_, bool>(column));
    let (roles, large_objects, owns_public): (Vec<&str>, &str, bool) = (found.get(7), found.get(8), found.get(9));
    let lacking = [
        (!makes_roles).then(|| format!("ALTER ROLE {user} CREATEROLE;")),
        (!makes_databases && !is_given).then(|| format!("ALTER ROLE {user} CREATEDB;")),
        (!owns_database && !is_given).then(|| format!("ALTER DATABASE {database} OWNER TO {user};")),
    ];
    let lacking: Vec<_> = lacking.into_iter().flatten().collect();
    if !is_superuser && !lacking.is_empty() {
        bail!("the database's user {user} lacks a right; have its administrator run: {}", lacking.join(" "));
    }

    let all = Role::ALL.map(Role::name);
    let run = async |sql: String| match transaction.batch_execute(&sql).await {
        Err(error) if error.code() == Some(&tokio_postgres::error::SqlState::INSUFFICIENT_PRIVILEGE) => bail!(
            "the database's user {user} lacks a right ({}); if another user made Outrigger's roles, have that one run: \
             GRANT {} TO {user} WITH ADMIN OPTION;",
            error.as_db_error().map_or("", |it| it.message()),
            all.join(", ")
        ),
        result => Ok(result.map_err(Error::from)?),
    };
    for role in all.iter().filter(|role| !roles.contains(role)) {
        run(format!("CREATE ROLE {role} LOGIN")).await?;
    }
    for (role, password) in logins.iter().map(Target::login) {
        ensure!(all.contains(&role), "{role:?} is not one of Outrigger's roles");
        // The server is sent only the verifier, so its log cannot show the password.
        if let Some(password) = password {
            run(format!("ALTER ROLE {role} PASSWORD {}", escape_literal(&scram_sha_256(password)))).await?;
        }
    }
    if owns_public {
        // A server that was upgraded from 14 or earlier still grants it.
        run("REVOKE CREATE ON SCHEMA public FROM PUBLIC".into()).await?;
    }
    if is_superuser {
        run(format!("REVOKE EXECUTE ON FUNCTION {large_objects} FROM PUBLIC")).await?;
    } else if !(is_given && owns_database) {
        // Only a member of a role can give it a database, and connect to that afterwards.
        run(format!("GRANT outrigger_owner TO {user}")).await?;
    }
    if !is_given {
        run(format!("ALTER DATABASE {database} OWNER TO outrigger_owner")).await?;
    }
    Ok(transaction.commit().await.map_err(Error::from)?)
}
