//! `restore`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand};
use outrigger_db::{
    DatabaseUrl, Target,
    restore::{self, Survivors},
};
use outrigger_identity::{files, token::Token};

use super::{KEYS, Passphrase, archive, client_program, spawn};
use crate::{
    Scope,
    commands::migrate,
    deployment::{self, Deployment},
    output::{note, print},
    server::{self, Settings},
    stack::{PortChoice, Stack},
};

/// Restores a backup into an empty database, and writes the deployment's keys and configs back.
///
/// Runs that were queued or running end Lost with the reason Restored, and watches must list again. Tokens and machines
/// may have been revoked since the backup, so they are held until `restore confirm`, unless --revocations-from says which were.
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(
    after_help = "Example:\n  outrigger restore outrigger.backup --dir deployment --passphrase-file ~/passphrase"
)]
pub struct Restore {
    #[command(subcommand)]
    action: Option<Action>,
    /// What `backup` wrote.
    #[arg(required = true)]
    file: Option<PathBuf>,
    /// Where the deployment's files go. Those that are there already are kept.
    #[arg(long, default_value = "deployment")]
    dir: PathBuf,
    /// An empty database, as its admin. If it holds a password, give it as the variable. Without it, a server that had a private database gets a new one. [default: the one that was backed up]
    #[arg(long, value_name = "URL", env = "OUTRIGGER_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// The database that was backed up, if it can still be read. What it has revoked stays revoked, and the rest works at once. If it holds a password, give it as the variable.
    #[arg(long, value_name = "URL", env = "OUTRIGGER_REVOCATIONS_FROM", hide_env_values = true)]
    revocations_from: Option<String>,
    #[command(flatten)]
    passphrase: Passphrase,
}

#[derive(Subcommand)]
enum Action {
    /// Lets the tokens, join tokens, machines and role bindings that a restore has held work again. Revoke first those that must not. For an owner of the default project it covers every project, unless --project names one.
    #[command(after_help = "Example:\n  outrigger token list && outrigger get machines\n  outrigger restore confirm")]
    Confirm,
}

/// Makes sure that an owner can confirm what is held, and says what that is.
async fn hand_over(dir: &Path, owner: &Target) -> anyhow::Result<String> {
    let deployment = Deployment(dir.to_owned());
    let token = files::read(&deployment.path("owner.token")).ok().and_then(|text| Token::parse(text.trim()));
    let (held, is_refused) = restore::held(owner, token.as_ref().map_or("", Token::id)).await?;
    if held.is_empty() {
        return Ok(String::new());
    }
    if is_refused {
        restore::add_owner(owner, &deployment.create_owner()?).await?;
    }
    let line = |held: &restore::Held| {
        let bindings = if held.bindings { ", and its role bindings, so nobody can sign in" } else { "" };
        format!("  project {}: {} tokens and {} machines{bindings}\n", held.project, held.tokens, held.machines)
    };
    Ok(format!(
        "These are held, since any may have been revoked after the backup:\n{}In each project, revoke again those that were. \
         Then run `outrigger restore confirm`. For both:\n  export OUTRIGGER_TOKEN=$(cat {})\n",
        held.iter().map(line).collect::<String>(),
        deployment.path("owner.token").display()
    ))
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
    moved: Option<&DatabaseUrl>,
) -> anyhow::Result<()> {
    for (path, contents) in files.map(|(path, contents)| (dir.join(path), contents)) {
        if !fs::exists(&path).map_err(files::naming(&path))? {
            files::create_private_dir(path.parent().unwrap_or(dir))?;
            files::write_private(&path, contents)?;
        }
    }
    moved.map_or(Ok(()), |url| Deployment(dir.to_owned()).write_logins(url))
}

/// A backup that has been read to its end once.
struct Opened<'a> {
    file: &'a Path,
    passphrase: age::secrecy::SecretString,
    label: archive::Label,
    kept: archive::Files,
}

