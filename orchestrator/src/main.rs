//! The `orch` command: it parses arguments, prints results, and connects the engine to a workload.

mod commands;
mod exit;
mod live;
mod logging;
mod names;
#[cfg(not(feature = "paper"))]
mod no_paper;
mod output;
#[cfg(feature = "paper")]
mod paper;
mod recipes;

use std::process::ExitCode;

use engine::{machine, runner, settings};

use built_in::{REPORTER, WORKLOADS};
#[cfg(not(feature = "paper"))]
use no_paper as built_in;
#[cfg(feature = "paper")]
use paper as built_in;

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
