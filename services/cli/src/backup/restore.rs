//! `restore`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_identity::files;
use url::Url;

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

/// Writes the files that `dir` lacks, and points them at the database if that has moved.
fn write_back<'a>(
    dir: &Path,
    files: impl Iterator<Item = (&'a PathBuf, &'a Vec<u8>)>,
    moved: Option<&Url>,
) -> anyhow::Result<()> {
    for (path, contents) in files.map(|(path, contents)| (dir.join(path), contents)) {
        if !fs::exists(&path).map_err(files::naming(&path))? {
            files::create_private_dir(path.parent().unwrap_or(dir))?;
            files::write_private(&path, contents)?;
        }
    }
    moved.map_or(Ok(()), |url| Deployment(dir.to_owned()).write_logins(url))
}

impl Restore {
    pub async fn execute(self) -> anyhow::Result<()> {
        let moved = self.database_url.as_deref().map(deployment::database_url).transpose()?;
        let (name, passphrase) = (self.file.display().to_string(), self.passphrase.read(false)?);
        let (label, kept) = archive::read(&self.file, &passphrase, &mut io::sink()).context(name.clone())?;
        check_keys(&self.dir, &kept)?;

        spawn(Command::new("pg_restore").arg("--version").stdout(Stdio::null()))?.wait()?;

        // Nothing is written to --dir until the database is known to be free.
        let trial = tempfile::tempdir()?;
        let is_login = |path: &Path| path == "migrate.toml" || path.extension().is_some_and(|it| it == "url");
        write_back(trial.path(), kept.iter().filter(|(path, _)| is_login(path)), moved.as_ref())?;
        let has_own = moved.is_none() && self.dir.join("migrate.toml").exists();
        let config = migrate::Config::load(Some(&if has_own { &self.dir } else { trial.path() }.join("migrate.toml")))?;
        outrigger_db::restore::check_empty(&config.mightiest()?).await?;
        outrigger_db::check_free(&config.mightiest()?, &config.owner()?).await?;
        drop(trial);

        write_back(&self.dir, kept.iter(), moved.as_ref())?;
        let config = migrate::Config::load(Some(&self.dir.join("migrate.toml")))?;

        let owner = config.prepare().await?;
        outrigger_db::restore::begin(&owner).await?;

        note(format_args!("Restoring the backup of {:.0}.", label.created_at));
        let spinner = crate::output::style::spinner("Restoring");
        let mut command = client_program("pg_restore", &owner);
        // Without --dbname it would print a script. An empty one leaves the name to the environment.
        let mut restore = spawn(command.args(["--single-transaction", "--dbname="]).stdin(Stdio::piped()))?;
        let fed = archive::read(&self.file, &passphrase, &mut restore.stdin.take().context("pg_restore has no input")?);
        ensure!(
            restore.wait()?.success(),
            "pg_restore failed; {} points at the new database, and it is safe to run this again",
            self.dir.display()
        );
        fed.context(name)?;
        outrigger_db::migrate(&owner).await?;
        drop(spinner);
        Ok(print(format!("Restored. Start the services with their folders in {}.\n", self.dir.display()))?)
    }
}
