//! Estimates of the decoder's memory and arithmetic.

use super::Decoder;
use crate::Backend;

/// The bytes that the allocator holds for each byte in use, because pages are not filled to the
/// end.
const SLACK: f64 = 1.03;

impl Decoder {
    /// The fewest layers to recompute so that a training step over `rows` tokens fits in `bytes`.
    /// If no number is enough, returns all layers, and the allocation may still fail.
    pub fn layers_to_recompute(&self, backend: &Backend, rows: usize, bytes: u64) -> usize {
        let config = &self.config;
        let heads = self.heads();
        let hidden = config.hidden_size;
        let attended = heads.queries * heads.width;
        let input = 2 * hidden;
        let saved = heads.packed_width()
            + attended
            + hidden
            + 2 * config.intermediate_size
            + 4 * self.lora.rank
            + 2 * heads.queries;
        // The gradients that are alive within one layer. A recomputed layer needs no room of its
        // own, because the saved activations of all later layers have been freed by then.
        let working =
            3 * hidden + (3 * config.intermediate_size).max(5 * attended + heads.packed_width());
        let per_row = (bytes as f64 / SLACK) as usize / rows / backend.dtype.size();
        let kept = per_row.saturating_sub(config.layers * input + working) / saved;
        config.layers.saturating_sub(kept)
    }

    /// The floating-point operations per token in the frozen matmuls, for one direction.
    pub fn flops_per_token(&self) -> u64 {
        let config = &self.config;
        let heads = self.heads();
        let per_layer =
            heads.packed_width() + heads.queries * heads.width + 3 * config.intermediate_size;
        (2 * config.layers * config.hidden_size * per_layer) as u64
    }
}
