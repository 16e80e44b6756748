//! `migrate`.

use std::path::{Path, PathBuf};

use clap::Args;
use outrigger_db::{KeyIds, SCHEMA_VERSION, Target};
use outrigger_identity::{files, signing::Signer, token::Peppers};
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
    /// As the database's admin, who needs CREATEROLE and CREATEDB. If given, the roles are made first.
    superuser: Option<outrigger_db::Config>,
    /// How the services connect, so that their roles get those passwords.
    #[serde(default)]
    roles: std::collections::BTreeMap<String, outrigger_db::Config>,
    /// Control's folder, which `init` writes beside this config.
    #[serde(skip)]
    control: Option<PathBuf>,
}

impl Config {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        Ok(Self { control: file.map(|file| file.with_file_name("control")), ..config::load("migrate", "", file)? })
    }

    pub fn owner(&self) -> anyhow::Result<Target> {
        self.database.target("database")
    }

    /// The login that works before the roles are made, if one does.
    pub fn mightiest(&self) -> anyhow::Result<Target> {
        self.superuser.as_ref().map_or_else(|| self.owner(), |superuser| superuser.target("superuser"))
    }

    fn keys(&self) -> Option<KeyIds> {
        let read = |name| files::read(&self.control.as_ref()?.join(name)).ok();
        let (peppers, signer) =
            (Peppers::parse(&read("api.pepper")?).ok()?, Signer::parse(&read("signing.key")?).ok()?);
        Some(KeyIds::of(&peppers, &signer))
    }

    /// The owner's comes last.
    fn logins(&self) -> anyhow::Result<Vec<Target>> {
        self.roles.iter().map(|(name, role)| role.target(&format!("roles.{name}"))).chain([self.owner()]).collect()
    }

    pub async fn check_free(&self) -> anyhow::Result<()> {
        outrigger_db::check_free(&self.mightiest()?, &self.logins()?, self.keys().as_ref()).await
    }

    /// Makes the roles if it has a superuser, and gives the owner's login.
    pub async fn prepare(&self) -> anyhow::Result<Target> {
        if self.superuser.is_some() {
            self.check_free().await?;
            outrigger_db::prepare(&self.mightiest()?, &self.logins()?).await?;
        }
        self.owner()
    }
}

/// Gives the names of the migrations that it applied.
pub async fn migrate(file: Option<&Path>) -> anyhow::Result<Vec<&'static str>> {
    outrigger_db::migrate(&Config::load(file)?.prepare().await?).await
}

/// The one beside the CLI's config.
pub fn usual_config() -> Option<PathBuf> {
    // A database that a variable names must not be mixed with the files of a dev stack that happens to be there.
    let by_variable =
        std::env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"OUTRIGGER_MIGRATE__DATABASE__"));
    Some(outrigger_client::Config::find()?.with_file_name("migrate.toml")).filter(|file| file.exists() && !by_variable)
}

impl Migrate {
    pub async fn execute(self) -> anyhow::Result<()> {
        migrate(self.config.or_else(usual_config).as_deref())
            .await?
            .iter()
            .for_each(|name| note(format_args!("applied {name}")));
        Ok(print(format!("the schema is at version {SCHEMA_VERSION}\n"))?)
    }
}
