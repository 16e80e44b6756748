//! The `outrigger` command. It links every service, so that one binary can start them all. This crate is not public.

mod backup;
mod commands;
mod deployment;
mod dev;
mod gateway;
mod import;
mod kubeconfig;
mod output;
mod reference;
mod scope;
mod server;
mod ssh;
mod stack;

/// For the fuzzer.
pub use crate::{import::crontab, ssh::pinned};

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use outrigger_client::{Config, Reason};

use crate::{commands::operator::Operator, scope::Scope};

/// One control plane for machines that nobody can dial into.
#[derive(Parser)]
#[command(
    name = "outrigger",
    version,
    after_help = "Example:\n  outrigger dev --demo         # in one terminal\n  outrigger run -- uname -a    # in another"
)]
struct Cli {
    #[command(flatten)]
    scope: Scope,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Dev(dev::Dev),
    Server(Box<server::Server>),
    Run(Box<commands::run::Run>),
    Logs(commands::run::Logs),
    Cancel(commands::run::Cancel),
    Retry(commands::run::Retry),
    #[command(subcommand)]
    Artifacts(commands::artifacts::Artifacts),
    Ssh(ssh::Ssh),
    SshConfig(ssh::SshConfig),
    Cp(ssh::Cp),
    Replay(ssh::Replay),
    Restart(commands::daemon::Restart),
    Apply(commands::apply::Apply),
    Diff(commands::diff::Diff),
    Get(commands::get::Get),
    Describe(commands::describe::Describe),
    Delete(commands::delete::Delete),
    Label(commands::edit::Label),
    Wait(commands::watch::Wait),
    Watch(commands::watch::Watch),
    #[command(subcommand)]
    Schedule(commands::schedule::Schedule),
    #[command(subcommand)]
    Import(import::Import),
    #[command(subcommand)]
    Alert(commands::alert::Alert),
    #[command(subcommand)]
    Secret(commands::secret::Secret),
    #[command(subcommand)]
    Token(commands::token::Token),
    #[command(subcommand)]
    JoinToken(commands::join_token::JoinToken),
    #[command(subcommand)]
    Release(commands::release::Releases),
    Forward(commands::forward::Forward),
    Open(commands::open::Open),
    Usage(commands::usage::Usage),
    Ping(commands::node::Ping),
    Refresh(commands::node::Refresh),
    Plan(commands::architecture::Plan),
    /// Lets one plan of an architecture be applied, or a workflow go on past a step that waits. It needs the role approver or owner.
    #[command(
        after_help = "Examples:\n  outrigger approve motd --plan 3f9c1a7be02d4c55\n  outrigger approve run/backup-7f3k --step check --comment 'The dump is whole'"
    )]
    Approve(commands::decision::Decision),
    /// Leaves one plan of an architecture standing, and ends its escalation; or says no to a workflow's step that waits.
    #[command(
        after_help = "Examples:\n  outrigger reject motd --plan 3f9c1a7be02d4c55\n  outrigger reject run/backup-7f3k --step check"
    )]
    Reject(commands::decision::Decision),
    Reconcile(commands::architecture::Reconcile),
    #[command(subcommand)]
    Receipts(commands::receipts::Receipts),
    #[command(subcommand)]
    State(commands::state::State),
    Drain(commands::edit::Drain),
    Top(commands::machine::Top),
    Rename(commands::machine::Rename),
    Upgrade(commands::upgrade::Upgrade),
    Revoke(commands::token::Revoke),
    Login(commands::login::Login),
    Logout(commands::login::Logout),
    Whoami(commands::people::Whoami),
    CanI(commands::people::CanI),
    #[command(subcommand)]
    People(commands::people::People),
    #[command(subcommand)]
    Context(commands::context::Context),
    Audit(commands::audit::Audit),
    Agent(Box<outrigger_agent::Agent>),
    #[command(subcommand)]
    Operator(Operator),
    Kubeconfig(kubeconfig::Kubeconfig),
    Status(commands::status::Status),
    Doctor(commands::doctor::Doctor),
    Init(commands::init::Init),
    Migrate(commands::migrate::Migrate),
    Prune(commands::prune::Prune),
    Backup(backup::Backup),
    Restore(backup::Restore),
    /// Runs one of the four services.
    #[command(after_help = "Example:\n  outrigger serve control --config control/config.toml")]
    Serve {
        service: Service,
        #[command(flatten)]
        arguments: outrigger_runtime::Arguments,
    },
    Completions(reference::Completions),
    #[command(hide = true)]
    Reference(reference::Reference),
    #[command(hide = true)]
    StackExec(stack::Exec),
    #[command(hide = true)]
    Route(server::Route),
    #[command(hide = true)]
    SshHelper(ssh::Helper),
    #[command(hide = true)]
    KubectlCredential(kubeconfig::Credential),
}