impl Restore {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (None, Some(file)) = (&self.action, &self.file) else {
            let (tokens, machines) = scope.client()?.confirm_restore().await?;
            return Ok(print(format!("Confirmed: {tokens} tokens and {machines} machines work again.\n"))?);
        };
        let lock = server::lock_for_restore(&self.dir, false)?;
        let moved = self.database_url.as_deref().map(deployment::database_url).transpose()?;
        let passphrase = self.passphrase.read(false)?;
        let (label, kept) = archive::read(file, &passphrase, &mut io::sink()).context(file.display().to_string())?;
        check_keys(&self.dir, &kept)?;
        let settings = kept.get(Path::new(Settings::FILE)).map(|json| serde_json::from_slice(json)).transpose()?;
        let backup = Opened { file, passphrase, label, kept };
        let Some::<Settings>(mut settings) = settings else { return self.restore(&backup, moved).await };

        let _lock = if lock.is_some() { lock } else { server::lock_for_restore(&self.dir, true)? };
        let deployment = Deployment(std::path::absolute(&self.dir)?);
        if moved.is_some() || !settings.has_private_database {
            self.restore(&backup, moved).await?;
            settings.has_private_database = false;
            return settings.write(&deployment);
        }
        write_back(&self.dir, backup.kept.iter(), None)?;
        let stack = Stack::new(deployment, PortChoice::FreeButProbes)?;
        let restore = async {
            let database = stack.start_postgres(None).await?;
            let advice = format!("move {} away first", stack.deployment.path("postgres").display());
            restore::check_empty(&Target::parse(&database.expose(), None)?).await.context(advice)?;
            self.restore(&backup, Some(database)).await
        };
        stack.run(restore).await?.context("it was interrupted; run it again")
    }

    async fn restore(&self, backup: &Opened<'_>, moved: Option<DatabaseUrl>) -> anyhow::Result<()> {
        let Opened { file, passphrase, label, kept } = backup;
        spawn(Command::new("pg_restore").arg("--version").stdout(Stdio::null()))?.wait()?;
        let survivors = match &self.revocations_from {
            Some(url) => {
                let read = async { Survivors::read(&Target::parse(url.trim(), None)?).await };
                Some(read.await.context("cannot read --revocations-from, and nothing was restored")?)
            }
            None => None,
        };

        // Nothing is written to --dir until the database is known to be free.
        let trial = tempfile::tempdir()?;
        let is_login = |path: &Path| path == "migrate.toml" || path.extension().is_some_and(|it| it == "url");
        write_back(trial.path(), kept.iter().filter(|(path, _)| is_login(path)), moved.as_ref())?;
        let has_own = moved.is_none() && self.dir.join("migrate.toml").exists();
        let config = migrate::Config::load(Some(&if has_own { &self.dir } else { trial.path() }.join("migrate.toml")))?;
        restore::check_empty(&config.mightiest()?).await?;
        config.check_free().await?;
        drop(trial);

        write_back(&self.dir, kept.iter(), moved.as_ref())?;
        let config = migrate::Config::load(Some(&self.dir.join("migrate.toml")))?;

        let owner = config.prepare().await?;
        restore::begin(&owner).await?;

        note(format_args!("Restoring the backup of {:.0}.", label.created_at));
        let spinner = crate::output::style::spinner("Restoring");
        let mut command = client_program("pg_restore", &owner);
        // Without --dbname it would print a script. An empty one leaves the name to the environment.
        let mut restore = spawn(command.args(["--single-transaction", "--dbname="]).stdin(Stdio::piped()))?;
        let fed = archive::read(file, passphrase, &mut restore.stdin.take().context("pg_restore has no input")?);
        ensure!(
            restore.wait()?.success(),
            "pg_restore failed; {} points at the new database, and it is safe to run this again",
            self.dir.display()
        );
        fed.context(file.display().to_string())?;
        outrigger_db::migrate(&owner).await?;
        let carried = match survivors {
            Some(survivors) => survivors.carry_over(&owner).await,
            None => Ok(()),
        };
        drop(spinner);
        let held = hand_over(&self.dir, &owner).await?;
        let start = match kept.contains_key(Path::new(Settings::FILE)) {
            true => "Start it with `outrigger server` or `outrigger server install`, and --dir",
            false => "Start the services with their folders in",
        };
        print(format!("Restored. {start} {}.\n{held}", self.dir.display()))?;
        carried.context("--revocations-from was not used")
    }
}
