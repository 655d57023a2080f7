//! The label scale, and a split's ids and labels.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{CorpusMetadata, known};
use crate::modality::{Modality, ModalityMask};

/// Labels are often means, so one may pass an end of its range by a rounding error.
const ROUNDING_MARGIN: f32 = 1e-6;
/// How far a known corpus's label may lie outside its range, as a fraction of the range's width.
/// Four of IEMOCAP's labels are 2.5 on a scale from −2 to 2, and the authors keep them unclipped.
const OUTLIER_MARGIN: f32 = 0.15;
/// A split may have this many outliers, or one in [`SAMPLES_PER_OUTLIER`] if that is more.
const MIN_OUTLIERS_ALLOWED: usize = 4;
const SAMPLES_PER_OUTLIER: usize = 100;

/// The ends of a corpus's label scale. The range is declared, and never inferred from the data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LabelRange {
    /// The most negative label.
    pub lo: f64,
    /// The most positive label.
    pub hi: f64,
}

impl LabelRange {
    /// The scale from `-end` to `end`.
    pub const fn symmetric(end: f64) -> Self {
        Self { lo: -end, hi: end }
    }

    /// Maps a label to [0,1], without clipping.
    pub fn to_unit(self, label: f32) -> f32 {
        (label - self.lo as f32) / (self.hi - self.lo) as f32
    }

    /// Maps a prediction from [0,1] to the label scale, in float32 as the protocol does.
    pub fn to_label(self, unit: f32) -> f32 {
        unit * (self.hi - self.lo) as f32 + self.lo as f32
    }

    /// κ: how far from zero a unimodal judgment must be to count as confident.
    pub fn kappa(self) -> f64 {
        if (self.hi - self.lo) / 2.0 <= 1.0 {
            0.2
        } else {
            0.5
        }
    }

    /// Whether a label is in the range, widened at both ends by `margin` times its width.
    fn contains(self, label: f32, margin: f32) -> bool {
        (-margin..=1.0 + margin).contains(&self.to_unit(label))
    }
}

impl fmt::Display for LabelRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}]", self.lo, self.hi)
    }
}

/// The ids, labels and masks of a split's samples: everything but their features.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Samples {
    /// The samples' ids, which are unique within the split.
    pub ids: Vec<String>,
    /// Labels on the label scale.
    pub labels: Vec<f32>,
    /// Human labels of text, audio and visual alone, on the label scale.
    pub unimodal: Option<[Vec<f32>; 3]>,
    /// Under permanent missingness, the one pattern of each sample.
    pub masks: Option<Vec<ModalityMask>>,
}

impl Samples {
    /// Rejects an empty split, repeated ids, and labels that are missing or outside the corpus's
    /// range.
    pub fn check(&self, corpus: &CorpusMetadata) -> Result<()> {
        ensure!(!self.ids.is_empty(), "it has no samples");
        self.check_labels(&self.labels, "label", corpus)?;
        for (modality, labels) in Modality::ALL.iter().zip(self.unimodal.iter().flatten()) {
            self.check_labels(labels, &format!("{} label", modality.name()), corpus)?;
        }
        let mut seen = HashSet::new();
        match self.ids.iter().find(|&id| !seen.insert(id)) {
            Some(id) => {
                bail!("the id {id:?} is repeated, so annotations could not be matched to samples")
            }
            None => Ok(()),
        }
    }

    /// Checks that each id has a label, and that the labels are on the corpus's scale.
    fn check_labels(&self, labels: &[f32], kind: &str, corpus: &CorpusMetadata) -> Result<()> {
        ensure!(
            labels.len() == self.ids.len(),
            "it has {} ids but {} {kind}s",
            self.ids.len(),
            labels.len()
        );
        let range = corpus.label_range;
        // A user states the range of their own corpus, so no outliers are tolerated there.
        let margin = known::find(&corpus.name).map_or(ROUNDING_MARGIN, |_| OUTLIER_MARGIN);
        for (id, &label) in self.ids.iter().zip(labels) {
            ensure!(
                range.contains(label, margin),
                "the {kind} of {id:?} is {label}, outside the label range {range}"
            );
        }
        let is_outlier = |label: &&f32| !range.contains(**label, ROUNDING_MARGIN);
        let outliers = labels.iter().filter(is_outlier).count();
        ensure!(
            outliers <= MIN_OUTLIERS_ALLOWED.max(labels.len() / SAMPLES_PER_OUTLIER),
            "{outliers} of its {} {kind}s are outside the label range {range}, so they are on another scale",
            labels.len()
        );
        Ok(())
    }
}
