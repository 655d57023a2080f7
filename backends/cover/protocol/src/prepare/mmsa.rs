//! Reads the pickles of the MMSA toolkit.

use std::path::Path;

use anyhow::Result;

use super::text_bert::{self, AxisOrder};
use super::{
    CorpusSummary, RawCorpus, Sequences, convert_mapped, is_empty, per_sample, read_samples,
    write_preprocessed,
};
use crate::corpus::{LabelRange, Samples, SplitName};
use crate::modality::Modality;
use formats::files;
use formats::pickle::{self, Object, Pickle};

const FEATURE_KEYS: [&str; 3] = ["text", "audio", "vision"];
const TEXT_BERT: &str = "text_bert";
const LENGTH_KEYS: [&str; 3] = [TEXT_BERT, "audio_lengths", "vision_lengths"];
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
        let source = RawCorpus::read(pickle.root(), read_split)?;
        write_preprocessed(&source, name, label_range, frames, out)
    })
}

/// Summarises a pickle without reading its features.
pub fn inspect_pickle(input: &Path) -> Result<CorpusSummary> {
    files::read_mapped(input, |map| {
        let pickle = Pickle::parse(&map)?;
        let mut summary = CorpusSummary::read(pickle.root(), UNIMODAL_KEYS)?;
        for name in SplitName::ALL {
            let order = pickle.root().optional(name.as_str(), text_bert_order)?;
            summary.transposed_text_bert |= order.flatten() == Some(AxisOrder::StepsFirst);
        }
        Ok(summary)
    })
}

/// The axis order of a split's `text_bert`, or `None` if the split is empty or has none.
fn text_bert_order(split: Object) -> Result<Option<AxisOrder>> {
    if is_empty(split)? {
        return Ok(None);
    }
    split.optional(TEXT_BERT, |field| {
        AxisOrder::detect(&pickle::numbers(field)?)
    })
}

/// Reads a split's ids and labels, and each modality's sequences with their lengths.
fn read_split(split: Object<'_>) -> Result<(Samples, [Sequences<'_>; 3])> {
    let samples = read_samples(split, LABEL_KEY, UNIMODAL_KEYS, pickle::numbers)?;
    let features = Modality::try_map(|modality| -> Result<_> {
        let mut sequences = split.required(FEATURE_KEYS[modality.index()], |features| {
            Sequences::new(pickle::numbers(features)?, samples.ids.len())
        })?;
        split.optional(LENGTH_KEYS[modality.index()], |field| {
            let array = pickle::numbers(field)?;
            let lengths = match modality {
                Modality::Text => text_bert::lengths(&array, sequences.steps())?,
                Modality::Audio | Modality::Visual => per_sample(&array)?,
            };
            sequences.set_lengths(&lengths)
        })?;
        Ok(sequences)
    })?;
    Ok((samples, features))
}
