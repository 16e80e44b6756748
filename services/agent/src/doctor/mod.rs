//! `doctor` on a machine, and the checks of the network that the CLI's `doctor` shares.

mod network;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
pub use network::{Server, clock_of, examine};
use outrigger_identity::{PeerRole, files, join::JoinToken};
use outrigger_machine::Machine;
use serde::Serialize;

pub use crate::install::USUAL_DIR;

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

/// Checks that the agent runs, that the server takes it, and the way there: proxy, DNS, ports, certificates and clock. It exits 1 if a check fails.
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
    pub fn of_join_token(token: &str) -> anyhow::Result<Self> {
        let JoinToken { web, control, ca_sha256, .. } = JoinToken::decode(token)?;
        Ok(Self { ca: network::Ca::Pinned(ca_sha256), services: vec![(PeerRole::Control, control)], sites: vec![web] })
    }

    /// That of the machine which has joined in `dir`.
    pub(crate) fn of_machine(dir: &Path) -> anyhow::Result<Self> {
        let (ca, services) = Machine::services_in(dir)?;
        Ok(Self::new(ca, services, Vec::new()))
    }

    /// What keeps this machine from it, if anything does.
    pub async fn first_failure(&self) -> Option<String> {
        examine(self).await.into_iter().find(|finding| finding.result == Verdict::Failed).map(|finding| finding.detail)
    }
}

/// Gives nothing if no machine has joined in `dir`.
pub async fn examine_machine(dir: &Path) -> anyhow::Result<Option<Vec<Finding>>> {
    if !Machine::has_joined(dir)? {
        return Ok(None);
    }
    let mut findings = examine(&Server::of_machine(dir)?).await;
    if findings.iter().all(|finding| finding.result != Verdict::Failed) {
        findings.push(match Machine::check_standing(dir).await {
            Ok(name) => Verdict::Ok.of("machine", format!("the server takes it as {name}")),
            Err(error) => Verdict::Failed.of("machine", error.to_string()),
        });
    }
    findings.push(match Machine::is_running_in(dir) {
        true => Verdict::Ok.of("agent", "it is running"),
        false => Verdict::Failed.of(
            "agent",
            "it is not running; `systemctl start outrigger-agent`, and see `journalctl -u outrigger-agent`",
        ),
    });
    Ok(Some(findings))
}

impl Doctor {
    pub(crate) async fn execute(self) -> anyhow::Result<()> {
        let findings = match &self.join_file {
            Some(file) => examine(&Server::of_join_token(&files::read(file)?)?).await,
            None => examine_machine(&self.dir).await?.with_context(|| {
                format!("no agent has joined in {}; give its --dir, or --join-file", self.dir.display())
            })?,
        };
        for Finding { check, result, detail } in &findings {
            println!("{check:14}{result:9}{}", detail.replace(char::is_control, " "));
        }
        ensure!(findings.iter().all(|finding| finding.result != Verdict::Failed), "a check failed");
        Ok(())
    }
}
