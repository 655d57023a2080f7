//! Training any baseline on a corpus.

use super::{Accumulation, Batch, Model, Stage, Start};
use crate::Trained;
use crate::epoch::{BatchInfo, Epoch};
use crate::evaluation;
use crate::history::{EpochRecord, ValidationScores};
use anyhow::{Result, ensure};
use cover_protocol::corpus::{Corpus, LabelRange, Split};
use cover_protocol::evaluate::Scorer;
use cover_protocol::metrics::RegressionMetrics;
use cover_protocol::modality::ModalityMask;
use cover_protocol::prediction_table::{PredictionTable, Predictions};
use nn::Backend;
use nn::Module;
use nn::parameters::Weights;
use nn::rng::RngKey;
use nn::training::{
    self, BatchPlan, Callbacks, Optimiser, ScheduleState, StepOutput, TrainState, TrainTask,
};
use std::path::Path;
use std::time::Duration;

impl Model {
    /// Predicts a split under each of `patterns`, on the label scale.
    fn predict_rows<const N: usize>(
        &self,
        weights: &Weights,
        stage: usize,
        split: &Split,
        patterns: [ModalityMask; N],
        callbacks: &Callbacks,
    ) -> Result<[Vec<f32>; N]> {
        let mut rows = patterns.map(|_| Vec::new());
        evaluation::for_each_batch(split, callbacks, |samples| {
            let batch = Batch::from_split(
                split,
                self.spec.frames,
                samples,
                &vec![ModalityMask::TAV; samples.len()],
            );
            let values = self.predict(weights, stage, &batch, &patterns)?;
            ensure!(
                values.iter().all(|value| value.is_finite()),
                "a prediction is not finite: the model has diverged"
            );
            for (row, values) in rows.iter_mut().zip(values.chunks(samples.len())) {
                row.extend(values);
            }
            Ok(())
        })?;
        Ok(rows)
    }

    /// Predicts a split under all seven masks with the network of one stage, on the [0,1] scale.
    fn predict_patterns(
        &self,
        weights: &Weights,
        stage: usize,
        split: &Split,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        let rows = self.predict_rows(weights, stage, split, ModalityMask::PATTERNS, callbacks)?;
        let range = LabelRange::symmetric(self.spec.label_limit.into());
        Ok(Predictions {
            patterns: rows.map(|row| row.into_iter().map(|label| range.to_unit(label)).collect()),
            ..Predictions::default()
        })
    }

    /// Predicts a split under all seven masks with a fully trained model.
    pub fn predict_split(
        &self,
        weights: &Weights,
        split: &Split,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        self.predict_patterns(weights, self.stages.len() - 1, split, callbacks)
    }

    /// Trains every stage, resuming from the file `checkpoint` if it exists, and predicts with the
    /// best weights.
    pub fn train(
        &self,
        corpus: &Corpus,
        checkpoint: &Path,
        callbacks: &Callbacks,
    ) -> Result<Trained> {
        ensure!(
            corpus.train().masks().is_none() || !self.spec.reads_hidden,
            "under permanent missingness there are no hidden features to read"
        );
        let task = |index| StageTask {
            model: self,
            corpus,
            index,
        };
        let stages: Vec<_> = (0..self.stages.len()).map(task).collect();
        for stage in &stages {
            stage.check()?;
        }
        let output = training::train_stages(&stages, checkpoint, callbacks)?;
        let valid = self.predict_split(&output.best, corpus.valid(), callbacks)?;
        let test = self.predict_split(&output.best, corpus.test(), callbacks)?;
        Ok(Trained {
            best: output.best,
            history: output.history,
            table: PredictionTable {
                valid,
                test,
                valid_masks: corpus.valid().masks().map(Vec::from),
                ..PredictionTable::default()
            },
        })
    }
}

/// The stage `index` of a baseline's training.
struct StageTask<'a> {
    model: &'a Model,
    corpus: &'a Corpus,
    index: usize,
}

