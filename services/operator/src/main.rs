fn main() -> std::process::ExitCode {
    outrigger_runtime::exit(outrigger_operator::main(<outrigger_operator::Arguments as clap::Parser>::parse(), None))
}
