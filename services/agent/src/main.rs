use std::process::ExitCode;

use clap::Parser;

/// Joins this machine to Outrigger, runs its jobs and carries its tunnels. It only ever dials out.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  outrigger-agent --dir /var/lib/outrigger --join-file token.txt --label gpu=true"
)]
struct Command {
    #[command(flatten)]
    options: outrigger_agent::Options,
}

fn main() -> ExitCode {
    match outrigger_agent::main(Command::parse().options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
