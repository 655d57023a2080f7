//! The nine baselines. A method is a [`Baseline`]: its tensors, stages, losses and prediction.
//! [`Model`] trains any of them with the loop that the language models use.

mod batch;
mod course;
pub mod encoder;
mod model;
mod stage;

pub mod mult;

pub use batch::Batch;
pub use model::{Model, Parts};
pub use stage::{Plateau, Stage, Start, Updates};

use crate::kernels::Matrix;
use crate::parameters::Named;
use crate::pass::Pass;
use anyhow::{Result, bail};
use protocol::pattern::Key;
use serde_json::Value;

/// The terms of a loss by name, each `[1, 1]`. The last is `total`, which is minimised.
pub type Losses = Vec<(&'static str, Matrix)>;

/// One method. Labels and predictions are on the corpus's own scale, and stages count from 0.
pub trait Baseline: Send + Sync {
    fn stages(&self) -> Vec<Stage>;

    /// The losses of a batch in training mode, with the same terms at every step of an epoch.
    fn losses(&self, pass: &Pass, stage: usize, batch: &Batch) -> Losses;

    /// Every sample's prediction under each of `patterns`, pattern after pattern, as one column.
    fn predict(&self, pass: &Pass, stage: usize, batch: &Batch, patterns: &[Key]) -> Matrix;

    /// Changes the best weights of the first stage before the second starts from them. `initial`
    /// gives what the first stage started from.
    fn hand_over(&self, _weights: &mut Named, _initial: &Named) {}
}

/// Builds the method of this name.
fn build(method: &str, parts: &mut Parts, settings: &Value) -> Result<Box<dyn Baseline>> {
    match method {
        "mult" => parts.build(settings, mult::Mult::new),
        // MISA
        // MMIN
        // TFR-Net
        // IMDer
        // DiCMoR
        // MoMKE
        // LNLN
        // MPLMM
        _ => bail!("`{method}` is not a baseline"),
    }
}
