use std::process::ExitCode;

use clap::Parser;

/// As in the services, and for the same reason.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version)]
struct Command {
    #[command(flatten)]
    agent: outrigger_agent::Agent,
}

fn main() -> ExitCode {
    match outrigger_agent::main(Command::parse().agent, &[]) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
