//! `migrate`.

use std::path::{Path, PathBuf};

use clap::Args;
use outrigger_db::{SCHEMA_VERSION, Target};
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
pub struct Config {
    /// As role `outrigger_owner`.
    #[serde(default)]
    database: outrigger_db::Config,
    /// As a superuser. If given, the roles are made first.
    superuser: Option<outrigger_db::Config>,
    /// How the services connect, so that their roles get those passwords.
    #[serde(default)]
    roles: std::collections::BTreeMap<String, outrigger_db::Config>,
}

impl Config {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        config::load("migrate", "", file)
    }

    pub fn owner(&self) -> anyhow::Result<Target> {
        self.database.target("database")
    }

    /// The login that works before the roles are made, if one does.
    pub fn mightiest(&self) -> anyhow::Result<Target> {
        self.superuser.as_ref().map_or_else(|| self.owner(), |superuser| superuser.target("superuser"))
    }

    /// Makes the roles if it has a superuser, and gives the owner's login.
    pub async fn prepare(&self) -> anyhow::Result<Target> {
        if self.superuser.is_some() {
            outrigger_db::check_free(&self.mightiest()?, &self.owner()?).await?;
            let services = self.roles.iter().map(|(name, role)| role.target(&format!("roles.{name}")));
            let logins: Vec<_> = services.chain([self.owner()]).collect::<Result<_, _>>()?;
            outrigger_db::prepare(&self.mightiest()?, &logins).await?;
        }
        self.owner()
    }
}

/// Gives the names of the migrations that it applied.
pub async fn migrate(file: Option<&Path>) -> anyhow::Result<Vec<&'static str>> {
    outrigger_db::migrate(&Config::load(file)?.prepare().await?).await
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
