//! The Euler–Maruyama sampler, which is nearly all of IMDer's cost.

use super::score::PreparedScore;
use super::{Diffusion, Purpose};
use crate::baselines::RowView;
use crate::baselines::recovery::RecoveryBatch;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use rayon::prelude::*;

/// The diffusion time at which the sampler stops.
const LAST_TIME: f64 = 1e-3;
/// The most requests that one CPU thread samples at once. It is fixed, so that the number of
/// threads does not change the result.
const CPU_CHUNK: usize = 32;
/// About how many noisy conditions a CPU encodes at once: few enough for its caches.
const CPU_CONDITIONS: usize = 64;
/// About how many noisy conditions a GPU encodes at once: many, to save launches.
const GPU_CONDITIONS: usize = 512;

impl Diffusion {
    /// The time between two sampler steps.
    fn interval(&self) -> f64 {
        (1.0 - LAST_TIME) / (self.sampler_steps - 1) as f64
    }

    fn time(&self, step: usize) -> f32 {
        (1.0 - step as f64 * self.interval()) as f32
    }

    /// For each target modality, a sampled sequence for each request. `ctx` must have no gradients.
    pub(super) fn sample(&self, ctx: &ForwardCtx, recovery: &RecoveryBatch) -> [Option<Matrix>; 3] {
        let times = Vec::from_iter((0..self.sampler_steps).map(|step| self.time(step)));
        let of_target = |target: usize| {
            let requests = &recovery.requests[target];
            if requests.is_empty() {
                return None;
            }
            let network = self.scores[target].prepare(ctx, &times);
            let run = |requests| self.run(ctx, &network, (recovery, target, requests));
            if !ctx.on_cpu() {
                return Some(run(requests));
            }
            let chunks =
                requests.par_chunks(requests.len().div_ceil(requests.len().div_ceil(CPU_CHUNK)));
            Some(Matrix::cat(chunks.map(run).collect(), 0))
        };
        if !ctx.on_cpu() {
            return [0, 1, 2].map(of_target);
        }
        let mut generated = [None, None, None];
        generated
            .par_iter_mut()
            .enumerate()
            .for_each(|(target, generated)| *generated = of_target(target));
        generated
    }

    /// Runs the sampler for some requests of one target.
    fn run(
        &self,
        ctx: &ForwardCtx,
        network: &PreparedScore,
        work: (&RecoveryBatch, usize, &[RowView]),
    ) -> Matrix {
        let (recovery, target, requests) = work;
        let condition = self.conditions(ctx, recovery, target, requests);
        let count = requests.len();
        let shape @ [rows, width] = condition.dims();
        let noise = |purpose, scale: f32| {
            let mut values = self.draw(ctx, work, purpose, rows / count * width);
            for value in values.iter_mut() {
                *value *= scale;
            }
            ctx.backend.matrix(values, shape)
        };
        let deviation = |step| self.deviation(self.time(step));

        let mut x = noise(Purpose::Start, deviation(0));
        let budget = if ctx.on_cpu() {
            CPU_CONDITIONS
        } else {
            GPU_CONDITIONS
        };
        let at_once = budget.div_ceil(count);
        for steps in Vec::from_iter(0..self.sampler_steps).chunks(at_once) {
            let noisy = |&step: &usize| {
                noise(Purpose::Condition(step), deviation(step)) + condition.clone()
            };
            let noisy = Matrix::cat(steps.iter().map(noisy).collect(), 0);
            let conditions = network.conditions(noisy, steps.len() * count);
            for (index, &step) in steps.iter().enumerate() {
                let own = conditions.part(index, steps.len());
                let output = network.output(x.clone(), own, count, Some(step));
                let rate = self.noise_base.powf(2.0 * f64::from(self.time(step)));
                let variance = (rate * self.interval()) as f32;
                x = x + output * (variance / deviation(step));
                if step + 1 < self.sampler_steps {
                    x = x + noise(Purpose::StepOutput(step), variance.sqrt());
                }
            }
        }
        x
    }
}
