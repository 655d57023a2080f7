//! A baseline's batch. The features stay on the host, so that each method uploads only what it
//! needs.

use cover_protocol::corpus::{Split, SplitName};
use cover_protocol::modality::{Modality, ModalityMask};
use half::slice::HalfFloatSliceExt;
use nn::context::ForwardCtx;
use nn::kernels::Matrix;
use nn::layers::mean;

/// A batch of samples. A sample's index in the batch is called its *row*.
#[derive(Clone, Debug)]
pub struct Batch {
    pub frames: usize,
    /// Each row's text, audio and visual features. Features that the method may not read are NaN.
    pub features: Vec<[Vec<f32>; 3]>,
    /// Each row's modality mask. In evaluation, it includes every pattern that is predicted.
    pub masks: Vec<ModalityMask>,
    /// Each row's label, or NaN in evaluation.
    pub labels: Vec<f32>,
    /// The split of the corpus that each row comes from.
    pub splits: Vec<SplitName>,
    /// Each row's index in that split.
    pub samples: Vec<usize>,
    /// The epoch within the stage, from 0.
    pub epoch: usize,
}

impl Batch {
    /// Reads these samples without their labels. Only the modalities in each sample's mask are
    /// read.
    pub fn from_split(
        split: &Split,
        frames: usize,
        samples: &[usize],
        masks: &[ModalityMask],
    ) -> Self {
        let read = |(&sample, mask): (&usize, &ModalityMask)| {
            Modality::ALL.map(|modality| {
                let stored = split.sample(modality, sample);
                let mut values = vec![f32::NAN; stored.len()];
                if mask.has(modality) {
                    stored.convert_to_f32_slice(&mut values);
                }
                values
            })
        };
        let (splits, indices) = samples.iter().map(|&sample| split.origin(sample)).unzip();
        Self {
            frames,
            features: samples.iter().zip(masks).map(read).collect(),
            masks: masks.to_vec(),
            labels: vec![f32::NAN; samples.len()],
            splits,
            samples: indices,
            epoch: 0,
        }
    }

    /// The number of rows.
    pub fn size(&self) -> usize {
        self.masks.len()
    }

    /// The rows whose mask has the modality.
    pub fn rows_with(&self, modality: Modality) -> Vec<usize> {
        self.rows(|mask| mask.has(modality))
    }

    /// The rows whose mask satisfies a predicate.
    pub fn rows(&self, predicate: impl Fn(ModalityMask) -> bool) -> Vec<usize> {
        (0..self.size())
            .filter(|&row| predicate(self.masks[row]))
            .collect()
    }

    /// Uploads one modality of these rows, ignoring their masks: `[rows · frames, width]`. `None`
    /// gives zeros, and `rows` must not be empty.
    pub fn sequences<I: Into<Option<usize>>>(
        &self,
        ctx: &ForwardCtx,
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
        ctx.backend.matrix(rows.concat(), shape)
    }

    /// Uploads one modality of every row, with zeros where the row's mask lacks it.
    pub fn masked(&self, ctx: &ForwardCtx, modality: Modality) -> Matrix {
        let rows = (0..self.size()).map(|row| self.masks[row].has(modality).then_some(row));
        self.sequences(ctx, modality, rows)
    }

    /// Each row's index in [`Self::rows_with`], or `None` if the row lacks the modality.
    pub fn indices_with(&self, modality: Modality) -> Vec<Option<usize>> {
        let mut indices = vec![None; self.size()];
        for (index, row) in self.rows_with(modality).into_iter().enumerate() {
            indices[row] = Some(index);
        }
        indices
    }

    /// `predictions` minus the labels, `[rows, 1]`.
    pub fn errors(&self, ctx: &ForwardCtx, predictions: Matrix) -> Matrix {
        predictions - ctx.backend.matrix(self.labels.clone(), [self.size(), 1])
    }

    pub fn mean_absolute_error(&self, ctx: &ForwardCtx, predictions: Matrix) -> Matrix {
        mean(self.errors(ctx, predictions).abs())
    }

    pub fn mean_squared_error(&self, ctx: &ForwardCtx, predictions: Matrix) -> Matrix {
        mean(self.errors(ctx, predictions).square())
    }
}
