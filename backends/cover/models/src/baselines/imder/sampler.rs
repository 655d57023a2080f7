//! The Euler–Maruyama sampler, which is nearly all of IMDer's cost.

use super::score::Prepared;
use super::{Diffusion, Purpose};
use crate::baselines::Case;
use crate::baselines::recovery::Scene;
use nn::kernels::Matrix;
use nn::pass::Pass;
use rayon::prelude::*;

/// Where the sampler stops.
const LAST_TIME: f64 = 1e-3;
/// The most jobs that one CPU thread takes. It is fixed, so the threads do not change the result.
const CPU_JOBS: usize = 32;
/// About this many sequences go down the condition's path at once: on a CPU few enough for its
/// caches, and on a GPU many, to save launches.
const CONDITIONS: [usize; 2] = [64, 512];

impl Diffusion {
    fn interval(&self) -> f64 {
        (1.0 - LAST_TIME) / (self.sampler_steps - 1) as f64
    }

    fn time(&self, step: usize) -> f32 {
        (1.0 - step as f64 * self.interval()) as f32
    }

    /// A sequence for each job of each target that has any. `pass` has no gradients.
    pub(super) fn sample(&self, pass: &Pass, scene: &Scene) -> [Option<Matrix>; 3] {
        let times = Vec::from_iter((0..self.sampler_steps).map(|step| self.time(step)));
        let of_target = |target: usize| {
            let jobs = &scene.jobs[target];
            if jobs.is_empty() {
                return None;
            }
            let network = self.scores[target].at(pass, &times);
            let run = |jobs| self.run(pass, &network, (scene, target, jobs));
            if !pass.on_cpu() {
                return Some(run(jobs));
            }
            let shares = jobs.par_chunks(jobs.len().div_ceil(jobs.len().div_ceil(CPU_JOBS)));
            Some(Matrix::cat(shares.map(run).collect(), 0))
        };
        if !pass.on_cpu() {
            return [0, 1, 2].map(of_target);
        }
        let mut drafts = [None, None, None];
        (drafts.par_iter_mut().enumerate()).for_each(|(target, draft)| *draft = of_target(target));
        drafts
    }

    fn run(&self, pass: &Pass, network: &Prepared, work: (&Scene, usize, &[Case])) -> Matrix {
        let (scene, target, jobs) = work;
        let condition = self.conditions(pass, scene, target, jobs);
        let (count, shape @ [rows, width]) = (jobs.len(), condition.dims());
        let noise = |purpose, scale: f32| {
            let mut values = self.draw(pass, work, purpose, rows / count * width);
            values.iter_mut().for_each(|value| *value *= scale);
            pass.backend.matrix(values, shape)
        };
        let deviation = |step| self.deviation(self.time(step));

        let mut x = noise(Purpose::Start, deviation(0));
        let at_once = CONDITIONS[usize::from(!pass.on_cpu())].div_ceil(count);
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
                    x = x + noise(Purpose::Step(step), variance.sqrt());
                }
            }
        }
        x
    }
}
