//! A prepared corpus: one safetensors file, memory-mapped and shared by every job.
//!
//! Each split has the tensors `<split>.t`, `.a` and `.v` (float16, samples × frames × width), `.y`
//! and, with human unimodal labels, `.y_t`, `.y_a` and `.y_v` (float32, on the label scale). The
//! metadata entry `corpus` is a JSON object with the name, the label range, the sizes and the ids.
//! Under permanent missingness, the training and validation splits also have `.mask` (float32,
//! samples × 3), which is 1 for each modality that a sample has.

mod hide;
pub mod known;
mod labels;
mod read;
mod write;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use hide::hide;
pub use labels::{LabelRange, Samples};
pub use read::{Corpus, Split};
pub use write::{FeatureWriter, write};

use crate::modality::Modality;

/// The maximum number of time steps that a sample can be resampled to.
pub(crate) const MAX_FRAMES: usize = 10_000;

/// The version of the file's layout.
const FORMAT: u32 = 1;
/// The metadata entry that holds the [`Header`].
const HEADER_KEY: &str = "corpus";

/// The splits of a corpus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SplitName {
    Train,
    /// The validation split, which chooses the best epoch.
    Valid,
    Test,
    /// MR-Bench-H clips that are kept out of training. Most corpora have none.
    Pool,
}

impl SplitName {
    /// The splits that every corpus has.
    pub const REQUIRED: [Self; 3] = [Self::Train, Self::Valid, Self::Test];
    /// The required splits and the pool.
    pub const ALL: [Self; 4] = [Self::Train, Self::Valid, Self::Test, Self::Pool];

    /// The split's name in files.
    pub const fn as_str(self) -> &'static str {
        ["train", "valid", "test", "pool"][self as usize]
    }

    fn features_tensor(self, modality: Modality) -> String {
        format!("{self}.{}", modality.letter())
    }

    fn mask_tensor(self) -> String {
        format!("{self}.mask")
    }

    /// The name of the tensor of one modality's labels, or for `None` of the overall labels.
    fn labels_tensor(self, modality: Option<Modality>) -> String {
        match modality {
            Some(modality) => format!("{self}.y_{}", modality.letter()),
            None => format!("{self}.y"),
        }
    }
}

impl fmt::Display for SplitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The properties that all of a corpus's splits share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CorpusMetadata {
    /// The corpus's name, which its annotation files start with.
    pub name: String,
    /// The ends of the label scale.
    pub label_range: LabelRange,
    /// Time steps per sample.
    pub frames: usize,
    /// Feature widths of text, audio and visual.
    pub dims: [usize; 3],
}

/// The JSON in the file's metadata.
#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    description: CorpusMetadata,
    ids: std::collections::BTreeMap<SplitName, Vec<String>>,
}
