//! Training the fusion model on a corpus.

use super::objective::Batch;
use super::{EVALUATION_BATCH, Fusion};
use crate::Trained;
use crate::epoch::{Epoch, Visit};
use anyhow::{Result, ensure};
use cover_protocol::corpus::{Corpus, Split};
use cover_protocol::evaluate::Scorer;
use cover_protocol::pattern::{Key, Modality};
use cover_protocol::schedule::Schedule;
use cover_protocol::settings::{NormOver, Steering};
use cover_protocol::table::{PredictionTable, Predictions};
use nn::Backend;
use nn::Module;
use nn::draws::Draws;
use nn::kernels::Matrix;
use nn::parameters::Weights;
use nn::pass::Pass;
use nn::training::{self, Callbacks, Course, Interrupted, Lesson, Optimiser, Step};
use serde_json::Value;
use std::path::Path;
use std::time::Duration;

/// A corpus, and what a method reads of its training samples besides.
pub struct Data<'a> {
    pub corpus: &'a Corpus,
    /// On the label scale.
    pub unimodal: Option<[Vec<f32>; 3]>,
    /// Which are conflict cases.
    pub conflicts: Option<Vec<bool>>,
}

impl Fusion {
    /// The features of some samples of a split.
    pub fn features(&self, split: &Split, samples: &[usize]) -> [Matrix; 3] {
        Modality::ALL.map(|modality| {
            let rows: Vec<_> = samples
                .iter()
                .map(|&sample| split.sample(modality, sample))
                .collect();
            let frames = self.sequences.frames;
            self.backend.matrix(
                rows.concat(),
                [samples.len() * frames, rows[0].len() / frames],
            )
        })
    }

    /// A split's predictions.
    pub fn predict_split(
        &self,
        weights: &Weights,
        split: &Split,
        steering: Option<Steering>,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        let samples: Vec<_> = (0..split.len()).collect();
        let batches = samples
            .chunks(EVALUATION_BATCH)
            .take_while(|_| !callbacks.interrupted());
        let predictions = self.predict(
            weights,
            batches.map(|batch| self.features(split, batch)),
            steering,
        )?;
        predictions.check(predictions.len())?;
        ensure!(predictions.len() == split.len(), Interrupted);
        Ok(predictions)
    }

    /// The table of the validation and the test split.
    pub fn table(
        &self,
        weights: &Weights,
        corpus: &Corpus,
        steering: Option<Steering>,
        callbacks: &Callbacks,
    ) -> Result<PredictionTable> {
        let valid = self.predict_split(weights, corpus.valid(), steering, callbacks)?;
        let test = self.predict_split(weights, corpus.test(), steering, callbacks)?;
        Ok(PredictionTable {
            valid,
            test,
            tau: self.settings.tau.filter(|_| steering.is_none()),
            valid_mode: self.settings.valid_mode,
            valid_keys: corpus.valid().keys().map(Vec::from),
            steering,
        })
    }

    pub fn optimiser(&self) -> Optimiser {
        let settings = &self.settings;
        Optimiser::adamw(settings.weight_decay, settings.grad_clip, settings.ema)
    }

    /// The schedules for a training split of this size.
    pub fn schedule(&self, samples: usize) -> Schedule {
        let settings = &self.settings;
        Schedule {
            samples,
            batch: settings.batch,
            epochs: settings.epochs,
            lr: settings.lr,
            warmup_epochs: settings.warmup_epochs,
            lr_floor: settings.lr_floor,
            gate_warmup: settings.gate_warmup,
        }
    }

    /// A forward and a backward pass in training mode.
    pub fn step(&self, weights: &Weights, batch: &Batch, gate_scale: f64, draws: Draws) -> Step {
        let pass = Pass::training(&self.backend, &self.layout, &weights.trained, draws);
        let keys = (self.settings.norm_over == NormOver::Observed).then_some(&batch.keys[..]);
        let (projected, statistics) =
            self.project_over(&pass, &weights.statistics, &batch.features, keys);
        let parts = self.losses(&pass, &projected, batch, gate_scale).parts;
        let (_, total) = parts.last().expect("the total").clone();
        Step {
            gradient: pass.gradient(total),
            statistics,
            parts,
        }
    }

