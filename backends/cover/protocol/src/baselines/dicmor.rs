//! DiCMoR's settings. Its authors give those of MOSI and MOSEI, and the other corpora borrow MOSI's.

use super::declare::*;
use anyhow::{Result, ensure};

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// DiCMoR (Wang, Cui and Li, 2023).
    pub struct Dicmor {
        width: usize = COUNT => [32, 64, 32, 32, 32],
        heads: usize = COUNT => [8],
        /// The layers of a cross encoder.
        levels: usize = COUNT => [4, 6, 4, 4, 4],
        /// The kernel size of the three input projections.
        kernel: usize = COUNT => [5],
        /// The number of coupling layers in each flow.
        flow_steps: usize = COUNT => [32],
        flow_hidden: usize = COUNT => [64],
        refiner_blocks: usize = COUNT => [20],
        /// The reduction ratio of a refiner's channel attention.
        refiner_reduction: usize = COUNT => [16],
        /// The attention dropout in the self encoders, and in the cross encoders that read text.
        attention_dropout: f64 = BelowOne => [0.3, 0.2, 0.3, 0.3, 0.3],
        attention_dropout_a: f64 = BelowOne => [0.2, 0.0, 0.2, 0.2, 0.2],
        attention_dropout_v: f64 = BelowOne => [0.0],
        text_dropout: f64 = BelowOne => [0.5, 0.2, 0.5, 0.5, 0.5],
        embed_dropout: f64 = BelowOne => [0.2, 0.0, 0.2, 0.2, 0.2],
        relu_dropout: f64 = BelowOne => [0.0],
        residual_dropout: f64 = BelowOne => [0.0],
        head_dropout: f64 = BelowOne => [0.5, 0.2, 0.5, 0.5, 0.5],
        /// The weight of the flow and reconstruction losses.
        recovery_weight: f64 = NonNegative => [0.1],
        batch: usize = COUNT => [4, 16, 4, 4, 4],
        stage1_epochs: usize = COUNT => [100],
        stage2_epochs: usize = COUNT => [100],
        stage1_lr: f64 = Positive => [1e-4],
        /// The learning rate of the second stage.
        lr: f64 = Positive => [1e-4],
        /// The number of batches whose gradients are summed for one update.
        accumulate: usize = COUNT => [8],
        /// The value at which each element of the summed gradient is clipped; 0 for no clipping.
        grad_clip: f64 = NonNegative => [0.6],
        /// The patience of the plateau scheduler, in epochs without a better validation MAE.
        plateau: usize = COUNT => [5],
        plateau_factor: f64 = Positive => [0.5],
        /// A stage ends this many epochs after its best one.
        early_stop: usize = COUNT => [10],
    }
}

impl Settings for Dicmor {
    const NAME: &str = "dicmor";
    const TITLE: &str = "DiCMoR";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 900;
    const READS_HIDDEN: bool = true;
    const PREFERS_CPU: bool = true;

    fn check(&self, frames: usize) -> Result<()> {
        projected_steps(frames, self.kernel)?;
        check_encoder(self.width, self.heads)?;
        check_refiner(self.width, self.refiner_reduction)
    }
}

/// The number of steps that an unpadded projection leaves. Fails if it leaves none.
pub(super) fn projected_steps(frames: usize, kernel: usize) -> Result<usize> {
    ensure!(
        kernel <= frames,
        "`frames` is {frames}, and `kernel` needs {kernel}"
    );
    Ok(frames + 1 - kernel)
}

/// Checks that a refiner's channel attention has at least one channel.
pub(super) fn check_refiner(width: usize, reduction: usize) -> Result<()> {
    ensure!(
        reduction <= 2 * width,
        "`refiner_reduction` is {reduction}, which is more than twice `width`, {width}"
    );
    Ok(())
}
