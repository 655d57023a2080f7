//! Shuffling a training split into batches. With the same seed, every method sees the same samples
//! under the same modality masks in the same order.

use cover_protocol::corpus::Split;
use cover_protocol::masks::{self, RandomState};
use cover_protocol::modality::ModalityMask;
use nn::rng::RngKey;
use nn::training::BatchPlan;

/// A batch's modality masks, its position in the training, and its random key.
pub struct BatchInfo {
    pub masks: Vec<ModalityMask>,
    pub epoch: usize,
    pub step: usize,
    /// The number of steps in the epoch.
    pub steps: usize,
    pub rng: RngKey,
}

/// The order of the samples in one epoch, and the mask of each.
pub struct Epoch {
    number: usize,
    rng: RngKey,
    order: Vec<usize>,
    masks: Vec<ModalityMask>,
}

impl Epoch {
    /// Shuffles `samples` with the epoch's key `rng`. Every sample has all modalities.
    pub fn shuffled(samples: &[usize], rng: RngKey, number: usize) -> Self {
        let mut random = RandomState::new(rng.fold_in("order").seed_u32());
        let permutation = random.permutation(samples.len());
        Self {
            number,
            rng,
            order: permutation
                .into_iter()
                .map(|index| samples[index])
                .collect(),
            masks: vec![ModalityMask::TAV; samples.len()],
        }
    }

    /// Shuffles the whole training split, and draws the masks. `early_stage` is the index of a
    /// stage that is not the method's last, which then has its own order and random streams.
    pub fn new(train: &Split, seed: u64, number: usize, early_stage: Option<usize>) -> Self {
        let mut rng = RngKey::new(seed).fold_in_index("epoch", number);
        if let Some(stage) = early_stage {
            rng = rng.fold_in_index("stage", stage);
        }
        let mut epoch = Self::shuffled(&Vec::from_iter(0..train.len()), rng, number);
        epoch.masks = masks::for_epoch(train, &epoch.order, seed, number);
        epoch
    }

    /// Gives every sample all modalities.
    pub fn unmask(&mut self) {
        self.masks.fill(ModalityMask::TAV);
    }

    /// Batches of `size` samples. The last is dropped if it has fewer than `min_size`. `lr` gives
    /// the learning rate of each step.
    pub fn batches(
        &self,
        size: usize,
        min_size: usize,
        lr: impl Fn(usize) -> f64,
    ) -> Vec<BatchPlan<BatchInfo>> {
        let chunks = self.order.chunks(size).zip(self.masks.chunks(size));
        let chunks = chunks.filter(|(samples, _)| samples.len() >= min_size);
        let steps = chunks.clone().count();
        chunks
            .enumerate()
            .map(|(step, (samples, masks))| BatchPlan {
                samples: samples.to_vec(),
                lr: lr(step),
                detail: BatchInfo {
                    masks: masks.to_vec(),
                    epoch: self.number,
                    step,
                    steps,
                    rng: self.rng.fold_in_index("step", step),
                },
            })
            .collect()
    }
}
