//! Dividing a split into batches for evaluation.

use anyhow::Result;
use cover_protocol::corpus::Split;
use nn::training::Callbacks;
use std::ops::Range;

/// The samples that are predicted at once. They do not interact, so this only trades memory for
/// speed.
const BATCH_SIZE: usize = 32;

/// The sample indices of each batch, for this many samples.
pub fn batches(samples: usize) -> impl Iterator<Item = Range<usize>> {
    (0..samples)
        .step_by(BATCH_SIZE)
        .map(move |start| start..samples.min(start + BATCH_SIZE))
}

/// Calls `evaluate` with the sample indices of each batch. Checks for an interruption before each.
pub fn for_each_batch(
    split: &Split,
    callbacks: &Callbacks,
    mut evaluate: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    for batch in batches(split.len()) {
        callbacks.check_interrupt()?;
        evaluate(&Vec::from_iter(batch))?;
    }
    Ok(())
}
