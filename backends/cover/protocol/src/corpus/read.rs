//! Opening a prepared corpus.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use half::f16;
use memmap2::{Mmap, MmapMut};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};

use super::{CorpusMetadata, FORMAT, HEADER_KEY, Header, LabelRange, Samples, SplitName};
use crate::modality::{Modality, ModalityMask};
use formats::files;

/// A prepared corpus. Opening one reads its ids and labels; features stay in the page cache.
#[derive(Clone, Debug)]
pub struct Corpus {
    description: CorpusMetadata,
    /// In the order of [`SplitName::ALL`]; only the pool can be absent.
    splits: Vec<Split>,
}

impl Corpus {
    /// Maps a file made by [`super::write`].
    pub fn open(path: &Path) -> Result<Self> {
        files::read_mapped(path, |map| {
            let file = TensorFile::parse(map)?;
            let Header {
                description,
                mut ids,
                ..
            } = files::read_header(&file.metadata, HEADER_KEY, FORMAT)?;
            let mut splits = Vec::new();
            for name in SplitName::ALL {
                match ids.remove(&name) {
                    Some(ids) => splits.push(file.split(name, ids, &description)?),
                    None => ensure!(name == SplitName::Pool, "it has no `{name}` split"),
                }
            }
            Ok(Self {
                description,
                splits,
            })
        })
    }

    /// The corpus's name, label range and sizes.
    pub fn description(&self) -> &CorpusMetadata {
        &self.description
    }

    /// The corpus's name, which its annotation files start with.
    pub fn name(&self) -> &str {
        &self.description.name
    }

    /// Time steps per sample.
    pub fn frames(&self) -> usize {
        self.description.frames
    }

    /// Feature widths of text, audio and visual.
    pub fn dims(&self) -> [usize; 3] {
        self.description.dims
    }

    /// The label scale, with its mapping to [0,1].
    pub fn label_range(&self) -> LabelRange {
        self.description.label_range
    }

    /// The training split.
    pub fn train(&self) -> &Split {
        &self.required()[0]
    }

    /// The validation split.
    pub fn valid(&self) -> &Split {
        &self.required()[1]
    }

    /// The test split.
    pub fn test(&self) -> &Split {
        &self.required()[2]
    }

    /// The training, validation and test splits.
    pub fn required(&self) -> &[Split] {
        &self.splits[..SplitName::REQUIRED.len()]
    }

    /// A split by name. Only the pool can be absent.
    pub fn split(&self, name: SplitName) -> Option<&Split> {
        self.splits.get(name as usize)
    }

    /// Whether the training, validation and test splits all have human unimodal labels.
    pub fn has_unimodal_labels(&self) -> bool {
        self.required()
            .iter()
            .all(|split| split.unimodal_labels().is_some())
    }
}

/// One split of a [`Corpus`]. Clones share its memory.
#[derive(Clone, Debug)]
pub struct Split {
    name: SplitName,
    samples: Arc<Samples>,
    map: Arc<Mmap>,
    feature_bytes: [Range<usize>; 3],
    /// For a split made by [`Self::gather`], each sample's split and index in the corpus. Otherwise
    /// empty.
    origins: Arc<[(SplitName, usize)]>,
}

impl Split {
    /// Copies samples, given by split and index, into a new pool in memory. `samples` must not be
    /// empty.
    pub fn gather(samples: &[(&Self, usize)]) -> Result<Self> {
        let mut bytes = Vec::new();
        let feature_bytes = Modality::ALL.map(|modality| {
            let start = bytes.len();
            for (split, index) in samples {
                bytes.extend_from_slice(bytemuck::cast_slice(split.sample(modality, *index)));
            }
            start..bytes.len()
        });
        let mut map = MmapMut::map_anon(bytes.len())?;
        map.copy_from_slice(&bytes);
        let (ids, labels) = (samples.iter())
            .map(|&(split, index)| (split.ids()[index].clone(), split.labels()[index]))
            .unzip();
        Ok(Self {
            name: SplitName::Pool,
            samples: Arc::new(Samples {
                ids,
                labels,
                ..Samples::default()
            }),
            map: Arc::new(map.make_read_only()?),
            origins: samples
                .iter()
                .map(|&(split, index)| split.origin(index))
                .collect(),
            feature_bytes,
        })
    }

    /// A sample's split and index in the corpus.
    pub fn origin(&self, index: usize) -> (SplitName, usize) {
        self.origins
            .get(index)
            .copied()
            .unwrap_or((self.name, index))
    }

    /// Which split this is.
    pub fn name(&self) -> SplitName {
        self.name
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.samples.ids.len()
    }

