//! The agent's command line.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use outrigger_dial::Timeouts;
use outrigger_identity::files;
use outrigger_machine::{Error, Joining, Reach};
use outrigger_model::names;
use outrigger_telemetry::{Log, LogFormat};
use outrigger_worker::MAX_SLOTS;

use crate::{
    commands::{Accounts, Terms},
    node::Allowed,
    supervisor::Identity,
};

#[derive(Args)]
pub struct Options {
    /// Where the agent keeps its keys. It is made if it is missing.
    #[arg(long, value_name = "DIR", required = true)]
    dir: Option<PathBuf>,
    /// A join token. A joined agent ignores it. Others on this machine can see it here, so prefer --join-file.
    #[arg(long, value_name = "TOKEN", env = "OUTRIGGER_JOIN", hide_env_values = true)]
    pub(crate) join: Option<String>,
    /// A file that holds a join token.
    #[arg(long, value_name = "FILE")]
    pub(crate) join_file: Option<PathBuf>,
    /// The name to join with [default: the host's name]
    #[arg(long, value_parser = parse_name)]
    pub(crate) name: Option<String>,
    /// A label to join with, which the join token must allow. After that, the Machine's labels are changed through the API.
    #[arg(long = "label", value_name = "K=V", value_parser = parse_label)]
    pub(crate) labels: Vec<(String, String)>,
    /// How many runs to work on at once [default: the number of cores, and 4 at least]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SLOTS)))]
    slots: Option<u32>,
    /// A worker runs jobs, and a node carries tunnels.
    #[arg(long, value_delimiter = ',', default_value = "worker,node", ignore_case = true)]
    pub(crate) roles: Vec<Role>,
    /// What the node may dial: an address, a network (10.0.0.0/8) or a name, and a port or *; or unix:///PATH [default: loopback]
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub(crate) allow: Vec<Allowed>,
    /// A user that jobs may run as; the first is the default. An agent that runs as root must name one. Any other runs jobs as itself.
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    pub(crate) run_as: Vec<String>,
    /// Refuses ssh and cp. Otherwise those who may can log in as the users that jobs may run as.
    #[arg(long)]
    no_ssh: bool,
    /// Where control is, if it has moved since the agent last reached it.
    #[arg(long, value_name = "HOST:PORT")]
    control: Option<String>,
    /// A connection that has answered nothing for this long counts as dead. It is pinged after half of that.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_timeouts)]
    connection_timeout: Timeouts,
    /// How long jobs and daemons go on with no agent, as across a restart, before they are stopped.
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    orphan_timeout: outrigger_model::Duration,
    /// No job outlives both this process and the agent.
    #[arg(long, value_name = "PID", hide = true)]
    jobs_end_with: Option<i32>,
    /// How much to log: error, warn, info or debug.
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: String,
    /// How to log. JSON lines carry the id of the trace that they belong to.
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Role {
    Worker,
    Node,
}

pub fn parse_name(text: &str) -> Result<String, String> {
    names::check_name(text).map(|()| text.to_owned())
}

fn parse_timeouts(text: &str) -> Result<Timeouts, String> {
    let timeout = text.parse::<outrigger_model::Duration>().map_err(|error| error.to_string())?;
    Ok(Timeouts::new(timeout.get())?)
}

/// Reads `K=V`.
pub fn parse_label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    names::check_label_key(key).and_then(|()| names::check_label_value(value))?;
    Ok((key.to_owned(), value.to_owned()))
}

