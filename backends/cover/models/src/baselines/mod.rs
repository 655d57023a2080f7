//! The nine baselines. A method is a [`Baseline`]: its tensors, stages, losses and prediction.
//! [`Model`] trains any of them with the loop that the language models use.

mod batch;
pub mod bench;
mod case;
mod course;
pub mod encoder;
mod model;
mod stage;
pub mod views;

pub mod dicmor;
pub mod imder;
pub mod lnln;
pub mod misa;
pub mod mmin;
pub mod momke;
pub mod mplmm;
pub mod mult;
pub mod recovery;
pub mod tfr_net;

pub use batch::Batch;
pub use case::Case;
pub use model::{Model, Parts};
pub use stage::{Plateau, Stage, Start, Updates};

use anyhow::{Result, bail};
use cover_protocol::pattern::Key;
use nn::kernels::Matrix;
use nn::parameters::StateDict;
use nn::pass::Pass;
use serde_json::Value;

/// The terms of a loss by name, each `[1, 1]`. The last is `total`, which is minimised.
pub type Losses = Vec<(&'static str, Matrix)>;

/// StateDict terms as they are, then their total by the weights that come with them.
fn with_total<const N: usize>(terms: [(&'static str, Matrix, f64); N]) -> Losses {
    let weighted = terms.iter().map(|(_, term, weight)| term.clone() * *weight);
    let total = weighted.reduce(Matrix::add).expect("a loss has a term");
    let terms = terms.into_iter().map(|(name, term, _)| (name, term));
    terms.chain([("total", total)]).collect()
}

/// One method. Labels and predictions are on the corpus's own scale, and stages count from 0.
pub trait Baseline: Send + Sync {
    fn stages(&self) -> Vec<Stage>;

    /// The losses of a batch in training mode, with the same terms at every step of an epoch.
    fn losses(&self, pass: &Pass, stage: usize, batch: &Batch) -> Losses;

    /// Every sample's prediction under each of `patterns`, pattern after pattern, as one column.
    fn predict(&self, pass: &Pass, stage: usize, batch: &Batch, patterns: &[Key]) -> Matrix;

    /// Changes the best weights of the first stage before the second starts from them. `initial`
    /// is a fresh draw of every tensor's start values.
    fn hand_over(&self, _weights: &mut StateDict, _initial: &StateDict) {}
}

/// Builds the method of this name.
fn build(method: &str, parts: &mut Parts, settings: &Value) -> Result<Box<dyn Baseline>> {
    match method {
        "mult" => parts.build(settings, mult::Mult::new),
        "misa" => parts.build(settings, misa::Misa::new),
        "mmin" => parts.build(settings, mmin::Mmin::new),
        "tfr_net" => parts.build(settings, tfr_net::TfrNet::new),
        "imder" => parts.build(settings, imder::Imder::new),
        "dicmor" => parts.build(settings, dicmor::Dicmor::new),
        "momke" => parts.build(settings, momke::Momke::new),
        "lnln" => parts.build(settings, lnln::Lnln::new),
        "mplmm" => parts.build(settings, mplmm::Mplmm::new),
        _ => bail!("`{method}` is not a baseline"),
    }
}
