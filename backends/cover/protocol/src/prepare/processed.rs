//! Reads the authors' processed `.pt` files, whose features need no more preprocessing.

use std::path::Path;

use anyhow::{Result, ensure};

use super::features::write_features;
use super::{CorpusSummary, RawCorpus, Sequences, convert_mapped, read_samples};
use crate::corpus::{self, LabelRange, Samples};
use crate::modality::Modality;
use formats::files;
use formats::pickle::{self, Object};
use formats::torch::TorchFile;

const UNIMODAL_KEYS: [&str; 3] = ["y_t", "y_a", "y_v"];

/// Summarises a processed file without reading a tensor.
pub fn inspect_processed(input: &Path) -> Result<CorpusSummary> {
    files::read_mapped(input, |map| {
        CorpusSummary::read(TorchFile::parse(&map)?.root(), UNIMODAL_KEYS)
    })
}

/// The number of frames in a processed file. No tensor is read.
pub fn processed_frames(input: &Path) -> Result<usize> {
    files::read_mapped(input, |map| {
        TorchFile::parse(&map)?
            .root()
            .required("meta", |meta| meta.required("T", Object::size))
    })
}

/// Copies a processed file into the prepared corpus `out`, called `name`. The file must have been
/// made for `label_range` and `frames`.
pub fn from_processed(
    input: &Path,
    name: &str,
    label_range: LabelRange,
    frames: usize,
    out: &Path,
) -> Result<()> {
    convert_mapped(input, |bytes| {
        let file = TorchFile::parse(bytes)?;
        let stated = file
            .root()
            .required("meta", |meta| meta.required("label_range", pickle::numbers))?
            .to_vec();
        ensure!(
            stated == [label_range.lo as f32, label_range.hi as f32],
            "it was made for the label range {stated:?}, not {label_range}"
        );
        let source = RawCorpus::read(file.root(), |split| read_split(&file, split, frames))?;
        let description = source.describe(name, label_range, frames)?;
        corpus::write(out, &description, &source.samples, |writer| {
            for modality in Modality::ALL {
                write_features(
                    &source,
                    modality,
                    frames,
                    writer,
                    |sequences, sample, _, values| {
                        sequences.array.read_entry(sample, values);
                        ensure!(
                            fit_float16(values),
                            "a {} feature is not a finite float16",
                            modality.name()
                        );
                        Ok(())
                    },
                )?;
            }
            Ok(())
        })
    })
}

/// Whether every value is finite as a float16. The loop has no early exit, so that it is
/// vectorised.
fn fit_float16(values: &[f32]) -> bool {
    let largest = half::f16::MAX.to_f32();
    (values.iter()).fold(true, |so_far, value| so_far & (value.abs() <= largest))
}

/// Reads a split's ids and labels, and each modality's sequences, which must have `frames` steps.
fn read_split<'a>(
    file: &TorchFile<'a>,
    split: Object<'a>,
    frames: usize,
) -> Result<(Samples, [Sequences<'a>; 3])> {
    let samples = read_samples(split, "y", UNIMODAL_KEYS, |tensor| file.array(tensor))?;
    let features = Modality::try_map(|modality| {
        split.required(modality.letter(), |tensor| {
            let sequences = Sequences::new(file.array(tensor)?, samples.ids.len())?;
            ensure!(
                sequences.steps() == frames,
                "it has {} frames, not {frames}",
                sequences.steps()
            );
            Ok(sequences)
        })
    })?;
    Ok((samples, features))
}
