//! The command line. Each command has a module with its `Args` and a `run`.

mod cancel;
mod detach;
mod devices;
mod doctor;
mod execute;
mod gc;
mod help;
mod init;
mod logs;
mod lost_trials;
mod overview;
mod preview;
mod report;
mod results;
mod resume;
mod rounds;
mod sessions;
mod show;
mod status;
mod sweep;
mod wandb;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use clap_complete::Shell;
use store::Store;

use crate::exit::Exit;
use crate::output::emit;
use crate::settings::Folders;
use crate::{WORKLOADS, runner, worker};
#[cfg(feature = "paper")]
use crate::{cuda, paper};
use sessions::{included, sessions_of, wait_until};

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
    /// Run what has no result yet, then print the recipe's table
    Sweep(sweep::Args),
    /// Continue a sweep as it was planned, whatever has happened to its recipe
    Resume(resume::Args),
    /// Show progress, devices, time left, failures, and why jobs wait
    Status(status::Args),
    /// Print the means over seeds
    Results(results::Args),
    /// Write the table and its charts as one HTML page
    Report(report::Args),
    /// Show a job's parameters and where, when and from what it was computed
    Show(show::Args),
    /// Print a job's output
    Logs(logs::Args),
    /// Stop a sweep or one job
    Cancel(cancel::Args),
    /// Try a failed job again, or all those of a sweep
    Retry(resume::RetryArgs),
    /// List the GPUs of running sweeps, or add or remove one
    Devices(devices::Args),
    /// List what the store can do without; delete it with --yes
    Gc(gc::Args),
    /// Evaluate a run folder in the authors' layout, and print their results.json
    #[cfg(feature = "paper")]
    Eval(paper::eval::Args),
    /// Send runs to Weights & Biases, or write them as offline runs
    #[command(subcommand)]
    Wandb(wandb::Args),
    /// Score any model's predictions on MR-Bench-A or MR-Bench-H
    #[cfg(feature = "paper")]
    Score(paper::benchmarks::Args),
    /// Write finished trainings as run folders in the authors' layout
    #[cfg(feature = "paper")]
    Export(paper::export::Args),
    /// Time a training step and a validation
    #[cfg(feature = "paper")]
    Bench(paper::bench::Args),
    /// Check CUDA, the GPUs, the data, the disk, Slurm and W&B, and say how to mend each
    Doctor(doctor::Args),
    /// Write the built-in recipes into recipes/ for editing; no file is overwritten
    Init,
    /// Print the JSON Schema of recipes, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: Shell },
    #[command(name = runner::SUBCOMMAND, hide = true)]
    Runner,
    #[command(name = runner::task::SUBCOMMAND, hide = true)]
    Task { name: String, folder: PathBuf },
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker { assignment: PathBuf },
    #[command(name = cuda::self_test::SUBCOMMAND, hide = true)]
    #[cfg(feature = "paper")]
    SelfTest,
}

impl Cli {
    /// Reads this process's arguments, and exits if they are wrong or ask for help.
    pub fn read() -> Self {
        // A message must not suggest a hidden command, so it comes from a second reading.
        Self::try_parse().unwrap_or_else(|error| {
            let shown = help::for_people().try_get_matches().err();
            shown.unwrap_or(error).exit()
        })
    }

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
            #[cfg(feature = "paper")]
            Command::Eval(args) => paper::eval::run(&args, folders).map(done),
            Command::Wandb(args) => wandb::run(&args, &store()?).map(done),
            #[cfg(feature = "paper")]
            Command::Score(args) => paper::benchmarks::run(&args, folders).map(done),
            #[cfg(feature = "paper")]
            Command::Export(args) => paper::export::run(&args, &store()?).map(done),
            #[cfg(feature = "paper")]
            Command::Bench(args) => paper::bench::run(&args).map(done),
            Command::Doctor(args) => doctor::run(&args, folders),
            Command::Init => init::run().map(done),
            Command::Schema => Ok(emit(init::schema()?).map(done)?),
            Command::Completions { shell } => Ok(emit(help::completions(shell)).map(done)?),
            Command::Runner => runner::main(WORKLOADS).map(done),
            Command::Task { name, folder } => runner::task::main(&name, &folder, WORKLOADS),
            Command::Worker { assignment } => worker::main(&assignment, WORKLOADS),
            #[cfg(feature = "paper")]
            Command::SelfTest => paper::self_test::main().map(done),
        }
    }
}
