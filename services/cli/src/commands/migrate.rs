//! `migrate`.

use std::path::{Path, PathBuf};

use clap::Args;
use outrigger_db::SCHEMA_VERSION;
use outrigger_runtime::config;
use serde::Deserialize;

use crate::output::{note, print};

/// Brings the database's schema and grants up to date. It is safe to run again, and twice at once.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger migrate --config deployment/migrate.toml")]
pub struct Migrate {
    /// Its settings. Variables such as OUTRIGGER_MIGRATE__DATABASE__URL override them.
    /// [default: migrate.toml beside the CLI's config]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// As role `outrigger_owner`.
    #[serde(default)]
    database: outrigger_db::Config,
    /// As a superuser. If given, the roles are made first.
    superuser: Option<outrigger_db::Config>,
    /// How the services connect, so that their roles get those passwords.
    #[serde(default)]
    roles: std::collections::BTreeMap<String, outrigger_db::Config>,
}

/// Gives the names of the migrations that it applied.
pub async fn migrate(file: Option<&Path>) -> anyhow::Result<Vec<&'static str>> {
    let config: Config = config::load("migrate", "", file)?;
    let owner = config.database.target("database")?;
    if let Some(superuser) = config.superuser {
        let services = config.roles.iter().map(|(name, role)| role.target(&format!("roles.{name}")));
        let logins: Vec<_> = services.chain([Ok(owner.clone())]).collect::<Result<_, _>>()?;
        outrigger_db::prepare(&superuser.target("superuser")?, &logins).await?;
    }
    outrigger_db::migrate(&owner).await
}

impl Migrate {
    pub async fn execute(self) -> anyhow::Result<()> {
        // A database that a variable names must not be mixed with the files of a dev stack that happens to be there.
        let by_variable =
            std::env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"OUTRIGGER_MIGRATE__DATABASE__"));
        let beside = || {
            Some(outrigger_client::Config::find()?.with_file_name("migrate.toml"))
                .filter(|file| file.exists() && !by_variable)
        };
        migrate(self.config.or_else(beside).as_deref())
            .await?
            .iter()
            .for_each(|name| note(format_args!("applied {name}")));
        Ok(print(format!("the schema is at version {SCHEMA_VERSION}\n"))?)
    }
}
