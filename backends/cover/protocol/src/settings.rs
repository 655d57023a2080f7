//! What each stage reads, as a worker gets it from its job's parameters with
//! [`sweeps::from_params`].

use serde::{Deserialize, Serialize};

/// The stages. A job's `needs` and a run's `jobs` use these names as roles too.
pub mod stage {
    /// Reads a corpus and resamples it. Settings: [`super::PrepareSettings`].
    pub const PREPARE: &str = "prepare";
    /// Hides modalities for good. Settings: [`super::HideSettings`]. Jobs that read its corpus need it in
    /// the role of `prepare`.
    pub const HIDE: &str = "hide";
    /// Judges each modality and types the cases. Settings: [`super::AnnotateSettings`].
    pub const ANNOTATE: &str = "annotate";
    /// Trains, and writes the prediction table. Settings: [`super::TrainSettings`].
    pub const TRAIN: &str = "train";
    /// Gets from a trained model what its table lacks. Settings: [`super::PredictSettings`]. As a role, it
    /// is the job that steers.
    pub const PREDICT: &str = "predict";
}

/// The roles of the `predict` jobs that write no prediction table.
pub mod role {
    /// It writes a [`crate::diagnosis::Diagnosis`].
    pub const DIAGNOSIS: &str = "diagnosis";
    /// It writes [`crate::mrbench_h::Clips`].
    pub const CLIPS: &str = "clips";
}

/// The roles of a job's inputs.
pub mod input {
    /// Of `prepare`, unless the corpus is the demo: a pickle or a processed file.
    pub const CORPUS: &str = "corpus";
    /// Of `annotate`, when they are supplied: the folder with `<dataset>_<split>.jsonl`.
    pub const ANNOTATIONS: &str = "annotations";
    /// Of `train` and `predict`, unless the backbone is the demo: a Hugging Face model's folder.
    pub const BACKBONE: &str = "backbone";
    /// Of the job that predicts clips: MR-Bench-H's file.
    pub const ITEMS: &str = "items";
}

/// The name of the generated corpus, and of the built-in backbone.
pub const DEMO: &str = "demo";
/// The name of the corpus in a user's own pickle.
pub const CUSTOM: &str = "custom";

/// How a corpus is prepared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrepareSettings {
    /// A corpus's name, `demo`, or `custom` for a user's own pickle.
    pub dataset: String,
    pub source: CorpusSource,
    /// T: the number of time steps that every modality is resampled to.
    pub frames: usize,
    pub label_range: [f64; 2],
}

/// What a corpus is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CorpusSource {
    /// Generated.
    Demo,
    /// An MMSA pickle.
    Raw,
    /// The authors' processed `.pt`, which has the wanted frames.
    Processed,
}

impl CorpusSource {
    /// What a corpus's file is, by its extension.
    pub fn from_path(path: &std::path::Path) -> Self {
        match path.extension().is_some_and(|extension| extension == "pt") {
            true => Self::Processed,
            false => Self::Raw,
        }
    }
}

/// Which modalities the training and validation samples have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Missing {
    /// Any of the seven patterns, the same for the whole training.
    Permanent,
    /// Likewise, but never all three.
    PermanentIncomplete,
}

/// A protocol of permanent missingness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HideSettings {
    pub missing: Missing,
    pub mask_seed: u32,
}

/// Where the judgments of each modality come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum AnnotateSettings {
    /// The corpus's own unimodal labels.
    Human,
    /// The files `<dataset>_<split>.jsonl` of the input `annotations`.
    Supplied { dataset: String },
    /// Experts trained with the seeds 0 to `expert_seeds` − 1. Of a corpus with hidden modalities,
    /// they judge the training split alone.
    Experts {
        expert_epochs: usize,
        expert_seeds: u32,
    },
}

/// The version of the arithmetic that all methods and the experts share: the kernels, the layers,
/// the decoder, the random draws, the optimiser and the training loop. Raise it whenever one of them
/// changes by more than rounding. `tests/paper/versions.rs` fails until it has been raised.
pub const TRAINER_VERSION: u32 = 1;

/// The version in the id of a job that runs a network, given the version of its method or stage.
pub fn with_trainer_version(own_version: u32) -> u32 {
    (TRAINER_VERSION - 1) * 1000 + own_version
}

/// What is trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Cover,
    LlmFusion,
    LearnedGate,
}

impl Method {
    /// Part of a training's id. Raise it whenever the method's arithmetic changes, so that no
    /// store mixes old results with new ones.
    pub fn version(self) -> u32 {
        match self {
            Self::Cover => 1,
            Self::LlmFusion => 1,
            Self::LearnedGate => 1,
        }
    }
}

/// The number type of the decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Bf16,
    F32,
}

/// The samples of a batch that enter a projection's batch statistics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NormOver {
    /// Those that lack its modality too, as in the authors' code.
    #[default]
    All,
    Observed,
}

/// The mode in which a training with a τ is validated, and so chooses its epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValidMode {
    /// With the gate, as in the authors' code.
    #[default]
    Robust,
    Accuracy,
}

