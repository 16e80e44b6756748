//! `restore`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_db::Target;
use outrigger_identity::files;

use super::{KEYS, Passphrase, archive, client_program, spawn};
use crate::{
    commands::migrate,
    deployment::{self, Deployment},
    output::{note, print},
};

/// Restores a backup into an empty database, and writes the deployment's keys and configs back.
///
/// Runs that were queued or running end Lost with the reason Restored, and watches must list again.
#[derive(Args)]
#[command(
    after_help = "Example:\n  outrigger restore outrigger.backup --dir deployment --passphrase-file ~/passphrase"
)]
pub struct Restore {
    /// What `backup` wrote.
    file: PathBuf,
    /// Where the deployment's files go. Those that are there already are kept.
    #[arg(long, default_value = "deployment")]
    dir: PathBuf,
    /// An empty database, as a superuser. If it holds a password, give it as the variable. [default: the one that was backed up]
    #[arg(long, value_name = "URL", env = "OUTRIGGER_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    #[command(flatten)]
    passphrase: Passphrase,
}

/// Refuses a directory whose keys could not open the backup's database. A ring may have gained keys since.
fn check_keys(dir: &Path, kept: &archive::Files) -> anyhow::Result<()> {
    for key in KEYS.map(Path::new).into_iter().filter(|key| dir.join(key).exists()) {
        let (present, needed) =
            (files::read(&dir.join(key))?, str::from_utf8(kept.get(key).map_or(&[], Vec::as_slice))?);
        if !needed.split_whitespace().all(|part| present.contains(part)) {
            bail!("{} is not the backup's key, and is never overwritten; give an empty --dir", dir.join(key).display());
        }
    }
    Ok(())
}

impl Restore {
    pub async fn execute(self) -> anyhow::Result<()> {
        let moved = self.database_url.as_deref().map(deployment::database_url).transpose()?;
        let (name, passphrase) = (self.file.display().to_string(), self.passphrase.read(false)?);
        let (label, kept) = archive::read(&self.file, &passphrase, &mut io::sink()).context(name.clone())?;
        check_keys(&self.dir, &kept)?;

        for (path, contents) in kept.iter().map(|(path, contents)| (self.dir.join(path), contents)) {
            if !fs::exists(&path).map_err(files::naming(&path))? {
                files::create_private_dir(path.parent().unwrap_or(&self.dir))?;
                files::write_private(&path, contents)?;
            }
        }
        if let Some(url) = moved {
            outrigger_db::restore::check_empty(&Target::parse(url.as_str(), None)?).await?;
            Deployment(self.dir.clone()).write_logins(&url)?;
        }
        let config = migrate::Config::load(Some(&self.dir.join("migrate.toml")))?;
        // Before the roles are given their passwords, which a system that lives there would lose.
        outrigger_db::restore::check_empty(&config.mightiest()?).await?;
        let owner = config.prepare().await?;
        outrigger_db::restore::begin(&owner).await?;

        note(format_args!("Restoring the backup of {:.0}.", label.created_at));
        let mut command = client_program("pg_restore", &owner);
        // Without --dbname it would print a script. An empty one leaves the name to the environment.
        let mut restore = spawn(command.args(["--single-transaction", "--dbname="]).stdin(Stdio::piped()))?;
        let fed = archive::read(&self.file, &passphrase, &mut restore.stdin.take().context("pg_restore has no input")?);
        ensure!(restore.wait()?.success(), "pg_restore failed; it is safe to run this again");
        fed.context(name)?;
        outrigger_db::migrate(&owner).await?;
        Ok(print(format!("Restored. Start the services with their folders in {}.\n", self.dir.display()))?)
    }
}
