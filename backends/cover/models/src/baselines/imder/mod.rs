//! IMDer: each modality has a diffusion model that samples its missing projection, conditioned on
//! the available ones.

mod noise;
mod sampler;
mod score;

pub use noise::{Noise, NoiseRequest, Purpose};

use super::mult::LETTERS;
use super::recovery::{Generator, Recovery, RecoveryBatch, recovery_config};
use super::{ModelSpec, RowView};
use cover_protocol::baselines::imder;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::Linear;
use score::ScoreNetwork;

/// The earliest diffusion time at which the score loss is taken.
const MIN_TRAINED_TIME: f32 = 1e-5;

/// The IMDer baseline.
pub type Imder = Recovery<Diffusion>;

/// IMDer's generator: a score network for each modality.
pub struct Diffusion {
    pub scores: [ScoreNetwork; 3],
    pub noise: Box<dyn Noise>,
    /// For each target, combines two sources into one condition.
    joiners: [Linear; 3],
    noise_base: f64,
    sampler_steps: usize,
}

impl Diffusion {
    fn new(parts: &mut ModelSpec, settings: &imder::Imder) -> Self {
        let layout = &mut parts.layout;
        let width = settings.width;
        Self {
            scores: LETTERS.map(|m| ScoreNetwork::new(layout, &format!("score_{m}"), settings)),
            noise: Box::new(noise::Seeded(parts.seed)),
            joiners: ["cat_va", "cat_lv", "cat_la"]
                .map(|name| Linear::new(layout, name, &[width, 2 * width, 1])),
            noise_base: settings.noise_base,
            sampler_steps: settings.sampler_steps,
        }
    }

    /// The standard deviation of all the noise added up to this diffusion time.
    pub fn deviation(&self, time: f32) -> f32 {
        let rate = 2.0 * self.noise_base.ln();
        ((rate * f64::from(time)).exp_m1() / rate).sqrt() as f32
    }

    /// The sequence that each of these requests is conditioned on.
    pub fn conditions(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        target: usize,
        requests: &[RowView],
    ) -> Matrix {
        let joiner = &self.joiners[target];
        recovery.merge(ctx, (target, requests), &recovery.projected, |x| x, joiner)
    }

    /// Draws `each` random values for each request.
    fn draw(
        &self,
        ctx: &ForwardCtx,
        (recovery, target, requests): (&RecoveryBatch, usize, &[RowView]),
        purpose: Purpose,
        each: usize,
    ) -> Vec<f32> {
        let batch = recovery.batch;
        let mut values = vec![0.0; requests.len() * each];
        for (&request, values) in requests.iter().zip(values.chunks_mut(each)) {
            self.noise.fill(
                ctx,
                NoiseRequest {
                    batch,
                    request,
                    target,
                },
                purpose,
                values,
            );
        }
        values
    }
}

impl Generator for Diffusion {
    const TERMS: [&'static str; 3] = ["score_l", "score_a", "score_v"];
    /// The sampled sequences. They are made together, so that the three samplers can run in
    /// parallel.
    type Shared = [Option<Matrix>; 3];

    fn prepare(&self, ctx: &ForwardCtx, recovery: &RecoveryBatch) -> Self::Shared {
        self.sample(&ctx.no_grad("sampler"), recovery)
    }

    fn generate(
        &self,
        _: &ForwardCtx,
        _: &RecoveryBatch,
        generated: &Self::Shared,
        target: usize,
    ) -> Matrix {
        generated[target].clone().expect("the target has a request")
    }

    /// Denoising score matching, summed over a sequence. The condition gets the same noise as the
    /// target.
    fn loss(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        _: &Self::Shared,
        target: usize,
    ) -> Option<Matrix> {
        let requests = recovery.supervised(target)?;
        let count = requests.len();
        let ground_truth = recovery.ground_truth(ctx, target, requests);
        let shape @ [rows, width] = ground_truth.dims();
        let draw = |purpose, each| self.draw(ctx, (recovery, target, requests), purpose, each);
        let times = draw(Purpose::Time, 1).into_iter();
        let times = Vec::from_iter(times.map(|u| u * (1.0 - MIN_TRAINED_TIME) + MIN_TRAINED_TIME));
        let deviations = times.iter().map(|&time| self.deviation(time)).collect();
        let each = rows / count * width;
        let noise = ctx.backend.matrix(draw(Purpose::Loss, each), [count, each]);
        let added = (noise.clone() * ctx.backend.matrix(deviations, [count, 1])).reshape(shape);

        let network = self.scores[target].prepare(ctx, &times);
        let condition = self.conditions(ctx, recovery, target, requests) + added.clone();
        let conditions = network.conditions(condition, count);
        let errors =
            network.output(ground_truth + added, conditions, count, None) + noise.reshape(shape);
        Some(ctx.sum(ctx.sum(errors.square(), 0), 1) / recovery.batch.size() as f32)
    }

    fn weight(_: RowView) -> f32 {
        1.0
    }
}

impl Imder {
    pub fn new(parts: &mut ModelSpec, settings: imder::Imder) -> Self {
        let diffusion = Diffusion::new(parts, &settings);
        Self::with(parts, diffusion, recovery_config!(settings))
    }
}
