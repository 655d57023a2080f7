//! The paper as a workload: its parameters, their presets, and the jobs of a run.

mod backbones;
mod baselines;
mod data_folder;
mod jobs;
pub(crate) mod kinds;
mod paper;
mod parameters;
mod presets;
pub mod published;
mod run_config;
mod schema;

pub use backbones::backbone_folder;
pub use data_folder::DataFolder;
pub use paper::CoverPlanner;
pub use run_config::{RUN_WEIGHTS, SavedRunConfig, run_folder};
pub use schema::vocabulary;

use sweeps::{Diagnostic, Params, Value};

/// A parameter that is text, or "" if the run lacks it.
fn text<'a>(params: &'a Params, key: &str) -> &'a str {
    params.get(key).and_then(Value::as_str).unwrap_or_default()
}

/// A parameter that is a number, or 0 if the run lacks it.
fn number(params: &Params, key: &str) -> f64 {
    params.get(key).and_then(Value::as_f64).unwrap_or_default()
}

/// Whether a `dataset` or a `backbone` is a path. Those are made absolute when they are read.
fn is_path(name: &str) -> bool {
    name.starts_with('/')
}

/// An error with all of its causes.
fn fault(error: anyhow::Error) -> Diagnostic {
    Diagnostic::new(format!("{error:#}"))
}
