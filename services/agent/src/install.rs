//! `agent install`: join now, and run under systemd from then on.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use clap::Args;
use outrigger_identity::files;
use outrigger_machine::Machine;

use crate::Options;

const PROXY_VARIABLES: [&str; 6] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy", "NO_PROXY", "no_proxy"];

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
    unit: PathBuf,
    /// Only writes the unit, and does not call systemctl.
    #[arg(long)]
    no_start: bool,
}

/// One word of a unit's command, in which systemd expands nothing.
fn quoted(word: &str) -> String {
    let escaped =
        word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('%', "%%").replace('$', "$$");
    format!("\"{escaped}\"")
}

fn text(path: &Path) -> anyhow::Result<String> {
    let text =
        path::absolute(path)?.into_os_string().into_string().ok().filter(|text| !text.contains(char::is_control));
    text.with_context(|| format!("{} cannot be written into a unit", path.display()))
}

impl Install {
    /// `words` come between this program and the agent's flags.
    pub(crate) async fn execute(self, words: &[&str]) -> anyhow::Result<()> {
        let (options, dir) = (&self.options, text(self.options.dir())?);
        let accounts = options.accounts()?;
        // An installed agent that runs holds its directory, and has joined already.
        if !Machine::has_joined(options.dir())? {
            Machine::open(options.dir(), options.reach(), || options.joining()).await?;
        }
        // A proxy's URL or a collector's headers may hold a password, and anyone can read a unit.
        let kept = env::vars_os().filter_map(|(name, value)| {
            let name = name.to_str().filter(|name| PROXY_VARIABLES.contains(name) || name.starts_with("OTEL_"))?;
            Some(format!("{name}=\"{}\"\n", value.to_str()?.replace('\\', "\\\\").replace('"', "\\\"")))
        });
        files::write_private(&options.dir().join("environment"), kept.collect::<String>())?;
        accounts.check_apart_from(options.dir())?;

        let program = [text(&env::current_exe()?)?].into_iter().chain(words.iter().map(|word| (*word).to_owned()));
        let command: Vec<_> =
            program.chain([format!("--dir={dir}")]).chain(options.lasting_flags()).map(|word| quoted(&word)).collect();
        let unit = format!(
            "[Unit]\nDescription=Outrigger agent\nWants=network-online.target\nAfter=network-online.target\nStartLimitIntervalSec=0\n\n\
             [Service]\nExecStart={}\nEnvironmentFile=-{}/environment\nRestart=always\nRestartSec=2\n\
             # The agent gives its jobs their grace, and reports them. What is left after that is killed.\n\
             KillMode=mixed\nTimeoutStopSec=330\n\
             # A job that is killed for its memory must not end the agent and the other jobs.\n\
             OOMPolicy=continue\n\n[Install]\nWantedBy=multi-user.target\n",
            command.join(" "),
            dir.replace('%', "%%"),
        );
        fs::write(&self.unit, unit)
            .with_context(|| format!("cannot write {}; run this as root", self.unit.display()))?;
        eprintln!("Wrote {}.", self.unit.display());
        if self.no_start {
            return Ok(());
        }
        let (unit, name) = (text(&self.unit)?, self.unit.file_name().unwrap_or_default().to_string_lossy());
        for arguments in [&["daemon-reload"][..], &["enable", &unit], &["restart", &name]] {
            let status = Command::new("systemctl")
                .args(arguments)
                .status()
                .context("cannot run systemctl; give --no-start where there is no systemd")?;
            ensure!(
                status.success(),
                "`systemctl {}` failed; the machine has joined, and the unit is written",
                arguments.join(" ")
            );
        }
        eprintln!("The agent runs. Its log: journalctl -u {name}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_users_text_stays_one_word_of_the_unit() {
        assert_eq!(super::quoted("a \"b\" 5% $HOME\\\nUser=x"), r#""a \"b\" 5%% $$HOME\\\nUser=x""#);
    }
}
