//! IMDer: a diffusion model for each modality draws its missing projection, conditioned on the
//! available ones.

mod noise;
mod sampler;
mod score;

pub use noise::{Drawer, Noise, Purpose};

use super::mult::LETTERS;
use super::recovery::{Generator, Recovery, Scene, plan};
use super::{Case, Parts};
use cover_protocol::baselines::imder;
use nn::kernels::Matrix;
use nn::layers::Linear;
use nn::pass::Pass;
use score::Score;

/// The earliest time at which the score loss is taken.
const LEAST_TRAINED_TIME: f32 = 1e-5;

pub type Imder = Recovery<Diffusion>;

pub struct Diffusion {
    pub scores: [Score; 3],
    pub noise: Box<dyn Noise>,
    joiners: [Linear; 3],
    noise_base: f64,
    sampler_steps: usize,
}

impl Diffusion {
    fn new(parts: &mut Parts, settings: &imder::Imder) -> Self {
        let (layout, width) = (&mut parts.layout, settings.width);
        Self {
            scores: LETTERS.map(|m| Score::new(layout, &format!("score_{m}"), settings)),
            noise: Box::new(noise::Seeded(parts.seed)),
            joiners: ["cat_va", "cat_lv", "cat_la"]
                .map(|name| Linear::new(layout, name, &[width, 2 * width, 1])),
            noise_base: settings.noise_base,
            sampler_steps: settings.sampler_steps,
        }
    }

    /// The deviation of all the noise up to this time.
    pub fn deviation(&self, time: f32) -> f32 {
        let rate = 2.0 * self.noise_base.ln();
        ((rate * f64::from(time)).exp_m1() / rate).sqrt() as f32
    }

    /// What each of these jobs is conditioned on.
    pub fn conditions(&self, pass: &Pass, scene: &Scene, target: usize, jobs: &[Case]) -> Matrix {
        let joiner = &self.joiners[target];
        scene.merge(pass, (target, jobs), &scene.projected, |x| x, joiner)
    }

    /// `each` values for each job.
    fn draw(
        &self,
        pass: &Pass,
        (scene, target, jobs): (&Scene, usize, &[Case]),
        purpose: Purpose,
        each: usize,
    ) -> Vec<f32> {
        let (batch, mut values) = (scene.batch, vec![0.0; jobs.len() * each]);
        for (&job, values) in jobs.iter().zip(values.chunks_mut(each)) {
            (self.noise).fill(pass, Drawer { batch, job, target }, purpose, values);
        }
        values
    }
}

impl Generator for Diffusion {
    const TERMS: [&'static str; 3] = ["score_l", "score_a", "score_v"];
    /// The drafts, which are made together so that the three samplers can run at once.
    type Shared = [Option<Matrix>; 3];

    fn prepare(&self, pass: &Pass, scene: &Scene) -> Self::Shared {
        self.sample(&pass.aside("sampler"), scene)
    }

    fn draft(&self, _: &Pass, _: &Scene, drafts: &Self::Shared, target: usize) -> Matrix {
        drafts[target].clone().expect("the target has a job")
    }

    /// Denoising score matching, summed over a sequence. The condition gets the target's noise.
    fn loss(&self, pass: &Pass, scene: &Scene, _: &Self::Shared, target: usize) -> Option<Matrix> {
        let jobs = scene.lessons(target)?;
        let (count, truth) = (jobs.len(), scene.truth(pass, target, jobs));
        let shape @ [rows, width] = truth.dims();
        let draw = |purpose, each| self.draw(pass, (scene, target, jobs), purpose, each);
        let times = draw(Purpose::Time, 1).into_iter();
        let times =
            Vec::from_iter(times.map(|u| u * (1.0 - LEAST_TRAINED_TIME) + LEAST_TRAINED_TIME));
        let deviations = times.iter().map(|&time| self.deviation(time)).collect();
        let each = rows / count * width;
        let noise = pass
            .backend
            .matrix(draw(Purpose::Loss, each), [count, each]);
        let added = (noise.clone() * pass.backend.matrix(deviations, [count, 1])).reshape(shape);

        let network = self.scores[target].at(pass, &times);
        let condition = self.conditions(pass, scene, target, jobs) + added.clone();
        let conditions = network.conditions(condition, count);
        let errors = network.output(truth + added, conditions, count, None) + noise.reshape(shape);
        Some(pass.sum(pass.sum(errors.square(), 0), 1) / scene.batch.size() as f32)
    }

    fn weight(_: Case) -> f32 {
        1.0
    }
}

impl Imder {
    pub fn new(parts: &mut Parts, settings: imder::Imder) -> Self {
        let diffusion = Diffusion::new(parts, &settings);
        Self::with(parts, diffusion, plan!(settings))
    }
}
