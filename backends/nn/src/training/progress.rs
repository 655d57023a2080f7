//! How far a training has got, and its history. Both are stored in checkpoints as JSON.

use super::{Callbacks, StepMetrics};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use std::mem::take;
use std::time::Duration;

/// One epoch's entry in a training's history. `V` holds the task's validation metrics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochRecord<V> {
    /// Counted from 0, through all stages.
    pub epoch: usize,
    /// The mean of each term of the loss over the epoch's samples.
    pub train: IndexMap<String, f64>,
    /// The seconds spent in training steps.
    pub train_time: f64,
    pub valid: V,
    /// Counted from 1, or `None` if the training has only one stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<usize>,
}

/// A training's position, its running totals and its history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress<V> {
    /// The current stage, counted from 0.
    pub stage: usize,
    /// The number of epochs of the earlier stages.
    earlier_epochs: usize,
    /// The steps taken in all epochs and stages.
    steps_done: u64,
    /// The steps taken in the current epoch.
    pub step: usize,
    /// The samples seen in the current epoch.
    samples: usize,
    /// The seconds spent in the current epoch's steps.
    seconds: f64,
    /// Each term of the loss, summed over the current epoch's samples.
    #[serde(rename = "sums")]
    loss_sums: Vec<(String, f64)>,
    pub history: Vec<EpochRecord<V>>,
    /// The current stage's highest validation score.
    pub best_score: Option<f64>,
}

impl<V> Progress<V> {
    /// The progress before the first step.
    pub fn new() -> Self {
        Self {
            stage: 0,
            earlier_epochs: 0,
            steps_done: 0,
            step: 0,
            samples: 0,
            seconds: 0.0,
            loss_sums: Vec::new(),
            history: Vec::new(),
            best_score: None,
        }
    }

    /// Records a step over this many samples.
    pub fn add_step(&mut self, metrics: &StepMetrics, samples: usize, time: Duration) {
        if self.loss_sums.is_empty() {
            let names = metrics.losses.iter().map(|(name, _)| name.to_string());
            self.loss_sums = names.map(|name| (name, 0.0)).collect();
        }
        for ((_, sum), (_, value)) in self.loss_sums.iter_mut().zip(&metrics.losses) {
            *sum += f64::from(*value) * samples as f64;
        }
        self.step += 1;
        self.steps_done += 1;
        self.samples += samples;
        self.seconds += time.as_secs_f64();
    }

    /// The current stage's part of the history.
    pub fn stage_history(&self) -> &[EpochRecord<V>] {
        &self.history[self.earlier_epochs..]
    }

    /// Moves the current epoch's totals into the history. `stages` is the training's number of
    /// stages.
    pub fn end_epoch(&mut self, valid: V, stages: usize) {
        let samples = take(&mut self.samples) as f64;
        let sums = take(&mut self.loss_sums).into_iter();
        self.history.push(EpochRecord {
            epoch: self.history.len(),
            train: sums.map(|(name, sum)| (name, sum / samples)).collect(),
            train_time: take(&mut self.seconds),
            valid,
            stage: (stages > 1).then_some(self.stage + 1),
        });
        self.step = 0;
    }

    pub fn start_next_stage(&mut self) {
        self.stage += 1;
        self.earlier_epochs = self.history.len();
        self.best_score = None;
    }

    /// Reports a step. `epochs` epochs of `steps` steps remain, including the current epoch.
    pub fn report(
        &self,
        callbacks: &Callbacks,
        metrics: &StepMetrics,
        epochs: usize,
        steps: usize,
    ) {
        let mut values = vec![
            ("epoch", self.history.len() as f64 + 1.0),
            ("loss", f64::from(metrics.total_loss())),
        ];
        if let Some(best) = self.best_score {
            values.push(("best", best));
        }
        let remaining = (epochs * steps - self.step) as u64;
        (callbacks.report)(self.steps_done, self.steps_done + remaining, &values);
    }
}
