//! A sample under a pattern.

use super::Batch;
use cover_protocol::pattern::Key;

/// A row of a batch, with only these modalities.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub row: usize,
    pub key: Key,
}

impl Case {
    /// Each row under its own pattern.
    pub fn own(batch: &Batch) -> Vec<Self> {
        let case = |(row, &key)| Self { row, key };
        batch.keys.iter().enumerate().map(case).collect()
    }

    /// Every row under each pattern, pattern after pattern.
    pub fn under(batch: &Batch, patterns: &[Key]) -> Vec<Self> {
        let rows = |&key| (0..batch.size()).map(move |row| Self { row, key });
        patterns.iter().flat_map(rows).collect()
    }

    pub fn has(self, modality: usize) -> bool {
        self.key.mask()[modality]
    }

    /// The case without a modality, if it has that one and another.
    pub fn holding_out(self, modality: usize) -> Option<Self> {
        let key = Key::from_mask([0, 1, 2].map(|m| m != modality && self.has(m)));
        (self.has(modality) && key != Key::EMPTY).then_some(Self { key, ..self })
    }
}
