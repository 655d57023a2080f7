//! The `prepare` stage: an MMSA pickle or the authors' processed file becomes a prepared corpus.

mod features;
mod mmsa;
mod processed;
mod text_bert;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use features::resample;
pub(crate) use features::write_preprocessed;
pub use mmsa::{from_pickle, inspect_pickle};
pub use processed::{from_processed, inspect_processed, processed_frames};

use crate::corpus::{CorpusMetadata, LabelRange, Samples, SplitName};
use crate::demo;
use crate::modality::Modality;
use crate::settings::{CorpusSource, PrepareSettings};
use formats::array::Array;
use formats::pickle::{self, Object};

/// Runs the stage. `input` is the pickle or the processed file; the demo has none.
pub fn run(settings: &PrepareSettings, input: Option<&Path>, out: &Path) -> Result<()> {
    let [lo, hi] = settings.label_range;
    let convert = match settings.source {
        CorpusSource::Demo => return demo::write(settings.frames, out),
        CorpusSource::Raw => from_pickle,
        CorpusSource::Processed => from_processed,
    };
    let input = input.context("the job has no corpus file")?;
    convert(
        input,
        &settings.dataset,
        LabelRange { lo, hi },
        settings.frames,
        out,
    )
}

/// The facts about a corpus's file that planning needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CorpusSummary {
    /// The size of the training split.
    pub train_samples: usize,
    /// Whether the training, validation and test splits all have human unimodal labels.
    pub has_unimodal_labels: bool,
    /// Whether only some splits have human unimodal labels, which are then not used.
    pub has_partial_unimodal_labels: bool,
    /// Whether a split's `text_bert` is samples × steps × 3.
    pub transposed_text_bert: bool,
}

impl CorpusSummary {
    /// Summarises a file's top-level dict, without reading its features.
    fn read(root: Object, unimodal_keys: [&str; 3]) -> Result<Self> {
        let mut labelled_splits = 0;
        for name in SplitName::REQUIRED {
            ensure!(
                !root.required(name.as_str(), is_empty)?,
                "the split `{name}` has no samples"
            );
            if root.required(name.as_str(), |split| has_any(split, unimodal_keys))? {
                labelled_splits += 1;
            }
        }
        let has_unimodal_labels = labelled_splits == SplitName::REQUIRED.len();
        Ok(Self {
            train_samples: root.required(SplitName::Train.as_str(), count_samples)?,
            has_unimodal_labels,
            has_partial_unimodal_labels: labelled_splits > 0 && !has_unimodal_labels,
            transposed_text_bert: false,
        })
    }
}

/// One modality's features of one split, before preprocessing.
pub(crate) struct Sequences<'a> {
    /// Samples × steps × width.
    array: Array<'a>,
    /// Each sample's number of steps without padding, which is at least 1.
    lengths: Vec<usize>,
}

impl<'a> Sequences<'a> {
    /// Wraps an array of `samples` sequences that are all of full length.
    pub fn new(array: Array<'a>, samples: usize) -> Result<Self> {
        let shape = array.shape();
        ensure!(
            shape.len() == 3 && !shape[1..].contains(&0),
            "expected samples × steps × features, found the shape {shape:?}"
        );
        ensure!(
            shape[0] == samples,
            "it has {} samples, but there are {samples} ids",
            shape[0]
        );
        Ok(Self {
            lengths: vec![shape[1]; samples],
            array,
        })
    }

    /// Sets each sample's length, clamped between 1 and the array's steps.
    fn set_lengths(&mut self, lengths: &[f32]) -> Result<()> {
        ensure!(
            lengths.len() == self.lengths.len(),
            "it has {} lengths for {} samples",
            lengths.len(),
            self.lengths.len()
        );
        for (kept, &length) in self.lengths.iter_mut().zip(lengths) {
            ensure!(length.is_finite(), "a length is {length}");
            *kept = (length as usize).clamp(1, *kept);
        }
        Ok(())
    }