    /// The training samples with these indices, each with the modalities of its key.
    pub fn batch(&self, data: &Data, samples: &[usize], keys: &[Key]) -> Batch {
        let (train, range) = (data.corpus.train(), data.corpus.label_range());
        let unit = |labels: &[f32]| {
            samples
                .iter()
                .map(|&sample| range.to_unit(labels[sample]))
                .collect::<Vec<_>>()
        };
        let weight = |&sample: &usize| match &data.conflicts {
            Some(conflicts) if conflicts[sample] => self.settings.conflict_weight as f32,
            _ => 1.0,
        };
        Batch {
            features: self.features(train, samples),
            keys: keys.to_vec(),
            labels: unit(train.labels()),
            unimodal: data
                .unimodal
                .iter()
                .flatten()
                .flat_map(|labels| unit(labels))
                .collect(),
            weights: samples.iter().map(weight).collect(),
        }
    }

    /// Trains, from the file `checkpoint` if there is one.
    pub fn train(&self, data: &Data, checkpoint: &Path, callbacks: &Callbacks) -> Result<Trained> {
        let (batch, samples) = (self.settings.batch, data.corpus.train().len());
        ensure!(
            batch <= samples,
            "`batch` is {batch}, and the training split has only {samples} samples"
        );
        ensure!(
            batch * self.sequences.frames > 1,
            "batch norm needs more than one frame in a batch"
        );
        let outcome = training::train(&FusionCourse { model: self, data }, checkpoint, callbacks)?;
        let table = self.table(&outcome.best, data.corpus, None, callbacks)?;
        Ok(Trained {
            best: outcome.best,
            history: outcome.history,
            table,
        })
    }
}

struct FusionCourse<'a> {
    model: &'a Fusion,
    data: &'a Data<'a>,
}

impl Course for FusionCourse<'_> {
    type Detail = Visit;
    const SAVE_INTERVAL: Duration = Duration::ZERO;

    fn backend(&self) -> &Backend {
        &self.model.backend
    }

    fn epochs(&self) -> usize {
        self.model.settings.epochs
    }

    fn optimiser(&self, _: &Lesson<Visit>) -> Optimiser {
        self.model.optimiser()
    }

    fn initial(&self) -> Weights {
        self.model.initial_weights()
    }

    /// The last partial batch is dropped, as by the authors.
    fn lessons(&self, epoch: usize) -> Vec<Lesson<Visit>> {
        let (train, seed) = (self.data.corpus.train(), self.model.settings.seed);
        let schedule = self.model.schedule(train.len());
        let lr = |step| schedule.lr(epoch, step);
        Epoch::new(train, seed, epoch, None).lessons(schedule.batch, schedule.batch, lr)
    }

    fn step(
        &self,
        weights: &Weights,
        Lesson {
            samples, detail, ..
        }: &Lesson<Visit>,
    ) -> Step {
        let (model, train) = (self.model, self.data.corpus.train());
        let gate_scale = model
            .schedule(train.len())
            .gate_scale(detail.epoch, detail.step);
        let batch = model.batch(self.data, samples, &detail.keys);
        model.step(weights, &batch, gate_scale, detail.draws)
    }

    /// By default in robust mode whenever there is a τ, though the headline test figures are not.
    fn validate(&self, weights: &Weights, callbacks: &Callbacks) -> Result<(f64, Value)> {
        let corpus = self.data.corpus;
        let settings = &self.model.settings;
        let predictions = self
            .model
            .predict_split(weights, corpus.valid(), None, callbacks)?;
        let scores = Scorer::new(corpus.label_range(), corpus.valid().labels()).validation(
            &predictions,
            settings.valid_mode.tau(settings.tau),
            corpus.valid().keys(),
        )?;
        Ok((scores.average.corr, serde_json::to_value(scores)?))
    }
}