/// A host's name, as a machine's.
fn name_from_host(host: &str) -> String {
    let label = host.split('.').next().unwrap_or_default().to_ascii_lowercase();
    label.split(|c: char| !c.is_ascii_alphanumeric()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-")
}

impl Options {
    /// It is absent only in the options that stand before a subcommand, which are not used.
    pub(crate) fn dir(&self) -> &std::path::Path {
        self.dir.as_deref().expect("clap requires --dir")
    }

    pub(crate) fn accounts(&self) -> anyhow::Result<Accounts> {
        anyhow::ensure!(
            !(self.run_as.is_empty() && self.roles.contains(&Role::Worker) && nix::unistd::geteuid().is_root()),
            "this agent runs as root, so name the users of its jobs with --run-as USER; \
             with --run-as root they have the whole machine, and can read the agent's keys"
        );
        Accounts::new(&self.run_as)
    }

    /// Why it has no SSH server, if it has none.
    pub(crate) fn ssh_refusal(&self) -> Option<&'static str> {
        let reasons = [
            (self.no_ssh, "its agent has --no-ssh"),
            (!self.roles.contains(&Role::Worker), "its agent is no worker, and so runs no commands"),
            (!self.roles.contains(&Role::Node), "its agent is no node, and so carries no connections"),
        ];
        reasons.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }

    pub(crate) fn terms(&self, words: &[&str]) -> std::io::Result<Terms> {
        Ok(Terms {
            words: words.iter().map(|word| (*word).to_owned()).collect(),
            dir: std::path::absolute(crate::supervisors(self.dir()))?,
            orphan_timeout: self.orphan_timeout.get(),
            ends_with: self.jobs_end_with.and_then(Identity::of).map(|owner| owner.to_string()).unwrap_or_default(),
        })
    }

    pub(crate) fn reach(&self) -> Reach {
        Reach { control: self.control.clone(), timeouts: self.connection_timeout }
    }

    pub(crate) fn log(&self) -> Log {
        Log {
            level: self.log.clone(),
            format: if self.log_format == "json" { LogFormat::Json } else { LogFormat::Text },
        }
    }

    pub(crate) fn slots(&self) -> u32 {
        self.slots.unwrap_or_else(|| std::thread::available_parallelism().map_or(0, |cores| cores.get() as u32).max(4))
    }

    /// The flags that still matter once the machine has joined, but for `--dir`.
    pub(crate) fn lasting_flags(&self) -> Vec<String> {
        let roles =
            self.roles.iter().filter_map(|role| Some(format!("--roles={}", role.to_possible_value()?.get_name())));
        let allow = self.allow.iter().map(|rule| format!("--allow={rule}"));
        let run_as = self.run_as.iter().map(|user| format!("--run-as={user}"));
        let single = [
            self.no_ssh.then(|| "--no-ssh".into()),
            self.slots.map(|slots| format!("--slots={slots}")),
            self.control.as_ref().map(|control| format!("--control={control}")),
            Some(self.connection_timeout.get())
                .filter(|timeout| *timeout != Timeouts::USUAL)
                .map(|timeout| format!("--connection-timeout={}ms", timeout.as_millis())),
            (self.orphan_timeout.millis() != 120_000).then(|| format!("--orphan-timeout={}", self.orphan_timeout)),
            Some(format!("--log={}", self.log)),
            Some(format!("--log-format={}", self.log_format)),
        ];
        roles.chain(allow).chain(run_as).chain(single.into_iter().flatten()).collect()
    }

    pub(crate) fn joining(&self) -> Result<Joining, Error> {
        let token = match (&self.join_file, &self.join) {
            (Some(file), _) => files::read(file)?,
            (None, Some(token)) => token.clone(),
            (None, None) => {
                let dir = self.dir().display();
                return Err(Error::Refused(format!(
                    "{dir} has not joined yet; give --join or --join-file, with a token from `outrigger join-token create`"
                )));
            }
        };
        let name = self
            .name
            .clone()
            .unwrap_or_else(|| name_from_host(&nix::unistd::gethostname().unwrap_or_default().to_string_lossy()));
        Ok(Joining { token, name, labels: self.labels.iter().cloned().collect() })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_hosts_name_becomes_a_valid_one() {
        assert_eq!(super::name_from_host("GPU_Box--2.example.com"), "gpu-box-2");
    }
}