impl StageTask<'_> {
    fn stage(&self) -> &Stage {
        &self.model.stages[self.index]
    }

    /// Fails if the stage has too few batches for a single optimiser step.
    fn check(&self) -> Result<()> {
        let needed = match self.stage().accumulation {
            Accumulation::Every(size) => size,
            Accumulation::Running(_) => 1,
        };
        let batches = self.batches(0).len();
        let samples = self.corpus.train().len();
        ensure!(
            batches >= needed,
            "an update takes {needed} batches, and the {samples} training samples make {batches}: \
             lower `batch` or `accumulate`"
        );
        Ok(())
    }
}

impl TrainTask for StageTask<'_> {
    type Detail = BatchInfo;
    type Validation = Option<ValidationScores>;
    /// On a GPU an epoch can take less time than writing its checkpoint.
    const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(20);

    fn backend(&self) -> &Backend {
        &self.model.backend
    }

    fn epochs(&self) -> usize {
        self.stage().epochs
    }

    fn optimiser(&self, BatchPlan { detail, .. }: &BatchPlan<BatchInfo>) -> Optimiser {
        self.stage().optimiser(
            &self.model.spec.layout,
            detail.epoch,
            detail.step,
            detail.steps,
        )
    }

    fn initial(&self) -> Weights {
        self.model.initial_weights()
    }

    fn batches(&self, number: usize) -> Vec<BatchPlan<BatchInfo>> {
        let stage = self.stage();
        let seed = self.model.spec.seed;
        let early = (self.index + 1 < self.model.stages.len()).then_some(self.index);
        let mut epoch = Epoch::new(self.corpus.train(), seed, number, early);
        if stage.complete {
            epoch.unmask();
        }
        epoch.batches(stage.batch, stage.min_batch, |_| (stage.lr)(number))
    }

    fn step(&self, weights: &Weights, plan: &BatchPlan<BatchInfo>) -> StepOutput {
        let BatchPlan {
            samples, detail, ..
        } = plan;
        let train = self.corpus.train();
        let spec = &self.model.spec;
        let readable = if spec.reads_hidden {
            &vec![ModalityMask::TAV; samples.len()]
        } else {
            &detail.masks
        };
        let batch = Batch {
            masks: detail.masks.clone(),
            labels: samples
                .iter()
                .map(|&sample| train.labels()[sample])
                .collect(),
            epoch: detail.epoch,
            ..Batch::from_split(train, spec.frames, samples, readable)
        };
        self.model.step(weights, self.index, &batch, detail.rng)
    }

    fn validate(
        &self,
        weights: &Weights,
        callbacks: &Callbacks,
    ) -> Result<(f64, Self::Validation)> {
        let valid = self.corpus.valid();
        let next = self.model.stages.get(self.index + 1);
        if next.is_some_and(|next| next.start == Start::Last) {
            return Ok((0.0, None));
        }
        if self.stage().complete {
            let [row] = self.model.predict_rows(
                weights,
                self.index,
                valid,
                [ModalityMask::TAV],
                callbacks,
            )?;
            let scores = RegressionMetrics::compute(&row, valid.labels());
            let validation = ValidationScores {
                patterns: [(ModalityMask::TAV.name().to_owned(), scores.into())].into(),
                average: scores.into(),
            };
            return Ok((scores.corr, Some(validation)));
        }
        let predictions = self
            .model
            .predict_patterns(weights, self.index, valid, callbacks)?;
        let scores = Scorer::new(self.corpus.label_range(), valid.labels()).validation(
            &predictions,
            None,
            valid.masks(),
        )?;
        Ok((scores.average.corr, Some(scores.into())))
    }

    fn schedule_state(&self, history: &[EpochRecord]) -> ScheduleState {
        self.stage().schedule_state(history)
    }

    fn start_from_previous(&self, last: TrainState, best: Weights) -> Result<TrainState> {
        if self.stage().start == Start::Last {
            return Ok(last);
        }
        let model = self.model;
        let mut weights = model.state_dict(&best)?;
        let rng = RngKey::new(model.spec.seed).fold_in_index("stage's start", self.index);
        let layout = &model.spec.layout;
        model
            .method
            .prepare_next_stage(&mut weights, &layout.unflatten(&layout.initial(rng)));
        Ok(TrainState::new(model.load_state_dict(weights)?))
    }
}
