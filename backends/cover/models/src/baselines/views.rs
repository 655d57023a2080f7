//! Deduplicating inputs. Before the first dropout, all rows that lack a modality give the same
//! result for it, and a row that has it gives the same result under every pattern.

use super::{Batch, RowView};
use cover_protocol::modality::{Modality, ModalityMask};
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::operations::rows::select_sequences;

/// The modalities' names in most of the baselines' tensor names.
pub const NAMES: [&str; 3] = ["text", "audio", "vision"];

/// The row of a batch whose features are read, or `None` for zeros.
pub type Source = Option<usize>;

/// The inputs of one forward pass: rows of a batch, each under a modality mask.
pub struct Views(Vec<RowView>);

impl Views {
    /// Each row under its own mask.
    pub fn from_batch(batch: &Batch) -> Self {
        Self(RowView::from_batch(batch))
    }

    /// Every row under each of `patterns`, ordered by pattern.
    pub fn for_patterns(batch: &Batch, patterns: &[ModalityMask]) -> Self {
        Self(RowView::for_patterns(batch, patterns))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// For each view, where its features of a modality come from.
    pub fn sources(&self, modality: Modality) -> Vec<Source> {
        let source = |view: &RowView| view.mask.has(modality).then_some(view.row);
        self.0.iter().map(source).collect()
    }
}

/// Results that were computed once for each distinct input.
pub struct Deduplicated<K> {
    inputs: Vec<K>,
    results: Matrix,
}

impl<K: Ord + Copy> Deduplicated<K> {
    /// Calls `compute` with the distinct `inputs`. It must return the same number of rows for each.
    pub fn new(inputs: &[K], compute: impl FnOnce(&[K]) -> Matrix) -> Self {
        let mut inputs = inputs.to_vec();
        inputs.sort_unstable();
        inputs.dedup();
        Self {
            results: compute(&inputs),
            inputs,
        }
    }

    /// The results for these inputs, in order. The gradients of a repeated input add up.
    pub fn pick(&self, ctx: &ForwardCtx, inputs: &[K]) -> Matrix {
        let index = |input| self.inputs.binary_search(input).expect("a computed input");
        let indices = inputs.iter().map(index);
        select_sequences(ctx, self.results.clone(), self.inputs.len(), indices)
    }
}

/// Equivalent to `compute(inputs)`, but computes each distinct input once.
pub fn compute_deduplicated<K: Ord + Copy>(
    ctx: &ForwardCtx,
    inputs: &[K],
    compute: impl FnOnce(&[K]) -> Matrix,
) -> Matrix {
    Deduplicated::new(inputs, compute).pick(ctx, inputs)
}
