//! The paper's workload: its stages, and how its runs are scored.

#[cfg(feature = "paper")]
pub mod bench;
#[cfg(feature = "paper")]
pub mod benchmarks;
#[cfg(feature = "paper")]
pub mod eval;
#[cfg(feature = "paper")]
pub mod export;
pub mod figures;
#[cfg(feature = "paper")]
pub mod own;
#[cfg(feature = "paper")]
mod predict;
pub mod published;
pub mod reporting;
pub mod score;
#[cfg(feature = "paper")]
pub mod self_test;
#[cfg(feature = "paper")]
pub mod stages;
#[cfg_attr(not(feature = "paper"), allow(dead_code))]
mod stored_inputs;
pub mod tables;
#[cfg(feature = "paper")]
pub mod workload;
#[cfg(not(feature = "paper"))]
pub mod stages {
    pub const CORPUS: &str = "corpus.safetensors";
    pub const PREDICTIONS: &str = "predictions.safetensors";
    pub const HISTORY: &str = "history.json";
}

use cover_protocol::{DataFolder, Paper};

use crate::settings::{Devices, Folders, Settings};

/// What plans the paper's recipes and finds their inputs.
pub fn workload(settings: &Settings, folders: &Folders) -> Paper {
    let store = folders.store.clone();
    Paper::new(
        data_folder(settings, folders),
        settings.devices == Devices::Cpu,
    )
    .with_stored_commits(move |model| stored_inputs::commit(&store, model))
}

/// Where the corpora are.
pub fn data_folder(settings: &Settings, folders: &Folders) -> DataFolder {
    DataFolder {
        root: folders.data.clone(),
        files: settings.data_files().into_iter().collect(),
    }
}
