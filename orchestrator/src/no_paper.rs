//! The counterpart of `paper/mod.rs` for a build that runs only users' own programs.

use command::{CommandPlanner, Commands};
use engine::settings::{Folders, Settings};
use engine::workload::Workloads;
use results::{CommandReporter, Reporter};
use sweeps::{BuiltInRecipes, WorkloadSchema};

/// The workloads that execute jobs.
pub const WORKLOADS: Workloads = Workloads(&[&Commands]);

/// Shows the metrics that programs report themselves.
pub const REPORTER: &dyn Reporter = &CommandReporter;

/// All the built-in recipes are the paper's.
pub const RECIPES: BuiltInRecipes = BuiltInRecipes(&[]);

/// Plans recipes, and finds their inputs on this host.
pub fn planner(_settings: &Settings, _folders: &Folders) -> impl sweeps::Workload + Send + use<> {
    CommandPlanner::without_built_in()
}

/// The parameters and metrics of recipes without a `[command]`: there are none.
pub fn workload_schema() -> WorkloadSchema {
    WorkloadSchema {
        parameters: serde_json::Map::new(),
        metric: true.into(),
        selection: true.into(),
    }
}

// No further subcommands. A doc comment here would replace the description in `orch --help`.
#[derive(Debug, clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _folders: &Folders) -> anyhow::Result<()> {
        match self {}
    }
}

/// No further checks for `orch doctor`: users' programs bring their own CUDA and their own data.
pub mod doctor {
    use sweeps::Plan;

    use super::{Folders, Settings};
    use crate::commands::doctor::Findings;

    pub fn check_gpu_libraries(_: &mut Findings) {}

    pub fn check_plan_inputs(_: &mut Findings, _: &Plan, _: &Settings, _: &Folders) {}

    pub fn check_default_inputs(_: &mut Findings, _: &Settings, _: &Folders) {}
}
