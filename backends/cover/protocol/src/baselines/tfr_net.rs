//! TFR-Net's settings, from the MMSA toolkit. CH-SIMSv2 and IEMOCAP borrow those of CH-SIMS.

use super::declare::*;
use anyhow::{Result, ensure};

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// TFR-Net (Yuan et al., 2021). Undocumented parameters mean the same as in
    /// [`super::mult::Mult`].
    pub struct TfrNet {
        width: usize = COUNT => [30],
        heads: usize = COUNT => [6],
        levels: usize = COUNT => [3, 3, 2, 2, 2],
        kernel_t: usize = COUNT => [1],
        kernel_a: usize = COUNT => [5],
        kernel_v: usize = COUNT => [3],
        /// The heads of the generator, whose channels are the frames.
        temporal_heads: usize = COUNT => [25],
        gru_width_t: usize = COUNT => [36],
        gru_width_a: usize = COUNT => [20],
        gru_width_v: usize = COUNT => [48],
        gru_layers: usize = COUNT => [3],
        head_width: usize = COUNT => [128],
        attention_dropout: f64 = BelowOne => [0.2],
        attention_dropout_a: f64 = BelowOne => [0.1],
        attention_dropout_v: f64 = BelowOne => [0.0],
        text_dropout: f64 = BelowOne => [0.2],
        embed_dropout: f64 = BelowOne => [0.2, 0.2, 0.1, 0.1, 0.1],
        relu_dropout: f64 = BelowOne => [0.2, 0.2, 0.0, 0.0, 0.0],
        residual_dropout: f64 = BelowOne => [0.2],
        fusion_dropout: f64 = BelowOne => [0.2],
        head_dropout: f64 = BelowOne => [0.0, 0.0, 0.1, 0.1, 0.1],
        /// The weights of the three reconstructions.
        lambda_rec_t: f64 = NonNegative => [5.0, 5e-6, 1.0, 1.0, 1.0],
        lambda_rec_a: f64 = NonNegative => [2.0, 2e-6, 0.01, 0.01, 0.01],
        lambda_rec_v: f64 = NonNegative => [20.0, 2e-5, 1e-4, 1e-4, 1e-4],
        /// The weight of the central moment discrepancy within a reconstruction.
        lambda_cmd: f64 = NonNegative => [5.0],
        batch: usize = COUNT => [24, 24, 16, 16, 16],
        epochs: usize = COUNT => [NO_LIMIT],
        lr: f64 = Positive => [1e-3, 2e-3, 2e-3, 2e-3, 2e-3],
        weight_decay: f64 = NonNegative => [1e-3],
        accumulate: usize = COUNT => [4],
        grad_clip: f64 = NonNegative => [0.8],
        plateau: usize = COUNT => [5, 5, 10, 10, 10],
        plateau_factor: f64 = Positive => [0.1],
        early_stop: usize = COUNT => [6],
    }
}

impl Settings for TfrNet {
    const NAME: &str = "tfr_net";
    const TITLE: &str = "TFR-Net";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 659;
    const READS_HIDDEN: bool = true;
    const PREFERS_CPU: bool = true;
    const UPDATES_EACH_BATCH: bool = true;

    fn check(&self, frames: usize) -> Result<()> {
        ensure!(
            [self.kernel_t, self.kernel_a, self.kernel_v]
                .iter()
                .all(|kernel| kernel % 2 == 1),
            "`kernel_t`, `kernel_a` and `kernel_v` must be odd, to keep the number of frames"
        );
        ensure!(
            self.batch > 1,
            "`batch` is 1, and batch norm needs two samples"
        );
        check_divides(("temporal_heads", self.temporal_heads), ("frames", frames))?;
        check_encoder(self.width, self.heads)
    }
}
