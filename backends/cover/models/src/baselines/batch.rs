//! Some samples, with their features still on the host so that a method takes only what it needs.

use cover_protocol::corpus::{Split, SplitName};
use cover_protocol::pattern::{Key, Modality};
use half::slice::HalfFloatSliceExt;
use nn::kernels::Matrix;
use nn::layers::mean;
use nn::pass::Pass;

/// A method knows a sample by its row: its place in the batch.
#[derive(Clone, Debug)]
pub struct Batch {
    pub frames: usize,
    /// Each row's frames of text, audio and visual. What the method may not read is NaN.
    pub features: Vec<[Vec<f32>; 3]>,
    /// Each row's pattern. In evaluation, it contains each of the patterns that are asked for.
    pub keys: Vec<Key>,
    /// NaN in evaluation.
    pub labels: Vec<f32>,
    /// Each row's split in the corpus, and its index there.
    pub splits: Vec<SplitName>,
    pub samples: Vec<usize>,
    /// Within the stage, from 0.
    pub epoch: usize,
}

impl Batch {
    /// Samples for evaluation under patterns that lie within `keys`.
    pub fn of(split: &Split, frames: usize, samples: &[usize], keys: &[Key]) -> Self {
        let read = |(&sample, key): (&usize, &Key)| {
            Modality::ALL.map(|modality| {
                let stored = split.sample(modality, sample);
                let mut values = vec![f32::NAN; stored.len()];
                if key.has(modality) {
                    stored.convert_to_f32_slice(&mut values);
                }
                values
            })
        };
        let (splits, indices) = samples.iter().map(|&sample| split.origin(sample)).unzip();
        Self {
            frames,
            features: samples.iter().zip(keys).map(read).collect(),
            keys: keys.to_vec(),
            labels: vec![f32::NAN; samples.len()],
            splits,
            samples: indices,
            epoch: 0,
        }
    }

    /// The number of rows.
    pub fn size(&self) -> usize {
        self.keys.len()
    }

    /// The rows whose pattern has the modality.
    pub fn having(&self, modality: Modality) -> Vec<usize> {
        self.rows(|key| key.has(modality))
    }

    /// The rows whose pattern meets a condition.
    pub fn rows(&self, wanted: impl Fn(Key) -> bool) -> Vec<usize> {
        (0..self.size())
            .filter(|&row| wanted(self.keys[row]))
            .collect()
    }

    /// The frames of at least one row, hidden or not: `[rows · frames, width]`. `None` gives zeros.
    pub fn sequences<I: Into<Option<usize>>>(
        &self,
        pass: &Pass,
        modality: Modality,
        rows: impl IntoIterator<Item = I>,
    ) -> Matrix {
        let zeros = vec![0.0; self.features[0][modality.index()].len()];
        let of_row = |row: I| {
            row.into()
                .map_or(&zeros[..], |row| &self.features[row][modality.index()])
        };
        let rows: Vec<_> = rows.into_iter().map(of_row).collect();
        let shape = [rows.len() * self.frames, zeros.len() / self.frames];
        pass.backend.matrix(rows.concat(), shape)
    }

    /// Every row's frames, with zeros where its pattern lacks the modality.
    pub fn masked(&self, pass: &Pass, modality: Modality) -> Matrix {
        let rows = (0..self.size()).map(|row| self.keys[row].has(modality).then_some(row));
        self.sequences(pass, modality, rows)
    }

    /// Each row's place among [`Self::having`].
    pub fn places(&self, modality: Modality) -> Vec<Option<usize>> {
        let mut next = 0..;
        let place = |key: &Key| if key.has(modality) { next.next() } else { None };
        self.keys.iter().map(place).collect()
    }

    /// A column of predictions less the labels.
    pub fn errors(&self, pass: &Pass, predictions: Matrix) -> Matrix {
        predictions - pass.backend.matrix(self.labels.clone(), [self.size(), 1])
    }

    pub fn mean_absolute_error(&self, pass: &Pass, predictions: Matrix) -> Matrix {
        mean(self.errors(pass, predictions).abs())
    }

    pub fn mean_squared_error(&self, pass: &Pass, predictions: Matrix) -> Matrix {
        mean(self.errors(pass, predictions).square())
    }
}
