//! The demo corpus: synthetic clips with a planted language shortcut.
//!
//! The text is the cleanest signal, but on a few clips it confidently contradicts the audio, the
//! visual features and the label. Audio and visual never mislead, but their features are noisy. So
//! a plain fusion model learns to follow the text, and letting a confident audio or visual
//! prediction override it fixes many conflicts.

use std::path::Path;

use anyhow::Result;

use crate::corpus::{LabelRange, Samples, SplitName};
use crate::masks::RandomState;
use crate::modality::Modality;
use crate::prepare::{RawCorpus, Sequences, write_preprocessed};
use crate::settings::DEMO;
use formats::array::Array;

/// Part of the id of the job that prepares the demo. Raise it after any change to this file.
pub(crate) const VERSION: u32 = 1;
/// The ends of the label scale.
pub const LABEL_RANGE: LabelRange = LabelRange::symmetric(3.0);
/// The sizes of the training, validation and test splits.
pub const SAMPLES: [usize; 3] = [320, 96, 200];
/// The feature widths of text, audio and visual.
pub const DIMS: [usize; 3] = [12, 6, 8];
/// The number of layers of the built-in `demo` backbone.
pub const BACKBONE_LAYERS: usize = 4;

const SEED: u32 = 2026;
/// Steps per clip before resampling, so the clips are the same at any number of frames.
const STEPS: usize = 20;
/// For each split, the text contradicts the label on one clip in this many: rarely enough in
/// training for the shortcut to pay off, and often enough in the test split to measure it.
const CONFLICT_EVERY: [usize; 3] = [20, 20, 5];
/// The bounds of a label's absolute value, which is uniformly distributed.
const LABEL_STRENGTH: [f64; 2] = [0.6, 2.8];
/// The bounds of the absolute value of the text's label in a conflict.
const CONFLICT_STRENGTH: [f64; 2] = [1.8, 2.8];
/// For each modality, the largest relative difference between its unimodal label and the label,
/// outside conflicts.
const JUDGMENT_SPREAD: [f64; 3] = [0.1, 0.3, 0.3];
/// For each modality, the standard deviation of a clip's signal around its unimodal label. This
/// noise is the same in every step and feature, so no model can average it away.
const CLIP_NOISE: [f64; 3] = [0.1, 2.0, 2.0];
/// For each modality, the standard deviation of each value around the clip's signal.
const STEP_NOISE: [f64; 3] = [0.3, 1.0, 1.0];
/// Brings the text, which preprocessing does not standardise, to about unit size.
const FEATURE_SCALE: f64 = 0.5;

/// Generates the corpus and preprocesses it like any other.
pub fn write(frames: usize, out: &Path) -> Result<()> {
    let mut generator = Generator(RandomState::new(SEED));
    let loadings = DIMS.map(|width| {
        (0..width)
            .map(|_| generator.sign() * generator.uniform([0.5, 1.0]))
            .collect::<Vec<_>>()
    });
    let mut source = RawCorpus::default();
    for (name, count) in SplitName::REQUIRED.into_iter().zip(SAMPLES) {
        let (labels, unimodal) = generator.labels(count, count / CONFLICT_EVERY[name as usize]);
        let features = Modality::try_map(|modality| {
            let loadings = &loadings[modality.index()];
            let values = generator.features(modality, &unimodal[modality.index()], loadings);
            Sequences::new(
                Array::from_values(vec![count, STEPS, loadings.len()], &values)?,
                count,
            )
        })?;
        let ids = (0..count)
            .map(|index| format!("{name}_{index:03}"))
            .collect();
        source.samples.insert(
            name,
            Samples {
                ids,
                labels,
                unimodal: Some(unimodal),
                masks: None,
            },
        );
        source.features.insert(name, features);
    }
    write_preprocessed(&source, DEMO, LABEL_RANGE, frames, out)
}

/// The corpus's random source. Every draw is plain arithmetic on MT19937, so the corpus is the same
/// on every machine.
struct Generator(RandomState);

impl Generator {
    fn uniform(&mut self, [lo, hi]: [f64; 2]) -> f64 {
        lo + (hi - lo) * self.0.next_f64()
    }

    fn sign(&mut self) -> f64 {
        1.0_f64.copysign(self.uniform([-1.0, 1.0]))
    }

    /// Approximately normal noise with a standard deviation of 1.
    fn noise(&mut self) -> f64 {
        (0..3).map(|_| self.uniform([-1.0, 1.0])).sum()
    }

    /// A split's labels and unimodal labels. In `conflicts` of the samples, the text's is wrong.
    fn labels(&mut self, count: usize, conflicts: usize) -> (Vec<f32>, [Vec<f32>; 3]) {
        let mut labels = Vec::new();
        let mut unimodal = <[Vec<f32>; 3]>::default();
        for rank in self.0.permutation(count) {
            let label = self.sign() * self.uniform(LABEL_STRENGTH);
            let mut judgments =
                JUDGMENT_SPREAD.map(|spread| label * self.uniform([1.0 - spread, 1.0 + spread]));
            if rank < conflicts {
                judgments[Modality::Text.index()] =
                    -label.signum() * self.uniform(CONFLICT_STRENGTH);
            }
            labels.push(label as f32);
            for (column, judgment) in unimodal.iter_mut().zip(judgments) {
                column.push(judgment.clamp(LABEL_RANGE.lo, LABEL_RANGE.hi) as f32);
            }
        }
        (labels, unimodal)
    }

    /// Samples × steps × width values, each feature a noisy multiple of its clip's judgment.
    fn features(&mut self, modality: Modality, judgments: &[f32], loadings: &[f64]) -> Vec<f32> {
        let mut values = Vec::with_capacity(judgments.len() * STEPS * loadings.len());
        for &judgment in judgments {
            let signal = f64::from(judgment) + CLIP_NOISE[modality.index()] * self.noise();
            for loading in loadings.iter().cycle().take(STEPS * loadings.len()) {
                let value = loading * signal + STEP_NOISE[modality.index()] * self.noise();
                values.push((FEATURE_SCALE * value) as f32);
            }
        }
        values
    }
}
