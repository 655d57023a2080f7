//! MISA's settings, from the MMSA toolkit. IEMOCAP borrows those of CH-SIMS.

use super::declare::*;
use anyhow::Result;

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// MISA (Hazarika et al., 2020).
    pub struct Misa {
        width: usize = COUNT => [128, 128, 128, 64, 128],
        heads: usize = COUNT => [2],
        /// The hidden width of the transformer layer.
        feed_forward: usize = COUNT => [2048],
        /// The probability of the transformer layer's four dropouts.
        fusion_dropout: f64 = BelowOne => [0.1],
        head_dropout: f64 = BelowOne => [0.2, 0.5, 0.0, 0.5, 0.0],
        lambda_diff: f64 = NonNegative => [0.1, 0.3, 0.3, 0.5, 0.3],
        lambda_sim: f64 = NonNegative => [0.3, 0.8, 1.0, 1.0, 1.0],
        lambda_recon: f64 = NonNegative => [1.0, 1.0, 0.8, 0.5, 0.8],
        batch: usize = COUNT => [16, 64, 64, 16, 64],
        epochs: usize = COUNT => [NO_LIMIT],
        lr: f64 = Positive => [1e-4],
        /// The number of batches whose gradients are summed for one update.
        accumulate: usize = COUNT => [2],
        /// The value at which each element of the summed gradient is clipped; 0 for no clipping.
        grad_clip: f64 = NonNegative => [0.8, 0.8, 1.0, 0.8, 1.0],
        /// Training ends this many epochs after the best one.
        early_stop: usize = COUNT => [8],
    }
}

impl Settings for Misa {
    const NAME: &str = "misa";
    const TITLE: &str = "MISA";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 219;
    const READS_HIDDEN: bool = false;
    const PREFERS_CPU: bool = true;

    fn check(&self, _: usize) -> Result<()> {
        check_divides(("heads", self.heads), ("width", self.width))
    }
}
