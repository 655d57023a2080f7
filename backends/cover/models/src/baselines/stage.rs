//! The hyperparameters of one stage of a baseline's training.

use crate::history::EpochRecord;
use nn::parameters::ParamLayout;
use nn::training::{GradClip, Optimiser, ParamSegment, ScheduleState, WeightDecay};

/// The smallest relative improvement in validation MAE that ends a plateau.
const PLATEAU_THRESHOLD: f64 = 1e-4;

/// PyTorch's `ReduceLROnPlateau`: the learning rate is multiplied by `factor` when validation MAE
/// has not improved for more than `patience` epochs in a row.
#[derive(Clone, Copy, Debug)]
pub struct Plateau {
    pub patience: usize,
    pub factor: f64,
}

/// Gradient accumulation. Gradients are summed over groups of batches, which restart at each epoch.
#[derive(Clone, Copy, Debug)]
pub enum Accumulation {
    /// One optimiser step after each group of this many batches. An incomplete group is discarded.
    Every(usize),
    /// An optimiser step after every batch, with the sum so far, and a second one after each group
    /// of this many batches.
    Running(usize),
}

/// Which of the previous stage's weights a stage starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The best weights, with a new optimiser.
    Best,
    /// The last weights, with the optimiser's state. The previous stage is then not validated.
    Last,
}

/// One stage of a training. The samples are shuffled in each epoch.
pub struct Stage {
    pub epochs: usize,
    pub batch: usize,
    /// An epoch's last batch is skipped if it has fewer samples than this.
    pub min_batch: usize,
    /// The learning rate of each of the stage's epochs, counted from 0.
    pub lr: Box<dyn Fn(usize) -> f64 + Send + Sync>,
    pub plateau: Option<Plateau>,
    /// The patience of early stopping: the stage ends this many epochs after its best one.
    pub early_stop: Option<usize>,
    /// Adam's decay rate for the mean of the gradients.
    pub beta1: f64,
    pub decay: WeightDecay,
    pub clip: GradClip,
    pub accumulation: Accumulation,
    /// Gives the clipping group of the tensor with this name in this epoch, or `None` to freeze it.
    pub group: fn(&str, usize) -> Option<usize>,
    /// Whether the stage trains and validates with all modalities, whatever the samples' masks.
    pub complete: bool,
    pub start: Start,
}

impl Stage {
    /// Plain Adam on every tensor after every batch, at a constant learning rate.
    pub fn new(epochs: usize, batch: usize, lr: f64) -> Self {
        Self {
            epochs,
            batch,
            min_batch: 1,
            lr: Box::new(move |_| lr),
            plateau: None,
            early_stop: None,
            beta1: 0.9,
            decay: WeightDecay::Decoupled(0.0),
            clip: GradClip::Value(0.0),
            accumulation: Accumulation::Every(1),
            group: |_, _| Some(0),
            complete: false,
            start: Start::Best,
        }
    }

    /// The optimiser's settings for the batch `step` of an epoch that has `steps` batches.
    pub fn optimiser(
        &self,
        layout: &ParamLayout,
        epoch: usize,
        step: usize,
        steps: usize,
    ) -> Optimiser {
        let (updates_per_batch, size) = match self.accumulation {
            Accumulation::Every(size) => (0, size),
            Accumulation::Running(size) => (1, size),
        };
        let ends_group = (step + 1).is_multiple_of(size);
        Optimiser {
            beta1: self.beta1,
            decay: self.decay,
            clip: self.clip,
            ema: 0.0,
            segments: self.segments(layout, epoch),
            updates: updates_per_batch + usize::from(ends_group),
            accumulate: !ends_group && step + 1 < steps,
        }
    }

    /// The parameter buffer's segments, each with its group in this epoch.
    pub(super) fn segments(&self, layout: &ParamLayout, epoch: usize) -> Vec<ParamSegment> {
        let segment = |(name, range)| ParamSegment {
            range,
            group: (self.group)(name, epoch),
        };
        layout.segments().map(segment).collect()
    }

    /// Replays early stopping and the plateau schedule over the stage's history so far.
    pub fn schedule_state(&self, history: &[EpochRecord]) -> ScheduleState {
        let mut best_epoch = 0;
        let mut best_score = f64::NEG_INFINITY;
        let mut best_error = f64::INFINITY;
        let mut bad_epochs = 0;
        let mut factor = 1.0;
        for (epoch, entry) in history.iter().enumerate() {
            let average = entry
                .valid
                .as_ref()
                .map(|valid| valid.average)
                .unwrap_or_default();
            let score = average.corr.unwrap_or(f64::NAN);
            let error = average.mae.unwrap_or(f64::NAN);
            if score > best_score {
                best_epoch = epoch;
                best_score = score;
            }
            bad_epochs += 1;
            if error < best_error * (1.0 - PLATEAU_THRESHOLD) {
                best_error = error;
                bad_epochs = 0;
            }
            if let Some(plateau) = self.plateau.filter(|plateau| bad_epochs > plateau.patience) {
                factor *= plateau.factor;
                bad_epochs = 0;
            }
        }
        let end = self.early_stop.map(|epochs| best_epoch + 1 + epochs);
        ScheduleState {
            epochs: self.epochs.min(end.unwrap_or(usize::MAX)),
            lr_factor: factor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{StoredMetrics, ValidationScores};

    /// The schedule's state after each of these validations, given as correlation and MAE.
    fn schedule_states(stage: &Stage, scores: &[(f64, f64)]) -> Vec<ScheduleState> {
        let entry = |&(corr, mae): &(f64, f64)| EpochRecord {
            epoch: 0,
            train: Default::default(),
            train_time: 0.0,
            valid: Some(ValidationScores {
                average: StoredMetrics {
                    corr: Some(corr),
                    mae: Some(mae),
                    ..StoredMetrics::default()
                },
                ..ValidationScores::default()
            }),
            stage: None,
        };
        let history: Vec<_> = scores.iter().map(entry).collect();
        (1..=history.len())
            .map(|count| stage.schedule_state(&history[..count]))
            .collect()
    }

    #[test]
    fn a_stage_ends_some_epochs_after_its_first_best_or_at_its_limit() {
        let stage = Stage {
            early_stop: Some(2),
            ..Stage::new(6, 1, 1.0)
        };
        let scores = [0.1, 0.3, 0.3, 0.4, 0.5].map(|corr| (corr, 1.0));
        let ends = schedule_states(&stage, &scores)
            .into_iter()
            .map(|schedule_state| schedule_state.epochs);
        assert_eq!(Vec::from_iter(ends), [3, 4, 4, 6, 6]);
    }

    #[test]
    fn the_rate_falls_after_more_bad_epochs_than_the_patience() {
        let plateau = Some(Plateau {
            patience: 1,
            factor: 0.5,
        });
        let stage = Stage {
            plateau,
            ..Stage::new(9, 1, 1.0)
        };
        let scores = [1.0, 0.99995, 1.1, 1.0, 0.9, 0.95, 0.95].map(|mae| (0.0, mae));
        let factors = schedule_states(&stage, &scores)
            .into_iter()
            .map(|schedule_state| schedule_state.lr_factor);
        assert_eq!(
            Vec::from_iter(factors),
            [1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.25]
        );
    }
}
