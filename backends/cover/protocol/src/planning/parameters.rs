//! Every parameter of the paper: its type, the stage that it enters, and the runs that read it.

use std::sync::LazyLock;

use sweeps::{Diagnostic, Params, Value};

use super::kinds::COUNT;
use super::kinds::Kind::{self, *};
use super::{baselines, is_path, number, text};
use crate::baselines::BASELINES;
use crate::corpus::MAX_FRAMES;
use crate::corpus::known::{self, JudgmentSource};

use Readers::*;
use Stage::*;

/// The first job whose id a parameter enters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Prepare,
    Annotate,
    Train,
    Predict,
    /// None: it says how a prediction table is scored.
    Evaluate,
    /// None: it only chooses other parameters, or changes no result.
    Nowhere,
}

/// The runs that read a parameter.
#[derive(Clone, Copy)]
pub(super) enum Readers {
    All,
    /// The methods built on a decoder. A baseline may have a parameter of the same name.
    LanguageModel,
    /// The baselines that have it.
    Baselines,
    ReadsHidden,
    OwnPickle,
    Experts,
    Lora,
    Cover,
    GatedCover,
    LearnedGate,
    EitherGate,
    Robust,
    Steering,
    FixedSteering,
    Diagnosable,
    Clips,
    Permanent,
}

#[derive(Clone)]
pub(super) struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub stage: Stage,
    pub readers: Readers,
}

const fn row(name: &'static str, kind: Kind, stage: Stage, readers: Readers) -> Parameter {
    Parameter {
        name,
        kind,
        stage,
        readers,
    }
}

const HIDDEN: Kind = Choice(&["targets", "never"]);
const MISSING: Kind = Choice(&["dynamic", "permanent", "permanent_incomplete"]);
const MODE: Kind = Choice(&["accuracy", "robust", "steering"]);
const VALID_MODE: Kind = Choice(&["robust", "accuracy"]);
const TARGETS: Kind = Choice(&["unimodal", "views"]);
const AGREEMENT: Kind = Choice(&["polarity", "close"]);
const STEERING: Kind = Choice(&["fixed", "calibrated"]);
const PATTERN: Kind = Choice(&["TAV", "TA", "TV", "AV", "T", "A", "V"]);
const SEED: Kind = Whole(0, u32::MAX as i64);

const SHARED: &[Parameter] = &[
    row("dataset", Dataset, Prepare, All),
    row("label_range", LabelRange, Prepare, OwnPickle),
    row("frames", Whole(1, MAX_FRAMES as i64), Prepare, All),
    row("expert_epochs", COUNT, Annotate, Experts),
    row("expert_seeds", Whole(1, 100), Annotate, Experts),
    row(
        "preset",
        Choice(&["selected", "default"]),
        Nowhere,
        LanguageModel,
    ),
    row("gate", Flag, Nowhere, Cover),
    row("eval_batch", COUNT, Nowhere, LanguageModel),
    row("method", Method, Train, All),
    row("seed", SEED, Train, All),
    row("backbone", Backbone, Train, LanguageModel),
    row("backbone_layers", Whole(1, 4096), Train, LanguageModel),
    row("precision", Choice(&["bf16", "f32"]), Train, LanguageModel),
    row("share_views", Flag, Train, LanguageModel),
    row("num_fusion_tokens", Whole(1, 256), Train, LanguageModel),
    row("lora_r", Whole(0, 4096), Train, LanguageModel),
    row("lora_dropout", Rate, Train, Lora),
    row("dropout", Rate, Train, LanguageModel),
    row(
        "norm_over",
        Choice(&["all", "observed"]),
        Train,
        LanguageModel,
    ),
    row("lambda_task", NonNegative, Train, LanguageModel),
    row("lambda_con", NonNegative, Train, LanguageModel),
    row("lambda_reg", NonNegative, Train, LanguageModel),
    row("lambda_uni", NonNegative, Train, Cover),
    row("tau", Share, Train, GatedCover),
    row("valid_mode", VALID_MODE, Train, GatedCover),
    row("gate_warmup", NonNegative, Train, EitherGate),
    row("gate_alpha", NonNegative, Train, LearnedGate),
    row("gate_targets", TARGETS, Train, LearnedGate),
    row("gate_agreement", AGREEMENT, Train, LearnedGate),
    row("regression", Choice(&["mse", "l1"]), Train, LanguageModel),
    row("conflict_weight", NonNegative, Train, LanguageModel),
    row("batch", COUNT, Train, LanguageModel),
    row("epochs", COUNT, Train, All),
    row("lr", Positive, Train, LanguageModel),
    row("weight_decay", NonNegative, Train, LanguageModel),
    row("warmup_epochs", NonNegative, Train, LanguageModel),
    row("lr_floor", Share, Train, LanguageModel),
    row("grad_clip", NonNegative, Train, LanguageModel),
    row("ema", Rate, Train, LanguageModel),
    row("hidden_features", HIDDEN, Train, ReadsHidden),
    row("missing", MISSING, Train, All),
    row("mask_seed", SEED, Train, Permanent),
    row("steering", STEERING, Predict, Steering),
    row("steering_alpha", NonNegative, Predict, FixedSteering),
    row("steering_tau", NonNegative, Predict, FixedSteering),
    row("diagnose", PATTERN, Nowhere, Diagnosable),
    row("mrbench_h", Items, Nowhere, Clips),
    row("mode", MODE, Evaluate, All),
    row("tau_test", Share, Evaluate, Robust),
    row("rate_streams", Whole(0, 1024), Evaluate, All),
];