#[derive(Clone, Copy, ValueEnum)]
enum Service {
    Control,
    WorkerIngress,
    NodeEdge,
    Watch,
}

/// A wrong call, which exits 2.
#[derive(Debug)]
struct Usage(String);

impl std::fmt::Display for Usage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// A failure that has been reported already, with the code to exit with.
#[derive(Debug)]
struct Exit(u8);

impl std::fmt::Display for Exit {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "exit code {}", self.0)
    }
}

impl std::error::Error for Exit {}

/// Whoever read the output has had enough, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn main() -> ExitCode {
    outrigger_agent::users::load_no_modules();
    // A server that came with no agent hands out its own program, under that name. The agent's helpers run /proc/self/exe.
    let name = std::env::current_exe().ok().and_then(|own| Some(own.file_name()?.to_string_lossy().into_owned()));
    if name.is_some_and(|name| name.starts_with("outrigger-agent")) {
        return outrigger_agent::run_alone();
    }
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let checked = cli.scope.check(&Cli::command(), &matches).map_err(anyhow::Error::from);
    let Err(error) = checked.and_then(|()| traced(cli, matches.subcommand_name().unwrap_or_default())) else {
        return ExitCode::SUCCESS;
    };
    if let Some(Exit(code)) = error.downcast_ref() {
        return ExitCode::from(*code);
    }
    if is_closed_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    report(&error);
    // For `diff`, 1 means that something differs.
    ExitCode::from(if error.is::<Usage>() || matches.subcommand_name() == Some("diff") { 2 } else { 1 })
}

fn report(error: &anyhow::Error) {
    output::note(format_args!("error: {error:#}"));
    if error.downcast_ref::<outrigger_client::Error>().is_some_and(outrigger_client::Error::is_unreachable) {
        let config = Config::find().unwrap_or_default();
        output::note(server::why_the_usual_is_down().unwrap_or(format!(
            "Is the server of {} running? `outrigger dev` starts a local one, and `outrigger status` asks each service.",
            config.display()
        )));
    }
    if error.downcast_ref::<outrigger_client::Error>().is_some_and(|it| it.reason() == Some(Reason::Unauthenticated)) {
        output::note("If a sign-in has ended, `outrigger login URL` begins another.");
    }
}

/// Runs a command as a span, under the `TRACEPARENT` that a script or a job may have.
fn traced(mut cli: Cli, name: &str) -> anyhow::Result<()> {
    // These last, and the processes that they become or start have telemetry of their own.
    if matches!(
        cli.command,
        Command::Agent(_)
            | Command::Operator(Operator::Run(_))
            | Command::Serve { .. }
            | Command::Dev(_)
            | Command::Server(_)
            | Command::Route(_)
            | Command::StackExec(_)
    ) {
        return execute(cli);
    }
    let _telemetry = outrigger_telemetry::start("outrigger", None)?;
    let parent = std::env::var("TRACEPARENT").unwrap_or_default();
    let step = outrigger_telemetry::step!(&parent, "command", otel.name = format!("outrigger {name}"));
    cli.scope.traceparent = step.traceparent();
    execute(cli).inspect_err(|_| step.fail("the command failed"))
}

