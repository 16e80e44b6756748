//! The agent: it joins a machine, runs its commands and carries its tunnels, over outbound connections only.
//! This crate is not public.

pub mod doctor;
pub mod program;
pub mod systemd;
pub mod users;

mod commands;
mod departure;
mod enrol;
mod install;
mod limits;
mod log;
mod node;
mod options;
mod running;
mod ssh;
mod standing;
mod supervisor;
mod upgrade;

use std::path::{Path, PathBuf};

pub use node::{parsers, run as run_node};
use options::Options;
pub use options::{parse_label, parse_name};
use outrigger_telemetry::start as start_telemetry;
pub use ssh::{PACKET_BYTES as SSH_PACKET_BYTES, WINDOW_BYTES as SSH_WINDOW_BYTES, signal_of};

use crate::{commands::engines, departure::Signals, upgrade::Role};

const PROGRAM: &str = "outrigger-agent";

/// Joins this machine, runs its jobs and carries its tunnels. It only ever dials out.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, arg_required_else_help = true)]
#[command(after_help = "Example:\n  outrigger agent --dir /var/lib/outrigger --join-file token.txt --label gpu=true")]
pub struct Agent {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Action {
    Install(Box<install::Install>),
    /// As `install`, with the usual choices made: it reads the join token from stdin, puts itself in /usr/local/bin, and
    /// runs jobs as outrigger-job, a user with no privileges that it makes.
    #[command(after_help = "Example:\n  sudo outrigger-agent enrol --name till-4 < token.txt")]
    Enrol(Box<enrol::Enrol>),
    Doctor(doctor::Doctor),
    #[command(hide = true)]
    Supervise,
    #[command(hide = true)]
    Engine {
        copy: PathBuf,
        order: PathBuf,
    },
    /// These two serve an ssh session on stdin and stdout, as its user.
    #[command(hide = true)]
    Sftp,
    #[command(hide = true)]
    Copy,
}

/// The whole of the program `outrigger-agent`.
pub fn run_alone() -> std::process::ExitCode {
    #[derive(clap::Parser)]
    #[command(name = PROGRAM, version = outrigger_machine::version())]
    struct Command {
        #[command(flatten)]
        agent: Agent,
    }
    let result = main(<Command as clap::Parser>::parse().agent, &[]);
    u8::from(result.inspect_err(|error| eprintln!("error: {error:#}")).is_err()).into()
}

/// `words` are what stands between this program and the agent's flags on a command line.
pub fn main(agent: Agent, words: &[&str]) -> anyhow::Result<()> {
    users::load_no_modules();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match (agent.action, agent.options) {
        (Some(Action::Install(install)), _) => {
            let _telemetry = start_telemetry(PROGRAM, Some(&install.options.log()))?;
            runtime.block_on(install.execute(words))
        }
        (Some(Action::Enrol(enrol)), _) => {
            let _telemetry = start_telemetry(PROGRAM, Some(&enrol.install.options.log()))?;
            runtime.block_on(enrol.execute())
        }
        (Some(Action::Doctor(doctor)), _) => runtime.block_on(doctor.execute()),
        (Some(Action::Supervise), _) => Ok(runtime.block_on(supervisor::serve())?),
        (Some(Action::Engine { copy, order }), _) => runtime.block_on(engines::serve(copy, &order)),
        (Some(Action::Sftp), _) => Ok(ssh::unbuffered().and_then(|(input, output)| ssh::sftp::serve(input, output))?),
        (Some(Action::Copy), _) => Ok(ssh::unbuffered()
            .and_then(|(input, output)| outrigger_copy::serve(&mut outrigger_copy::Pipes(input, output)))?),
        (None, options) => {
            let _telemetry = start_telemetry(PROGRAM, Some(&options.log()))?;
            match Role::own() {
                Role::Installed => upgrade::hand_over(options.dir(), words),
                // A process that has run itself anew would otherwise be named "exe".
                _ => nix::sys::prctl::set_name(c"outrigger-agent")?,
            }
            runtime.block_on(async {
                match (Role::own(), Signals::new()?) {
                    (Role::Keeper, signals) => upgrade::trial::keep(options.dir(), words, signals).await,
                    (_, signals) => running::run(options, words, signals).await,
                }
            })
        }
    }
}

/// Where an agent's supervisors have their sockets.
fn supervisors(dir: &Path) -> PathBuf {
    dir.join("supervisors")
}