/// Those, and then what only baselines have.
pub(super) static PARAMETERS: LazyLock<Vec<Parameter>> = LazyLock::new(|| {
    let mut all = SHARED.to_vec();
    for own in BASELINES.iter().flat_map(|baseline| baseline.parameters) {
        match all.iter().find(|known| known.name == own.name) {
            Some(known) => assert_eq!(known.kind, own.kind, "`{}` has two kinds", own.name),
            None => all.push(row(own.name, own.kind, Train, Baselines)),
        }
    }
    all
});

/// The authors' names that differ from ours.
pub(super) const RENAMED: [(&str, &str); 3] = [
    ("recipe", "preset"),
    ("llm_path", "backbone"),
    ("num_workers", "rate_streams"),
];

pub(super) fn find(key: &str) -> Result<&'static Parameter, Diagnostic> {
    PARAMETERS
        .iter()
        .find(|parameter| parameter.name == key)
        .ok_or_else(|| {
            let unknown = Diagnostic::new(format!("unknown parameter `{key}`"));
            match RENAMED.iter().find(|(theirs, _)| *theirs == key) {
                Some((_, ours)) => unknown.suggest(ours, [ours]),
                None => unknown.suggest(key, PARAMETERS.iter().map(|parameter| parameter.name)),
            }
        })
}

/// Drops what the run does not read. No parameter that decides this is dropped by its own verdict.
pub(super) fn keep_read(params: &mut Params) {
    let baseline = baselines::of(params);
    for parameter in PARAMETERS.iter() {
        if params.contains_key(parameter.name)
            && !parameter.readers.include(params)
            && !baseline.is_some_and(|baseline| baseline.has(parameter.name))
        {
            params.remove(parameter.name);
        }
    }
}

/// The run's parameters that enter at this stage.
pub(super) fn of_stage(params: &Params, stage: Stage) -> Params {
    let of_stage = PARAMETERS
        .iter()
        .filter(|parameter| parameter.stage == stage);
    let entries = of_stage.filter_map(|parameter| params.get_key_value(parameter.name));
    entries
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

impl Parameter {
    /// Whether it says which data a run gets or how it is scored, whatever the method.
    pub fn is_shared(&self) -> bool {
        matches!(self.stage, Prepare | Annotate)
            || ["seed", "missing", "mask_seed", "rate_streams"].contains(&self.name)
    }

    /// Finishes the sentence "it is read by …".
    pub fn describe_readers(&self) -> String {
        let own = BASELINES
            .iter()
            .filter(|baseline| self.name != "epochs" && baseline.has(self.name));
        let mut readers = vec![self.readers.describe().to_owned()];
        readers.extend(own.map(|baseline| format!("`{}`", baseline.name)));
        readers.retain(|reader| !reader.is_empty());
        readers.join(", ")
    }
}

impl Readers {
    pub fn include(self, params: &Params) -> bool {
        let is = |key, name| text(params, key) == name;
        match self {
            All => true,
            LanguageModel => baselines::of(params).is_none(),
            Baselines => false,
            ReadsHidden => baselines::of(params).is_some_and(|baseline| baseline.reads_hidden),
            OwnPickle => is_path(text(params, "dataset")),
            Experts => {
                let corpus = known::find(text(params, "dataset"));
                corpus.map_or(OwnPickle.include(params), |corpus| {
                    corpus.judges == JudgmentSource::Experts
                })
            }
            Lora => number(params, "lora_r") > 0.0,
            Cover => is("method", "cover"),
            GatedCover => Cover.include(params) && params.get("gate") != Some(&Value::Bool(false)),
            LearnedGate => is("method", "learned_gate"),
            EitherGate => GatedCover.include(params) || LearnedGate.include(params),
            Robust => is("mode", "robust"),
            Steering => is("mode", "steering"),
            FixedSteering => Steering.include(params) && is("steering", "fixed"),
            Diagnosable => {
                (Cover.include(params) || is("method", "llm_fusion")) && !Steering.include(params)
            }
            Clips => params.get("mrbench_h") != Some(&Value::Bool(false)),
            Permanent => !is("missing", "dynamic"),
        }
    }

    fn describe(self) -> &'static str {
        match self {
            All => "every run",
            LanguageModel => "`cover`, `llm_fusion`, `learned_gate`",
            Baselines => "",
            ReadsHidden => "the baselines that are published with hidden features in training",
            OwnPickle => "runs whose `dataset` is a path; a named corpus has its own",
            Experts => "runs on a corpus without human unimodal labels",
            Lora => "runs with `lora_r` above 0",
            Cover => "`cover`",
            GatedCover => "`cover` with its gate on; `tau_test` is the threshold at test time",
            LearnedGate => "`learned_gate`",
            EitherGate => "`learned_gate`, and `cover` with its gate on",
            Robust => "runs with `mode = \"robust\"`",
            Steering => "runs with `mode = \"steering\"`",
            FixedSteering => "runs with `mode = \"steering\"`, unless it is calibrated",
            Diagnosable => "`cover` and `llm_fusion`, unless they are steered",
            Clips => "no run if it is false, so leave it out",
            Permanent => "runs under permanent missingness",
        }
    }
}
