//! Training the fusion model on a corpus.

use super::Fusion;
use super::objective::Batch;
use crate::Trained;
use crate::epoch::{BatchInfo, Epoch};
use crate::history::ValidationScores;
use anyhow::{Result, ensure};
use cover_protocol::corpus::{Corpus, Split};
use cover_protocol::evaluate::Scorer;
use cover_protocol::modality::{Modality, ModalityMask};
use cover_protocol::prediction_table::PredictionTable;
use cover_protocol::schedule::Schedule;
use cover_protocol::settings::{NormOver, Steering};
use nn::Backend;
use nn::Module;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::parameters::Weights;
use nn::rng::RngKey;
use nn::training::{self, BatchPlan, Callbacks, Optimiser, StepOutput, TrainTask};
use std::path::Path;
use std::time::Duration;

/// A corpus, and the extra labels of its training samples that some methods use.
pub struct Data<'a> {
    pub corpus: &'a Corpus,
    /// Each modality's unimodal labels, on the label scale.
    pub unimodal: Option<[Vec<f32>; 3]>,
    /// Whether each sample is a conflict case.
    pub conflicts: Option<Vec<bool>>,
}

impl Fusion {
    /// Uploads the features of some samples of a split, each modality as
    /// `[samples · frames, width]`.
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

    /// Predicts the validation and the test split.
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
            valid_masks: corpus.valid().masks().map(Vec::from),
            steering,
        })
    }

    /// The optimiser, which is the same at every step.
    pub fn optimiser(&self) -> Optimiser {
        let settings = &self.settings;
        Optimiser::adamw(settings.weight_decay, settings.grad_clip, settings.ema)
    }

    /// The learning-rate and gate schedules for a training split of this size.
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
    pub fn step(
        &self,
        weights: &Weights,
        batch: &Batch,
        gate_scale: f64,
        rng: RngKey,
    ) -> StepOutput {
        let ctx = ForwardCtx::training(&self.backend, &self.layout, &weights.parameters, rng);
        let masks = (self.settings.norm_over == NormOver::Observed).then_some(&batch.masks[..]);
        let (projected, buffers) =
            self.project_over(&ctx, &weights.buffers, &batch.features, masks);
        let losses = self.losses(&ctx, &projected, batch, gate_scale).terms;
        let (_, total) = losses.last().expect("the total").clone();
        StepOutput {
            gradient: ctx.backward(total),
            buffers,
            losses,
        }
    }

    /// The batch of the training samples with these indices, each with the modalities of its mask.
    pub fn batch(&self, data: &Data, samples: &[usize], masks: &[ModalityMask]) -> Batch {
        let train = data.corpus.train();
        let range = data.corpus.label_range();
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
            masks: masks.to_vec(),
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

    /// Trains, resuming from the file `checkpoint` if it exists, and predicts with the best
    /// weights.
    pub fn train(&self, data: &Data, checkpoint: &Path, callbacks: &Callbacks) -> Result<Trained> {
        let batch = self.settings.batch;
        let samples = data.corpus.train().len();
        ensure!(
            batch <= samples,
            "`batch` is {batch}, and the training split has only {samples} samples"
        );
        ensure!(
            batch * self.sequences.frames > 1,
            "batch norm needs more than one frame in a batch"
        );
        let output = training::train(&FusionTask { model: self, data }, checkpoint, callbacks)?;
        let table = self.table(&output.best, data.corpus, None, callbacks)?;
        Ok(Trained {
            best: output.best,
            history: output.history,
            table,
        })
    }
}

/// The fusion model's single training stage.
struct FusionTask<'a> {
    model: &'a Fusion,
    data: &'a Data<'a>,
}

impl TrainTask for FusionTask<'_> {
    type Detail = BatchInfo;
    type Validation = Option<ValidationScores>;
    const MIN_SAVE_INTERVAL: Duration = Duration::ZERO;

    fn backend(&self) -> &Backend {
        &self.model.backend
    }

    fn epochs(&self) -> usize {
        self.model.settings.epochs
    }

    fn optimiser(&self, _: &BatchPlan<BatchInfo>) -> Optimiser {
        self.model.optimiser()
    }

    fn initial(&self) -> Weights {
        self.model.initial_weights()
    }

    /// The last partial batch is dropped, as in the authors' code.
    fn batches(&self, epoch: usize) -> Vec<BatchPlan<BatchInfo>> {
        let train = self.data.corpus.train();
        let seed = self.model.settings.seed;
        let schedule = self.model.schedule(train.len());
        let lr = |step| schedule.lr(epoch, step);
        Epoch::new(train, seed, epoch, None).batches(schedule.batch, schedule.batch, lr)
    }

    fn step(&self, weights: &Weights, plan: &BatchPlan<BatchInfo>) -> StepOutput {
        let BatchPlan {
            samples, detail, ..
        } = plan;
        let model = self.model;
        let train = self.data.corpus.train();
        let gate_scale = model
            .schedule(train.len())
            .gate_scale(detail.epoch, detail.step);
        let batch = model.batch(self.data, samples, &detail.masks);
        model.step(weights, &batch, gate_scale, detail.rng)
    }

    /// By default, a model with a gate threshold τ is validated in robust mode, although the
    /// headline test figures are in accuracy mode.
    fn validate(
        &self,
        weights: &Weights,
        callbacks: &Callbacks,
    ) -> Result<(f64, Self::Validation)> {
        let corpus = self.data.corpus;
        let settings = &self.model.settings;
        let predictions = self
            .model
            .predict_split(weights, corpus.valid(), None, callbacks)?;
        let scores = Scorer::new(corpus.label_range(), corpus.valid().labels()).validation(
            &predictions,
            settings.valid_mode.tau(settings.tau),
            corpus.valid().masks(),
        )?;
        Ok((scores.average.corr, Some(scores.into())))
    }
}