fn execute(Cli { scope, command }: Cli) -> anyhow::Result<()> {
    fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(command);
        // A name that is still being resolved must not hold up the exit.
        runtime.shutdown_background();
        result
    }
    match command {
        Command::Dev(command) => block_on(command.execute()),
        Command::Run(command) => block_on(command.execute(&scope)),
        Command::Logs(command) => block_on(command.execute(&scope)),
        Command::Cancel(command) => block_on(command.execute(&scope)),
        Command::Retry(command) => block_on(command.execute(&scope)),
        Command::Artifacts(command) => block_on(command.execute(&scope)),
        Command::Ssh(command) => block_on(command.execute(&scope)),
        Command::SshConfig(command) => command.execute(&scope),
        Command::SshHelper(command) => block_on(command.execute(scope)),
        Command::Kubeconfig(command) => block_on(command.execute(&scope)),
        Command::KubectlCredential(command) => block_on(command.execute(&scope)),
        Command::Cp(command) => block_on(command.execute(&scope)),
        Command::Replay(command) => block_on(command.execute(&scope)),
        Command::Label(command) => block_on(command.execute(&scope)),
        Command::Drain(command) => block_on(command.execute(&scope)),
        Command::Top(command) => block_on(command.execute(&scope)),
        Command::Rename(command) => block_on(command.execute(&scope)),
        Command::Upgrade(command) => block_on(command.execute(&scope)),
        Command::Restart(command) => block_on(command.execute(&scope)),
        Command::Alert(command) => block_on(command.execute(&scope)),
        Command::Forward(command) => block_on(command.execute(&scope)),
        Command::Open(command) => block_on(command.execute(&scope)),
        Command::Usage(command) => block_on(command.execute(&scope)),
        Command::Ping(command) => block_on(command.execute(&scope)),
        Command::Refresh(command) => block_on(command.execute(&scope)),
        Command::Plan(command) => block_on(command.execute(&scope)),
        Command::Approve(command) => block_on(command.execute(&scope, true)),
        Command::Reject(command) => block_on(command.execute(&scope, false)),
        Command::Reconcile(command) => block_on(command.execute(&scope)),
        Command::Receipts(command) => block_on(command.execute(&scope)),
        Command::State(command) => block_on(command.execute(&scope)),
        Command::Schedule(command) => command.execute(),
        Command::Import(command) => command.execute(&scope),
        Command::Apply(command) => block_on(command.execute(&scope)),
        Command::Diff(command) => block_on(command.execute(&scope)),
        Command::Get(command) => block_on(command.execute(&scope)),
        Command::Describe(command) => block_on(command.execute(&scope)),
        Command::Delete(command) => block_on(command.execute(&scope)),
        Command::Wait(command) => block_on(command.execute(&scope)),
        Command::Watch(command) => block_on(command.execute(&scope)),
        Command::JoinToken(command) => block_on(command.execute(&scope)),
        Command::Status(command) => block_on(command.execute(&scope)),
        Command::Migrate(command) => block_on(command.execute()),
        Command::Backup(command) => block_on(command.execute()),
        Command::Server(command) => block_on(command.with_environment()?.execute()),
        Command::Route(command) => block_on(command.execute()),
        Command::Release(command) => block_on(command.execute(&scope)),
        Command::Doctor(command) => block_on(command.execute(&scope)),
        Command::Restore(command) => block_on(command.execute(&scope)),
        Command::Secret(command) => block_on(command.execute(&scope)),
        Command::Token(command) => block_on(command.execute(&scope)),
        Command::Revoke(command) => block_on(command.execute(&scope)),
        Command::Audit(command) => block_on(command.execute(&scope)),
        Command::Login(command) => block_on(command.execute(&scope)),
        Command::Logout(command) => block_on(command.execute(&scope)),
        Command::Whoami(command) => block_on(command.execute(&scope)),
        Command::CanI(command) => block_on(command.execute(&scope)),
        Command::People(command) => block_on(command.execute(&scope)),
        Command::Prune(command) => block_on(command.execute()),
        Command::Context(command) => block_on(command.execute()),
        Command::Init(command) => command.execute(),
        Command::Operator(Operator::Manifests(command)) => block_on(command.execute(&scope)),
        Command::Operator(Operator::Run(arguments)) => outrigger_operator::main(arguments, scope.cluster.as_deref()),
        Command::Agent(agent) => outrigger_agent::main(*agent, &["agent"]),
        Command::Serve { service: Service::Control, arguments } => outrigger_control::main(arguments),
        Command::Serve { service: Service::WorkerIngress, arguments } => outrigger_worker_ingress::main(arguments),
        Command::Serve { service: Service::NodeEdge, arguments } => outrigger_node_edge::main(arguments),
        Command::Serve { service: Service::Watch, arguments } => outrigger_watch::main(arguments),
        Command::Completions(command) => command.execute(),
        Command::Reference(command) => command.execute(),
        Command::StackExec(command) => command.execute(),
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    #[test]
    fn the_short_flag_for_a_namespace_sets_the_scope() {
        for line in ["get pods -n shop", "watch pods -n shop", "describe pod a -n shop", "--namespace shop get pods"] {
            let cli = super::Cli::try_parse_from(["outrigger"].into_iter().chain(line.split(' '))).unwrap();
            assert_eq!(cli.scope.namespace.as_deref(), Some("shop"), "{line}");
        }
    }

    #[test]
    fn every_command_has_help_with_an_example() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(command.get_about().is_some() && help.starts_with("Example"), "{}", command.get_name());
            command.get_subcommands().filter(|command| !command.is_hide_set()).for_each(check);
        }
        check(&super::Cli::command());
        super::Cli::command().debug_assert();
    }
}
