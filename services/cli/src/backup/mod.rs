//! `backup` and `restore`.

mod archive;
mod restore;

use std::{
    fs,
    io::{self, BufWriter, IsTerminal},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use age::secrecy::SecretString;
use anyhow::{Context, bail, ensure};
use clap::Args;
use outrigger_db::Target;
use outrigger_identity::{PeerRole, files};
pub use restore::Restore;

use self::archive::Files;
use crate::{Usage, commands::migrate, deployment::KEYS, output::print};

const PASSPHRASE_VARIABLE: &str = "OUTRIGGER_BACKUP_PASSPHRASE";
pub const SHORTEST_PASSPHRASE: usize = 8;

/// What is kept beside the services' folders, if it is there.
const OTHERS: [&str; 11] = [
    "environment",
    "release.key",
    crate::server::Settings::FILE,
    "ca.pem",
    "ca.key",
    "owner.token",
    "cli.toml",
    "migrate.toml",
    "database-owner.url",
    "database-superuser.url",
    "router.conf",
];

#[derive(Args)]
struct Passphrase {
    /// A file that holds the passphrase [default: OUTRIGGER_BACKUP_PASSPHRASE, else it is asked for]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Passphrase {
    fn read(&self, is_new: bool) -> anyhow::Result<SecretString> {
        let text = match (&self.passphrase_file, std::env::var(PASSPHRASE_VARIABLE)) {
            (Some(file), _) => files::read(file)?,
            (None, Ok(text)) => text,
            (None, Err(_)) if io::stdin().is_terminal() => {
                let text = rpassword::prompt_password("Passphrase: ")?;
                ensure!(!is_new || text == rpassword::prompt_password("Again: ")?, "the two passphrases differ");
                text
            }
            (None, Err(_)) => {
                bail!(Usage(format!("give the passphrase as {PASSPHRASE_VARIABLE}, or with --passphrase-file")))
            }
        };
        let text = text.trim();
        ensure!(
            !is_new || text.chars().count() >= SHORTEST_PASSPHRASE,
            "a passphrase has {SHORTEST_PASSPHRASE} characters at least"
        );
        Ok(text.into())
    }
}

/// `pg_dump` or `pg_restore`, connected to the database.
fn client_program(name: &str, database: &Target) -> Command {
    let mut command = Command::new(name);
    database.point(command.args(["--no-password", "--no-owner", "--no-privileges"]));
    command
}

fn spawn(command: &mut Command) -> anyhow::Result<Child> {
    let name = command.get_program().display().to_string();
    command
        .spawn()
        .with_context(|| format!("cannot run {name}; install PostgreSQL's client programs, of the server's version"))
}

/// Writes the database and the deployment's keys to one encrypted file, while the system runs.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger backup outrigger.backup --dir deployment --passphrase-file ~/passphrase")]
pub struct Backup {
    /// Where to write. A file that is there is replaced only by a whole backup.
    file: PathBuf,
    /// The deployment, as `init` or `server` wrote it [default: deployment, else the directory of the CLI's config]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    passphrase: Passphrase,
}

fn collect(dir: &Path) -> anyhow::Result<Files> {
    let mut paths: Vec<_> = OTHERS.iter().map(PathBuf::from).collect();
    for service in PeerRole::SERVICES.map(PeerRole::as_str).into_iter().filter(|service| dir.join(service).exists()) {
        for entry in fs::read_dir(dir.join(service)).map_err(files::naming(&dir.join(service)))? {
            paths.push(Path::new(service).join(entry?.file_name()));
        }
    }
    let (mut kept, mut large) = (Files::new(), Vec::new());
    for path in paths {
        let whole = dir.join(&path);
        let file = match whole.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file.map_err(files::naming(&whole))?,
        };
        if file.is_file() && file.len() > archive::MAX_FILE_BYTES {
            large.push(path);
        } else if file.is_file() {
            kept.insert(path, fs::read(&whole).map_err(files::naming(&whole))?);
        }
    }
    for path in large {
        let whole = dir.join(&path);
        ensure!(
            !is_needed(&path, &kept),
            "{} is over the limit of 1 MiB for a file of a backup, and a restore would need it; make it smaller, or keep it outside of {}",
            whole.display(),
            dir.display()
        );
        crate::output::note(format_args!("warning: {} is left out, since it is over 1 MiB", whole.display()));
    }
    if let Some(key) = KEYS.iter().find(|key| !kept.contains_key(Path::new(key))) {
        bail!("{} is missing; give --dir the directory that `init` wrote", dir.join(key).display());
    }
    Ok(kept)
}

