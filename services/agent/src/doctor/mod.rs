//! `doctor` on a machine, and the checks of the network that the CLI's `doctor` shares.

mod network;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
pub use network::{Server, clock_of, examine};
use outrigger_identity::{PeerRole, files, join::JoinToken};
use outrigger_machine::Machine;
use serde::Serialize;

use crate::install::USUAL_DIR;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub result: Verdict,
    /// What was found and, unless that is well, what to do.
    pub detail: String,
}

impl Verdict {
    pub fn of(self, check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check, result: self, detail: detail.into() }
    }
}

/// Checks the way from this machine to its server: proxy, DNS, ports, certificates and clock. It exits 1 if a check fails.
#[derive(Args)]
#[command(after_help = "Example:\n  sudo outrigger-agent doctor")]
pub struct Doctor {
    /// The agent's directory.
    #[arg(long, value_name = "DIR", default_value = USUAL_DIR)]
    dir: PathBuf,
    /// For a machine that has not joined: a file that holds a join token, which is not used up.
    #[arg(long, value_name = "FILE", conflicts_with = "dir")]
    join_file: Option<PathBuf>,
}

impl Server {
    pub fn of_join_token(file: &std::path::Path) -> anyhow::Result<Self> {
        let JoinToken { web, control, ca_sha256, .. } = JoinToken::decode(&files::read(file)?)?;
        Ok(Self { ca: network::Ca::Pinned(ca_sha256), services: vec![(PeerRole::Control, control)], sites: vec![web] })
    }

    /// That of the machine which has joined in `dir`, if one has.
    pub fn of_machine(dir: &std::path::Path) -> anyhow::Result<Option<Self>> {
        let known = Machine::has_joined(dir)?.then(|| Machine::services_in(dir)).transpose()?;
        Ok(known.map(|(ca, services)| Self::new(ca, services, Vec::new())))
    }

    /// The usual directory of an agent.
    pub fn usual_dir() -> PathBuf {
        USUAL_DIR.into()
    }
}

impl Doctor {
    pub(crate) async fn execute(self) -> anyhow::Result<()> {
        let server = match &self.join_file {
            Some(file) => Server::of_join_token(file)?,
            None => Server::of_machine(&self.dir)?.with_context(|| {
                format!("no agent has joined in {}; give its --dir, or --join-file", self.dir.display())
            })?,
        };
        let findings = examine(&server).await;
        for Finding { check, result, detail } in &findings {
            println!("{check:14}{result:9}{}", detail.replace(char::is_control, " "));
        }
        ensure!(findings.iter().all(|finding| finding.result != Verdict::Failed), "a check failed");
        Ok(())
    }
}
