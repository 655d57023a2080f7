//! The command line. Each command has a module with its `Args` and a `run`.

mod cancel;
mod detach;
mod devices;
pub mod doctor;
mod execute;
mod gc;
mod help;
mod init;
mod logs;
mod preview;
mod report;
mod results;
mod resume;
mod show;
mod status;
mod sweep;
mod wandb;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use clap_complete::Shell;
use engine::executor::slurm;
use engine::worker;
use store::Store;

use crate::exit::Exit;
use crate::output::emit;
use crate::settings::Folders;
use crate::{WORKLOADS, built_in, runner};

/// Runs sweeps of experiments on a pool of GPUs, and never loses or repeats one
#[derive(Debug, Parser)]
#[command(name = "orch", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what orch does: to stderr, and for a job to its log; -vv logs more
    #[arg(long, short, global = true, action = clap::ArgAction::Count, display_order = 900)]
    pub verbose: u8,
    #[command(flatten)]
    folders: Folders,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the jobs that have no result yet, then print the table
    Sweep(sweep::Args),
    /// Continue a sweep as it was planned, even if its recipe has changed
    Resume(resume::Args),
    /// Show progress, devices, time left, failures, and why jobs wait
    Status(status::Args),
    /// Print a table of means over seeds
    Results(results::Args),
    /// Write the table and its charts as one HTML page
    Report(report::Args),
    /// Show the parameters, inputs and attempts of a job
    Show(show::Args),
    /// Print a job's output
    Logs(logs::Args),
    /// Stop a sweep or one job
    Cancel(cancel::Args),
    /// Run a failed job again, or all failed jobs of a sweep
    Retry(resume::RetryArgs),
    /// List the GPUs of running sweeps, or add or remove one
    Devices(devices::Args),
    /// List unused files in the store; delete them with --yes
    Gc(gc::Args),
    /// Send runs to Weights & Biases, or write them as offline runs
    #[command(subcommand)]
    Wandb(wandb::Args),
    #[command(flatten)]
    BuiltIn(built_in::Command),
    /// Check CUDA, the GPUs, the data, the disk, Slurm and W&B, and say how to fix each problem
    Doctor(doctor::Args),
    /// Write the built-in recipes into recipes/ for editing; no file is overwritten
    Init,
    /// Print the JSON Schema of recipes, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: Shell },
    #[command(name = runner::SUBCOMMAND, hide = true)]
    Runner,
    #[command(name = slurm::task::SUBCOMMAND, hide = true)]
    Task { name: String, folder: PathBuf },
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker { context_file: PathBuf },
}

impl Cli {
    /// Parses this process's arguments. Exits if they are wrong, or ask for help.
    pub fn read() -> Self {
        // An error must not suggest a hidden subcommand, so the arguments are parsed again without them.
        Self::try_parse().unwrap_or_else(|error| {
            let shown = help::public_command().try_get_matches().err();
            shown.unwrap_or(error).exit()
        })
    }

    /// Runs the subcommand.
    pub fn run(self) -> anyhow::Result<Exit> {
        let folders = &self.folders;
        let store = || Store::open(&folders.store);
        let done = |()| Exit::Done;
        match self.command {
            Command::Sweep(args) => sweep::run(args, &store()?, folders),
            Command::Resume(args) => resume::run(&args, &store()?, folders),
            Command::Status(args) => status::run(&args, &store()?).map(done),
            Command::Results(args) => results::run(&args, &store()?).map(done),
            Command::Report(args) => report::run(&args, &store()?).map(done),
            Command::Show(args) => show::run(&args, &store()?).map(done),
            Command::Logs(args) => logs::run(&args, &store()?).map(done),
            Command::Cancel(args) => cancel::run(&args, &store()?).map(done),
            Command::Retry(args) => resume::retry(&args, &store()?, folders),
            Command::Devices(args) => devices::run(&args, &store()?).map(done),
            Command::Gc(args) => gc::run(&args, &store()?).map(done),
            Command::Wandb(args) => wandb::run(&args, &store()?).map(done),
            Command::BuiltIn(command) => command.run(folders).map(done),
            Command::Doctor(args) => doctor::run(&args, folders),
            Command::Init => init::run().map(done),
            Command::Schema => Ok(emit(init::schema()?).map(done)?),
            Command::Completions { shell } => Ok(emit(help::completions(shell)).map(done)?),
            Command::Runner => runner::main(WORKLOADS).map(done),
            Command::Task { name, folder } => slurm::task::main(&name, &folder, WORKLOADS),
            Command::Worker { context_file } => worker::main(&context_file, WORKLOADS),
        }
    }
}
