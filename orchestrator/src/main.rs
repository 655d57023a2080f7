//! The `orch` command.

mod built_in;
mod commands;
#[cfg(feature = "paper")]
mod cuda;
mod exit;
mod logging;
mod names;
mod output;
mod paper;
mod programs;

use std::process::ExitCode;

use engine::worker;
use engine::workload::Workloads;
use engine::{cluster, coordinator, machine, runner, scheduler, settings};

/// Everything that this binary can execute.
const WORKLOADS: Workloads = Workloads(&[
    &programs::Commands,
    #[cfg(feature = "paper")]
    &paper::workload::ScoredCommands,
    #[cfg(feature = "paper")]
    &paper::workload::Stages,
]);

/// How the built-in workload's runs are scored and shown.
const REPORTER: &dyn results::Reporter = &paper::reporting::PaperReporter;

fn main() -> ExitCode {
    launch::restore_process_name();
    let cli = commands::Cli::read();
    // SAFETY: no thread has been started yet.
    let logging = unsafe { logging::init(cli.verbose) };
    logging
        .map_err(anyhow::Error::from)
        .and_then(|()| cli.run())
        .unwrap_or_else(|error| exit::report(&error))
        .into()
}
