//! `state`.

use std::{
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use clap::Subcommand;
use outrigger_client::{Kind, StateVersion};
use outrigger_orders::state::{MAX_BYTES, Version};
use serde_json::json;

use super::architecture::Named;
use crate::{
    Scope,
    output::{Output, age, escaped, listing, note, print, timestamp},
};

/// Brings an architecture's state in, and takes it out.
#[derive(Subcommand)]
#[command(after_help = "Example:\n  outrigger state pull vpc > terraform.tfstate")]
pub enum State {
    /// Prints its state, which may hold secrets. It needs the role owner, and works for a deleted architecture too.
    #[command(after_help = "Example:\n  outrigger state pull vpc > terraform.tfstate")]
    Pull {
        #[command(flatten)]
        architecture: Named,
        /// One that `state list` shows [default: the latest]
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
    },
    /// Makes a file its state. One that is older, or has another lineage, is refused.
    #[command(after_help = "Example:\n  outrigger state push vpc terraform.tfstate")]
    Push {
        #[command(flatten)]
        architecture: Named,
        /// The state, or - for stdin.
        file: PathBuf,
        /// Takes it all the same, and gives up a later state that a machine may have. It needs the role owner.
        #[arg(long)]
        force: bool,
    },
    /// Lists the versions of its state that control has.
    #[command(after_help = "Example:\n  outrigger state list vpc")]
    List {
        #[command(flatten)]
        architecture: Named,
        #[command(flatten)]
        output: Output,
    },
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut state = Vec::new();
    outrigger_text::reader(super::manifests::open(path)?).take(MAX_BYTES + 1).read_to_end(&mut state)?;
    ensure!(!state.is_empty(), "the state does not parse: it is empty");
    Version::of(&state)?;
    Ok(state)
}

fn row(version: &StateVersion) -> [String; 7] {
    let notes = [(version.current, "current"), (!version.complete, "may lack resources")];
    [
        version.number.to_string(),
        timestamp(version.time).map(age).unwrap_or_default(),
        version.origin.clone(),
        version.author.clone(),
        version.serial.to_string(),
        version.bytes.to_string(),
        notes.iter().filter(|(holds, _)| *holds).map(|(_, note)| *note).collect::<Vec<_>>().join(", "),
    ]
}

impl State {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let client = scope.client()?;
        match self {
            Self::Pull { architecture, version } => {
                let (version, state) = client.pull_state(&architecture.reference(scope), version).await?;
                if !version.complete {
                    note(format_args!(
                        "warning: version {} may lack what an apply made before it was cut off",
                        version.number
                    ));
                }
                if io::stdout().is_terminal() {
                    return Ok(print(escaped(String::from_utf8(state)?))?);
                }
                Ok(print(state)?)
            }
            Self::Push { architecture: Named { name }, file, force } => {
                let state = read(&file).with_context(|| file.display().to_string())?;
                let reference = scope.to_write(&client, Kind::Architecture, &name).await.inspect_err(|_| {
                    note("To bring infrastructure in, apply its architecture with suspend: true, push, and then resume it.");
                })?;
                let version = client.push_state(&reference, state, force).await?;
                Ok(print(format!("architecture/{name}: its state is now version {version}\n"))?)
            }
            Self::List { architecture, output } => {
                let all = client.states(&architecture.reference(scope)).await?;
                let item = |own: &StateVersion| {
                    json!({
                        "number": own.number, "time": timestamp(own.time), "origin": own.origin, "author": own.author, "lineage": own.lineage,
                        "serial": own.serial, "bytes": own.bytes, "complete": own.complete, "current": own.current,
                    })
                };
                output.print(&json!({"items": all.iter().map(item).collect::<Vec<_>>()}), || {
                    listing("versions", "VERSION AGE ORIGIN FROM SERIAL BYTES NOTE", all.iter().map(row))
                })
            }
        }
    }
}
