//! The paper's workload: its stages, and how its runs are scored.

pub mod bench;
pub mod benchmarks;
pub mod eval;
pub mod export;
pub mod figures;
pub mod own;
mod predict;
pub mod published;
pub mod score;
pub mod self_test;
pub mod stages;
mod stored_inputs;
pub mod tables;

use cover_protocol::Paper;
use sweeps::{Job, Value};

use crate::settings::{Devices, Folders, Settings};

/// What plans the paper's recipes and finds their inputs.
pub fn workload(settings: &Settings, folders: &Folders) -> Paper {
    let store = folders.store.clone();
    Paper::new(
        settings.data_folder(folders),
        settings.devices == Devices::Cpu,
    )
    .with_stored_commits(move |model| stored_inputs::commit(&store, model))
}

/// Whether the job was planned in a precision that the CPU does not run.
pub fn needs_gpu(job: &Job) -> bool {
    job.command.is_empty() && job.params.get("precision").and_then(Value::as_str) == Some("bf16")
}
