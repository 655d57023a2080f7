//! The `orch` command.

mod paper;
mod worker;

fn main() -> anyhow::Result<std::process::ExitCode> {
    let assignment = std::env::args_os().nth(2).unwrap_or_default();
    worker::main(assignment.as_ref())
}
