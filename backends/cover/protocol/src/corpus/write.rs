//! Writing a prepared corpus piece by piece, so that its features never have to fit in memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use half::f16;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{CorpusMetadata, FORMAT, HEADER_KEY, Header, MAX_FRAMES, Samples, SplitName};
use crate::modality::Modality;
use formats::files;

/// Writes a corpus, whose features `fill` supplies in any order and from any thread.
///
/// The file appears at `path` only when it is complete.
pub fn write(
    path: &Path,
    description: &CorpusMetadata,
    splits: &BTreeMap<SplitName, Samples>,
    fill: impl FnOnce(&FeatureWriter) -> Result<()>,
) -> Result<()> {
    check(description, splits)?;
    files::write_with(path, |file| {
        let writer = FeatureWriter::start(file, layout(description, splits)?)?;
        for (tensor, _, labels) in label_tensors(splits) {
            writer.write_samples(&tensor, 0, bytemuck::cast_slice(&labels))?;
        }
        fill(&writer)?;
        ensure!(
            writer.written.into_inner() == writer.metadata.data_len(),
            "not every feature was written exactly once"
        );
        Ok(())
    })
}

/// Receives the features of a corpus that is being written.
pub struct FeatureWriter<'a> {
    file: &'a File,
    metadata: Metadata,
    data_start: usize,
    /// The bytes of tensor data written so far, to check that nothing is left out.
    written: AtomicUsize,
}

impl<'a> FeatureWriter<'a> {
    /// Writes the safetensors header, after which the tensors can be written in any order.
    fn start(file: &'a File, metadata: Metadata) -> Result<Self> {
        let mut json = serde_json::to_vec(&metadata)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
        file.write_all_at(&header, 0)?;
        Ok(Self {
            file,
            metadata,
            data_start: header.len(),
            written: AtomicUsize::new(0),
        })
    }

    /// Stores the features (samples × frames × width) of the samples from `first` on.
    pub fn write(
        &self,
        split: SplitName,
        modality: Modality,
        first: usize,
        features: &[f16],
    ) -> Result<()> {
        self.write_samples(
            &split.features_tensor(modality),
            first,
            bytemuck::cast_slice(features),
        )
    }

    /// Writes to `tensor` from the sample `first` on. The file is not mapped, because a write
    /// through a mapping would kill the process on a full disk.
    fn write_samples(&self, tensor: &str, first: usize, bytes: &[u8]) -> Result<()> {
        let info = self
            .metadata
            .info(tensor)
            .with_context(|| format!("the corpus has no `{tensor}`"))?;
        let (start, end) = info.data_offsets;
        let offset = start + first * ((end - start) / info.shape[0]);
        ensure!(
            offset + bytes.len() <= end,
            "too many values for `{tensor}`"
        );
        self.file
            .write_all_at(bytes, (self.data_start + offset) as u64)?;
        self.written.fetch_add(bytes.len(), Ordering::Relaxed);
        Ok(())
    }
}

/// Checks the number of frames, that no required split is missing, and the samples of each split.
fn check(description: &CorpusMetadata, splits: &BTreeMap<SplitName, Samples>) -> Result<()> {
    ensure!(
        (1..=MAX_FRAMES).contains(&description.frames),
        "`frames` must be from 1 to {MAX_FRAMES}"
    );
    for name in SplitName::REQUIRED {
        ensure!(splits.contains_key(&name), "there is no `{name}` split");
    }
    for (name, samples) in splits {
        samples
            .check(description)
            .with_context(|| format!("in the split `{name}`"))?;
    }
    Ok(())
}

/// The name, shape and values of each float32 tensor.
fn label_tensors(splits: &BTreeMap<SplitName, Samples>) -> Vec<(String, Vec<usize>, Vec<f32>)> {
    let mut tensors = Vec::new();
    for (name, samples) in splits {
        let unimodal = Modality::ALL
            .map(Some)
            .into_iter()
            .zip(samples.unimodal.iter().flatten());
        for (modality, labels) in [(None, &samples.labels)].into_iter().chain(unimodal) {
            tensors.push((
                name.labels_tensor(modality),
                vec![labels.len()],
                labels.clone(),
            ));
        }
        if let Some(masks) = &samples.masks {
            let flags = masks.iter().flat_map(|mask| mask.to_array().map(f32::from));
            tensors.push((name.mask_tensor(), vec![masks.len(), 3], flags.collect()));
        }
    }
    tensors
}

/// The safetensors header of a corpus. The float32 tensors come before the float16 ones, so that
/// every tensor is aligned.
fn layout(description: &CorpusMetadata, splits: &BTreeMap<SplitName, Samples>) -> Result<Metadata> {
    let labels = label_tensors(splits)
        .into_iter()
        .map(|(tensor, shape, _)| (tensor, Dtype::F32, shape));
    let features = splits.iter().flat_map(|(name, samples)| {
        Modality::ALL.map(|modality| {
            let shape = vec![
                samples.ids.len(),
                description.frames,
                description.dims[modality.index()],
            ];
            (name.features_tensor(modality), Dtype::F16, shape)
        })
    });
    let mut tensors = Vec::new();
    let mut end = 0_usize;
    for (tensor, dtype, shape) in labels.chain(features) {
        let start = end;
        let bytes = shape
            .iter()
            .try_fold(dtype.bitsize() / 8, |bytes, &size| bytes.checked_mul(size));
        end = bytes
            .and_then(|bytes| start.checked_add(bytes))
            .context("the corpus is too large")?;
        tensors.push((
            tensor,
            TensorInfo {
                dtype,
                shape,
                data_offsets: (start, end),
            },
        ));
    }
    let header = Header {
        format: FORMAT,
        description: description.clone(),
        ids: splits
            .iter()
            .map(|(&name, samples)| (name, samples.ids.clone()))
            .collect(),
    };
    let entries = HashMap::from([(HEADER_KEY.to_owned(), serde_json::to_string(&header)?)]);
    Ok(Metadata::new(Some(entries), tensors)?)
}
