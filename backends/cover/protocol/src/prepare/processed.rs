//! The authors' processed `.pt` files, whose features are final.

use std::path::Path;

use anyhow::{Result, ensure};

use super::features::write_features;
use super::{CorpusSummary, Sequences, Source, convert_mapped, read_samples};
use crate::corpus::{self, LabelRange, Samples};
use crate::modality::Modality;
use formats::files;
use formats::pickle::{self, Object};
use formats::torch::TorchFile;

const UNIMODAL_KEYS: [&str; 3] = ["y_t", "y_a", "y_v"];

/// Looks at a processed file's structure without reading a tensor.
pub fn inspect_processed(input: &Path) -> Result<CorpusSummary> {
    files::read_mapped(input, |map| {
        CorpusSummary::of(TorchFile::parse(&map)?.root(), UNIMODAL_KEYS)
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
        let contents = TorchFile::parse(bytes)?;
        let stated = contents
            .root()
            .required("meta", |meta| meta.required("label_range", pickle::numbers))?
            .to_vec();
        ensure!(
            stated == [label_range.lo as f32, label_range.hi as f32],
            "it was made for the label range {stated:?}, not {label_range}"
        );
        let source = Source::read(contents.root(), |split| {
            read_split(&contents, split, frames)
        })?;
        let description = source.describe(name, label_range, frames)?;
        corpus::write(out, &description, &source.samples, |writer| {
            Modality::ALL.into_iter().try_for_each(|modality| {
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
                )
            })
        })
    })
}

/// Without an early exit, the loop is vectorised.
fn fit_float16(values: &[f32]) -> bool {
    let largest = half::f16::MAX.to_f32();
    (values.iter()).fold(true, |so_far, value| so_far & (value.abs() <= largest))
}

fn read_split<'a>(
    contents: &TorchFile<'a>,
    split: Object<'a>,
    frames: usize,
) -> Result<(Samples, [Sequences<'a>; 3])> {
    let samples = read_samples(split, "y", UNIMODAL_KEYS, |tensor| contents.array(tensor))?;
    let features = Modality::try_map(|modality| {
        split.required(modality.letter(), |tensor| {
            let sequences = Sequences::new(contents.array(tensor)?, samples.ids.len())?;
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
