//! What shows that a database is fit for a role.

use std::collections::BTreeSet;

use outrigger_proto::Reason;
use outrigger_runtime::{Evidence, Unavailable};
use postgres_types::{Json, Type};
use tokio_postgres::{Client, GenericClient};

use crate::{Error, Result, Role, SCHEMA_VERSION, Target};

pub(crate) const OLDEST_SERVER: i32 = 15;
/// Where `migrate` records, beside the roles' grants, what every role has and it could not take away.
pub(crate) const PUBLIC: &str = "public";

pub(crate) async fn privileges(client: &impl GenericClient, role: &str) -> Result<BTreeSet<String>> {
    let rows = client.query_typed(include_str!("privileges.sql"), &[(&role, Type::NAME)]).await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

pub(crate) const WRITABLE: &str = "SELECT current_setting('transaction_read_only') = 'off'";

pub(crate) fn read_only() -> Unavailable {
    Unavailable::new(Reason::DatabaseUnavailable, "the database is not a writable primary")
}

fn unfit(message: String) -> Unavailable {
    Unavailable::new(Reason::DatabaseUnfit, message)
}

pub(crate) async fn gather(client: &Client, role: Role, target: &Target) -> Result<Evidence, Unavailable> {
    let ask = async |sql| client.query_typed(sql, &[]).await.map_err(|error| Error::from(error).to_unavailable());
    let server = &ask(
        "SELECT current_setting('server_version'), current_setting('server_version_num')::integer / 10000, session_user::text,
                EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('outrigger', 'migrations')),
                coalesce((SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()), false)",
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
        let now_held = privileges(client, role.name()).await.map_err(|error| error.to_unavailable())?;
        // A migration that commits between the two reads would make its own grants look stray.
        if Schema::read(client, role).await? == schema {
            held = now_held;
            break schema.unwrap_or_default();
        }
    };
    let (kept, held): (BTreeSet<_>, BTreeSet<_>) = held.into_iter().partition(|grant| schema.public.contains(grant));
    check_grants(role, &held, &schema.grants).map_err(unfit)?;
    let mut grants = format!("exactly the {} of {user}", held.len());
    if !kept.is_empty() {
        grants += &format!(", and what could not be revoked from PUBLIC: {}", Vec::from_iter(kept).join("; "));
    }

    Ok(Evidence::from([
        (
            "postgres".into(),
            format!(
                "{version}, {}, {}",
                if writable { "writable primary" } else { "read only" },
                target.protection(tls)
            ),
        ),
        ("schema".into(), format!("version {}", schema.version)),
        ("grants".into(), grants),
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
    /// What it could not take from every role.
    public: BTreeSet<String>,
}

impl Schema {
    /// Gives nothing if the role may not read it. The check of its grants then says so.
    async fn read(client: &Client, role: Role) -> Result<Option<Self>, Unavailable> {
        // An older schema lacks two of the columns.
        let sql = "SELECT version, coalesce((to_jsonb(m) ->> 'works_with')::integer, version), to_jsonb(m) -> 'grants' -> $1::text,
                          to_jsonb(m) -> 'grants' -> 'public'
                   FROM outrigger.migrations m ORDER BY version DESC LIMIT 1";
        let row = match client.query_typed(sql, &[(&role.name(), Type::TEXT)]).await.map_err(Error::from) {
            Ok(mut rows) => rows.pop(),
            Err(error @ Error::Unavailable(_)) => return Err(error.to_unavailable()),
            Err(_) => return Ok(None),
        };
        let Some(row) = row else { return Ok(Some(Self::default())) };
        let list = |column| match row.try_get::<_, Option<Json<_>>>(column) {
            Ok(list) => Ok(list.map(|json| json.0).unwrap_or_default()),
            Err(_) => Err(unfit("the schema's list of grants cannot be read".into())),
        };
        Ok(Some(Self { version: row.get(0), works_with: row.get(1), grants: list(2)?, public: list(3)? }))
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
