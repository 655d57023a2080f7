//! How many layers a step must recompute to fit the device.

use super::Decoder;
use crate::Backend;

/// What an allocator holds for each byte in use, with the ends of its pages left empty.
const SLACK: f64 = 1.03;

impl Decoder {
    /// The fewest layers to recompute so that a pass over `rows` rows fits in `bytes`. If none
    /// is enough it is all of them, and the device has the last word.
    pub fn recomputation(&self, backend: &Backend, rows: usize, bytes: u64) -> usize {
        let (config, heads) = (&self.config, self.heads());
        let (hidden, attended) = (config.hidden_size, heads.queries * heads.width);
        let input = 2 * hidden;
        let saved = heads.packed_width()
            + attended
            + hidden
            + 2 * config.intermediate_size
            + 4 * self.lora.rank
            + 2 * heads.queries;
        // The gradients that are alive within a layer. A recomputed layer takes the place of a kept
        // one, since all of those are freed before it.
        let working =
            3 * hidden + (3 * config.intermediate_size).max(5 * attended + heads.packed_width());
        let per_row = (bytes as f64 / SLACK) as usize / rows / backend.dtype.size();
        let kept = per_row.saturating_sub(config.layers * input + working) / saved;
        config.layers.saturating_sub(kept)
    }

    /// The multiplications and additions of a row's way through the frozen matrices, one way.
    pub fn operations_per_token(&self) -> u64 {
        let (config, heads) = (&self.config, self.heads());
        let per_layer =
            heads.packed_width() + heads.queries * heads.width + 3 * config.intermediate_size;
        (2 * config.layers * config.hidden_size * per_layer) as u64
    }
}
