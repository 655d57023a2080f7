//! What a method says about each stage of its training.

use nn::parameters::Layout;
use nn::training::{Clip, Decay, Optimiser, Pace, Part};
use serde_json::Value;

/// A relative gain in validation MAE smaller than this does not end a plateau.
const PLATEAU_THRESHOLD: f64 = 1e-4;

/// The rate is multiplied by `factor` when validation MAE has not improved for more than
/// `patience` epochs in a row.
#[derive(Clone, Copy, Debug)]
pub struct Plateau {
    pub patience: usize,
    pub factor: f64,
}

/// When the weights move. Gradients are summed over groups of batches, which restart each epoch.
#[derive(Clone, Copy, Debug)]
pub enum Updates {
    /// Once after each group of this many. An unfinished group is discarded.
    After(usize),
    /// After every batch, by the sum so far, and once more after each group of this many.
    AlsoAfter(usize),
}

/// What a stage takes over from the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The best weights, with a new optimiser.
    Best,
    /// The last weights and the optimiser. The stage before is then not validated.
    Last,
}

/// One stage. Batches are shuffled in each epoch, and the short last one is kept.
pub struct Stage {
    pub epochs: usize,
    pub batch: usize,
    /// A last batch of fewer samples than this is skipped.
    pub least_batch: usize,
    /// The learning rate of each of the stage's epochs, counted from 0.
    pub lr: Box<dyn Fn(usize) -> f64 + Send + Sync>,
    pub plateau: Option<Plateau>,
    /// The stage ends this many epochs after its best one.
    pub early_stop: Option<usize>,
    pub beta1: f64,
    pub decay: Decay,
    pub clip: Clip,
    pub updates: Updates,
    /// The clipping group of the tensor with this name in this epoch. A tensor without one gets no
    /// gradient, no decay and no step count.
    pub group: fn(&str, usize) -> Option<usize>,
    /// Whether it is trained and validated on complete samples, whatever their patterns.
    pub complete: bool,
    pub start: Start,
}

impl Stage {
    /// Plain Adam on every tensor after every batch, at a constant rate.
    pub fn new(epochs: usize, batch: usize, lr: f64) -> Self {
        Self {
            epochs,
            batch,
            least_batch: 1,
            lr: Box::new(move |_| lr),
            plateau: None,
            early_stop: None,
            beta1: 0.9,
            decay: Decay::Decoupled(0.0),
            clip: Clip::Value(0.0),
            updates: Updates::After(1),
            group: |_, _| Some(0),
            complete: false,
            start: Start::Best,
        }
    }

    /// The optimiser of batch `step` of an epoch's `steps`.
    pub fn optimiser(&self, layout: &Layout, epoch: usize, step: usize, steps: usize) -> Optimiser {
        let (always, size) = match self.updates {
            Updates::After(size) => (0, size),
            Updates::AlsoAfter(size) => (1, size),
        };
        let ends_group = (step + 1).is_multiple_of(size);
        Optimiser {
            beta1: self.beta1,
            decay: self.decay,
            clip: self.clip,
            ema: 0.0,
            parts: self.parts(layout, epoch),
            updates: always + usize::from(ends_group),
            keep_sum: !ends_group && step + 1 < steps,
        }
    }

    pub(super) fn parts(&self, layout: &Layout, epoch: usize) -> Vec<Part> {
        let part = |(name, range)| Part {
            range,
            group: (self.group)(name, epoch),
        };
        layout.stretches().map(part).collect()
    }

    /// What follows from the stage's entries of the history so far.
    pub fn pace(&self, history: &[Value]) -> Pace {
        let (mut best_epoch, mut best_score) = (0, f64::NEG_INFINITY);
        let (mut least_error, mut bad_epochs, mut factor) = (f64::INFINITY, 0, 1.0);
        for (epoch, entry) in history.iter().enumerate() {
            let [score, error] = ["Corr", "MAE"]
                .map(|metric| entry["valid"]["Avg"][metric].as_f64().unwrap_or(f64::NAN));
            if score > best_score {
                (best_epoch, best_score) = (epoch, score);
            }
            bad_epochs += 1;
            if error < least_error * (1.0 - PLATEAU_THRESHOLD) {
                (least_error, bad_epochs) = (error, 0);
            }
            if let Some(plateau) = self.plateau.filter(|plateau| bad_epochs > plateau.patience) {
                (factor, bad_epochs) = (factor * plateau.factor, 0);
            }
        }
        let end = self.early_stop.map(|epochs| best_epoch + 1 + epochs);
        Pace {
            epochs: self.epochs.min(end.unwrap_or(usize::MAX)),
            factor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// The pace after each of these validations.
    fn paces(stage: &Stage, scores: &[(f64, f64)]) -> Vec<Pace> {
        let entry =
            |(corr, mae): &(f64, f64)| json!({ "valid": { "Avg": { "Corr": corr, "MAE": mae } } });
        let history: Vec<_> = scores.iter().map(entry).collect();
        (1..=history.len())
            .map(|count| stage.pace(&history[..count]))
            .collect()
    }

    #[test]
    fn a_stage_ends_some_epochs_after_its_first_best_or_at_its_limit() {
        let stage = Stage {
            early_stop: Some(2),
            ..Stage::new(6, 1, 1.0)
        };
        let scores = [0.1, 0.3, 0.3, 0.4, 0.5].map(|corr| (corr, 1.0));
        let ends = paces(&stage, &scores).into_iter().map(|pace| pace.epochs);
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
        let factors = paces(&stage, &scores).into_iter().map(|pace| pace.factor);
        assert_eq!(
            Vec::from_iter(factors),
            [1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.25]
        );
    }
}
