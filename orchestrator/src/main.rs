//! The `orch` command.

mod built_in;
#[path = "../engine/src/cluster/mod.rs"]
mod cluster;
mod commands;
#[path = "../engine/src/coordinator/mod.rs"]
mod coordinator;
mod cuda;
mod exit;
mod history;
#[path = "../engine/src/machine/mod.rs"]
mod machine;
mod names;
mod output;
mod paper;
#[path = "../engine/src/runner/mod.rs"]
mod runner;
#[path = "../engine/src/scheduler/mod.rs"]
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
