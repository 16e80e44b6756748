//! The agent: it joins a machine, runs its commands and carries its tunnels, over outbound connections only.
//! This crate is not public.

pub mod doctor;
pub mod program;
pub mod systemd;
pub mod users;

mod commands;
mod enrol;
mod install;
mod limits;
mod node;
mod options;
mod supervisor;

use std::sync::Arc;

pub use node::{parsers, run as run_node};
use options::Options;
pub use options::{parse_label, parse_name};
use outrigger_machine::Machine;
use outrigger_telemetry::start as start_telemetry;
use outrigger_worker::Worker;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
    commands::{Pool, Runner, engines},
    options::Role,
};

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
        copy: std::path::PathBuf,
        order: std::path::PathBuf,
    },
}

/// The whole of the program `outrigger-agent`.
pub fn run_alone() -> std::process::ExitCode {
    #[derive(clap::Parser)]
    #[command(name = PROGRAM, version = program::version())]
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
        (None, options) => {
            let _telemetry = start_telemetry(PROGRAM, Some(&options.log()))?;
            runtime.block_on(until_signalled(options, words))
        }
    }
}

async fn until_signalled(options: Options, words: &[&str]) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = CancellationToken::new();
    let signalled = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        stop.cancel();
        std::future::pending().await
    };
    tokio::select! {
        result = run(options, words, &stop) => result,
        result = signalled => result,
    }
}

async fn run(options: Options, words: &[&str], stop: &CancellationToken) -> anyhow::Result<()> {
    let accounts = options.accounts()?;
    let connections = limits::for_tunnels(options.slots());
    let Some(machine) =
        stop.run_until_cancelled(Machine::open(options.dir(), options.reach(), || options.joining())).await
    else {
        return Ok(());
    };
    let machine = machine?;
    tracing::info!(name = machine.name(), version = outrigger_machine::VERSION, "the agent is starting");

    if options.roles.contains(&Role::Worker) {
        accounts.check_apart_from(options.dir())?;
    }
    let runner = Arc::new(Runner { accounts, pool: Pool::new(words) });

    let work = async {
        if options.roles.contains(&Role::Worker) {
            let own = runner.clone();
            let worker = Worker::on(machine.clone())
                .slots(options.slots())
                .capability(outrigger_model::Capability::ArchitectureStates);
            let worker = engines::installed().fold(worker, |worker, engine| {
                let (runner, machine) = (runner.clone(), machine.clone());
                worker.handler(&engine.handler(), move |context| runner.clone().reconcile(machine.clone(), context))
            });
            tokio::select! {
                () = worker.commands(move |context| own.clone().run(context)).run(stop.cancelled()) => {}
                never = runner.pool.dismiss_idle() => match never {},
            }
        } else {
            stop.run_until_cancelled(machine.keep_renewed()).await;
        }
    };
    let carry = async {
        if options.roles.contains(&Role::Node) {
            stop.run_until_cancelled(node::run(machine.clone(), options.allow.clone(), connections)).await;
        }
    };
    tokio::join!(work, carry);
    Ok(())
}
