//! Which runs read a parameter. A run drops the others, so they do not change its job ids.

use super::choices::{Method, Mode, SteeringKind};
use super::types::is_path;
use super::{BenchmarkFile, RunParams};
use crate::corpus::known::{self, JudgmentSource};

/// A set of runs. [`Self::describe`] says which runs each variant stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadBy {
    All,
    /// A baseline that declares a parameter of the same name reads it as well.
    LanguageModel,
    /// Only the baselines that declare the parameter.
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

impl ReadBy {
    /// Whether `run` is in the set.
    pub fn includes(self, run: RunParams) -> bool {
        match self {
            Self::All => true,
            Self::LanguageModel => run.baseline().is_none(),
            Self::Baselines => false,
            Self::ReadsHidden => run.baseline().is_some_and(|baseline| baseline.reads_hidden),
            Self::OwnPickle => run.dataset().is_some_and(is_path),
            Self::Experts => match run.dataset().and_then(known::find) {
                Some(corpus) => corpus.judges == JudgmentSource::Experts,
                None => Self::OwnPickle.includes(run),
            },
            Self::Lora => run.lora_r().is_some_and(|rank| rank > 0),
            Self::Cover => run.method() == Some(Method::Cover),
            Self::GatedCover => Self::Cover.includes(run) && run.gate() != Some(false),
            Self::LearnedGate => run.method() == Some(Method::LearnedGate),
            Self::EitherGate => Self::GatedCover.includes(run) || Self::LearnedGate.includes(run),
            Self::Robust => run.mode() == Some(Mode::Robust),
            Self::Steering => run.mode() == Some(Mode::Steering),
            Self::FixedSteering => {
                Self::Steering.includes(run) && run.steering() == Some(SteeringKind::Fixed)
            }
            Self::Diagnosable => {
                matches!(run.method(), Some(Method::Cover | Method::LlmFusion))
                    && !Self::Steering.includes(run)
            }
            Self::Clips => run.mrbench_h() != Some(BenchmarkFile::Disabled),
            Self::Permanent => run.has_permanent_missingness(),
        }
    }

    /// The set in words, for messages and the JSON Schema. `None` if it has no fixed members.
    pub(super) fn describe(self) -> Option<&'static str> {
        Some(match self {
            Self::All => "every run",
            Self::LanguageModel => "`cover`, `llm_fusion`, `learned_gate`",
            Self::Baselines => return None,
            Self::ReadsHidden => {
                "the baselines that are published with hidden features in training"
            }
            Self::OwnPickle => "runs whose `dataset` is a path; a named corpus has its own",
            Self::Experts => "runs on a corpus without human unimodal labels",
            Self::Lora => "runs with `lora_r` above 0",
            Self::Cover => "`cover`",
            Self::GatedCover => {
                "`cover` with its gate on; `tau_test` is the threshold at test time"
            }
            Self::LearnedGate => "`learned_gate`",
            Self::EitherGate => "`learned_gate`, and `cover` with its gate on",
            Self::Robust => "runs with `mode = \"robust\"`",
            Self::Steering => "runs with `mode = \"steering\"`",
            Self::FixedSteering => "runs with `mode = \"steering\"`, unless it is calibrated",
            Self::Diagnosable => "`cover` and `llm_fusion`, unless they are steered",
            Self::Clips => "no run if it is false, so leave it out",
            Self::Permanent => "runs under permanent missingness",
        })
    }
}
