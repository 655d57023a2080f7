//! The `orch` command.

mod cluster;
mod commands;
mod coordinator;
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

use clap::Parser;

fn main() -> ExitCode {
    launch::restore_name();
    let cli = commands::Cli::parse();
    output::show_warnings();
    cli.run()
        .unwrap_or_else(|error| exit::report(&error))
        .into()
}
