//! The pickles of the MMSA toolkit.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{
    Sequences, Source, Survey, convert_mapped, per_sample, read_samples, write_preprocessed,
};
use crate::corpus::{LabelRange, Samples};
use crate::files;
use crate::pattern::Modality;
use crate::pickle::{self, Object, Pickle};

const FEATURE_KEYS: [&str; 3] = ["text", "audio", "vision"];
const LENGTH_KEYS: [&str; 3] = ["text_bert", "audio_lengths", "vision_lengths"];
const LABEL_KEY: &str = "regression_labels";
const UNIMODAL_KEYS: [&str; 3] = [
    "regression_labels_T",
    "regression_labels_A",
    "regression_labels_V",
];

/// Preprocesses a pickle into the prepared corpus `out`, called `name`.
pub fn from_pickle(
    input: &Path,
    name: &str,
    label_range: LabelRange,
    frames: usize,
    out: &Path,
) -> Result<()> {
    convert_mapped(input, |bytes| {
        let pickle = Pickle::parse(bytes)?;
        let source = Source::read(pickle.root(), read_split)?;
        write_preprocessed(&source, name, label_range, frames, out)
    })
}

/// Looks at a pickle's structure without reading its features.
pub fn survey(input: &Path) -> Result<Survey> {
    files::read_mapped(input, |map| {
        Survey::of(Pickle::parse(&map)?.root(), UNIMODAL_KEYS)
    })
}

fn read_split(split: Object<'_>) -> Result<(Samples, [Sequences<'_>; 3])> {
    let samples = read_samples(split, LABEL_KEY, UNIMODAL_KEYS, pickle::numbers)?;
    let features = Modality::try_map(|modality| -> Result<_> {
        let mut sequences = split.required(FEATURE_KEYS[modality.index()], |features| {
            Sequences::new(pickle::numbers(features)?, samples.ids.len())
        })?;
        split.optional(LENGTH_KEYS[modality.index()], |field| {
            sequences.shorten(&lengths(modality, field)?)
        })?;
        Ok(sequences)
    })?;
    Ok((samples, features))
}

/// The text's lengths are the sums of BERT's attention masks; the others are stated.
fn lengths(modality: Modality, field: Object) -> Result<Vec<f32>> {
    let array = pickle::numbers(field)?;
    if modality != Modality::Text {
        return per_sample(&array);
    }
    let shape = array.shape();
    ensure!(
        matches!(shape, [_, (2..), (1..)]),
        "expected samples × 3 × steps, found the shape {shape:?}"
    );
    let (rows, steps) = (shape[1], shape[2]);
    Ok(array
        .to_vec()
        .chunks(rows * steps)
        .map(|inputs| inputs[steps..][..steps].iter().sum())
        .collect())
}