/// Whether a service may read it. A stray file, such as a core dump, must not stop backups, nor the upgrades that begin with one.
fn is_needed(path: &Path, kept: &Files) -> bool {
    let is = |path: &Path, extension: &str| path.extension().is_some_and(|own| own == extension);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let names_it = |text: &[u8]| {
        let is_in_name = |letter: char| letter.is_alphanumeric() || "._-".contains(letter);
        let text = String::from_utf8_lossy(text);
        text.match_indices(&*name)
            .any(|(at, _)| !text[..at].ends_with(is_in_name) && !text[at + name.len()..].starts_with(is_in_name))
    };
    let is_config = |path: &Path| is(path, "toml") || is(path, "url") || path == Path::new("environment");
    OTHERS.iter().any(|other| path == Path::new(other))
        || is(path, "pem")
        || is_config(path)
        || kept.iter().any(|(other, text)| is_config(other) && names_it(text))
}

impl Backup {
    fn dir(&self) -> PathBuf {
        let beside_config = outrigger_client::Config::find().and_then(|file| Some(file.parent()?.to_owned()));
        let usual = PathBuf::from("deployment");
        let found =
            [Some(usual.clone()), beside_config].into_iter().flatten().find(|dir| dir.join("migrate.toml").exists());
        self.dir.clone().or(found).unwrap_or(usual)
    }

    pub async fn execute(self) -> anyhow::Result<()> {
        let dir = self.dir();
        let bytes = write(&dir, &self.file, || self.passphrase.read(true)).await?;
        Ok(print(format!("Wrote {} from {} ({} KiB).\n", self.file.display(), dir.display(), bytes.div_ceil(1024)))?)
    }
}

/// Backs up the deployment in `dir`, and gives the size of the file.
pub async fn write(
    dir: &Path,
    path: &Path,
    passphrase: impl FnOnce() -> anyhow::Result<SecretString>,
) -> anyhow::Result<u64> {
    let kept = collect(dir)?;
    let database = migrate::Config::load(Some(&dir.join("migrate.toml")))?.owner()?;
    let passphrase = passphrase()?;
    let schema =
        outrigger_db::progress(&database).await.context("a backup needs the server, or its database, running")?.schema;
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let parent = target.parent().context("FILE must name a file")?;
    let file = tempfile::NamedTempFile::with_prefix_in("unfinished-backup-", parent)
        .with_context(|| format!("cannot write in {}", parent.display()))?;

    let mut command = client_program("pg_dump", &database);
    // A restore starts the feed anew.
    command.args(["--format=custom", "--schema=outrigger", "--strict-names", "--exclude-table-data=outrigger.feed"]);
    let spinner = crate::output::style::spinner("Backing up");
    let mut dump = spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()))?;
    let output = dump.stdout.take().context("pg_dump has no output")?;
    let written = archive::write(BufWriter::new(file.as_file()), passphrase, schema, &kept, output);
    let status = dump.wait()?;
    written.with_context(|| format!("cannot write {}", path.display()))?;
    ensure!(status.success(), "pg_dump failed, and no backup was written");
    let same_keys = |now: Files| KEYS.iter().all(|key| now.get(Path::new(key)) == kept.get(Path::new(key)));
    ensure!(same_keys(collect(dir)?), "a key was rotated during the backup, and none was written; run it again");

    file.as_file().sync_all()?;
    let bytes = file.persist(&target).with_context(|| format!("cannot write {}", path.display()))?.metadata()?.len();
    fs::File::open(parent)?.sync_all()?;
    drop(spinner);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_has_the_environment_and_never_lacks_a_file_that_a_config_names() {
        let dir = tempfile::tempdir().unwrap();
        let put = |name: &str, contents: &[u8]| {
            fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
            fs::write(dir.path().join(name), contents).unwrap();
        };
        KEYS.iter().chain(&["environment"]).for_each(|name| put(name, b"text"));
        put("control/config.toml", b"ca_file = \"roots.crt\" # score");
        let large = vec![0; archive::MAX_FILE_BYTES as usize + 1];
        put("control/core", &large);
        assert!(collect(dir.path()).unwrap().contains_key(Path::new("environment")));
        put("control/roots.crt", &large);
        assert!(collect(dir.path()).unwrap_err().to_string().contains("roots.crt is over the limit"));
    }
}
