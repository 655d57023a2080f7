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
pub mod stages;
pub mod tables;

use std::sync::LazyLock;

use protocol::Paper;
use sweeps::{Job, Value};
use trainer::Engine;

use crate::cuda;
use crate::settings::{Devices, Folders, Settings};

/// What plans the paper's recipes and finds their inputs.
pub fn workload(settings: &Settings, folders: &Folders) -> Paper {
    Paper::new(
        settings.data_folder(folders),
        settings.devices == Devices::Cpu,
    )
}

/// Whether the job was planned in a precision that the CPU does not run.
pub fn needs_gpu(job: &Job) -> bool {
    job.command.is_empty() && job.params.get("precision").and_then(Value::as_str) == Some("bf16")
}

/// Why the trainer cannot use a card on this machine, if it cannot. Loading CUDA takes a moment,
/// so it is only done when a job wants it.
pub fn cuda_fault() -> Option<&'static str> {
    static FAULT: LazyLock<Option<String>> = LazyLock::new(|| {
        let mut parts = cfg!(feature = "cuda")
            .then(cuda::survey)
            .into_iter()
            .flatten();
        match parts.find_map(|(_, state)| state.err()) {
            Some(fault) => Some(format!("{}; see `orch doctor`", fault.message)),
            None => Engine::check_cuda().err().map(|fault| format!("{fault:#}")),
        }
    });
    FAULT.as_deref()
}
