//! IMDer's settings. Its authors give those of MOSI and MOSEI, and the other corpora borrow MOSI's.

use super::declare::*;
use super::dicmor::{check_refiner, projected_steps};
use anyhow::{Result, ensure};

// Each field is `name: type = allowed values => [preset]`. Five presets are for MOSI, MOSEI,
// CH-SIMS, CH-SIMSv2 and IEMOCAP.
settings! {
    /// IMDer (Wang, Li and Cui, 2023).
    pub struct Imder {
        /// The width of the backbone, and of a score network's first level.
        width: usize = COUNT => [32],
        heads: usize = COUNT => [8],
        /// The layers of one of the backbone's cross encoders.
        levels: usize = COUNT => [4, 6, 4, 4, 4],
        /// The kernel size of the three input projections.
        kernel: usize = COUNT => [3],
        score_width2: usize = COUNT => [64],
        score_width3: usize = COUNT => [128],
        score_width4: usize = COUNT => [256],
        score_heads: usize = COUNT => [8],
        /// The layers of each of a score network's encoders.
        score_levels: usize = COUNT => [2],
        /// The number of groups in a score network's first group norm.
        score_first_groups: usize = COUNT => [4],
        /// The number of groups in a score network's other group norms.
        score_groups: usize = COUNT => [32],
        /// The width of the diffusion's time embedding.
        time_width: usize = COUNT => [256],
        /// The diffusion coefficient at time t is this to the power of t.
        noise_base: f64 = Positive => [25.0],
        /// The number of sampler steps that recover one sequence.
        sampler_steps: usize = COUNT => [100],
        refiner_blocks: usize = COUNT => [20],
        /// The reduction ratio of a refiner's channel attention.
        refiner_reduction: usize = COUNT => [16],
        /// The attention dropout in the self encoders, and in the cross encoders that read text.
        attention_dropout: f64 = BelowOne => [0.0],
        attention_dropout_a: f64 = BelowOne => [0.2, 0.0, 0.2, 0.2, 0.2],
        attention_dropout_v: f64 = BelowOne => [0.0],
        text_dropout: f64 = BelowOne => [0.0],
        embed_dropout: f64 = BelowOne => [0.2, 0.0, 0.2, 0.2, 0.2],
        relu_dropout: f64 = BelowOne => [0.0],
        residual_dropout: f64 = BelowOne => [0.0],
        head_dropout: f64 = BelowOne => [0.0],
        /// The weight of the score and reconstruction losses.
        recovery_weight: f64 = NonNegative => [0.1],
        batch: usize = COUNT => [32, 128, 32, 32, 32],
        stage1_epochs: usize = COUNT => [100],
        stage2_epochs: usize = COUNT => [100],
        stage1_lr: f64 = Positive => [1e-4],
        /// The learning rate of the second stage.
        lr: f64 = Positive => [2e-3],
        /// The number of batches whose gradients are summed for one update.
        accumulate: usize = COUNT => [1],
        /// The value at which each element of the summed gradient is clipped; 0 for no clipping.
        grad_clip: f64 = NonNegative => [1.0, 0.6, 1.0, 1.0, 1.0],
        /// The patience of the plateau scheduler, in epochs without a better validation MAE.
        plateau: usize = COUNT => [24, 5, 24, 24, 24],
        plateau_factor: f64 = Positive => [0.5],
        /// A stage ends this many epochs after its best one.
        early_stop: usize = COUNT => [20],
    }
}

impl Imder {
    /// The widths of a score network's levels, from the longest to the shortest.
    pub fn score_widths(&self) -> [usize; 4] {
        [
            self.width,
            self.score_width2,
            self.score_width3,
            self.score_width4,
        ]
    }
}

impl Settings for Imder {
    const NAME: &str = "imder";
    const TITLE: &str = "IMDer";
    const VERSION: u32 = 1;
    const GPU_MIB: u64 = 2364;
    const READS_HIDDEN: bool = true;

    fn check(&self, frames: usize) -> Result<()> {
        let steps = projected_steps(frames, self.kernel)?;
        ensure!(
            steps.is_multiple_of(8),
            "`frames` is {frames} and `kernel` is {}, which leaves {steps} steps; IMDer halves them \
             three times, so it needs a multiple of 8, as from {} frames",
            self.kernel,
            frames + steps.next_multiple_of(8) - steps
        );
        check_encoder(self.width, self.heads)?;
        let keys = ["width", "score_width2", "score_width3", "score_width4"];
        for (key, width) in keys.into_iter().zip(self.score_widths()) {
            ensure!(
                width >= 4 && width.is_multiple_of(2),
                "`{key}` is {width}, and must be even and at least 4"
            );
            check_divides(("score_heads", self.score_heads), (key, width))?;
            check_divides(("score_groups", self.score_groups), (key, width))?;
        }
        let first_groups = ("score_first_groups", self.score_first_groups);
        check_divides(first_groups, ("width", self.width))?;
        ensure!(
            self.time_width.is_multiple_of(2),
            "`time_width` is {}, and sines and cosines need an even number",
            self.time_width
        );
        ensure!(
            self.noise_base > 1.0,
            "`noise_base` is {}, and noise grows only if it is above 1",
            self.noise_base
        );
        ensure!(
            self.sampler_steps >= 2,
            "`sampler_steps` is 1, and the sampler needs a first and a last step"
        );
        check_refiner(self.width, self.refiner_reduction)
    }
}
