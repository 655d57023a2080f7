//! LNLN's settings, from its authors. CH-SIMSv2 borrows those of CH-SIMS, and IEMOCAP of MOSEI.

use super::declare::*;
use anyhow::Result;

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// LNLN (Zhang et al., 2024).
    pub struct Lnln {
        width: usize = COUNT => [128],
        heads: usize = COUNT => [8],
        /// The width of each attention head, except in the hyper layers, whose heads divide
        /// `width`.
        attention_width: usize = COUNT => [64],
        /// The number of tokens that each modality is condensed to.
        tokens: usize = COUNT => [8],
        /// The layers of each stack. There is one hyper layer more.
        levels: usize = COUNT => [2],
        fusion_levels: usize = COUNT => [2, 4, 4, 4, 4],
        discriminator_width: usize = COUNT => [64],
        lambda_completeness: f64 = NonNegative => [0.9],
        lambda_adversarial: f64 = NonNegative => [0.8, 0.8, 0.6, 0.6, 0.8],
        lambda_recon: f64 = NonNegative => [0.1],
        batch: usize = COUNT => [64],
        epochs: usize = COUNT => [200],
        /// The peak learning rate.
        lr: f64 = Positive => [1e-4],
        /// The fraction of the epochs over which the learning rate rises from 0.
        warmup_share: f64 = Fraction => [0.1],
        weight_decay: f64 = NonNegative => [1e-4],
    }
}

impl Lnln {
    /// The epochs over which the learning rate rises.
    pub fn warmup_epochs(&self) -> usize {
        (self.epochs as f64 * self.warmup_share).round() as usize
    }
}

impl Settings for Lnln {
    const NAME: &str = "lnln";
    const TITLE: &str = "LNLN";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 512;
    const READS_HIDDEN: bool = true;

    fn check(&self, _: usize) -> Result<()> {
        check_divides(("heads", self.heads), ("width", self.width))
    }
}
