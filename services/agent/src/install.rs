//! `agent install`: join now, and run under systemd from then on.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::Context;
use clap::{ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};
use outrigger_machine::Machine;

use crate::{
    Options,
    systemd::{self, Unit},
};

/// The one of the package, which others are made from.
const UNIT: &str = include_str!("outrigger-agent.service");
pub const USUAL_DIR: &str = "/var/lib/outrigger";

/// The flags on the command line, which their values do not tell from defaults. It adds none of its own.
struct Given(Vec<String>);

impl FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let ids = matches.ids().map(clap::Id::as_str);
        let given = ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|id| format!("--{}", id.replace('_', "-"))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl Given {
    /// `flag` may have a value, after `=`.
    fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|name| flag.split('=').next() == Some(name.as_str()))
    }
}

fn parse(flags: impl IntoIterator<Item = String>) -> anyhow::Result<Options> {
    let matches = Options::augment_args(Command::new("agent")).no_binary_name(true).try_get_matches_from(flags);
    let options = matches.and_then(|matches| Options::from_arg_matches(&matches));
    // What clap says goes on with a usage, which is not that of `install`.
    options.map_err(|error| {
        anyhow::anyhow!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

/// What a unit runs the agent with, if it has a command.
fn options_in(unit: &str) -> anyhow::Result<Option<Options>> {
    let unit = unit.replace("\\\n", " ");
    let Some(line) = unit.lines().rev().find_map(|line| line.trim().strip_prefix("ExecStart=")) else {
        return Ok(None);
    };
    let words = shlex::split(&line.replace("%%", "%").replace("$$", "$")).context("a quote is not closed")?;
    parse(words.into_iter().skip_while(|word| !word.starts_with("--"))).map(Some)
}

/// Joins, writes a systemd unit that runs the agent with these flags, and starts it. The join token is not kept.
/// A unit that is there keeps each flag that is not given again.
#[derive(Args)]
#[command(
    after_help = "Example:\n  sudo outrigger agent install --dir /var/lib/outrigger --join-file token.txt --run-as backup"
)]
pub struct Install {
    // It comes first, since each later field takes its own flags out of the matches.
    #[command(flatten)]
    given: Given,
    #[command(flatten)]
    pub(crate) options: Options,
    /// The unit's file.
    #[arg(long, value_name = "FILE", default_value = "/etc/systemd/system/outrigger-agent.service")]
    pub(crate) unit: PathBuf,
    /// Only writes the unit, and does not call systemctl.
    #[arg(long)]
    pub(crate) no_start: bool,
    /// Keeps none of the flags that the unit has now, such as --no-ssh.
    #[arg(long)]
    reset: bool,
}

impl Install {
    /// Takes from the installed unit each flag that was not given, so that installing again opens nothing that was closed.
    pub(crate) fn keep_installed_flags(&mut self) -> anyhow::Result<()> {
        if self.reset {
            return Ok(());
        }
        let has_joined = Machine::has_joined(self.options.dir())?;
        let text = match std::fs::read_to_string(&self.unit) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                // The package's own unit runs only an agent that has joined in the usual directory.
                let may_be_in_charge = has_joined && self.options.dir() == Path::new(USUAL_DIR);
                Unit { file: self.unit.clone() }.packaged().filter(|_| may_be_in_charge).unwrap_or_default()
            }
            read => read.with_context(|| format!("cannot read {}", self.unit.display()))?,
        };
        let installed = options_in(&text).with_context(|| {
            format!("cannot keep the flags of {}; give --reset, and all that it should have", self.unit.display())
        })?;
        let Some(installed) = installed else { return Ok(()) };
        // A join token names its own server.
        let is_kept = |flag: &String| !self.given.has(flag) && (has_joined || !flag.starts_with("--control="));
        let kept: Vec<_> = installed.lasting_flags().into_iter().filter(is_kept).collect();
        if !kept.is_empty() {
            eprintln!("The agent keeps {}; --reset drops them.", kept.join(" "));
        }
        let given = self.options.lasting_flags().into_iter().filter(|flag| self.given.has(flag));
        let dir = format!("--dir={}", systemd::text(self.options.dir())?);
        let merged = parse([dir].into_iter().chain(kept).chain(given))?;
        let Options { join, join_file, name, labels, .. } = std::mem::replace(&mut self.options, merged);
        (self.options.join, self.options.join_file) = (join, join_file);
        (self.options.name, self.options.labels) = (name, labels);
        Ok(())
    }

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
        unit.write(&self.unit_text(command)?)?;
        if !self.no_start {
            unit.start()?;
            eprintln!("The agent runs. Its log: journalctl -u {}", unit.name());
        }
        Ok(())
    }

    pub(crate) async fn execute(mut self, words: &[&str]) -> anyhow::Result<()> {
        self.keep_installed_flags()?;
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
    use super::*;

    #[test]
    fn installing_again_keeps_each_flag_that_is_not_given_again() {
        let dir = tempfile::tempdir().unwrap();
        let (unit, place) = (dir.path().join("agent.service"), dir.path().to_str().unwrap());
        let again = |command: &str, flags: &str| {
            std::fs::write(&unit, format!("[Service]\nExecStart={command}\nRestart=always\n")).unwrap();
            let words = ["install", "--dir", place, "--unit", unit.to_str().unwrap()];
            let words = words.into_iter().chain(flags.split_whitespace());
            let matches = Install::augment_args(Command::new("")).get_matches_from(words);
            let mut install = Install::from_arg_matches(&matches).unwrap();
            install.keep_installed_flags().map(|()| install.options.lasting_flags().join(" "))
        };
        // As 0.1.0 wrote it, and as a person might.
        let released = r#""/bin/outrigger" "agent" "--dir=/a b" "--roles=node" "--allow=db:5432" "--run-as=a$$" "--log=warn" "--log-format=json""#;
        let edited = "/bin/outrigger-agent --dir /a \\\n --no-ssh --roles worker";
        for (command, flags, expected) in [
            (released, "", "--roles=node --allow=db:5432 --run-as=a$ --log=warn --log-format=json"),
            (
                released,
                "--roles worker,node --allow web:80 --run-as b --log-format text",
                "--roles=worker --roles=node --allow=web:80 --run-as=b --log=warn --log-format=text",
            ),
            (edited, "--slots 2", "--roles=worker --no-ssh --slots=2 --log=info --log-format=text"),
            (edited, "--reset", "--roles=worker --roles=node --log=info --log-format=text"),
        ] {
            assert_eq!(again(command, flags).unwrap(), expected, "{flags}");
        }
        assert!(again("/bin/agent --dir /a --unknown", "").unwrap_err().to_string().contains("--reset"));
    }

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
