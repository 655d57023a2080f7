//! The enums of the parameters that take one of a few names.

use sweeps::Value;

use super::typed::{FromValue, IntoValue};

choices! {
    /// Which of the authors' two sets of hyperparameters supplies the defaults.
    pub enum Preset {
        /// Tuned for each corpus on its validation split.
        Selected = "selected",
        /// Untuned, as in the paper's Table 1.
        Default = "default",
    }

    /// The methods that are built on a language model. The others are in [`crate::baselines`].
    pub enum Method {
        Cover = "cover",
        LlmFusion = "llm_fusion",
        LearnedGate = "learned_gate",
    }

    /// The floating-point type of the decoder.
    pub enum Precision {
        Bf16 = "bf16",
        F32 = "f32",
    }

    /// Which samples of a batch enter the batch-norm statistics of a modality's projection.
    #[derive(Default)]
    pub enum NormOver {
        /// All samples, including those that lack the modality, as in the authors' code.
        #[default]
        All = "all",
        /// Only the samples that have the modality.
        Observed = "observed",
    }

    /// The mode in which a training with a gate is validated to choose its best epoch.
    #[derive(Default)]
    pub enum ValidMode {
        /// With the gate, as in the authors' code.
        #[default]
        Robust = "robust",
        /// Without the gate.
        Accuracy = "accuracy",
    }

    /// The judgment that a learned gate's target is computed from.
    pub enum GateTargets {
        /// The unimodal label.
        Unimodal = "unimodal",
        /// The single view's prediction.
        Views = "views",
    }

    /// When a learned gate counts a judgment as agreeing with the label.
    pub enum GateAgreement {
        /// The judgment has the label's polarity.
        Polarity = "polarity",
        /// The judgment has the label's polarity and is within 0.15 of the label.
        Close = "close",
    }

    /// The loss between predictions and labels.
    pub enum RegressionLoss {
        Mse = "mse",
        L1 = "l1",
    }

    /// Whether a baseline may train on the features of a modality that a sample's mask hides.
    #[derive(Default)]
    pub enum HiddenFeatures {
        /// As reconstruction targets, and in a first stage on complete samples, as published.
        Targets = "targets",
        #[default]
        Never = "never",
    }

    /// Which modalities the training and validation samples have.
    pub enum Missing {
        /// A training sample gets a new pattern in every epoch.
        Dynamic = "dynamic",
        /// Each sample keeps one of the seven patterns for the whole training.
        Permanent = "permanent",
        /// Like `Permanent`, but no sample has all three modalities.
        PermanentIncomplete = "permanent_incomplete",
    }

    /// Whether steering uses the recipe's strength and threshold, or calibrates them.
    pub enum SteeringKind {
        Fixed = "fixed",
        Calibrated = "calibrated",
    }

    /// Which prediction a run is scored on.
    pub enum Mode {
        /// The prediction from all of a sample's modalities.
        Accuracy = "accuracy",
        /// The prediction after the disagreement gate.
        Robust = "robust",
        /// The steered prediction, from the run's `predict` job.
        Steering = "steering",
    }
}

impl Method {
    /// The version in a training's job id. Raise it whenever the method's arithmetic changes, so
    /// that no store mixes old results with new ones.
    pub fn version(self) -> u32 {
        match self {
            Self::Cover => 1,
            Self::LlmFusion => 1,
            Self::LearnedGate => 1,
        }
    }
}

impl ValidMode {
    /// The gate's threshold in validation, given the threshold in training.
    pub fn tau(self, training_tau: Option<f64>) -> Option<f64> {
        match self {
            Self::Robust => training_tau,
            Self::Accuracy => None,
        }
    }
}
