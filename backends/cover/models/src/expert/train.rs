//! Training one expert.

use super::network::ExpertNetwork;
use crate::epoch::{BatchInfo, Epoch};
use crate::history::StoredMetrics;
use anyhow::Result;
use cover_protocol::corpus::{Corpus, Split};
use cover_protocol::metrics::RegressionMetrics;
use cover_protocol::modality::Modality;
use half::slice::HalfFloatSliceExt;
use nn::Backend;
use nn::context::ForwardCtx;
use nn::layers::mean;
use nn::parameters::{ParamLayout, Weights};
use nn::rng::RngKey;
use nn::training::{BatchPlan, Callbacks, Optimiser, StepOutput, TrainTask};
use std::time::Duration;

const HIDDEN: usize = 128;
const DROPOUT: f64 = 0.3;
const BATCH: usize = 64;
const LR: f64 = 1e-3;
const WEIGHT_DECAY: f64 = 1e-3;
const CLIP: f64 = 1.0;

/// The training of one expert, which learns the multimodal label from one modality of some training
/// samples.
pub struct ExpertTask<'a> {
    backend: Backend,
    network: ExpertNetwork,
    corpus: &'a Corpus,
    modality: Modality,
    samples: Vec<usize>,
    epochs: usize,
    rng: RngKey,
}

impl<'a> ExpertTask<'a> {
    pub fn new(
        corpus: &'a Corpus,
        modality: Modality,
        samples: Vec<usize>,
        epochs: usize,
        seed: u32,
    ) -> Self {
        let network = ExpertNetwork::new(corpus.dims()[modality.index()], HIDDEN, DROPOUT);
        Self {
            backend: Backend::cpu(),
            network,
            corpus,
            modality,
            samples,
            epochs,
            rng: RngKey::new(seed.into()).fold_in("expert"),
        }
    }

    /// The samples' features in time-major order: `[frames · samples, width]`.
    fn features(&self, split: &Split, samples: &[usize]) -> Vec<f32> {
        let width = self.corpus.dims()[self.modality.index()];
        let mut x = vec![0.0; self.corpus.frames() * samples.len() * width];
        for (row, out) in x.chunks_mut(width).enumerate() {
            let frames = split.sample(self.modality, samples[row % samples.len()]);
            frames[row / samples.len() * width..][..width].convert_to_f32_slice(out);
        }
        x
    }

    /// Predicts these samples of a split, on the label scale.
    pub fn predict(&self, weights: &Weights, split: &Split, samples: &[usize]) -> Result<Vec<f32>> {
        let ctx = ForwardCtx::evaluation(&self.backend, &self.network.layout, &weights.parameters);
        let batches = samples.chunks(BATCH).map(|batch| {
            self.backend.read(
                self.network
                    .forward(&ctx, self.features(split, batch), batch.len()),
            )
        });
        Ok(batches.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl TrainTask for ExpertTask<'_> {
    type Detail = BatchInfo;
    type Validation = StoredMetrics;
    /// An epoch can take less time than writing its checkpoint.
    const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(60);

    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn epochs(&self) -> usize {
        self.epochs
    }

    fn optimiser(&self, _: &BatchPlan<BatchInfo>) -> Optimiser {
        Optimiser::adamw(WEIGHT_DECAY, CLIP, 0.0)
    }

    fn initial(&self) -> Weights {
        let layouts = [&self.network.layout, &ParamLayout::default()];
        Weights::initial(&self.backend, layouts, self.rng)
    }

    /// The last partial batch is kept.
    fn batches(&self, epoch: usize) -> Vec<BatchPlan<BatchInfo>> {
        let rng = self.rng.fold_in_index("epoch", epoch);
        Epoch::shuffled(&self.samples, rng, epoch).batches(BATCH, 1, |_| LR)
    }

    fn step(&self, weights: &Weights, plan: &BatchPlan<BatchInfo>) -> StepOutput {
        let BatchPlan {
            samples, detail, ..
        } = plan;
        let ctx = ForwardCtx::training(
            &self.backend,
            &self.network.layout,
            &weights.parameters,
            detail.rng,
        );
        let train = self.corpus.train();
        let labels = self.backend.matrix(
            samples
                .iter()
                .map(|&sample| train.labels()[sample])
                .collect(),
            [samples.len(), 1],
        );
        let predictions = self
            .network
            .forward(&ctx, self.features(train, samples), samples.len());
        let loss = mean((predictions - labels).abs());
        StepOutput {
            gradient: ctx.backward(loss.clone()),
            buffers: weights.buffers.clone(),
            losses: vec![("total", loss)],
        }
    }

    fn validate(&self, weights: &Weights, _: &Callbacks) -> Result<(f64, StoredMetrics)> {
        let valid = self.corpus.valid();
        let visible = valid.indices_with(self.modality);
        let labels: Vec<_> = visible.iter().map(|&index| valid.labels()[index]).collect();
        let scores = RegressionMetrics::compute(&self.predict(weights, valid, &visible)?, &labels);
        Ok((scores.corr, scores.into()))
    }
}
