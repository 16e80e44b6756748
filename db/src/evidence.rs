//! What shows that a database is fit for a role.

use std::collections::BTreeSet;

use outrigger_proto::Reason;
use outrigger_runtime::{Evidence, Unavailable};
use postgres_types::{Json, Type};
use tokio_postgres::Client;

use crate::{Error, Result, Role, SCHEMA_VERSION};

const OLDEST_SERVER: i32 = 15;

pub(crate) const WRITABLE: &str = "SELECT current_setting('transaction_read_only') = 'off'";

pub(crate) fn read_only() -> Unavailable {
    Unavailable::new(Reason::DatabaseUnavailable, "the database is not a writable primary")
}

fn unfit(message: String) -> Unavailable {
    Unavailable::new(Reason::DatabaseUnfit, message)
}

pub(crate) async fn gather(client: &Client, role: Role) -> Result<Evidence, Unavailable> {
    let ask = async |sql| client.query_typed(sql, &[]).await.map_err(|error| Error::from(error).to_unavailable());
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
    let held: BTreeSet<String>;
    let schema = loop {
        let schema = Schema::read(client, role).await?;
        schema.as_ref().map_or(Ok(()), Schema::check).map_err(unfit)?;
        let now_held = ask(include_str!("privileges.sql")).await?.iter().map(|row| row.get(0)).collect();
        // A migration that commits between the two reads would make its own grants look stray.
        if Schema::read(client, role).await? == schema {
            held = now_held;
            break schema.unwrap_or_default();
        }
    };
    check_grants(role, &held, &schema.grants).map_err(unfit)?;

    Ok(Evidence::from([
        (
            "postgres".into(),
            format!(
                "{version}, {}, {}",
                if writable { "writable primary" } else { "read only" },
                if tls { "TLS" } else { "no TLS" }
            ),
        ),
        ("schema".into(), format!("version {}", schema.version)),
        ("grants".into(), format!("exactly the {} of {user}", held.len())),
    ]))
}

/// What the latest `migrate` has recorded.
#[derive(Default, PartialEq)]
struct Schema {
    version: i32,
    /// The oldest version whose programs can work with it.
    works_with: i32,
    /// What it gave this role.
    grants: BTreeSet<String>,
}

impl Schema {
    /// Gives nothing if the role may not read it. The check of its grants then says so.
    async fn read(client: &Client, role: Role) -> Result<Option<Self>, Unavailable> {
        // An older schema lacks two of the columns.
        let sql = "SELECT version, coalesce((to_jsonb(m) ->> 'works_with')::integer, version), to_jsonb(m) -> 'grants' -> $1::text
                   FROM outrigger.migrations m ORDER BY version DESC LIMIT 1";
        let row = match client.query_typed(sql, &[(&role.name(), Type::TEXT)]).await.map_err(Error::from) {
            Ok(mut rows) => rows.pop(),
            Err(error @ Error::Unavailable(_)) => return Err(error.to_unavailable()),
            Err(_) => return Ok(None),
        };
        let Some(row) = row else { return Ok(Some(Self::default())) };
        let grants: Option<Json<_>> =
            row.try_get(2).map_err(|_| unfit("the schema's list of grants cannot be read".into()))?;
        Ok(Some(Self {
            version: row.get(0),
            works_with: row.get(1),
            grants: grants.map(|json| json.0).unwrap_or_default(),
        }))
    }

    fn check(&self) -> Result<(), String> {
        let found = self.version;
        if found < SCHEMA_VERSION {
            Err(format!(
                "the schema is too old: it has version {found}, and {SCHEMA_VERSION} is needed; run `outrigger migrate`"
            ))
        } else if self.works_with > SCHEMA_VERSION {
            Err(format!(
                "the schema is too new: it has version {found}, and this release knows {SCHEMA_VERSION}; upgrade the service"
            ))
        } else {
            Ok(())
        }
    }
}

/// A role must hold all that this release needs, and may hold beside that only what `migrate` has `recorded`.
fn check_grants(role: Role, held: &BTreeSet<String>, recorded: &BTreeSet<String>) -> Result<(), String> {
    let needed: BTreeSet<_> = role.grants().iter().map(ToString::to_string).collect();
    let list = |what: &str, grants: Vec<&String>| {
        let (shown, more) = grants.split_at(grants.len().min(5));
        let names: Vec<_> = shown.iter().map(|grant| grant.as_str()).collect();
        let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        (!names.is_empty()).then(|| format!("{what} {}{more}", names.join(", ")))
    };
    let stray = held.difference(&needed).filter(|grant| !recorded.contains(*grant));
    let faults = [list("must not have", stray.collect()), list("lacks", needed.difference(held).collect())];
    match faults.into_iter().flatten().collect::<Vec<_>>()[..] {
        [] => Ok(()),
        ref faults => {
            Err(format!("role {} {}; `outrigger migrate` resets its grants", role.name(), faults.join(", and ")))
        }
    }
}
