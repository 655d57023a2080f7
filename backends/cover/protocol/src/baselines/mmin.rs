//! MMIN's settings. IEMOCAP uses those of MMIN's authors, and the other corpora use those that
//! CIF-MMIN has for MOSI. The exception is the head, whose widths are MMIN's 128 and 128 on every
//! corpus, not CIF-MMIN's 128 and 64.

use super::declare::*;
use anyhow::{Result, ensure};

/// The kernel sizes of the text's convolutions.
pub const KERNELS: [usize; 3] = [3, 4, 5];

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// MMIN (Zhao et al., 2021). The first stage trains the teacher, the second the student.
    pub struct Mmin {
        /// The width of each modality's embedding.
        width: usize = COUNT => [128],
        /// The output channels of each of the text's convolutions.
        text_channels: usize = COUNT => [128],
        /// An autoencoder block narrows to these three widths in turn.
        block_width_1: usize = COUNT => [256],
        block_width_2: usize = COUNT => [128],
        block_width_3: usize = COUNT => [64],
        blocks: usize = COUNT => [5],
        head_width_1: usize = COUNT => [128],
        head_width_2: usize = COUNT => [128],
        /// Whether the cycle-consistency pass reuses the forward pass's autoencoder.
        shared_cycle: bool = Bool => [true, true, true, true, false],
        text_dropout: f64 = BelowOne => [0.5],
        lambda_imagine: f64 = NonNegative => [2.0, 2.0, 2.0, 2.0, 4.0],
        lambda_cycle: f64 = NonNegative => [0.5, 0.5, 0.5, 0.5, 2.0],
        batch: usize = COUNT => [64, 64, 64, 64, 128],
        lr: f64 = Positive => [2e-4],
        stage1_epochs: usize = COUNT => [40, 40, 40, 40, 20],
        /// The final fraction of the stage, over which the learning rate decays.
        stage1_decay_share: f64 = Fraction => [0.25, 0.25, 0.25, 0.25, 0.5],
        stage1_beta1: f64 = BelowOne => [0.9],
        stage1_head_dropout: f64 = BelowOne => [0.3],
        /// The maximum gradient norm of each submodule; 0 for no clipping.
        stage1_grad_clip: f64 = NonNegative => [0.5],
        stage2_epochs: usize = COUNT => [40, 40, 40, 40, 60],
        stage2_decay_share: f64 = Fraction => [0.25, 0.25, 0.25, 0.25, 0.5],
        stage2_beta1: f64 = BelowOne => [0.5],
        stage2_head_dropout: f64 = BelowOne => [0.5],
        stage2_grad_clip: f64 = NonNegative => [1.0],
    }
}

impl Settings for Mmin {
    const NAME: &str = "mmin";
    const TITLE: &str = "MMIN";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 482;
    const READS_HIDDEN: bool = true;
    const PREFERS_CPU: bool = true;

    fn check(&self, frames: usize) -> Result<()> {
        let [.., kernel] = KERNELS;
        ensure!(
            kernel <= frames,
            "`frames` is {frames}, and the text's widest kernel needs {kernel}"
        );
        Ok(())
    }
}
