fn main() -> std::process::ExitCode {
    outrigger_runtime::exit(outrigger_control::main(outrigger_runtime::Arguments::from_command_line()))
}
