//! Plans the paper's runs: finds their input files and adds their jobs to the graph.

mod backbones;
mod baselines;
mod data_folder;
mod jobs;
mod planner;
pub mod published;
mod saved_run;

pub use backbones::backbone_folder;
pub use data_folder::DataFolder;
pub use planner::CoverPlanner;
pub use saved_run::{RUN_WEIGHTS, SavedRunConfig, run_folder};

/// Unwraps a parameter that has a default and that the run reads, so that the run must have it.
#[track_caller]
fn filled<T>(parameter: Option<T>) -> T {
    parameter.expect("defaults are filled in before a run is planned")
}
