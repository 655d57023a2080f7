//! A baseline together with its backend and parameter layouts.

use super::{Baseline, Batch, Stage};
use anyhow::Result;
use cover_protocol::baselines::{CommonSettings, HiddenFeatures, Settings};
use cover_protocol::modality::ModalityMask;
use nn::Backend;
use nn::Module;
use nn::context::ForwardCtx;
use nn::parameters::{Layouts, ParamLayout, Weights};
use nn::rng::RngKey;
use nn::training::StepOutput;
use serde::Deserialize;
use serde_json::Value;

/// What a baseline's constructor needs: the data's dimensions, and the layouts to register tensors
/// in.
pub struct ModelSpec {
    /// The layout of the trained parameters.
    pub layout: ParamLayout,
    /// The layout of state that is not trained, such as a batch norm's running statistics.
    pub buffers: ParamLayout,
    pub frames: usize,
    /// The feature widths of text, audio and visual.
    pub dims: [usize; 3],
    /// The labels lie between `-label_limit` and `label_limit`.
    pub label_limit: f32,
    pub seed: u64,
    /// Whether training may use the features that a sample's mask hides, as reconstruction targets.
    pub reads_hidden: bool,
}

impl ModelSpec {
    /// Parses and checks a method's settings, and constructs it with `new`.
    pub(super) fn build<S: Settings, B: Baseline + 'static>(
        &mut self,
        settings: &Value,
        new: fn(&mut Self, S) -> B,
    ) -> Result<Box<dyn Baseline>> {
        let settings = S::deserialize(settings)?;
        settings.check(self.frames)?;
        Ok(Box::new(new(self, settings)))
    }
}

/// A baseline that is ready to train and to predict.
pub struct Model<B: ?Sized = dyn Baseline> {
    pub backend: Backend,
    pub spec: ModelSpec,
    pub stages: Vec<Stage>,
    pub method: Box<B>,
}

impl<B: ?Sized> Module for Model<B> {
    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn layouts(&self) -> Layouts<'_> {
        [&self.spec.layout, &self.spec.buffers]
    }

    fn seed(&self) -> u64 {
        self.spec.seed
    }
}

impl Model {
    /// Builds the baseline that `settings`, a training job's parameters, name.
    pub fn new(
        backend: &Backend,
        settings: &Value,
        frames: usize,
        dims: [usize; 3],
        label_limit: f32,
    ) -> Result<Self> {
        Self::with(backend, settings, frames, dims, label_limit, |spec| {
            super::build(
                &CommonSettings::deserialize(settings)?.method,
                spec,
                settings,
            )
        })
    }
}

impl<B: Baseline + ?Sized> Model<B> {
    /// Like [`Model::new`], for a method that the caller constructs.
    pub fn with(
        backend: &Backend,
        settings: &Value,
        frames: usize,
        dims: [usize; 3],
        label_limit: f32,
        build: impl FnOnce(&mut ModelSpec) -> Result<Box<B>>,
    ) -> Result<Self> {
        let common = CommonSettings::deserialize(settings)?;
        let mut spec = ModelSpec {
            layout: ParamLayout::default(),
            buffers: ParamLayout::default(),
            frames,
            dims,
            label_limit,
            seed: common.seed,
            reads_hidden: common.hidden_features == HiddenFeatures::Targets,
        };
        let method = build(&mut spec)?;
        Ok(Self {
            backend: backend.clone(),
            spec,
            stages: method.stages(),
            method,
        })
    }

    /// A context in training mode, in which the parameters that the stage does not train in this
    /// epoch are frozen.
    pub fn train_ctx(
        &self,
        weights: &Weights,
        stage: usize,
        epoch: usize,
        rng: RngKey,
    ) -> ForwardCtx<'_> {
        let segments = self.stages[stage].segments(&self.spec.layout, epoch);
        ForwardCtx::training(&self.backend, &self.spec.layout, &weights.parameters, rng)
            .with_buffers(&self.spec.buffers, &weights.buffers)
            .freeze(|at| {
                let index = segments.partition_point(|segment| segment.range.end <= at);
                segments[index].group.is_none()
            })
    }

    /// A forward and a backward pass.
    pub fn step(&self, weights: &Weights, stage: usize, batch: &Batch, rng: RngKey) -> StepOutput {
        let ctx = self.train_ctx(weights, stage, batch.epoch, rng);
        let losses = self.method.losses(&ctx, stage, batch);
        let (_, total) = losses.last().expect("the total").clone();
        StepOutput {
            buffers: ctx.buffers().to_flat(ctx.backend),
            gradient: ctx.backward(total),
            losses,
        }
    }

    /// Predicts each row under each of `patterns`, on the label scale, ordered by pattern.
    pub fn predict(
        &self,
        weights: &Weights,
        stage: usize,
        batch: &Batch,
        patterns: &[ModalityMask],
    ) -> Result<Vec<f32>> {
        let ctx = self.eval_ctx(weights);
        self.backend
            .read(self.method.predict(&ctx, stage, batch, patterns))
    }
}
