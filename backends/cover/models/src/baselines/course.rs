//! Training any baseline on a corpus.

use super::{Batch, Model, Stage, Start, Updates};
use crate::Trained;
use crate::epoch::{Epoch, Visit};
use anyhow::{Result, ensure};
use cover_protocol::corpus::{Corpus, LabelRange, Split};
use cover_protocol::evaluate::Scorer;
use cover_protocol::metrics::Regression;
use cover_protocol::pattern::Key;
use cover_protocol::table::{PredictionTable, Predictions};
use nn::Backend;
use nn::Module;
use nn::draws::Draws;
use nn::parameters::Weights;
use nn::training::{self, Callbacks, Course, Learner, Lesson, Optimiser, Pace, Step};
use serde_json::{Value, json};
use std::path::Path;
use std::time::Duration;

pub(super) const EVALUATION_BATCH: usize = 32;

impl Model {
    /// A row of predictions for each pattern, on the label scale.
    fn predict_rows<const N: usize>(
        &self,
        weights: &Weights,
        stage: usize,
        split: &Split,
        patterns: [Key; N],
        callbacks: &Callbacks,
    ) -> Result<[Vec<f32>; N]> {
        let mut rows = patterns.map(|_| Vec::new());
        for samples in Vec::from_iter(0..split.len()).chunks(EVALUATION_BATCH) {
            callbacks.check_interrupt()?;
            let batch = Batch::of(
                split,
                self.parts.frames,
                samples,
                &vec![Key::TAV; samples.len()],
            );
            let values = self.predict(weights, stage, &batch, &patterns)?;
            ensure!(
                values.iter().all(|value| value.is_finite()),
                "a prediction is not finite: the model has diverged"
            );
            for (row, values) in rows.iter_mut().zip(values.chunks(samples.len())) {
                row.extend(values);
            }
        }
        Ok(rows)
    }

    fn predict_patterns(
        &self,
        weights: &Weights,
        stage: usize,
        split: &Split,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        let rows = self.predict_rows(weights, stage, split, Key::PATTERNS, callbacks)?;
        let range = LabelRange::symmetric(self.parts.label_limit.into());
        Ok(Predictions {
            patterns: rows.map(|row| row.into_iter().map(|label| range.to_unit(label)).collect()),
            ..Predictions::default()
        })
    }

    /// A trained model's predictions for a split.
    pub fn predict_split(
        &self,
        weights: &Weights,
        split: &Split,
        callbacks: &Callbacks,
    ) -> Result<Predictions> {
        self.predict_patterns(weights, self.stages.len() - 1, split, callbacks)
    }

    /// Trains, from the file `checkpoint` if there is one.
    pub fn train(
        &self,
        corpus: &Corpus,
        checkpoint: &Path,
        callbacks: &Callbacks,
    ) -> Result<Trained> {
        ensure!(
            corpus.train().keys().is_none() || !self.parts.reads_hidden,
            "under permanent missingness there are no hidden features to read"
        );
        let course = |index| StageCourse {
            model: self,
            corpus,
            index,
        };
        let stages: Vec<_> = (0..self.stages.len()).map(course).collect();
        stages.iter().try_for_each(StageCourse::check)?;
        let outcome = training::train_stages(&stages, checkpoint, callbacks)?;
        let valid = self.predict_split(&outcome.best, corpus.valid(), callbacks)?;
        let test = self.predict_split(&outcome.best, corpus.test(), callbacks)?;
        Ok(Trained {
            best: outcome.best,
            history: outcome.history,
            table: PredictionTable {
                valid,
                test,
                valid_keys: corpus.valid().keys().map(Vec::from),
                ..PredictionTable::default()
            },
        })
    }
}

struct StageCourse<'a> {
    model: &'a Model,
    corpus: &'a Corpus,
    index: usize,
}

