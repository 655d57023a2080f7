//! The defaults, checks and training job of a baseline's run.

use sweeps::{Diagnostic, JobSpec, Params, Resources, Value};

use super::filled;
use crate::baselines::{Baseline, HiddenFeatures};
use crate::parameters::{RunParams, Stage};
use crate::settings::{Mode, stage, with_trainer_version};

/// The parameters that replace `epochs` in a baseline of two stages.
const STAGE_EPOCHS: [&str; 2] = ["stage1_epochs", "stage2_epochs"];
/// An allowance for CUDA's context and cuBLAS's workspace, which the emulated GPU does not have.
const CONTEXT_MIB: f64 = 768.0;
/// A training that is expected to need more memory than this gets a whole GPU.
const MAX_SHARING_MIB: f64 = 8192.0;
/// The number of frames at which each baseline's `gpu_mib` was measured.
const MEASURED_FRAMES: f64 = 50.0;
/// The estimated duration of a training step on a GPU.
const STEP_SECONDS: f64 = 0.1;
/// The estimated number of epochs before a training stops early.
const EARLY_STOP_EPOCHS: f64 = 40.0;

impl Baseline {
    /// Adds the baseline's presets for the parameters that `params` lacks. Under permanent
    /// missingness, `hidden_features` is forced to `never`.
    pub(crate) fn fill_defaults(&self, params: &mut Params) {
        let dataset = RunParams(params).dataset().unwrap_or("mosi");
        for (key, mut default) in self.preset(dataset) {
            if STAGE_EPOCHS.contains(&&*key)
                && let Some(epochs) = params.get("epochs")
            {
                default = epochs.clone();
            }
            params.entry(key).or_insert(default);
        }
        let run = RunParams(params);
        let hidden_features = if run.has_permanent_missingness() {
            HiddenFeatures::Never
        } else {
            run.hidden_features().unwrap_or(HiddenFeatures::Targets)
        };
        params.insert("hidden_features".into(), hidden_features.name().into());
    }

    /// Rejects a mode or sizes that the baseline does not support.
    pub(super) fn check_run(&self, run: RunParams) -> Result<(), Diagnostic> {
        let mode = filled(run.mode());
        if mode != Mode::Accuracy {
            let message = format!(
                "{} has no {} mode, which needs the views of a language model",
                self.title,
                mode.name()
            );
            return Err(Diagnostic::new(message)
                .hint("leave `mode` out")
                .about(&["mode", "method"]));
        }
        (self.check)(run.0, filled(run.frames()))
            .map_err(|error| Diagnostic::from_error(error.context(self.title)).about(&["method"]))
    }

    /// Rejects a training whose epochs would end before their first update.
    pub(super) fn check_samples(&self, run: RunParams, samples: usize) -> Result<(), Diagnostic> {
        let Some(accumulate) = run.0.get("accumulate").and_then(Value::as_f64) else {
            return Ok(());
        };
        let batches = samples.div_ceil(filled(run.batch()));
        if batches >= accumulate as usize || self.updates_each_batch {
            return Ok(());
        }
        let message = format!(
            "an update of {} takes {accumulate} batches, and the {samples} training samples make {batches}",
            self.title
        );
        Err(Diagnostic::new(message)
            .hint("lower `batch` or `accumulate`")
            .about(&["accumulate", "batch", "dataset"]))
    }

    /// The bytes to reserve on a shared GPU: the peak on MOSEI, scaled up for a larger batch or
    /// more frames, with a margin. A training that needs more is retried with a whole GPU.
    fn gpu_memory(&self, run: RunParams) -> Option<u64> {
        let measured_batch = filled(RunParams(&self.preset("mosei")).batch());
        let batch_ratio = filled(run.batch()) as f64 / measured_batch as f64;
        let frame_ratio = filled(run.frames()) as f64 / MEASURED_FRAMES;
        // Attention grows with the square of the frames.
        let scale = batch_ratio.max(1.0) * frame_ratio.max(1.0).powi(2);
        let mib = 1.25 * scale * self.gpu_mib as f64 + CONTEXT_MIB;
        (mib <= MAX_SHARING_MIB).then_some((mib as u64) << 20)
    }

    /// The baseline's `train` job on `samples` training samples. The caller adds its `needs`.
    pub(super) fn train_job(&self, run: RunParams, samples: f64) -> JobSpec {
        let mut params = run.of_stage(Stage::Train);
        if !self.has("epochs") {
            params.remove("epochs");
        }
        let max_epochs = if self.has("early_stop") {
            EARLY_STOP_EPOCHS
        } else {
            f64::INFINITY
        };
        let epochs: f64 = STAGE_EPOCHS
            .into_iter()
            .chain(["epochs"])
            .filter_map(|key| params.get(key)?.as_f64())
            .map(|epochs| epochs.min(max_epochs))
            .sum();
        JobSpec {
            stage: stage::TRAIN.into(),
            version: with_trainer_version(self.version),
            cost: STEP_SECONDS * epochs * samples / filled(run.batch()) as f64,
            params,
            gpu: true,
            resources: Resources {
                gpus: self.prefers_cpu.then_some(0),
                gpu_memory: self.gpu_memory(run),
                ..Resources::default()
            },
            ..JobSpec::default()
        }
    }
}
