//! What shows that a database is fit for a role.

use std::{cmp::Ordering, collections::BTreeSet};

use outrigger_proto::Reason;
use outrigger_runtime::{Evidence, Lack};
use tokio_postgres::Client;

use crate::{Error, Result, Role, SCHEMA_VERSION};

const OLDEST_SERVER: i32 = 15;

pub(crate) const WRITABLE: &str = "SELECT current_setting('transaction_read_only') = 'off'";

pub(crate) fn read_only() -> Lack {
    Lack::new(Reason::DatabaseUnavailable, "the database is not a writable primary")
}

fn unfit(message: String) -> Lack {
    Lack::new(Reason::DatabaseUnfit, message)
}

pub(crate) async fn gather(client: &Client, role: Role) -> Result<Evidence, Lack> {
    let ask = async |sql| client.query_typed(sql, &[]).await.map_err(|error| Error::from(error).lack());
    let server = &ask(
        "SELECT current_setting('server_version'), current_setting('server_version_num')::integer / 10000, session_user::text,
                EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('outrigger', 'migrations')),
                (SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid())",
    )
    .await?[0];
    let (version, major, user, migrated, tls): (String, i32, String, bool, bool) =
        (server.get(0), server.get(1), server.get(2), server.get(3), server.get(4));
    if major < OLDEST_SERVER {
        return Err(unfit(format!("PostgreSQL {major} is too old: {OLDEST_SERVER} or later is needed")));
    }
    if user != role.name() {
        return Err(unfit(format!("the service must connect as role {}, not {user}", role.name())));
    }
    if !migrated {
        return Err(unfit("the schema is missing: run `outrigger migrate`".into()));
    }
    let writable: bool = ask(WRITABLE).await?[0].get(0);
    if role.writes() && !writable {
        return Err(read_only());
    }

    // The grants of another version's schema differ too, and the version is then the better thing to say.
    let schema =
        client.query_typed_one("SELECT max(version) FROM outrigger.migrations", &[]).await.map(|row| row.get(0));
    let schema = match schema.map_err(Error::from) {
        Err(error @ Error::Unavailable(_)) => return Err(error.lack()),
        other => other.ok(),
    };
    schema.map_or(Ok(()), |found: Option<i32>| check_schema(found.unwrap_or(0))).map_err(unfit)?;
    let held = ask(include_str!("privileges.sql")).await?.iter().map(|row| row.get(0)).collect();
    check_grants(role, &held).map_err(unfit)?;

    Ok(Evidence::from([
        (
            "postgres".into(),
            format!(
                "{version}, {}, {}",
                if writable { "writable primary" } else { "read only" },
                if tls { "TLS" } else { "no TLS" }
            ),
        ),
        ("schema".into(), format!("version {SCHEMA_VERSION}")),
        ("grants".into(), format!("exactly the {} of {user}", held.len())),
    ]))
}

fn check_schema(found: i32) -> Result<(), String> {
    match found.cmp(&SCHEMA_VERSION) {
        Ordering::Equal => Ok(()),
        Ordering::Less => Err(format!(
            "the schema is too old: it has version {found}, and {SCHEMA_VERSION} is needed; run `outrigger migrate`"
        )),
        Ordering::Greater => Err(format!(
            "the schema is too new: it has version {found}, and this release knows {SCHEMA_VERSION}; upgrade the service"
        )),
    }
}

fn check_grants(role: Role, held: &BTreeSet<String>) -> Result<(), String> {
    let needed: BTreeSet<_> = role.grants().iter().map(ToString::to_string).collect();
    let list = |what: &str, grants: Vec<&String>| {
        let (shown, more) = grants.split_at(grants.len().min(5));
        let names: Vec<_> = shown.iter().map(|grant| grant.as_str()).collect();
        let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        (!names.is_empty()).then(|| format!("{what} {}{more}", names.join(", ")))
    };
    let faults =
        [list("must not have", held.difference(&needed).collect()), list("lacks", needed.difference(held).collect())];
    match faults.into_iter().flatten().collect::<Vec<_>>()[..] {
        [] => Ok(()),
        ref faults => {
            Err(format!("role {} {}; `outrigger migrate` resets its grants", role.name(), faults.join(", and ")))
        }
    }
}
