//! MPLMM's settings. Its authors use one set for every corpus and both stages.

use super::declare::*;
use anyhow::Result;

// Each field is `name: type = allowed values => [preset]`.
settings! {
    /// MPLMM (Guo, Jin and Zhao, 2024).
    pub struct Mplmm {
        /// The width of the backbone and of the prompts.
        width: usize = COUNT => [30],
        heads: usize = COUNT => [5],
        /// The layers of a cross encoder.
        levels: usize = COUNT => [5],
        prompt_length: usize = COUNT => [16],
        /// The attention dropout in all nine encoders.
        attention_dropout: f64 = BelowOne => [0.1],
        /// The dropout on the encoders' inputs and on the text's features.
        embed_dropout: f64 = BelowOne => [0.25],
        relu_dropout: f64 = BelowOne => [0.1],
        residual_dropout: f64 = BelowOne => [0.1],
        head_dropout: f64 = BelowOne => [0.1],
        batch: usize = COUNT => [64],
        stage1_epochs: usize = COUNT => [40],
        stage2_epochs: usize = COUNT => [40],
        stage1_lr: f64 = Positive => [1e-3],
        /// The learning rate of the second stage.
        lr: f64 = Positive => [1e-3],
        /// The maximum norm of the whole gradient; 0 for no clipping.
        grad_clip: f64 = NonNegative => [0.8],
        /// The patience of the plateau scheduler, in epochs without a better validation MAE.
        plateau: usize = COUNT => [10],
        plateau_factor: f64 = Positive => [0.1],
    }
}

impl Settings for Mplmm {
    const NAME: &str = "mplmm";
    const TITLE: &str = "MPLMM";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 1667;
    const READS_HIDDEN: bool = true;

    fn check(&self, _: usize) -> Result<()> {
        check_encoder(self.width, self.heads)
    }
}
