//! `receipts`.

use std::{
    fs::File,
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Context, anyhow};
use clap::Subcommand;
use data_encoding::HEXLOWER;
use futures::TryStreamExt;
use outrigger_identity::files;

use super::architecture::Named;
use crate::{
    Scope,
    output::{plain, print},
};

/// Exports and verifies the signed record of an architecture's ticks.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger receipts export motd > motd.jsonl")]
pub enum Receipts {
    /// Prints all its receipts and a signed head, as JSON Lines. It works for a deleted architecture too.
    #[command(after_help = "Example:\n  outrigger receipts export motd > motd.jsonl")]
    Export(Named),
    /// Prints the public keys that sign receipts, or ever have.
    #[command(after_help = "Example:\n  outrigger receipts key > receipts.key")]
    Key,
    /// Refuses an export that is not whole and signed. It needs no server.
    #[command(after_help = "Example:\n  outrigger receipts verify motd.jsonl --key receipts.key")]
    Verify {
        /// The export, or - for stdin.
        file: PathBuf,
        /// What `receipts key` printed.
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
}

impl Receipts {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        match self {
            Self::Export(architecture) => {
                let mut lines = scope.client()?.receipts(&architecture.reference(scope)).await?;
                while let Some(line) = lines.try_next().await? {
                    // Every byte is signed, so only a terminal gets it escaped.
                    print(if io::stdout().is_terminal() { crate::output::escaped(line) } else { line } + "\n")?;
                }
            }
            Self::Key => print(
                scope
                    .client_of_own_project()
                    .await?
                    .receipt_keys()
                    .await?
                    .iter()
                    .map(|key| HEXLOWER.encode(key) + "\n")
                    .collect::<String>(),
            )?,
            Self::Verify { file, key } => {
                let keys =
                    outrigger_receipts::keys(&files::read(&key)?).map_err(|why| anyhow!("{}: {why}", key.display()))?;
                let verified = match file.to_str() {
                    Some("-") => outrigger_receipts::verify(outrigger_text::reader(io::stdin().lock()), &keys),
                    _ => outrigger_receipts::verify(
                        outrigger_text::reader(File::open(&file).with_context(|| file.display().to_string())?),
                        &keys,
                    ),
                };
                let outrigger_receipts::Verified { first, head } =
                    verified.map_err(|why| anyhow!("{}: {why}", file.display()))?;
                let pruned =
                    if first > 1 { format!("; the {} before them were pruned", first - 1) } else { String::new() };
                print(format!(
                    "{} receipts of {} are whole and signed, as of {:.0}{pruned}\n",
                    head.sequence - first,
                    plain(&head.architecture),
                    head.time
                ))?;
            }
        }
        Ok(())
    }
}
