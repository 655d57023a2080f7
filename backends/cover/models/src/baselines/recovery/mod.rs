//! What DiCMoR and IMDer share. MulT is first trained alone. Then a generator drafts each missing
//! projection from the available ones, a refiner improves the draft, and MulT predicts from the
//! completed three.

mod refiner;
mod scene;

pub use scene::Scene;

use super::mult::{LETTERS, Network, Sizes};
use super::{Baseline, Batch, Case, Losses, Parts, Plateau, Stage, Updates, with_total};
use cover_protocol::pattern::Key;
use nn::kernels::Matrix;
use nn::operations::rows::select;
use nn::pass::Pass;
use nn::training::Clip;
use refiner::Refiner;

/// How the names of the second stage's new tensors begin.
const ADDED: [&str; 5] = ["cat_", "flow_", "prior_", "rec_", "score_"];

/// What drafts a missing modality. Modalities are known by their index.
pub trait Generator: Send + Sync {
    /// The names of its three losses.
    const TERMS: [&'static str; 3];

    /// What its drafts and its losses both read.
    type Shared;

    fn prepare(&self, pass: &Pass, scene: &Scene) -> Self::Shared;

    /// A sequence for each of the target's jobs, of which it has at least one.
    fn draft(&self, pass: &Pass, scene: &Scene, shared: &Self::Shared, target: usize) -> Matrix;

    /// A modality's loss, if the batch has anything to teach it.
    fn loss(&self, pass: &Pass, scene: &Scene, shared: &Self::Shared, m: usize) -> Option<Matrix>;

    /// A job's weight in the reconstruction loss.
    fn weight(job: Case) -> f32;
}

/// What a method says about the shared parts.
pub struct Plan {
    pub sizes: Sizes,
    pub refiner_blocks: usize,
    pub refiner_reduction: usize,
    pub recovery_weight: f64,
    /// The epochs and the learning rate of each stage.
    pub stages: [(usize, f64); 2],
    pub batch: usize,
    pub accumulate: usize,
    pub grad_clip: f64,
    pub plateau: Plateau,
    pub early_stop: usize,
}

/// The [`Plan`] of either method's settings, which name these things alike.
macro_rules! plan {
    ($settings:ident) => {
        $crate::baselines::recovery::Plan {
            sizes: $crate::baselines::mult::sizes!($settings, [$settings.kernel; 3]),
            refiner_blocks: $settings.refiner_blocks,
            refiner_reduction: $settings.refiner_reduction,
            recovery_weight: $settings.recovery_weight,
            stages: [
                ($settings.stage1_epochs, $settings.stage1_lr),
                ($settings.stage2_epochs, $settings.lr),
            ],
            batch: $settings.batch,
            accumulate: $settings.accumulate,
            grad_clip: $settings.grad_clip,
            plateau: $crate::baselines::Plateau {
                patience: $settings.plateau,
                factor: $settings.plateau_factor,
            },
            early_stop: $settings.early_stop,
        }
    };
}
pub(super) use plan;

pub struct Recovery<G> {
    pub network: Network,
    pub generator: G,
    refiners: [Refiner; 3],
    reads_hidden: bool,
    plan: Plan,
}

impl<G: Generator> Recovery<G> {
    pub(super) fn with(parts: &mut Parts, generator: G, plan: Plan) -> Self {
        let refiners = LETTERS.map(|letter| {
            Refiner::new(
                &mut parts.layout,
                &format!("rec_{letter}"),
                plan.sizes.encoder.width,
                plan.refiner_blocks,
                plan.refiner_reduction,
            )
        });
        Self {
            network: Network::new(&mut parts.layout, parts.dims, &plan.sizes),
            generator,
            refiners,
            reads_hidden: parts.reads_hidden,
            plan,
        }
    }

    /// A sequence for each job of each target that has any.
    pub fn recover(&self, pass: &Pass, scene: &Scene, shared: &G::Shared) -> [Option<Matrix>; 3] {
        [0, 1, 2].map(|target| {
            let count = scene.jobs[target].len();
            (count > 0).then(|| {
                let draft = self.generator.draft(pass, scene, shared, target);
                self.refiners[target].forward(pass, draft, count)
            })
        })
    }

    fn predictions(&self, pass: &Pass, scene: &Scene, recovered: &[Option<Matrix>; 3]) -> Matrix {
        let completed = scene.completed(pass, recovered);
        self.network.forward(pass, &completed, scene.cases.len())
    }

    /// The mean squared error of each lesson's sequence, weighted, summed and divided by the batch.
    fn reconstruction(pass: &Pass, scene: &Scene, target: usize, all: Matrix) -> Option<Matrix> {
        let (lessons, count) = (scene.lessons(target)?, scene.jobs[target].len());
        let found = select(pass, all, count, count - lessons.len()..count);
        let squares = (found - scene.truth(pass, target, lessons)).square();
        let squares = squares.reshape([lessons.len() as i64, -1]);
        let weights = lessons.iter().map(|&job| G::weight(job));
        let weights = pass.backend.matrix(weights.collect(), [lessons.len(), 1]);
        Some(pass.sum(pass.mean(squares, 1) * weights, 0) / scene.batch.size() as f32)
    }
}

impl<G: Generator> Baseline for Recovery<G> {
    fn stages(&self) -> Vec<Stage> {
        let [mut first, mut second] = self.plan.stages.map(|(epochs, lr)| Stage {
            clip: Clip::Value(self.plan.grad_clip),
            updates: Updates::After(self.plan.accumulate),
            plateau: Some(self.plan.plateau),
            early_stop: Some(self.plan.early_stop),
            ..Stage::new(epochs, self.plan.batch, lr)
        });
        first.complete = self.reads_hidden;
        first.group = |name, _| (!ADDED.iter().any(|added| name.starts_with(added))).then_some(0);
        second.group = |name, _| (!name.starts_with("proj_")).then_some(0);
        vec![first, second]
    }

    fn losses(&self, pass: &Pass, stage: usize, batch: &Batch) -> Losses {
        if stage == 0 {
            return self.network.losses(pass, batch);
        }
        let scene = Scene::training(pass, &self.network, batch, self.reads_hidden);
        let shared = self.generator.prepare(pass, &scene);
        let recovered = self.recover(pass, &scene, &shared);
        let task = batch.mean_absolute_error(pass, self.predictions(pass, &scene, &recovered));

        let zero = || pass.backend.row(vec![0.0]);
        let weight = self.plan.recovery_weight;
        let [text, audio, visual] = [0, 1, 2].map(|m| {
            let loss = self.generator.loss(pass, &scene, &shared, m);
            (G::TERMS[m], loss.unwrap_or_else(zero), weight)
        });
        let reconstruction = (recovered.into_iter().enumerate())
            .filter_map(|(target, all)| Self::reconstruction(pass, &scene, target, all?))
            .fold(zero(), Matrix::add);
        with_total([
            ("task", task, 1.0),
            text,
            audio,
            visual,
            ("rec", reconstruction, weight),
        ])
    }

    fn predict(&self, pass: &Pass, stage: usize, batch: &Batch, patterns: &[Key]) -> Matrix {
        if stage == 0 {
            return self.network.predict(pass, batch, patterns);
        }
        let scene = Scene::evaluation(pass, &self.network, batch, Case::under(batch, patterns));
        let recovered = self.recover(pass, &scene, &self.generator.prepare(pass, &scene));
        self.predictions(pass, &scene, &recovered)
    }
}
