//! The stages of the paper's jobs, and the settings of each stage.
//!
//! A runner reads a job's settings from its parameters with [`sweeps::from_params`].

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use crate::parameters::choices::{
    GateAgreement, GateTargets, Method, Missing, Mode, NormOver, Precision, RegressionLoss,
    ValidMode,
};
pub use crate::parameters::declarations::{EvalSettings, HideSettings, LearnedGate, TrainSettings};

/// The names of the stages. A job's `needs` and a run's `jobs` also use these names as roles.
pub mod stage {
    /// Reads a corpus and resamples it. Settings: [`super::PrepareSettings`].
    pub const PREPARE: &str = "prepare";
    /// Writes a copy of a corpus with modalities permanently removed. Later jobs need that copy in
    /// the role `prepare`. Settings: [`super::HideSettings`].
    pub const HIDE: &str = "hide";
    /// Judges each modality of each sample, and assigns MR-Bench-A's case types.
    /// Settings: [`super::AnnotateSettings`].
    pub const ANNOTATE: &str = "annotate";
    /// Trains a model and writes its prediction table. Settings: [`super::TrainSettings`].
    pub const TRAIN: &str = "train";
    /// Runs a trained model for outputs that its prediction table lacks. As a role, this names the
    /// job that writes the steered table. Settings: [`super::PredictSettings`].
    pub const PREDICT: &str = "predict";
}

/// The roles of the `predict` jobs that write no prediction table.
pub mod role {
    /// The job that writes a [`crate::diagnosis::Diagnosis`].
    pub const DIAGNOSIS: &str = "diagnosis";
    /// The job that writes [`crate::mrbench_h::Clips`].
    pub const CLIPS: &str = "clips";
}

/// The roles of a job's input files.
pub mod input {
    /// The pickle or processed file that `prepare` reads. The demo corpus has none.
    pub const CORPUS: &str = "corpus";
    /// The folder of supplied `<dataset>_<split>.jsonl` files that `annotate` reads.
    pub const ANNOTATIONS: &str = "annotations";
    /// The Hugging Face model folder that `train` and `predict` read. The demo backbone has none.
    pub const BACKBONE: &str = "backbone";
    /// MR-Bench-H's file, for the job that predicts its clips.
    pub const ITEMS: &str = "items";
}

/// The name of the generated corpus, and of the built-in backbone.
pub const DEMO: &str = "demo";
/// The name that jobs use for the corpus in a user's own pickle.
pub const CUSTOM: &str = "custom";

/// The version of the arithmetic that all methods and the experts share: the kernels, the layers,
/// the decoder, the random draws, the optimiser and the training loop. Raise it whenever one of them
/// changes by more than rounding. `tests/paper/versions.rs` fails until it has been raised.
pub const TRAINER_VERSION: u32 = 1;

/// The version in the id of a job that runs a network, given the version of its method or stage.
pub fn with_trainer_version(own_version: u32) -> u32 {
    (TRAINER_VERSION - 1) * 1000 + own_version
}

/// The settings of a `prepare` job, which planning derives from `dataset` and the corpus's file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrepareSettings {
    /// A corpus's name, `demo`, or `custom` for a user's own pickle.
    pub dataset: String,
    pub source: CorpusSource,
    /// T: the number of time steps that every modality is resampled to.
    pub frames: usize,
    pub label_range: [f64; 2],
}

/// The kind of input that a corpus is prepared from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CorpusSource {
    /// No file: [`crate::demo`] generates the corpus.
    Demo,
    /// An MMSA pickle.
    Raw,
    /// The authors' processed `.pt` file, which is already resampled.
    Processed,
}

impl CorpusSource {
    /// Tells a processed file from a pickle by its extension.
    pub fn from_path(path: &Path) -> Self {
        if path.extension().is_some_and(|extension| extension == "pt") {
            Self::Processed
        } else {
            Self::Raw
        }
    }
}

/// The settings of an `annotate` job: where the judgments of each modality come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum AnnotateSettings {
    /// The corpus's own unimodal labels.
    Human,
    /// The files `<dataset>_<split>.jsonl` of the input `annotations`.
    Supplied { dataset: String },
    /// Unimodal experts, trained with the seeds 0 to `expert_seeds` − 1. On a corpus with hidden
    /// modalities, they judge only the training split.
    Experts {
        expert_epochs: usize,
        expert_seeds: u32,
    },
}

/// Where a training's unimodal labels come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnimodalLabels {
    /// The corpus's own human labels.
    Human,
    /// The `unimodal` values of the training split's annotations.
    Annotations,
}

/// The settings of a `predict` job: which output it writes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "output", rename_all = "snake_case")]
pub enum PredictSettings {
    /// A steered prediction table.
    Steered(SteeringChoice),
    /// The diagnosis under the pattern `diagnose`. The job needs `annotate`.
    Diagnosis { diagnose: String },
    /// Predictions for MR-Bench-H. If the job needs a `predict` job, it steers as that one did.
    Clips,
}

/// Where the strength and the threshold of steering come from.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "steering", rename_all = "snake_case")]
pub enum SteeringChoice {
    /// From the recipe.
    Fixed(Steering),
    /// From a calibration on the validation split, with the text as the only reference view.
    Calibrated,
}

/// The settings of activation steering.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Steering {
    /// The strength α.
    #[serde(rename = "steering_alpha")]
    pub alpha: f64,
    /// The state is steered away from each reference view that is farther from it than this.
    #[serde(rename = "steering_tau")]
    pub tau_d: f64,
    /// Whether the text is the only reference view, and not one of four.
    #[serde(default)]
    pub text_only: bool,
}