impl ValidMode {
    /// The gate's threshold in validation, given the training's.
    pub fn tau(self, training_tau: Option<f64>) -> Option<f64> {
        match self {
            Self::Robust => training_tau,
            Self::Accuracy => None,
        }
    }
}

/// The error that the loss measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegressionLoss {
    Mse,
    L1,
}

/// Where a training's unimodal labels come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnimodalLabels {
    /// The corpus's own.
    Human,
    /// The `unimodal` values of the training split's annotations.
    Annotations,
}

/// The judgment that a learned gate's target is made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GateTargets {
    /// The unimodal label.
    Unimodal,
    /// The single view's prediction.
    Views,
}

/// When a judgment agrees with the label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GateAgreement {
    /// It has the label's polarity.
    Polarity,
    /// It has the label's polarity and is within 0.15 of it.
    Close,
}

/// The settings that only the learned gate has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LearnedGate {
    pub gate_alpha: f64,
    pub gate_targets: GateTargets,
    pub gate_agreement: GateAgreement,
}

/// One training, in the authors' names. A setting that the method does not read is 0 or `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainSettings {
    pub method: Method,
    pub seed: u64,
    /// `demo`, a hub name, or `folder`. A job's files are those of its input `backbone`.
    pub backbone: String,
    /// Use only the backbone's first layers.
    pub backbone_layers: Option<usize>,
    pub precision: Precision,
    /// Whether views share the tokens that they have in common.
    pub share_views: bool,
    pub num_fusion_tokens: usize,
    /// 0 for no LoRA.
    pub lora_r: usize,
    #[serde(default)]
    pub lora_dropout: f64,
    pub dropout: f64,
    #[serde(default)]
    pub norm_over: NormOver,
    pub lambda_task: f64,
    pub lambda_con: f64,
    pub lambda_reg: f64,
    #[serde(default)]
    pub lambda_uni: f64,
    /// The disagreement gate's threshold; `None` for no gate.
    pub tau: Option<f64>,
    #[serde(default)]
    pub valid_mode: ValidMode,
    pub regression: RegressionLoss,
    pub batch: usize,
    pub epochs: usize,
    pub lr: f64,
    pub weight_decay: f64,
    pub warmup_epochs: f64,
    pub lr_floor: f64,
    /// 0 for no clipping.
    pub grad_clip: f64,
    /// 0 for no weight averaging.
    pub ema: f64,
    /// The epochs over which either gate is ramped up.
    #[serde(default)]
    pub gate_warmup: f64,
    /// The weight of conflict cases. Unless it is 1, the job needs `annotate`.
    pub conflict_weight: f64,
    /// Present exactly for [`Method::LearnedGate`].
    #[serde(flatten)]
    pub learned_gate: Option<LearnedGate>,
    /// `None` if the training reads no unimodal labels.
    pub unimodal_labels: Option<UnimodalLabels>,
}

/// What a `predict` job makes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "output", rename_all = "snake_case")]
pub enum PredictSettings {
    /// A steered prediction table.
    Steered(SteeringChoice),
    /// The diagnosis under this pattern. It needs `annotate`.
    Diagnosis { diagnose: String },
    /// Predictions for MR-Bench-H, steered like the table of `predict` if it needs one.
    Clips,
}

/// How steering's settings are found.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "steering", rename_all = "snake_case")]
pub enum SteeringChoice {
    Fixed(Steering),
    /// On the validation split, against the text alone.
    Calibrated,
}

/// Activation steering.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Steering {
    /// The strength α.
    #[serde(rename = "steering_alpha")]
    pub alpha: f64,
    /// The distance above which a reference view is steered away from.
    #[serde(rename = "steering_tau")]
    pub tau_d: f64,
    /// Whether the text is the only reference view, and not one of four.
    #[serde(default)]
    pub text_only: bool,
}

/// Which prediction a run is scored on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Accuracy,
    Robust,
    /// That of the run's `predict` job.
    Steering,
}

/// How a run is scored: its [`sweeps::Run::evaluation`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalSettings {
    pub mode: Mode,
    /// In a plan, present exactly in robust mode.
    pub tau_test: Option<f64>,
    /// The number of generators behind the rate masks: the authors' `num_workers`.
    pub rate_streams: usize,
}

#[deprecated(note = "use RegressionLoss")]
pub type Regression = RegressionLoss;

#[deprecated(note = "use PrepareSettings")]
pub type Prepare = PrepareSettings;

#[deprecated(note = "use HideSettings")]
pub type Hide = HideSettings;

#[deprecated(note = "use AnnotateSettings")]
pub type Annotate = AnnotateSettings;

#[deprecated(note = "use TrainSettings")]
pub type Training = TrainSettings;

#[deprecated(note = "use PredictSettings")]
pub type Predict = PredictSettings;

#[deprecated(note = "use SteeringChoice")]
pub type Steer = SteeringChoice;

#[deprecated(note = "use EvalSettings")]
pub type Evaluation = EvalSettings;
