//! The paper's networks, built on [`nn`]: the fusion model, the baselines and the unimodal experts.

pub mod backbone;
pub mod baselines;
pub mod bench;
pub mod cuda;
mod epoch;
mod evaluation;
pub mod expert;
pub mod fusion;
pub mod history;
mod network;
mod predictor;
mod stages;
pub mod workload;

use anyhow::Result;
use burn::tensor::DType;
use cover_protocol::prediction_table::PredictionTable;
use cover_protocol::settings::Precision;
use history::EpochRecord;
use nn::Backend;
use nn::parameters::Weights;

pub use network::{Network, lacks_bf16, open_backend};
pub use predictor::Predictor;

/// The results of training a fusion model or a baseline.
pub struct Trained {
    /// The weights of the epoch with the best validation score.
    pub best: Weights,
    /// An entry for each epoch, as in the authors' `history.json`.
    pub history: Vec<EpochRecord>,
    /// The predictions of `best` for the validation and test splits.
    pub table: PredictionTable,
}

/// Opens the first visible CUDA GPU, for a decoder of this precision.
pub fn cuda_backend(precision: Precision) -> Result<Backend> {
    Backend::cuda(match precision {
        Precision::Bf16 => DType::BF16,
        Precision::F32 => DType::F32,
    })
}
