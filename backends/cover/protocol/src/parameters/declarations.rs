//! The declaration of each parameter, except those that only baselines have.
//!
//! A declaration gives the name, the Rust type, the accepted values, the first stage that reads the
//! parameter, the runs that read it, and its default. The defaults are the authors'. The demo and a
//! user's own corpus take MOSI's.

use serde::{Deserialize, Serialize};

use super::choices::*;
use super::typed::{Declaration, FromValue};
use super::types::ParamType::*;
use super::types::{COUNT, PATTERN, SEED};
use super::{BenchmarkFile, Parameter, ReadBy, RunParams, Stage};
use crate::corpus::{LabelRange, MAX_FRAMES};
use crate::settings::{DEMO, UnimodalLabels};

parameters! {
    fn corpus_and_preset {
        /// A corpus's name, `demo`, or the path of a user's own pickle.
        dataset: String = Dataset, Prepare, All, shared;
        /// The ends of the label scale of a user's own pickle.
        label_range: LabelRange = SymmetricRange, Prepare, OwnPickle, shared;
        /// T: the number of time steps that every modality is resampled to.
        frames: usize = Int(1, MAX_FRAMES as i64), Prepare, All, default(50), shared;
        expert_epochs: usize = COUNT, Annotate, Experts, default(40), shared;
        /// The number of seeds that the experts' judgments are averaged over.
        expert_seeds: u32 = Int(1, 100), Annotate, Experts, default(3), shared;
        preset: Preset = Choice(Preset::NAMES), Plan, LanguageModel,
            default(Preset::Selected), authors_name("recipe");
        /// Whether CoVeR trains with its disagreement gate.
        gate: bool = Bool, Plan, Cover, default(true);
        /// Has no effect. The authors' configs have this key.
        eval_batch: usize = COUNT, Plan, LanguageModel;
    }
}

parameters! {
    fn training,
    /// The settings of a `train` job of a language-model method. A setting that the method does not
    /// read is 0 or `None`.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct TrainSettings {
        method: Method = MethodName, Train, All, default(Method::Cover);
        seed: u64 = SEED, Train, All, default(42), shared;
        /// `demo`, a hub name or a folder. A job has `folder` in place of a path, and finds the
        /// files in its input `backbone`.
        backbone: String = Backbone, Train, LanguageModel,
            default("Qwen/Qwen3-0.6B"), authors_name("llm_path");
        /// Use only this many of the backbone's first layers.
        backbone_layers: Option<usize> = Int(1, 4096), Train, LanguageModel;
        /// The default is also f32 if the user chose the CPU.
        precision: Precision = Choice(Precision::NAMES), Train, LanguageModel,
            default_with(|run| match run.backbone() {
                Some(DEMO) => Some(Precision::F32),
                _ => Some(Precision::Bf16),
            });
        /// Whether views share the tokens that they have in common.
        share_views: bool = Bool, Train, LanguageModel, default(true);
        num_fusion_tokens: usize = Int(1, 256), Train, LanguageModel, default(4);
        /// The rank of LoRA; 0 for no LoRA.
        lora_r: usize = Int(0, 4096), Train, LanguageModel,
            default_with(|run| match tuned_for(run) {
                Some((Method::LlmFusion, "sims" | "simsv2")) => Some(16),
                Some((Method::LlmFusion, _) | (Method::Cover, "sims")) => Some(32),
                _ => Some(16),
            });
        #[serde(default)]
        lora_dropout: f64 = BelowOne, Train, Lora, default(0.1);
        dropout: f64 = BelowOne, Train, LanguageModel, default(0.15);
        #[serde(default)]
        norm_over: NormOver = Choice(NormOver::NAMES), Train, LanguageModel, default(NormOver::All);
        lambda_task: f64 = NonNegative, Train, LanguageModel, default(10.0);
        lambda_con: f64 = NonNegative, Train, LanguageModel, default(1.0);
        lambda_reg: f64 = NonNegative, Train, LanguageModel, default(1.0);
        /// The weight of the single views' loss against the unimodal labels.
        #[serde(default)]
        lambda_uni: f64 = NonNegative, Train, Cover,
            default_with(|run| match (run.method()?, run.preset()?) {
                (Method::Cover, Preset::Default) => Some(1.0),
                (Method::Cover, Preset::Selected) => Some(2.0),
                _ => None,
            });
        /// The disagreement gate's threshold τ; `None` for no gate.
        tau: Option<f64> = Fraction, Train, GatedCover,
            default_with(|run| match (run.method()?, run.preset()?) {
                (Method::Cover, Preset::Default) => Some(0.3),
                (Method::Cover, Preset::Selected) => Some(0.4),
                _ => None,
            });
        #[serde(default)]
        valid_mode: ValidMode = Choice(ValidMode::NAMES), Train, GatedCover;
        /// The epochs over which the disagreement gate or the learned gate is ramped up.
        #[serde(default)]
        gate_warmup: f64 = NonNegative, Train, EitherGate, default(3.0);
        regression: RegressionLoss = Choice(RegressionLoss::NAMES), Train, LanguageModel,
            default(RegressionLoss::Mse);
        /// The loss weight of conflict cases. Unless it is 1, the training needs `annotate`.
        conflict_weight: f64 = NonNegative, Train, LanguageModel, default(1.0);
        batch: usize = COUNT, Train, LanguageModel, default(32);
        /// For a baseline of two stages, this sets the length of both and has no default.
        epochs: usize = COUNT, Train, All,
            default_with(|run| match (tuned_for(run), run.dataset()) {
                _ if run.baseline().is_some() => None,
                (Some((Method::LlmFusion, "sims")), _) => Some(50),
                (_, Some("mosei" | "meld")) => Some(15),
                (_, Some("iemocap")) => Some(20),
                _ => Some(30),
            });
        /// The peak learning rate.
        lr: f64 = Positive, Train, LanguageModel,
            default_with(|run| match tuned_for(run) {
                Some((Method::LlmFusion, "sims" | "simsv2")) => Some(1e-4),
                _ => Some(2e-4),
            });
        weight_decay: f64 = NonNegative, Train, LanguageModel, default(1e-4);
        /// The epochs over which the learning rate rises.
        warmup_epochs: f64 = NonNegative, Train, LanguageModel, default(2.0);
        /// The fraction of `lr` that the cosine schedule decays to.
        lr_floor: f64 = Fraction, Train, LanguageModel, default(0.1);
        /// The maximum gradient norm; 0 for no clipping.
        grad_clip: f64 = NonNegative, Train, LanguageModel, default(1.0);
        /// The decay of the weights' moving average; 0 for no averaging.
        ema: f64 = BelowOne, Train, LanguageModel,
            default_with(|run| match tuned_for(run) {
                Some((Method::Cover, "simsv2")) => Some(0.0),
                Some((Method::Cover | Method::LlmFusion, _)) => Some(0.99),
                _ => Some(0.0),
            });
    } and {
        /// Present exactly for [`Method::LearnedGate`].
        #[serde(flatten)]
        pub learned_gate: Option<LearnedGate>,
        /// Set by planning; `None` if the training reads no unimodal labels.
        pub unimodal_labels: Option<UnimodalLabels>,
    }
}

