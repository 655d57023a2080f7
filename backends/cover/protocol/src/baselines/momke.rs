//! MoMKE's settings, from its authors. CH-SIMS and CH-SIMSv2 borrow those of MOSI.

use super::declare::*;
use anyhow::Result;

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// MoMKE (Xu et al., 2024). The first stage trains each expert on its own modality.
    pub struct Momke {
        width: usize = COUNT => [256],
        heads: usize = COUNT => [2],
        /// The layers of an expert.
        levels: usize = COUNT => [4],
        dropout: f64 = BelowOne => [0.5],
        batch: usize = COUNT => [32, 32, 32, 32, 16],
        stage1_epochs: usize = COUNT => [150, 50, 150, 150, 100],
        stage2_epochs: usize = COUNT => [150, 50, 150, 150, 100],
        lr: f64 = Positive => [1e-4],
        /// The L2 penalty: the weights times this are added to their gradient.
        weight_decay: f64 = NonNegative => [1e-5],
    }
}

impl Settings for Momke {
    const NAME: &str = "momke";
    const TITLE: &str = "MoMKE";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 822;
    const READS_HIDDEN: bool = true;

    fn check(&self, _: usize) -> Result<()> {
        check_divides(("heads", self.heads), ("width", self.width))
    }
}
