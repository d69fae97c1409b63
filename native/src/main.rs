//! The `coracle` command.

fn main() -> std::process::ExitCode {
    coracle_native::cli::main(std::env::args_os()).into()
}