parameters! {
    fn learned_gate,
    /// The training settings that only the learned gate has.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct LearnedGate {
        gate_alpha: f64 = NonNegative, Train, LearnedGate,
            default_with(|run| learned_gate_default(run, 0.5, 0.15));
        gate_targets: GateTargets = Choice(GateTargets::NAMES), Train, LearnedGate,
            default_with(|run| learned_gate_default(run, GateTargets::Unimodal, GateTargets::Views));
        gate_agreement: GateAgreement = Choice(GateAgreement::NAMES), Train, LearnedGate,
            default_with(|run| {
                learned_gate_default(run, GateAgreement::Polarity, GateAgreement::Close)
            });
    }
}

parameters! {
    fn all_baselines {
        /// The default is set by `Baseline::fill_defaults`.
        hidden_features: HiddenFeatures = Choice(HiddenFeatures::NAMES), Train, ReadsHidden;
    }
}

parameters! {
    fn missingness,
    /// The settings of a `hide` job, which only runs with permanent missingness have.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub struct HideSettings {
        missing: Missing = Choice(Missing::NAMES), Train, All, default(Missing::Dynamic), shared;
        /// The seed that assigns the permanent patterns to samples.
        mask_seed: u32 = SEED, Train, Permanent, default(0), shared;
    }
}

parameters! {
    fn prediction {
        steering: SteeringKind = Choice(SteeringKind::NAMES), Predict, Steering,
            default(SteeringKind::Fixed);
        /// See [`crate::settings::Steering::alpha`].
        steering_alpha: f64 = NonNegative, Predict, FixedSteering, default(0.1);
        /// See [`crate::settings::Steering::tau_d`].
        steering_tau: f64 = NonNegative, Predict, FixedSteering, default(0.15);
        /// Adds a job that diagnoses the trained model under this pattern.
        diagnose: String = PATTERN, Plan, Diagnosable;
        /// Adds a job that predicts MR-Bench-H's clips.
        mrbench_h: BenchmarkFile = FileOrBool, Plan, Clips;
    }
}

parameters! {
    fn evaluation,
    /// How a run is scored: the typed form of its [`sweeps::Run::evaluation`].
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct EvalSettings {
        mode: Mode = Choice(Mode::NAMES), Evaluate, All, default(Mode::Accuracy);
        /// The gate's threshold at test time. In a plan, it is present exactly in robust mode.
        tau_test: Option<f64> = Fraction, Evaluate, Robust,
            default_with(|run| run.tau().filter(|_| ReadBy::GatedCover.includes(run)));
        /// The number of random generators that draw the masks at each missing rate.
        rate_streams: usize = Int(0, 1024), Evaluate, All, shared, authors_name("num_workers"),
            default_with(|run| match run.dataset() {
                Some("mosei" | "meld" | "iemocap" | "mustardpp") => Some(4),
                _ => Some(2),
            });
    }
}

/// All declarations, in the order in which defaults are filled in and the JSON Schema lists them.
pub(super) fn all() -> Vec<Parameter> {
    let mut up_to_gates = training();
    let gate_warmup = up_to_gates
        .iter()
        .position(|parameter| &*parameter.name == "gate_warmup");
    let after_gates = up_to_gates.split_off(gate_warmup.expect("it is declared above") + 1);
    let groups = [
        corpus_and_preset(),
        up_to_gates,
        learned_gate(),
        after_gates,
        all_baselines(),
        missingness(),
        prediction(),
        evaluation(),
    ];
    groups.into_iter().flatten().collect()
}

/// The run's method and corpus, if the run takes the hyperparameters that were tuned for them.
fn tuned_for(run: RunParams<'_>) -> Option<(Method, &str)> {
    match run.preset()? {
        Preset::Selected => Some((run.method()?, run.dataset().unwrap_or("mosi"))),
        Preset::Default => None,
    }
}

/// A default of the learned gate, which has one value on CH-SIMS and CH-SIMSv2 and another elsewhere.
fn learned_gate_default<T>(run: RunParams, on_sims: T, elsewhere: T) -> Option<T> {
    match (run.method()?, run.dataset()) {
        (Method::LearnedGate, Some("sims" | "simsv2")) => Some(on_sims),
        (Method::LearnedGate, _) => Some(elsewhere),
        _ => None,
    }
}
