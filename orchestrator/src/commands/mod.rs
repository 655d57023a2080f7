//! The command line. Each command has a module with its `Args` and a `run`.

mod cancel;
mod detach;
mod devices;
mod doctor;
mod examples;
mod execute;
mod gc;
mod init;
mod logs;
mod merge;
mod overview;
mod provenance;
mod query;
mod report;
mod results;
mod resume;
mod rounds;
mod show;
mod status;
mod sweep;
mod trials;
mod wandb;

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use runs::{SessionHandle, Store, SweepId};
use sweeps::Plan;

use crate::built_in::LIBRARY;
use crate::exit::Exit;
use crate::output::emit;
use crate::settings::Folders;
use crate::{paper, runner, worker};

/// Runs sweeps of experiments on a pool of GPUs, and never loses or repeats one
#[derive(Debug, Parser)]
#[command(name = "orch", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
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
    Eval(paper::eval::Args),
    /// Send runs to Weights & Biases, or write them as offline runs
    #[command(subcommand)]
    Wandb(wandb::Args),
    /// Score any model's predictions on MR-Bench-A or MR-Bench-H
    Score(paper::benchmarks::Args),
    /// Write finished trainings as run folders in the authors' layout
    Export(paper::export::Args),
    /// Time a training step and a validation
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
}

impl Cli {
    /// The commands, with their examples.
    fn described() -> clap::Command {
        let recipes = Vec::from_iter(LIBRARY.names()).join(", ");
        let start = format!("Start with: orch sweep demo\nBuilt-in recipes: {recipes}");
        examples::add_to(Self::command().after_help(start), "")
    }

    /// Reads this process's arguments, and exits if they are wrong or ask for help.
    pub fn read() -> Self {
        Self::from_arg_matches(&Self::described().get_matches())
            .unwrap_or_else(|error| error.exit())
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
            Command::Eval(args) => paper::eval::run(&args, folders).map(done),
            Command::Wandb(args) => wandb::run(&args, &store()?).map(done),
            Command::Score(args) => paper::benchmarks::run(&args, folders).map(done),
            Command::Export(args) => paper::export::run(&args, &store()?).map(done),
            Command::Bench(args) => paper::bench::run(&args).map(done),
            Command::Doctor(args) => doctor::run(&args, folders),
            Command::Init => init::run().map(done),
            Command::Schema => Ok(emit(init::schema()?).map(done)?),
            Command::Completions { shell } => Ok(emit(completions(shell)).map(done)?),
            Command::Runner => runner::main().map(done),
            Command::Task { name, folder } => runner::task::main(&name, &folder),
            Command::Worker { assignment } => worker::main(&assignment),
        }
    }
}

/// It is made in memory, since the generator panics if it cannot write.
fn completions(shell: Shell) -> Vec<u8> {
    // The generator would offer the hidden commands too.
    let all = Cli::command();
    let mut public = clap::Command::new("orch")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(
            all.get_subcommands()
                .filter(|command| !command.is_hide_set()),
        );
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public, "orch", &mut script);
    script
}

/// The living coordinators of a sweep, and of any sweep that includes it.
fn sessions_of(store: &Store, sweep: SweepId) -> anyhow::Result<Vec<SessionHandle>> {
    let includes = |id| {
        store
            .plan(id)
            .is_ok_and(|plan| included(&plan).contains(&sweep))
    };
    let mut sessions = store.sessions()?;
    sessions.retain(|session| session.sweep == sweep || includes(session.sweep));
    Ok(sessions)
}

/// The sweeps of the recipes that a plan includes.
fn included(plan: &Plan) -> Vec<SweepId> {
    let with_own = |part: &Plan| [vec![part.id()], included(part)].concat();
    plan.parts.iter().flat_map(with_own).collect()
}

/// Waits for another process to bring something about.
fn wait_until(mut reached: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    while !reached()? {
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
