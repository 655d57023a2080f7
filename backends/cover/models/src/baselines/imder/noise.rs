//! The diffusion's random numbers. Each request has its own stream, so no result depends on the
//! rest of its batch.

use crate::baselines::{Batch, RowView};
use nn::context::ForwardCtx;
use nn::parameters::Init;
use nn::rng::RngKey;
use rand::RngExt;

/// What random numbers are drawn for. All but `Time` are a sequence of standard normal values.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// One uniform value in [0, 1), for the time at which the score loss is taken.
    Time,
    /// The noise that the score loss adds to the target and to the condition.
    Loss,
    /// The sampler's starting point.
    Start,
    /// The noise that the sampler adds to the condition at this step.
    Condition(usize),
    /// The noise that the sampler adds to the sequence after this step.
    StepOutput(usize),
}

/// Identifies the request that noise is drawn for.
#[derive(Clone, Copy)]
pub struct NoiseRequest<'a> {
    pub batch: &'a Batch,
    pub request: RowView,
    pub target: usize,
}

/// A source of the diffusion's random numbers. The reference tests substitute recorded values.
pub trait Noise: Send + Sync {
    /// Fills `values` with the random numbers that a request needs for `purpose`.
    fn fill(
        &self,
        ctx: &ForwardCtx,
        noise_request: NoiseRequest,
        purpose: Purpose,
        values: &mut [f32],
    );
}

/// Noise from the step's key in training, and from this seed in evaluation. A sample therefore gets
/// the same noise in every validation.
pub struct Seeded(pub u64);

impl Noise for Seeded {
    fn fill(
        &self,
        ctx: &ForwardCtx,
        noise_request: NoiseRequest,
        purpose: Purpose,
        values: &mut [f32],
    ) {
        let NoiseRequest {
            batch,
            request,
            target,
        } = noise_request;
        let rng = (ctx.rng.unwrap_or(RngKey::new(self.0)))
            .fold_in_index("diffusion in split", batch.splits[request.row] as usize)
            .fold_in_index("sample", batch.samples[request.row])
            .fold_in_index("pattern", request.mask.index())
            .fold_in_index("target", target);
        let rng = match purpose {
            Purpose::Time => return values.fill(rng.fold_in("time").generator().random()),
            Purpose::Loss => rng.fold_in("loss"),
            Purpose::Start => rng.fold_in("start"),
            Purpose::Condition(step) => rng.fold_in_index("condition", step),
            Purpose::StepOutput(step) => rng.fold_in_index("step", step),
        };
        Init::Normal(1.0).fill(values, rng);
    }
}