    fn steps(&self) -> usize {
        self.array.shape()[1]
    }

    fn width(&self) -> usize {
        self.array.shape()[2]
    }
}

/// A corpus before preprocessing, whose features are borrowed from its file.
#[derive(Default)]
pub(crate) struct RawCorpus<'a> {
    pub samples: BTreeMap<SplitName, Samples>,
    pub features: BTreeMap<SplitName, [Sequences<'a>; 3]>,
}

impl<'a> RawCorpus<'a> {
    /// Reads each split of a file's top-level dict with `read`. An empty pool is left out.
    fn read(
        root: Object<'a>,
        mut read: impl FnMut(Object<'a>) -> Result<(Samples, [Sequences<'a>; 3])>,
    ) -> Result<Self> {
        let mut source = Self::default();
        for name in SplitName::ALL {
            let empty = root.optional(name.as_str(), is_empty)?;
            if name == SplitName::Pool && empty != Some(false) {
                continue;
            }
            ensure!(empty != Some(true), "the split `{name}` has no samples");
            let (samples, features) = root.required(name.as_str(), &mut read)?;
            source.samples.insert(name, samples);
            source.features.insert(name, features);
        }
        Ok(source)
    }

    /// The metadata of the prepared corpus. Fails if the splits' feature widths differ.
    fn describe(
        &self,
        name: &str,
        label_range: LabelRange,
        frames: usize,
    ) -> Result<CorpusMetadata> {
        let dims = self.features[&SplitName::Train]
            .each_ref()
            .map(Sequences::width);
        for (split, features) in &self.features {
            for modality in Modality::ALL {
                let width = features[modality.index()].width();
                let expected = dims[modality.index()];
                ensure!(
                    width == expected,
                    "the {} features are {expected} wide in `train`, but {width} in `{split}`",
                    modality.name()
                );
            }
        }
        Ok(CorpusMetadata {
            name: name.to_owned(),
            label_range,
            frames,
            dims,
        })
    }
}

fn is_empty(split: Object) -> Result<bool> {
    if split.items().is_ok_and(|items| items.len() == 0) || split.entries()?.next().is_none() {
        return Ok(true);
    }
    Ok(count_samples(split)? == 0)
}

fn count_samples(split: Object) -> Result<usize> {
    split.required("id", pickle::len)
}

/// Reads one number for each sample. A column, which is how some tools save labels, is accepted
/// too.
fn per_sample(array: &Array) -> Result<Vec<f32>> {
    let shape = array.shape();
    ensure!(
        !shape.is_empty() && shape[1..].iter().all(|&size| size == 1),
        "expected one number for each sample, found the shape {shape:?}"
    );
    Ok(array.to_vec())
}

/// Reads a split's ids, its labels under `label_key`, and its unimodal labels if it has any.
fn read_samples<'a>(
    split: Object<'a>,
    label_key: &str,
    unimodal_keys: [&str; 3],
    array: impl Fn(Object<'a>) -> Result<Array<'a>>,
) -> Result<Samples> {
    let labels = |key| split.required(key, |labels| per_sample(&array(labels)?));
    let unimodal = has_any(split, unimodal_keys)?
        .then(|| Modality::try_map(|modality| labels(unimodal_keys[modality.index()])));
    Ok(Samples {
        ids: split.required("id", pickle::strings)?,
        labels: labels(label_key)?,
        unimodal: unimodal.transpose()?,
        masks: None,
    })
}

/// Whether the split has at least one of `keys`.
fn has_any(split: Object, keys: [&str; 3]) -> Result<bool> {
    for key in keys {
        if split.get(key)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Maps `input` for `convert`, naming it in any error.
fn convert_mapped(input: &Path, convert: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
    formats::files::map(input)
        .and_then(|map| convert(&map))
        .with_context(|| format!("cannot prepare `{}`", input.display()))
}
