//! Training one expert.

use super::network::Network;
use crate::epoch::permutation;
use anyhow::Result;
use cover_protocol::corpus::{Corpus, Split};
use cover_protocol::metrics::Regression;
use cover_protocol::pattern::Modality;
use half::slice::HalfFloatSliceExt;
use nn::Backend;
use nn::draws::Draws;
use nn::layers::mean;
use nn::parameters::{Layout, Weights};
use nn::pass::Pass;
use nn::training::{Callbacks, Course, Lesson, Optimiser, Step};
use serde_json::Value;
use std::time::Duration;

const HIDDEN: usize = 128;
const DROPOUT: f64 = 0.3;
const BATCH: usize = 64;
const LR: f64 = 1e-3;
const WEIGHT_DECAY: f64 = 1e-3;
const CLIP: f64 = 1.0;

/// An expert of one modality, which learns the multimodal label from some training samples.
pub struct Fit<'a> {
    backend: Backend,
    network: Network,
    corpus: &'a Corpus,
    modality: Modality,
    samples: Vec<usize>,
    epochs: usize,
    draws: Draws,
}

impl<'a> Fit<'a> {
    pub fn new(
        corpus: &'a Corpus,
        modality: Modality,
        samples: Vec<usize>,
        epochs: usize,
        seed: u32,
    ) -> Self {
        let network = Network::new(corpus.dims()[modality.index()], HIDDEN, DROPOUT);
        Self {
            backend: Backend::cpu(),
            network,
            corpus,
            modality,
            samples,
            epochs,
            draws: Draws::new(seed.into()).of("expert"),
        }
    }

    /// The samples' features, frame by frame.
    fn features(&self, split: &Split, samples: &[usize]) -> Vec<f32> {
        let width = self.corpus.dims()[self.modality.index()];
        let mut x = vec![0.0; self.corpus.frames() * samples.len() * width];
        for (row, out) in x.chunks_mut(width).enumerate() {
            let frames = split.sample(self.modality, samples[row % samples.len()]);
            frames[row / samples.len() * width..][..width].convert_to_f32_slice(out);
        }
        x
    }

    /// Judgments on the label scale.
    pub fn predict(&self, weights: &Weights, split: &Split, samples: &[usize]) -> Result<Vec<f32>> {
        let pass = Pass::evaluation(&self.backend, &self.network.layout, &weights.trained);
        let batches = samples.chunks(BATCH).map(|batch| {
            self.backend.read(
                self.network
                    .forward(&pass, self.features(split, batch), batch.len()),
            )
        });
        Ok(batches.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Course for Fit<'_> {
    type Detail = Draws;
    /// An epoch can take less time than its checkpoint.
    const SAVE_INTERVAL: Duration = Duration::from_secs(60);

    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn epochs(&self) -> usize {
        self.epochs
    }

    fn optimiser(&self, _: &Lesson<Draws>) -> Optimiser {
        Optimiser::adamw(WEIGHT_DECAY, CLIP, 0.0)
    }

    fn initial(&self) -> Weights {
        let layouts = [&self.network.layout, &Layout::default()];
        Weights::initial(&self.backend, layouts, self.draws)
    }

    /// The last partial batch is kept.
    fn lessons(&self, epoch: usize) -> Vec<Lesson<Draws>> {
        let draws = self.draws.nth("epoch", epoch);
        let lesson = |(step, batch): (usize, &[usize])| Lesson {
            samples: batch.iter().map(|&index| self.samples[index]).collect(),
            lr: LR,
            detail: draws.nth("step", step),
        };
        permutation(draws.of("order"), self.samples.len())
            .chunks(BATCH)
            .enumerate()
            .map(lesson)
            .collect()
    }

    fn step(
        &self,
        weights: &Weights,
        Lesson {
            samples, detail, ..
        }: &Lesson<Draws>,
    ) -> Step {
        let (pass, train) = (
            Pass::training(
                &self.backend,
                &self.network.layout,
                &weights.trained,
                *detail,
            ),
            self.corpus.train(),
        );
        let labels = self.backend.matrix(
            samples
                .iter()
                .map(|&sample| train.labels()[sample])
                .collect(),
            [samples.len(), 1],
        );
        let loss = mean(
            (self
                .network
                .forward(&pass, self.features(train, samples), samples.len())
                - labels)
                .abs(),
        );
        Step {
            gradient: pass.gradient(loss.clone()),
            statistics: weights.statistics.clone(),
            parts: vec![("total", loss)],
        }
    }

    fn validate(&self, weights: &Weights, _: &Callbacks) -> Result<(f64, Value)> {
        let valid = self.corpus.valid();
        let visible = valid.having(self.modality);
        let labels: Vec<_> = visible.iter().map(|&index| valid.labels()[index]).collect();
        let scores = Regression::of(&self.predict(weights, valid, &visible)?, &labels);
        Ok((scores.corr, serde_json::to_value(scores)?))
    }
}
