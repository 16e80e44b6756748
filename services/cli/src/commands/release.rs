//! `release`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Subcommand;
use outrigger_client::Program;
use outrigger_identity::{files, sha256_hex, signing::Signer};
use outrigger_model::views::{Items, Release};

use crate::{
    Scope,
    output::{Output, age, listing, note, print},
};

const MAX_BYTES: u64 = outrigger_orders::state::MAX_BYTES;

/// Adds, lists and deletes the agent programs that the server hands out.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger release add outrigger-agent-aarch64")]
pub enum Releases {
    /// Signs an agent program with release.key, and stores it. It takes an owner of the default project.
    #[command(after_help = "Example:\n  outrigger release add outrigger-agent-aarch64 --key deployment/release.key")]
    Add {
        /// An outrigger-agent for x86-64 or aarch64.
        file: PathBuf,
        /// The release key [default: release.key beside the CLI's config, else in ./deployment]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
    /// Lists them. A new machine gets the highest version for its architecture that is not newer than the server.
    #[command(after_help = "Example:\n  outrigger release list")]
    List {
        #[command(flatten)]
        output: Output,
    },
    /// Deletes one. Machines that run it go on doing so.
    #[command(after_help = "Example:\n  outrigger release delete 3f9c1a7be02d")]
    Delete {
        /// As `list` shows it.
        digest: String,
    },
}

/// What the release key signs of a program.
pub fn describe(bytes: &[u8]) -> anyhow::Result<Program> {
    let (arch, version) = outrigger_agent::program::identify(bytes)?;
    Ok(Program { version, arch: arch.into(), digest: sha256_hex(bytes), bytes: bytes.len() as u64 })
}

pub fn read_key(file: &Path) -> anyhow::Result<Signer> {
    Signer::parse(&files::read(file)?).with_context(|| file.display().to_string())
}

fn read_program(file: &Path) -> anyhow::Result<(Program, Vec<u8>)> {
    let found = file.metadata()?;
    ensure!(found.is_file(), "it is not a file");
    ensure!(found.len() <= MAX_BYTES, "it is larger than the limit of 256 MiB");
    let bytes = std::fs::read(file)?;
    Ok((describe(&bytes)?, bytes))
}

impl Releases {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client()?;
        let list = async || anyhow::Ok(Vec::from_iter(client.releases().await?.into_iter().map(Release::from)));
        match self {
            Self::Add { file, key } => {
                let (program, bytes) = read_program(&file).with_context(|| file.display().to_string())?;
                let beside = client.config().path.as_ref().map(|config| config.with_file_name("release.key"));
                let usual = beside.into_iter().chain(["deployment/release.key".into()]).find(|key| key.exists());
                let key = key.or(usual).context(
                    "give --key the server's release.key; `outrigger init --renew` makes one if there is none",
                )?;
                let is_new = client.add_release(bytes, read_key(&key)?.sign(&program)).await?;
                let Program { version, arch, digest, .. } = program;
                print(format!(
                    "release/{} {} ({version} for {arch})\n",
                    &digest[..12],
                    if is_new { "added" } else { "unchanged" }
                ))?;
                if !list().await?.iter().any(|release| release.digest == digest && release.handed_out) {
                    note("New machines do not get this one: it is newer than the server, or another goes first.");
                }
                Ok(())
            }
            Self::List { output } => {
                let releases = list().await?;
                let row = |release: &Release| {
                    [
                        release.digest[..12].to_owned(),
                        release.version.clone(),
                        release.arch.clone(),
                        format!("{:.1} MB", release.bytes as f64 / 1e6),
                        if release.handed_out { "yes" } else { "no" }.into(),
                        release.added_at.map(|time| age(time.0)).unwrap_or_default(),
                    ]
                };
                let rows: Vec<_> = releases.iter().map(row).collect();
                let headings = "DIGEST VERSION ARCH SIZE HANDED-OUT AGE";
                output.print(&Items::<Release>::from_iter(releases), || listing("releases", headings, rows))
            }
            Self::Delete { digest } => {
                let (start, mut found) = (digest.trim_start_matches("release/"), list().await?);
                found.retain(|release| start.len() >= 12 && release.digest.starts_with(start));
                let [release] = &found[..] else {
                    bail!("no release has the digest {digest:?}; `outrigger release list` shows them")
                };
                client.delete_release(&release.digest).await?;
                Ok(print(format!("release/{} deleted\n", &release.digest[..12]))?)
            }
        }
    }
}
