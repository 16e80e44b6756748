use std::process::ExitCode;

use clap::Parser;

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