impl StageCourse<'_> {
    fn stage(&self) -> &Stage {
        &self.model.stages[self.index]
    }

    /// Refuses a stage that would never move the weights.
    fn check(&self) -> Result<()> {
        let needed = match self.stage().updates {
            Updates::After(size) => size,
            Updates::AlsoAfter(_) => 1,
        };
        let (batches, samples) = (self.lessons(0).len(), self.corpus.train().len());
        ensure!(
            batches >= needed,
            "an update takes {needed} batches, and the {samples} training samples make {batches}: \
             lower `batch` or `accumulate`"
        );
        Ok(())
    }
}

impl Course for StageCourse<'_> {
    type Detail = Visit;
    /// On a GPU an epoch can take less time than its checkpoint.
    const SAVE_INTERVAL: Duration = Duration::from_secs(20);

    fn backend(&self) -> &Backend {
        &self.model.backend
    }

    fn epochs(&self) -> usize {
        self.stage().epochs
    }

    fn optimiser(&self, Lesson { detail, .. }: &Lesson<Visit>) -> Optimiser {
        (self.stage()).optimiser(
            &self.model.parts.layout,
            detail.epoch,
            detail.step,
            detail.steps,
        )
    }

    fn initial(&self) -> Weights {
        self.model.initial_weights()
    }

    fn lessons(&self, number: usize) -> Vec<Lesson<Visit>> {
        let (stage, seed) = (self.stage(), self.model.parts.seed);
        let early = (self.index + 1 < self.model.stages.len()).then_some(self.index);
        let mut epoch = Epoch::new(self.corpus.train(), seed, number, early);
        if stage.complete {
            epoch.complete();
        }
        epoch.lessons(stage.batch, stage.least_batch, |_| (stage.lr)(number))
    }

    fn step(
        &self,
        weights: &Weights,
        Lesson {
            samples, detail, ..
        }: &Lesson<Visit>,
    ) -> Step {
        let (train, parts) = (self.corpus.train(), &self.model.parts);
        let readable = match parts.reads_hidden {
            true => &vec![Key::TAV; samples.len()],
            false => &detail.keys,
        };
        let batch = Batch {
            keys: detail.keys.clone(),
            labels: samples
                .iter()
                .map(|&sample| train.labels()[sample])
                .collect(),
            epoch: detail.epoch,
            ..Batch::of(train, parts.frames, samples, readable)
        };
        self.model.step(weights, self.index, &batch, detail.draws)
    }

    fn validate(&self, weights: &Weights, callbacks: &Callbacks) -> Result<(f64, Value)> {
        let (valid, next) = (self.corpus.valid(), self.model.stages.get(self.index + 1));
        if next.is_some_and(|next| next.start == Start::Last) {
            return Ok((0.0, Value::Null));
        }
        if self.stage().complete {
            let [row] =
                self.model
                    .predict_rows(weights, self.index, valid, [Key::TAV], callbacks)?;
            let scores = Regression::of(&row, valid.labels());
            return Ok((scores.corr, json!({ "TAV": scores, "Avg": scores })));
        }
        let predictions = self
            .model
            .predict_patterns(weights, self.index, valid, callbacks)?;
        let scores = Scorer::new(self.corpus.label_range(), valid.labels()).validation(
            &predictions,
            None,
            valid.keys(),
        )?;
        Ok((scores.average.corr, json!(scores)))
    }

    fn pace(&self, history: &[Value]) -> Pace {
        self.stage().pace(history)
    }

    fn take_over(&self, last: Learner, best: Weights) -> Result<Learner> {
        if self.stage().start == Start::Last {
            return Ok(last);
        }
        let model = self.model;
        let mut weights = model.state_dict(&best)?;
        let draws = Draws::new(model.parts.seed).nth("stage's start", self.index);
        let layout = &model.parts.layout;
        model
            .method
            .hand_over(&mut weights, &layout.unpack(&layout.initial(draws)));
        Ok(Learner::new(model.load_state_dict(weights)?))
    }
}
