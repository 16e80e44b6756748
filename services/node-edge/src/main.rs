fn main() -> std::process::ExitCode {
    outrigger_runtime::exit(outrigger_node_edge::main(outrigger_runtime::Arguments::from_command_line()))
}
