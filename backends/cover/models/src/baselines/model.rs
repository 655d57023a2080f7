//! A baseline with its layouts, on a device.

use super::{Baseline, Batch, Stage};
use anyhow::Result;
use cover_protocol::baselines::{Common, HiddenFeatures, Settings};
use cover_protocol::pattern::Key;
use nn::Backend;
use nn::Module;
use nn::draws::Draws;
use nn::parameters::{Layout, Layouts, Weights};
use nn::pass::Pass;
use nn::training::Step;
use serde::Deserialize;
use serde_json::Value;

/// What a method is built from, and registers its tensors in.
pub struct Parts {
    pub layout: Layout,
    /// For what is measured rather than trained.
    pub statistics: Layout,
    pub frames: usize,
    /// The feature widths of text, audio and visual.
    pub dims: [usize; 3],
    /// The labels lie between minus this and this.
    pub label_limit: f32,
    pub seed: u64,
    /// Whether training may read hidden features.
    pub reads_hidden: bool,
}

impl Parts {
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

/// A baseline that can be trained and asked.
pub struct Model<B: ?Sized = dyn Baseline> {
    pub backend: Backend,
    pub parts: Parts,
    pub stages: Vec<Stage>,
    pub method: Box<B>,
}

impl<B: ?Sized> Module for Model<B> {
    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn layouts(&self) -> Layouts<'_> {
        [&self.parts.layout, &self.parts.statistics]
    }

    fn seed(&self) -> u64 {
        self.parts.seed
    }
}

impl Model {
    /// `settings` are a training job's parameters.
    pub fn new(
        backend: &Backend,
        settings: &Value,
        frames: usize,
        dims: [usize; 3],
        label_limit: f32,
    ) -> Result<Self> {
        Self::with(backend, settings, frames, dims, label_limit, |parts| {
            super::build(&Common::deserialize(settings)?.method, parts, settings)
        })
    }
}

impl<B: Baseline + ?Sized> Model<B> {
    /// As [`Model::new`], for a method that the caller builds.
    pub fn with(
        backend: &Backend,
        settings: &Value,
        frames: usize,
        dims: [usize; 3],
        label_limit: f32,
        build: impl FnOnce(&mut Parts) -> Result<Box<B>>,
    ) -> Result<Self> {
        let common = Common::deserialize(settings)?;
        let mut parts = Parts {
            layout: Layout::default(),
            statistics: Layout::default(),
            frames,
            dims,
            label_limit,
            seed: common.seed,
            reads_hidden: common.hidden_features == HiddenFeatures::Targets,
        };
        let method = build(&mut parts)?;
        Ok(Self {
            backend: backend.clone(),
            parts,
            stages: method.stages(),
            method,
        })
    }

    /// A pass in training mode, with gradients for what the stage trains in this epoch.
    pub fn training(
        &self,
        weights: &Weights,
        stage: usize,
        epoch: usize,
        draws: Draws,
    ) -> Pass<'_> {
        let parts = self.stages[stage].parts(&self.parts.layout, epoch);
        Pass::training(&self.backend, &self.parts.layout, &weights.trained, draws)
            .with_statistics(&self.parts.statistics, &weights.statistics)
            .freeze(|at| {
                parts[parts.partition_point(|part| part.range.end <= at)]
                    .group
                    .is_none()
            })
    }

    /// A forward and a backward pass.
    pub fn step(&self, weights: &Weights, stage: usize, batch: &Batch, draws: Draws) -> Step {
        let pass = self.training(weights, stage, batch.epoch, draws);
        let parts = self.method.losses(&pass, stage, batch);
        let (_, total) = parts.last().expect("the total").clone();
        Step {
            statistics: pass.statistics().running(pass.backend),
            gradient: pass.gradient(total),
            parts,
        }
    }

    /// Each row's prediction on the label scale, pattern after pattern.
    pub fn predict(
        &self,
        weights: &Weights,
        stage: usize,
        batch: &Batch,
        patterns: &[Key],
    ) -> Result<Vec<f32>> {
        let pass = self.evaluation(weights);
        self.backend
            .read(self.method.predict(&pass, stage, batch, patterns))
    }
}