    /// Whether there are no samples, which [`super::write`] does not allow.
    pub fn is_empty(&self) -> bool {
        self.samples.ids.is_empty()
    }

    /// The samples' ids.
    pub fn ids(&self) -> &[String] {
        &self.samples.ids
    }

    /// The labels, on the label scale.
    pub fn labels(&self) -> &[f32] {
        &self.samples.labels
    }

    /// The human labels of text, audio and visual alone, on the label scale.
    pub fn unimodal_labels(&self) -> Option<&[Vec<f32>; 3]> {
        self.samples.unimodal.as_ref()
    }

    /// Under permanent missingness, each sample's fixed mask. Masked features are zero.
    pub fn masks(&self) -> Option<&[ModalityMask]> {
        self.samples.masks.as_deref()
    }

    /// The indices of the samples that have `modality`.
    pub fn indices_with(&self, modality: Modality) -> Vec<usize> {
        let has = |&sample: &usize| self.masks().is_none_or(|masks| masks[sample].has(modality));
        (0..self.len()).filter(has).collect()
    }

    /// All features of a modality: samples × frames × width.
    pub fn features(&self, modality: Modality) -> &[f16] {
        bytemuck::cast_slice(&self.map[self.feature_bytes[modality.index()].clone()])
    }

    /// One sample's features of a modality: frames × width.
    pub fn sample(&self, modality: Modality, index: usize) -> &[f16] {
        let features = self.features(modality);
        let size = features.len() / self.len();
        &features[index * size..][..size]
    }
}

/// A mapped safetensors file and its parsed header.
struct TensorFile {
    map: Arc<Mmap>,
    metadata: Metadata,
    data_start: usize,
}

impl TensorFile {
    /// Reads the safetensors header of a mapped file.
    fn parse(map: Mmap) -> Result<Self> {
        let (header_bytes, metadata) =
            SafeTensors::read_metadata(&map).context("it is not a whole prepared corpus")?;
        Ok(Self {
            map: Arc::new(map),
            metadata,
            data_start: size_of::<u64>() + header_bytes,
        })
    }

    /// The byte range of a tensor, which must have this type and shape.
    fn locate(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Range<usize>> {
        let info = self
            .metadata
            .info(name)
            .with_context(|| format!("it has no tensor `{name}`"))?;
        let bytes = self.data_start + info.data_offsets.0..self.data_start + info.data_offsets.1;
        let aligned = bytes.start.is_multiple_of(dtype.bitsize() / 8);
        ensure!(
            info.dtype == dtype && info.shape == shape && aligned,
            "`{name}` is not an aligned {dtype} tensor of shape {shape:?}"
        );
        Ok(bytes)
    }

    /// The modality mask of each sample of a split, if the file stores masks.
    fn masks(&self, name: SplitName, samples: usize) -> Result<Option<Vec<ModalityMask>>> {
        if self.metadata.info(&name.mask_tensor()).is_none() {
            return Ok(None);
        }
        let bytes = self.locate(&name.mask_tensor(), Dtype::F32, &[samples, 3])?;
        let rows: &[[f32; 3]] = bytemuck::cast_slice(&self.map[bytes]);
        let to_mask = |flags: &[f32; 3]| ModalityMask::from_array(flags.map(|flag| flag != 0.0));
        Ok(Some(rows.iter().map(to_mask).collect()))
    }

    /// Reads a split's labels and masks, and locates its features in the file.
    fn split(
        &self,
        name: SplitName,
        ids: Vec<String>,
        description: &CorpusMetadata,
    ) -> Result<Split> {
        let labels = |modality| -> Result<Vec<f32>> {
            let bytes = self.locate(&name.labels_tensor(modality), Dtype::F32, &[ids.len()])?;
            Ok(bytemuck::cast_slice(&self.map[bytes]).to_vec())
        };
        let has_unimodal = self
            .metadata
            .info(&name.labels_tensor(Some(Modality::Text)))
            .is_some();
        let unimodal = has_unimodal.then(|| Modality::try_map(|modality| labels(Some(modality))));
        let feature_bytes = Modality::try_map(|modality| {
            let shape = [
                ids.len(),
                description.frames,
                description.dims[modality.index()],
            ];
            self.locate(&name.features_tensor(modality), Dtype::F16, &shape)
        })?;
        let samples = Samples {
            labels: labels(None)?,
            unimodal: unimodal.transpose()?,
            masks: self.masks(name, ids.len())?,
            ids,
        };
        Ok(Split {
            name,
            samples: Arc::new(samples),
            map: Arc::clone(&self.map),
            origins: Arc::default(),
            feature_bytes,
        })
    }
}
