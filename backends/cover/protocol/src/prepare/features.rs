//! Preprocesses features: zeroes non-finite values, removes padding, resamples, standardises, clips
//! and rounds to float16, a few samples at a time.
//!
//! Nothing is kept between samples but the training split's sums. The text, which is most of a
//! corpus, is read once; the training split's audio and vision are read twice.

use std::path::Path;

use anyhow::{Result, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::{RawCorpus, Sequences};
use crate::corpus::{self, FeatureWriter, LabelRange, SplitName};
use crate::modality::Modality;

const TEXT_CLIP: f32 = 40.0;
const STANDARDISED_CLIP: f32 = 10.0;
const MIN_STD: f32 = 1e-3;
/// The approximate number of values in a block: few enough to stay in a core's cache until they are
/// written.
const BLOCK_VALUES: usize = 1 << 18;

/// Preprocesses `source` into the prepared corpus `out`.
pub(crate) fn write_preprocessed(
    source: &RawCorpus,
    name: &str,
    label_range: LabelRange,
    frames: usize,
    out: &Path,
) -> Result<()> {
    let description = source.describe(name, label_range, frames)?;
    corpus::write(out, &description, &source.samples, |writer| {
        for modality in Modality::ALL {
            let normalisation = Normalisation::fit(source, modality, frames)?;
            write_features(
                source,
                modality,
                frames,
                writer,
                |sequences, sample, scratch, values| {
                    read_resampled(sequences, sample, scratch, values);
                    normalisation.apply(values);
                    Ok(())
                },
            )?;
        }
        Ok(())
    })
}

/// Writes one modality of every split. `produce` is given a sample's index and a scratch buffer,
/// and fills in its frames × width values.
pub(super) fn write_features(
    source: &RawCorpus,
    modality: Modality,
    frames: usize,
    writer: &FeatureWriter,
    produce: impl Fn(&Sequences, usize, &mut Vec<f32>, &mut [f32]) -> Result<()> + Sync,
) -> Result<()> {
    for (&split, features) in &source.features {
        let sequences = &features[modality.index()];
        let size = frames * sequences.width();
        let buffers = || (Vec::new(), vec![0.0; size], Vec::new());
        blocks(sequences, frames).try_for_each_init(
            buffers,
            |(scratch, values, rounded), block| {
                rounded.resize(block.len() * size, f16::ZERO);
                for (sample, rounded) in block.clone().zip(rounded.chunks_exact_mut(size)) {
                    produce(sequences, sample, scratch, values)?;
                    rounded.convert_from_f32_slice(values);
                }
                writer.write(split, modality, block.start, rounded)
            },
        )?;
    }
    Ok(())
}

/// Splits the samples into blocks for parallel work. The blocks do not depend on the number of
/// threads, so neither does any sum.
fn blocks(
    sequences: &Sequences,
    frames: usize,
) -> impl IndexedParallelIterator<Item = std::ops::Range<usize>> {
    let samples = sequences.lengths.len();
    let size = BLOCK_VALUES.div_ceil(frames * sequences.width());
    (0..samples)
        .into_par_iter()
        .step_by(size)
        .map(move |start| start..samples.min(start + size))
}

/// Reads one sample without its padding, zeroes its non-finite values, and resamples it into `out`.
fn read_resampled(sequences: &Sequences, sample: usize, scratch: &mut Vec<f32>, out: &mut [f32]) {
    let size = sequences.lengths[sample] * sequences.width();
    scratch.resize(size.max(scratch.len()), 0.0);
    let rows = &mut scratch[..size];
    sequences.array.read_entry(sample, rows);
    for value in rows.iter_mut() {
        *value = if value.is_finite() { *value } else { 0.0 };
    }
    resample(rows, sequences.width(), out);
}

/// Shrinks or stretches rows of `width` values to fill `out`: each new row is the mean of the rows
/// that it overlaps.
pub fn resample(rows: &[f32], width: usize, out: &mut [f32]) {
    let steps = rows.len() / width;
    let frames = out.len() / width;
    for (frame, mean) in out.chunks_exact_mut(width).enumerate() {
        let start = frame * steps / frames;
        let end = ((frame + 1) * steps).div_ceil(frames);
        let (first, others) = rows[start * width..end * width].split_at(width);
        mean.copy_from_slice(first);
        for row in others.chunks_exact(width) {
            for (sum, value) in mean.iter_mut().zip(row) {
                *sum += value;
            }
        }
        if !others.is_empty() {
            let count = (end - start) as f32;
            for sum in mean {
                *sum /= count;
            }
        }
    }
}

/// How a modality's values are normalised after resampling.
enum Normalisation {
    /// The text is only clipped.
    Clip,
    /// Audio and visual features are standardised by the training split's statistics, and then
    /// clipped.
    Standardise { means: Vec<f32>, stds: Vec<f32> },
}

impl Normalisation {
    /// Chooses a modality's normalisation: clipping for text, else the training split's moments.
    fn fit(source: &RawCorpus, modality: Modality, frames: usize) -> Result<Self> {
        if modality == Modality::Text {
            return Ok(Self::Clip);
        }
        let train = &source.features[&SplitName::Train][modality.index()];
        let (means, stds): (Vec<_>, Vec<_>) = moments(train, frames).into_iter().unzip();
        ensure!(
            means.iter().chain(&stds).all(|value| value.is_finite()),
            "the training split's {} features are too large to average in float32",
            modality.name()
        );
        Ok(Self::Standardise { means, stds })
    }

    /// Normalises whole rows of features in place.
    fn apply(&self, values: &mut [f32]) {
        let Self::Standardise { means, stds } = self else {
            for value in values {
                *value = value.clamp(-TEXT_CLIP, TEXT_CLIP);
            }
            return;
        };
        for row in values.chunks_exact_mut(means.len()) {
            for ((value, mean), std) in row.iter_mut().zip(means).zip(stds) {
                *value = ((*value - mean) / std).clamp(-STANDARDISED_CLIP, STANDARDISED_CLIP);
            }
        }
    }
}

/// Each feature's mean and unbiased standard deviation over all resampled rows.
fn moments(sequences: &Sequences, frames: usize) -> Vec<(f32, f32)> {
    let width = sequences.width();
    // Sums are taken about the first row, so that a large offset does not cancel the variance.
    let mut origin = vec![0.0; frames * width];
    read_resampled(sequences, 0, &mut Vec::new(), &mut origin);
    let buffers = || (Vec::new(), vec![0.0; frames * width]);
    let by_block = blocks(sequences, frames).map_init(buffers, |(scratch, values), block| {
        let (mut sums, mut squares) = (vec![0.0_f64; width], vec![0.0_f64; width]);
        for sample in block {
            read_resampled(sequences, sample, scratch, values);
            for row in values.chunks_exact(width) {
                for (((sum, square), &value), &origin) in
                    sums.iter_mut().zip(&mut squares).zip(row).zip(&origin)
                {
                    let offset = f64::from(value) - f64::from(origin);
                    *sum += offset;
                    *square += offset * offset;
                }
            }
        }
        (sums, squares)
    });
    let by_block: Vec<_> = by_block.collect();
    let rows = (sequences.lengths.len() * frames) as f64;
    let of_feature = |feature: usize| {
        let sum: f64 = by_block.iter().map(|(sums, _)| sums[feature]).sum();
        let square: f64 = by_block.iter().map(|(_, squares)| squares[feature]).sum();
        let variance = (square - sum * sum / rows) / (rows - 1.0).max(1.0);
        let mean = f64::from(origin[feature]) + sum / rows;
        (mean as f32, (variance.max(0.0).sqrt() as f32).max(MIN_STD))
    };
    (0..width).map(of_feature).collect()
}
