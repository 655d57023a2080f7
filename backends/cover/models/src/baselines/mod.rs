//! The nine baselines. Each implements [`Baseline`], and [`Model`] trains any of them with
//! [`nn::training`].
//!
//! Where a modality is a `usize` (often `m`), it is 0 for text, 1 for audio and 2 for visual.

mod batch;
pub mod bench;
pub mod encoder;
mod model;
mod row_view;
mod stage;
mod train;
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
pub use model::{Model, ModelSpec};
pub use row_view::RowView;
pub use stage::{Accumulation, Plateau, Stage, Start};

use anyhow::{Result, bail};
use cover_protocol::modality::ModalityMask;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::parameters::StateDict;
use serde_json::Value;

/// The terms of a loss by name, each `[1, 1]`. The last is `total`, which is minimised.
pub type Losses = Vec<(&'static str, Matrix)>;

/// The unweighted terms, followed by `total`: their sum under the given weights.
fn with_total<const N: usize>(terms: [(&'static str, Matrix, f64); N]) -> Losses {
    let weighted = terms.iter().map(|(_, term, weight)| term.clone() * *weight);
    let total = weighted.reduce(Matrix::add).expect("a loss has a term");
    let terms = terms.into_iter().map(|(name, term, _)| (name, term));
    terms.chain([("total", total)]).collect()
}

/// A baseline's network and training procedure. Labels and predictions are on the corpus's own
/// scale, and stages count from 0.
pub trait Baseline: Send + Sync {
    /// The training stages, in order.
    fn stages(&self) -> Vec<Stage>;

    /// The losses of a batch in training mode. Every step of an epoch must give the same terms.
    fn losses(&self, ctx: &ForwardCtx, stage: usize, batch: &Batch) -> Losses;

    /// Predicts every sample under each of `patterns`: `[patterns · samples, 1]`, ordered by
    /// pattern.
    fn predict(
        &self,
        ctx: &ForwardCtx,
        stage: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix;

    /// Edits the best weights of the first stage before the second stage starts from them.
    /// `initial` holds newly initialised values of every tensor.
    fn prepare_next_stage(&self, _weights: &mut StateDict, _initial: &StateDict) {}
}

/// Builds the method of this name.
fn build(method: &str, spec: &mut ModelSpec, settings: &Value) -> Result<Box<dyn Baseline>> {
    match method {
        "mult" => spec.build(settings, mult::Mult::new),
        "misa" => spec.build(settings, misa::Misa::new),
        "mmin" => spec.build(settings, mmin::Mmin::new),
        "tfr_net" => spec.build(settings, tfr_net::TfrNet::new),
        "imder" => spec.build(settings, imder::Imder::new),
        "dicmor" => spec.build(settings, dicmor::Dicmor::new),
        "momke" => spec.build(settings, momke::Momke::new),
        "lnln" => spec.build(settings, lnln::Lnln::new),
        "mplmm" => spec.build(settings, mplmm::Mplmm::new),
        _ => bail!("`{method}` is not a baseline"),
    }
}
