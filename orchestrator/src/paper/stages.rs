//! What a worker does for each stage of the paper's workload.

use crate::worker::{Context, Ended};

/// The prepared corpus, in the output of `prepare`.
pub const CORPUS: &str = "corpus.safetensors";
/// The prediction table, in the output of `train` and of `predict`.
pub const PREDICTIONS: &str = "predictions.safetensors";

/// Runs one job.
pub fn run(job: &Context) -> anyhow::Result<Ended> {
    anyhow::bail!("the stage `{}` is not built yet", job.job.stage)
}
