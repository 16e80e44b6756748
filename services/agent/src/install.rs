//! `agent install`: join now, and run under systemd from then on.

use std::{
    env,
    path::{Path, PathBuf},
};

use clap::Args;
use outrigger_machine::Machine;

use crate::{
    Options,
    systemd::{self, Unit},
};

/// The one of the package, which others are made from.
const UNIT: &str = include_str!("outrigger-agent.service");
pub const USUAL_DIR: &str = "/var/lib/outrigger";

/// Joins, writes a systemd unit that runs the agent with these flags, and starts it. The join token is not kept.
#[derive(Args)]
#[command(
    after_help = "Example:\n  sudo outrigger agent install --dir /var/lib/outrigger --join-file token.txt --run-as backup"
)]
pub struct Install {
    #[command(flatten)]
    pub(crate) options: Options,
    /// The unit's file.
    #[arg(long, value_name = "FILE", default_value = "/etc/systemd/system/outrigger-agent.service")]
    pub(crate) unit: PathBuf,
    /// Only writes the unit, and does not call systemctl.
    #[arg(long)]
    pub(crate) no_start: bool,
}

impl Install {
    pub(crate) async fn join(&self) -> anyhow::Result<()> {
        let (options, accounts) = (&self.options, self.options.accounts()?);
        // An installed agent that runs holds its directory, and has joined already.
        if !Machine::has_joined(options.dir())? {
            Machine::open(options.dir(), options.reach(), || options.joining()).await?;
        }
        systemd::keep_environment(options.dir())?;
        accounts.check_apart_from(options.dir())
    }

    /// What runs the agent from now on. `words` come between the program and the agent's flags.
    pub(crate) fn command(&self, program: &Path, words: &[&str]) -> anyhow::Result<Vec<String>> {
        let program = [systemd::text(program)?].into_iter().chain(words.iter().map(|word| (*word).to_owned()));
        let dir = format!("--dir={}", systemd::text(self.options.dir())?);
        Ok(program.chain([dir]).chain(self.options.lasting_flags()).collect())
    }

    fn unit_text(&self, command: &[String]) -> anyhow::Result<String> {
        Ok(systemd::adapted(UNIT, USUAL_DIR, &systemd::text(self.options.dir())?, command))
    }

    pub(crate) fn put_under_systemd(&self, command: &[String]) -> anyhow::Result<()> {
        let unit = Unit { file: self.unit.clone() };
        let (before, text) = (std::fs::read_to_string(&self.unit).unwrap_or_default(), self.unit_text(command)?);
        unit.write(&text)?;
        let had = before.lines().filter_map(|line| shlex::split(line.strip_prefix("ExecStart=")?)).flatten();
        let dropped: Vec<_> = had.filter(|word| word.starts_with("--") && !command.contains(word)).collect();
        if !dropped.is_empty() {
            eprintln!("warning: the agent no longer has {}; give all that it should have", dropped.join(" "));
        }
        if !self.no_start {
            unit.start()?;
            eprintln!("The agent runs. Its log: journalctl -u {}", unit.name());
        }
        Ok(())
    }

    pub(crate) async fn execute(self, words: &[&str]) -> anyhow::Result<()> {
        let command = self.command(&env::current_exe()?, words)?;
        if Machine::has_joined(self.options.dir())? && (self.options.name.is_some() || !self.options.labels.is_empty())
        {
            eprintln!("warning: --name and --label count only in a join; `outrigger label` changes a machine's labels");
        }
        self.join().await?;
        self.put_under_systemd(&command)
    }
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    #[test]
    fn the_packages_unit_is_what_enrol_would_write() {
        let flags = ["install", "--dir", USUAL_DIR, "--run-as", crate::enrol::JOB_USER];
        let install = Install::from_arg_matches(&Install::augment_args(clap::Command::new("")).get_matches_from(flags));
        let install = install.unwrap();
        assert_eq!(
            install.unit_text(&install.command("/usr/bin/outrigger-agent".as_ref(), &[]).unwrap()).unwrap(),
            UNIT
        );
    }
}
