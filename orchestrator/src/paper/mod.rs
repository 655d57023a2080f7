//! Everything that the paper adds to the `orch` binary: its workload, recipes, subcommands and checks.
//!
//! The rest of the binary uses this module as `crate::built_in`. `no_paper.rs` has the same public
//! items, for a build without the `paper` feature.

mod bench;
pub mod doctor;
mod eval;
mod export;
mod recipes;
mod score;
mod self_test;
mod stored_inputs;

use command::Commands;
use cover_models::cuda;
use cover_models::workload::{ScoredCommands, Stages};
use cover_protocol::{CoverPlanner, DataFolder, PaperReporter};
use engine::settings::{Devices, Folders, Settings};
use engine::worker::Device;
use engine::workload::Workloads;
use results::Reporter;
use store::Store;

use crate::output::say;
pub use cover_protocol::workload_schema;
pub use recipes::RECIPES;

/// The workloads that execute jobs.
pub const WORKLOADS: Workloads = Workloads(&[&Commands, &ScoredCommands, &Stages]);

/// Scores the paper's runs, and adds to their tables and reports.
pub const REPORTER: &dyn Reporter = &PaperReporter;

/// Plans recipes, and finds their inputs on this host.
pub fn planner(settings: &Settings, folders: &Folders) -> impl sweeps::Workload + Send + use<> {
    let store = folders.store.clone();
    let paper = CoverPlanner::new(
        data_folder(settings, folders),
        settings.devices == Devices::Cpu,
    )
    .with_stored_commits(move |model| stored_inputs::pinned_commit(&store, model));
    command::CommandPlanner::new(paper)
}

// The paper's subcommands. A doc comment here would replace the description in `orch --help`.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Evaluate a run folder in the authors' layout, and print their results.json
    Eval(eval::Args),
    /// Score any model's predictions on MR-Bench-A or MR-Bench-H
    Score(score::Args),
    /// Write finished trainings as run folders in the authors' layout
    Export(export::Args),
    /// Time a training step and a validation
    Bench(bench::Args),
    #[command(name = self_test::SUBCOMMAND, hide = true)]
    SelfTest,
}

impl Command {
    pub fn run(self, folders: &Folders) -> anyhow::Result<()> {
        match self {
            Self::Eval(args) => eval::run(&args, folders),
            Self::Score(args) => score::run(&args, folders),
            Self::Export(args) => export::run(&args, &Store::open(&folders.store)?),
            Self::Bench(args) => bench::run(&args),
            Self::SelfTest => self_test::main(),
        }
    }
}

/// Where the corpora are, according to `--data` and the `[data]` table.
fn data_folder(settings: &Settings, folders: &Folders) -> DataFolder {
    DataFolder {
        root: folders.data.clone(),
        files: settings.data_files().into_iter().collect(),
    }
}

/// The GPU if the models can use it, and otherwise the CPU. A build with CUDA says why it takes the
/// CPU. This may restart the process: see [`cuda::activate`].
fn best_device() -> Device {
    let Err(error) = cuda::activate() else {
        return Device::Gpu;
    };
    if cuda::ENABLED {
        say(&format!("using the CPU: {error:#}\n"));
    }
    Device::Cpu
}
