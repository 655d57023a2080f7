//! MulT's settings, from the MMSA toolkit. IEMOCAP borrows those of CH-SIMS.

use super::declare::*;
use anyhow::{Result, ensure};

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// MulT (Tsai et al., 2019).
    pub struct Mult {
        width: usize = COUNT => [50, 30, 50, 30, 50],
        heads: usize = COUNT => [10, 6, 10, 6, 10],
        /// The layers of a cross encoder.
        levels: usize = COUNT => [4, 4, 2, 4, 2],
        kernel_t: usize = COUNT => [5],
        kernel_a: usize = COUNT => [5, 1, 1, 3, 1],
        kernel_v: usize = COUNT => [5, 3, 1, 1, 1],
        /// Whether the encoders add a positional encoding.
        positions: bool = Bool => [true],
        /// The attention dropout in the self encoders, and in the cross encoders that read text.
        attention_dropout: f64 = BelowOne => [0.3, 0.4, 0.2, 0.1, 0.2],
        attention_dropout_a: f64 = BelowOne => [0.2, 0.0, 0.1, 0.2, 0.1],
        attention_dropout_v: f64 = BelowOne => [0.0],
        text_dropout: f64 = BelowOne => [0.5, 0.3, 0.3, 0.5, 0.3],
        embed_dropout: f64 = BelowOne => [0.2, 0.0, 0.1, 0.2, 0.1],
        relu_dropout: f64 = BelowOne => [0.0, 0.0, 0.0, 0.1, 0.0],
        residual_dropout: f64 = BelowOne => [0.0, 0.0, 0.2, 0.0, 0.2],
        head_dropout: f64 = BelowOne => [0.5, 0.5, 0.1, 0.3, 0.1],
        batch: usize = COUNT => [16, 4, 16, 16, 16],
        epochs: usize = COUNT => [NO_LIMIT],
        lr: f64 = Positive => [2e-3, 5e-4, 2e-3, 5e-4, 2e-3],
        /// The number of batches whose gradients are summed for one update.
        accumulate: usize = COUNT => [8],
        /// The value at which each element of the summed gradient is clipped; 0 for no clipping.
        grad_clip: f64 = NonNegative => [0.6, 0.6, 0.6, 1.0, 0.6],
        /// The patience of the plateau scheduler, in epochs without a better validation MAE.
        plateau: usize = COUNT => [5, 20, 10, 10, 10],
        plateau_factor: f64 = Positive => [0.1],
        /// Training ends this many epochs after the best one.
        early_stop: usize = COUNT => [8],
    }
}

impl Settings for Mult {
    const NAME: &str = "mult";
    const TITLE: &str = "MulT";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 219;
    const READS_HIDDEN: bool = false;
    const PREFERS_CPU: bool = true;

    fn check(&self, frames: usize) -> Result<()> {
        let kernel = self.kernel_t.max(self.kernel_a).max(self.kernel_v);
        ensure!(
            kernel <= frames,
            "`frames` is {frames}, and the widest kernel needs {kernel}"
        );
        check_encoder(self.width, self.heads)
    }
}
