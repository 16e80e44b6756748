//! `artifacts list` and `artifacts get`.

mod landing;

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use futures::TryStreamExt;
use outrigger_client::{Artifact, ArtifactEvent, Client, Kind};
use outrigger_model::artifacts::check_path;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use self::landing::Landing;
use super::{name_of, patience::patiently};
use crate::{
    Exit, Scope, Usage,
    output::{Output, listing, note, plain, print, relay::Relay},
};

/// Lists and fetches the files that a run left in $OUTRIGGER_ARTIFACTS.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger artifacts list backup-7f3k")]
pub enum Artifacts {
    /// Lists a run's files. A workflow's run has those of its steps, each under its step's name.
    #[command(after_help = "Example:\n  outrigger artifacts list backup-7f3k dump")]
    List {
        #[command(flatten)]
        wanted: Wanted,
        #[command(flatten)]
        output: Output,
    },
    /// Prints one file, or saves files with --to. It resumes after a break, and checks each file's SHA-256.
    #[command(
        after_help = "Examples:\n  outrigger artifacts get backup-7f3k dump/app.sql.gz | gunzip\n  outrigger artifacts get backup-7f3k --to restored"
    )]
    Get {
        #[command(flatten)]
        wanted: Wanted,
        /// Saves each file at DIR/PATH, for you alone to read. It replaces an older one only once it is whole.
        #[arg(long, value_name = "DIR")]
        to: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct Wanted {
    /// The run's name.
    #[arg(value_parser = name_of(Kind::Run))]
    run: String,
    /// One file or folder of the run's [default: all]
    #[arg(value_parser = path)]
    path: Option<String>,
}

/// For clap: a folder may be written with a slash at its end.
fn path(text: &str) -> Result<String, String> {
    let path = text.strip_suffix('/').unwrap_or(text);
    check_path(path).map(|()| path.to_owned())
}

impl Wanted {
    async fn find(&self, scope: &Scope) -> anyhow::Result<(Client, Vec<Artifact>)> {
        let (client, run) = (scope.client_for(Kind::Run, &self.run).await?, &self.run);
        let found = client.artifacts(run, self.path.as_deref()).await?;
        if let Some(path) = self.path.as_ref().filter(|_| found.is_empty()) {
            bail!("run {run} has no artifact {path:?}; `outrigger artifacts list {run}` shows those that it has");
        }
        Ok((client, found))
    }
}

fn row(artifact: &Artifact) -> [String; 4] {
    let state = if artifact.expired { "expired" } else { "kept" };
    [artifact.path.clone(), artifact.bytes.to_string(), state.into(), artifact.digest.clone()]
}

fn expiry(artifact: &Artifact) -> String {
    format!("the artifact {:?} has expired: its artifacts.keep has passed, and its content is gone", artifact.path)
}

/// A part may begin and end within a letter.
fn is_text(part: &[u8]) -> bool {
    let start = part.iter().take(3).take_while(|byte| (0x80..0xc0).contains(*byte)).count();
    !part.contains(&0) && std::str::from_utf8(&part[start..]).err().is_none_or(|error| error.error_len().is_none())
}

/// Gives `write` each part of a file. With no error, they were all of it and matched its digest.
async fn read(
    client: &Client,
    run: &str,
    path: &str,
    mut write: impl FnMut(&[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // The client resumes only a file that has begun, and the server may restart between two.
    let begin = || async move {
        let mut events = client.read_artifact(run, path);
        let first = events.try_next().await;
        first.map(|_| events)
    };
    let mut events = patiently(begin).await?;
    while let Some(event) = events.try_next().await? {
        match event {
            ArtifactEvent::Data(data) => write(&data)?,
            ArtifactEvent::Interrupted(error) => note(format_args!("lost the connection, and will resume: {error}")),
            _ => {}
        }
    }
    Ok(())
}

async fn print_one(client: &Client, run: &str, path: &str, found: &[Artifact]) -> anyhow::Result<()> {
    let Some(artifact) = found.iter().find(|artifact| artifact.path == path) else {
        bail!("{path:?} is a folder; name one file, or give --to DIR");
    };
    ensure!(!artifact.expired, "{}", expiry(artifact));
    let (mut stdout, is_terminal) = (Relay::stdout(), io::stdout().is_terminal());
    let write = |data: &[u8]| -> anyhow::Result<()> {
        ensure!(!is_terminal || is_text(data), "{path:?} is not text; send it to a file or a pipe, or give --to DIR");
        Ok(stdout.pass(data)?)
    };
    read(client, run, path, write).await
}

async fn save(client: &Client, run: &str, found: &[Artifact], dir: &Path) -> anyhow::Result<()> {
    ensure!(!found.is_empty(), "run {run} has no artifacts");
    for artifact in found {
        check_path(&artifact.path).map_err(|why| anyhow!("nothing was saved, since the server's path {why}"))?;
    }
    for artifact in found.iter().filter(|artifact| !artifact.expired) {
        let target = dir.join(&artifact.path);
        let saved = async {
            let mut landing = Landing::begin(dir, &artifact.path)?;
            read(client, run, &artifact.path, |data| Ok(landing.write(data)?)).await?;
            landing.finish(artifact.executable)
        };
        saved.await.with_context(|| format!("cannot save {}", target.display()))?;
        // Whoever reads the output may have had enough, and the rest must be saved all the same.
        _ = print(plain(&target.to_string_lossy()) + "\n");
    }
    let mut expired = found.iter().filter(|artifact| artifact.expired);
    match (expired.next(), expired.count()) {
        (None, _) => Ok(()),
        (Some(first), 0) => bail!("{}", expiry(first)),
        (Some(first), more) => bail!("{}; so have {more} more", expiry(first)),
    }
}

impl Artifacts {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        match self {
            Self::List { wanted, output } => {
                let (_, found) = wanted.find(scope).await?;
                let table = || listing("artifacts", "PATH BYTES STATE SHA256", found.iter().map(row));
                output.print(&json!({"items": found}), table)
            }
            Self::Get { wanted, to: None } => {
                let path = wanted.path.as_deref();
                let path = path.ok_or_else(|| Usage("name the file to print, or give --to DIR to save all".into()))?;
                let (client, found) = wanted.find(scope).await?;
                print_one(&client, &wanted.run, path, &found).await
            }
            Self::Get { wanted, to: Some(dir) } => {
                let (client, found) = wanted.find(scope).await?;
                // A signal that ended the process at once would leave the temporary file behind.
                let (mut interrupts, mut terminations) =
                    (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
                tokio::select! {
                    saved = save(&client, &wanted.run, &found, &dir) => saved,
                    _ = interrupts.recv() => Err(Exit(130).into()),
                    _ = terminations.recv() => Err(Exit(143).into()),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_may_be_cut_within_a_letter() {
        let text = "é and é".as_bytes();
        assert!(super::is_text(&text[1..text.len() - 1]));
        assert!(!super::is_text(b"a\0b") && !super::is_text(b"\x1f\x8b\x08"));
    }
}
