//! An epoch of a training split, in batches. With one seed, every method meets the same samples
//! with the same patterns in the same order.

use cover_protocol::corpus::Split;
use cover_protocol::masks;
use cover_protocol::pattern::Key;
use nn::draws::Draws;
use nn::training::Lesson;

/// The numbers below `count` in a random order.
pub fn permutation(draws: Draws, count: usize) -> Vec<usize> {
    masks::RandomState::new(draws.seed_u32()).permutation(count)
}

/// A batch's patterns, and its place in the training.
pub struct Visit {
    pub keys: Vec<Key>,
    pub epoch: usize,
    pub step: usize,
    /// The steps of its epoch.
    pub steps: usize,
    pub draws: Draws,
}

pub struct Epoch {
    number: usize,
    draws: Draws,
    order: Vec<usize>,
    keys: Vec<Key>,
}

impl Epoch {
    /// A stage before a method's last has an order and draws of its own.
    pub fn new(train: &Split, seed: u64, number: usize, early_stage: Option<usize>) -> Self {
        let draws = Draws::new(seed).nth("epoch", number);
        let draws = early_stage.map_or(draws, |stage| draws.nth("stage", stage));
        let order = permutation(draws.of("order"), train.len());
        Self {
            keys: masks::of_visits(train, &order, seed, number),
            number,
            draws,
            order,
        }
    }

    /// Gives every sample all modalities.
    pub fn complete(&mut self) {
        self.keys.fill(Key::TAV);
    }

    /// Batches of `size`, and a last one if it has at least `least` samples. `lr` is told the step.
    pub fn lessons(
        &self,
        size: usize,
        least: usize,
        lr: impl Fn(usize) -> f64,
    ) -> Vec<Lesson<Visit>> {
        let batches = (self.order.chunks(size).zip(self.keys.chunks(size)))
            .filter(|(samples, _)| samples.len() >= least);
        let steps = batches.clone().count();
        let lesson = |(step, (samples, keys)): (usize, (&[usize], &[Key]))| Lesson {
            samples: samples.to_vec(),
            lr: lr(step),
            detail: Visit {
                keys: keys.to_vec(),
                epoch: self.number,
                step,
                steps,
                draws: self.draws.nth("step", step),
            },
        };
        batches.enumerate().map(lesson).collect()
    }
}
