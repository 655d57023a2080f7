//! What planning does differently for a baseline.

use sweeps::{Diagnostic, JobSpec, Params, Resources};

use super::parameters::{Stage, of_stage};
use super::{fault, number, text};
use crate::baselines::{self, Baseline};
use crate::settings::{stage, with_trainer_version};

const STAGE_EPOCHS: [&str; 2] = ["stage1_epochs", "stage2_epochs"];
/// An allowance for CUDA's context and cuBLAS's workspace, which the emulated GPU does not have.
const CONTEXT_MIB: f64 = 768.0;
/// A training that is expected to need more gets a card to itself.
const MAX_SHARING_MIB: f64 = 8192.0;
/// The frames at which each baseline's memory was counted.
const COUNTED_FRAMES: f64 = 50.0;
/// For estimating costs: a step's seconds on a GPU, and the epochs before an early stop.
const STEP_COST: f64 = 0.1;
const USUAL_EPOCHS: f64 = 40.0;

/// The run's method, if it is a baseline.
pub(super) fn of(params: &Params) -> Option<&'static Baseline> {
    baselines::find(text(params, "method"))
}

impl Baseline {
    pub(super) fn has(&self, key: &str) -> bool {
        self.parameters.iter().any(|own| own.name == key)
    }

    /// Adds its presets to `given`, before the defaults that all methods share.
    pub(super) fn fill(&self, given: &mut Params) {
        for (key, preset) in self.preset(text(given, "dataset")) {
            let epochs = given
                .get("epochs")
                .filter(|_| STAGE_EPOCHS.contains(&&*key));
            let value = epochs.cloned().unwrap_or(preset);
            given.entry(key).or_insert(value);
        }
        if matches!(text(given, "missing"), "" | "dynamic") {
            (given.entry("hidden_features".into())).or_insert("targets".into());
        } else {
            given.insert("hidden_features".into(), "never".into());
        }
    }

    pub(super) fn check_run(&self, params: &Params) -> Result<(), Diagnostic> {
        let mode = text(params, "mode");
        if mode != "accuracy" {
            let message = format!(
                "{} has no {mode} mode, which needs the views of a language model",
                self.title
            );
            return Err(Diagnostic::new(message)
                .hint("leave `mode` out")
                .about(&["mode", "method"]));
        }
        (self.check)(params, number(params, "frames") as usize)
            .map_err(|error| fault(error.context(self.title)).about(&["method"]))
    }

    /// Refuses a training whose epochs would end before their first update.
    pub(super) fn check_samples(&self, params: &Params, samples: usize) -> Result<(), Diagnostic> {
        let batches = samples.div_ceil(number(params, "batch") as usize);
        let needed = number(params, "accumulate") as usize;
        if batches >= needed || self.updates_each_batch {
            return Ok(());
        }
        let message = format!(
            "an update of {} takes {needed} batches, and the {samples} training samples make {batches}",
            self.title
        );
        Err(Diagnostic::new(message)
            .hint("lower `batch` or `accumulate`")
            .about(&["accumulate", "batch", "dataset"]))
    }

    /// The bytes to reserve on a shared card: the peak on MOSEI, scaled up for a larger batch or
    /// more frames, with a margin. A training that needs more is run again with a card to itself.
    fn gpu_memory(&self, params: &Params) -> Option<u64> {
        let batch_ratio = number(params, "batch") / number(&self.preset("mosei"), "batch");
        let frame_ratio = number(params, "frames") / COUNTED_FRAMES;
        // Attention grows with the square of the frames.
        let scale = batch_ratio.max(1.0) * frame_ratio.max(1.0).powi(2);
        let mib = 1.25 * scale * self.gpu_mib as f64 + CONTEXT_MIB;
        (mib <= MAX_SHARING_MIB).then_some((mib as u64) << 20)
    }

    /// Its training on `samples` samples, but for the jobs that it needs.
    pub(super) fn training(&self, params: &Params, samples: f64) -> JobSpec {
        let gpu_memory = self.gpu_memory(params);
        let mut params = of_stage(params, Stage::Train);
        if !self.has("epochs") {
            params.remove("epochs");
        }
        let most = if self.has("early_stop") {
            USUAL_EPOCHS
        } else {
            f64::INFINITY
        };
        let lengths = STAGE_EPOCHS.iter().chain(&["epochs"]);
        let epochs: f64 = lengths.map(|key| number(&params, key).min(most)).sum();
        JobSpec {
            stage: stage::TRAIN.into(),
            version: with_trainer_version(self.version),
            cost: STEP_COST * epochs * samples / number(&params, "batch"),
            params,
            gpu: true,
            resources: Resources {
                gpus: self.prefers_cpu.then_some(0),
                gpu_memory,
                ..Resources::default()
            },
            ..JobSpec::default()
        }
    }
}
