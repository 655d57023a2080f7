//! What DiCMoR and IMDer share. The first stage trains MulT alone. In the second, a generator
//! recovers each missing projection from the available ones, a refiner improves the result, and
//! MulT predicts from the completed three.

mod batch;
mod refiner;

pub use batch::RecoveryBatch;

use super::mult::{LETTERS, MultConfig, MultNetwork};
use super::{
    Accumulation, Baseline, Batch, Losses, ModelSpec, Plateau, RowView, Stage, with_total,
};
use cover_protocol::modality::ModalityMask;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::operations::rows::select_sequences;
use nn::training::GradClip;
use refiner::Refiner;

/// The name prefixes of the tensors that only the second stage uses.
const SECOND_STAGE_PREFIXES: [&str; 5] = ["cat_", "flow_", "prior_", "rec_", "score_"];

/// Generates the projection of a missing modality.
pub trait Generator: Send + Sync {
    /// The names of the generator's losses for text, audio and visual.
    const TERMS: [&'static str; 3];

    /// Intermediate results that both [`Self::generate`] and [`Self::loss`] read.
    type Shared;

    /// Computes those results for a batch.
    fn prepare(&self, ctx: &ForwardCtx, recovery: &RecoveryBatch) -> Self::Shared;

    /// Generates a sequence for each of the target modality's requests, of which there is at least
    /// one.
    fn generate(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        shared: &Self::Shared,
        target: usize,
    ) -> Matrix;

    /// The generator's loss for the modality `m`, or `None` if the batch has no target for it.
    fn loss(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        shared: &Self::Shared,
        m: usize,
    ) -> Option<Matrix>;

    /// A request's weight in the reconstruction loss.
    fn weight(request: RowView) -> f32;
}

/// The settings that DiCMoR and IMDer have in common.
pub struct RecoveryConfig {
    pub mult: MultConfig,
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

/// Builds a [`RecoveryConfig`] from either method's settings, which have the same field names.
macro_rules! recovery_config {
    ($settings:ident) => {
        $crate::baselines::recovery::RecoveryConfig {
            mult: $crate::baselines::mult::mult_config!($settings, [$settings.kernel; 3]),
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
pub(super) use recovery_config;

/// A baseline that recovers missing modalities with the generator `G`.
pub struct Recovery<G> {
    pub network: MultNetwork,
    pub generator: G,
    refiners: [Refiner; 3],
    /// Whether training may use the features that a sample's mask hides.
    reads_hidden: bool,
    config: RecoveryConfig,
}

impl<G: Generator> Recovery<G> {
    /// Declares MulT and a refiner for each modality, to work with `generator`.
    pub(super) fn with(spec: &mut ModelSpec, generator: G, config: RecoveryConfig) -> Self {
        let refiners = LETTERS.map(|letter| {
            Refiner::new(
                &mut spec.layout,
                &format!("rec_{letter}"),
                config.mult.encoder.width,
                config.refiner_blocks,
                config.refiner_reduction,
            )
        });
        Self {
            network: MultNetwork::new(&mut spec.layout, spec.dims, &config.mult),
            generator,
            refiners,
            reads_hidden: spec.reads_hidden,
            config,
        }
    }

    /// For each target modality, a generated and refined sequence for each request, or `None`
    /// without requests.
    pub fn recover(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        shared: &G::Shared,
    ) -> [Option<Matrix>; 3] {
        [0, 1, 2].map(|target| {
            let count = recovery.requests[target].len();
            (count > 0).then(|| {
                let generated = self.generator.generate(ctx, recovery, shared, target);
                self.refiners[target].forward(ctx, generated, count)
            })
        })
    }

    /// MulT's prediction for each view, with `recovered` in place of the missing modalities.
    fn predictions(
        &self,
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        recovered: &[Option<Matrix>; 3],
    ) -> Matrix {
        let completed = recovery.completed(ctx, recovered);
        self.network.forward(ctx, &completed, recovery.views.len())
    }

    /// A target's reconstruction loss: the weighted sum of each supervised request's mean squared
    /// error, divided by the batch size. `all` holds the sequences of all its requests.
    fn reconstruction(
        ctx: &ForwardCtx,
        recovery: &RecoveryBatch,
        target: usize,
        all: Matrix,
    ) -> Option<Matrix> {
        let supervised = recovery.supervised(target)?;
        let count = recovery.requests[target].len();
        let actual = select_sequences(ctx, all, count, count - supervised.len()..count);
        let squares = (actual - recovery.ground_truth(ctx, target, supervised)).square();
        let squares = squares.reshape([supervised.len() as i64, -1]);
        let weights = supervised.iter().map(|&request| G::weight(request));
        let weights = ctx.backend.matrix(weights.collect(), [supervised.len(), 1]);
        Some(ctx.sum(ctx.mean(squares, 1) * weights, 0) / recovery.batch.size() as f32)
    }
}

impl<G: Generator> Baseline for Recovery<G> {
    fn stages(&self) -> Vec<Stage> {
        let [mut first, mut second] = self.config.stages.map(|(epochs, lr)| Stage {
            clip: GradClip::Value(self.config.grad_clip),
            accumulation: Accumulation::Every(self.config.accumulate),
            plateau: Some(self.config.plateau),
            early_stop: Some(self.config.early_stop),
            ..Stage::new(epochs, self.config.batch, lr)
        });
        first.complete = self.reads_hidden;
        first.group = |name, _| {
            (!SECOND_STAGE_PREFIXES
                .iter()
                .any(|added| name.starts_with(added)))
            .then_some(0)
        };
        second.group = |name, _| (!name.starts_with("proj_")).then_some(0);
        vec![first, second]
    }

    fn losses(&self, ctx: &ForwardCtx, stage: usize, batch: &Batch) -> Losses {
        if stage == 0 {
            return self.network.losses(ctx, batch);
        }
        let recovery = RecoveryBatch::training(ctx, &self.network, batch, self.reads_hidden);
        let shared = self.generator.prepare(ctx, &recovery);
        let recovered = self.recover(ctx, &recovery, &shared);
        let task = batch.mean_absolute_error(ctx, self.predictions(ctx, &recovery, &recovered));

        let zero = || ctx.backend.row(vec![0.0]);
        let weight = self.config.recovery_weight;
        let [text, audio, visual] = [0, 1, 2].map(|m| {
            let loss = self.generator.loss(ctx, &recovery, &shared, m);
            (G::TERMS[m], loss.unwrap_or_else(zero), weight)
        });
        let reconstruction = recovered
            .into_iter()
            .enumerate()
            .filter_map(|(target, all)| Self::reconstruction(ctx, &recovery, target, all?))
            .fold(zero(), Matrix::add);
        with_total([
            ("task", task, 1.0),
            text,
            audio,
            visual,
            ("rec", reconstruction, weight),
        ])
    }

    fn predict(
        &self,
        ctx: &ForwardCtx,
        stage: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Matrix {
        if stage == 0 {
            return self.network.predict(ctx, batch, patterns);
        }
        let recovery = RecoveryBatch::evaluation(
            ctx,
            &self.network,
            batch,
            RowView::for_patterns(batch, patterns),
        );
        let recovered = self.recover(ctx, &recovery, &self.generator.prepare(ctx, &recovery));
        self.predictions(ctx, &recovery, &recovered)
    }
}
