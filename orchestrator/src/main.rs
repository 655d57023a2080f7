//! The `orch` command.

mod built_in;
mod cluster;
mod commands;
mod coordinator;
mod cuda;
mod exit;
mod history;
mod machine;
mod names;
mod output;
mod paper;
mod runner;
mod scheduler;
mod settings;
mod worker;

use std::process::ExitCode;

fn main() -> ExitCode {
    launch::restore_name();
    let cli = commands::Cli::read();
    output::show_warnings();
    cli.run()
        .unwrap_or_else(|error| exit::report(&error))
        .into()
}
