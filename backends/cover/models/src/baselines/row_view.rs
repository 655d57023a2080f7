//! A row of a batch under a modality mask.

use super::Batch;
use cover_protocol::modality::ModalityMask;

/// A row of a batch, restricted to the modalities in `mask`.
#[derive(Clone, Copy, Debug)]
pub struct RowView {
    pub row: usize,
    pub mask: ModalityMask,
}

impl RowView {
    /// Each row under its own mask.
    pub fn from_batch(batch: &Batch) -> Vec<Self> {
        let view = |(row, &mask)| Self { row, mask };
        batch.masks.iter().enumerate().map(view).collect()
    }

    /// Every row under each of `patterns`, ordered by pattern.
    pub fn for_patterns(batch: &Batch, patterns: &[ModalityMask]) -> Vec<Self> {
        let rows = |&mask| (0..batch.size()).map(move |row| Self { row, mask });
        patterns.iter().flat_map(rows).collect()
    }

    /// Whether the mask has the modality with this index.
    pub fn has(self, modality: usize) -> bool {
        self.mask.to_array()[modality]
    }

    /// This row with `modality` removed, or `None` unless it has both that modality and another.
    pub fn holding_out(self, modality: usize) -> Option<Self> {
        let mask = ModalityMask::from_array([0, 1, 2].map(|m| m != modality && self.has(m)));
        (self.has(modality) && mask != ModalityMask::EMPTY).then_some(Self { mask, ..self })
    }
}
