//! The learning rate and the gate scale of each training step.

use std::f64::consts::PI;

/// The learning-rate schedule and the gate's warm-up of one training.
///
/// An epoch drops its last partial batch, yet both schedules count that batch, as the authors'
/// code does. So the learning rate never quite reaches its floor, and the gate scale skips a value
/// between epochs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    /// The size of the training split.
    pub samples: usize,
    /// Samples per step; at least 1.
    pub batch: usize,
    /// The number of epochs.
    pub epochs: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// Epochs over which the learning rate rises.
    pub warmup_epochs: f64,
    /// The fraction of `lr` that the cosine decays towards.
    pub lr_floor: f64,
    /// Epochs over which the gate scale rises from 0 to 1.
    pub gate_warmup: f64,
}

impl Schedule {
    /// The number of steps in an epoch, without the last partial batch.
    pub fn steps_per_epoch(&self) -> usize {
        self.samples / self.batch
    }

    fn batches_per_epoch(&self) -> f64 {
        self.samples.div_ceil(self.batch) as f64
    }

    /// The learning rate at a step of an epoch, both counted from 0.
    pub fn lr(&self, epoch: usize, step: usize) -> f64 {
        let update = (epoch * self.steps_per_epoch() + step) as f64;
        let warmup = self.warmup_epochs * self.batches_per_epoch();
        if update < warmup {
            return self.lr * (update + 1.0) / warmup;
        }
        let total = self.epochs as f64 * self.batches_per_epoch();
        let progress = (update - warmup) / (total - warmup).max(1.0);
        let cosine = 0.5 * (1.0 + (PI * progress).cos());
        self.lr * (self.lr_floor + (1.0 - self.lr_floor) * cosine)
    }

    /// The gate scale γ at a step of an epoch, both counted from 0.
    pub fn gate_scale(&self, epoch: usize, step: usize) -> f64 {
        if self.gate_warmup <= 0.0 {
            return 1.0;
        }
        let batches = self.batches_per_epoch();
        ((epoch as f64 * batches + step as f64) / (self.gate_warmup * batches)).min(1.0)
    }
}
