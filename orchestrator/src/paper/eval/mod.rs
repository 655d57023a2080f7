//! `orch eval`: evaluates a run folder in the authors' layout, and prints their result files.

mod inputs;
mod overrides;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cover_models::{Network, Predictor};
use cover_protocol::diagnosis::Diagnosis;
use cover_protocol::evaluate::Scorer;
use cover_protocol::modality::ModalityMask;
use cover_protocol::mrbench_h::{Answer, Item};
use cover_protocol::settings::Steering;
use cover_protocol::{RUN_WEIGHTS, SavedRunConfig};
use diagnostic::UsageError;
use engine::settings::{Flags, Folders, Settings};
use engine::worker::Device;
use nn::tensor_file;
use nn::training::Callbacks;
use store::Store;

use crate::output::{emit, emit_json, say};
use inputs::RunInputs;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder with config.json and best.pt (or best.safetensors), or one on the hub, such as
    /// Bluexxx/CoVeR/mosi/cover_s42
    run_dir: PathBuf,
    /// Add robust mode at this threshold, as in results_override.json
    #[arg(long, value_name = "TAU")]
    tau_test: Option<String>,
    /// Steer the activations, as in results_steering.json
    #[arg(long, conflicts_with = "tau_test")]
    steering: bool,
    /// Diagnose under this pattern, such as TAV, as in diagnosis_TAV.json
    #[arg(long, value_name = "PATTERN", conflicts_with_all = ["tau_test", "steering"])]
    diagnose: Option<ModalityMask>,
    /// Print JSONL predictions for the MR-Bench-H items of the run's corpus; --steering is then calibrated
    #[arg(long, value_name = "ITEMS", conflicts_with = "diagnose")]
    mrbench_h: Option<PathBuf>,
    /// Override config.json, such as llm_path=FOLDER or data_dir=FOLDER
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Args {
    /// The `KEY=VALUE` overrides of `config.json` that the flags stand for. A later one wins.
    fn overrides(&self) -> Vec<String> {
        let mut overrides = Vec::new();
        if self.steering && self.mrbench_h.is_some() {
            overrides.push("steering=calibrated".to_owned());
        }
        overrides.extend_from_slice(&self.set);
        if let Some(tau) = &self.tau_test {
            overrides.push(format!("tau_test={tau}"));
        }
        overrides
    }
}

/// Loads the run, and prints its results, its MR-Bench-H answers or its diagnosis.
pub fn run(args: &Args, folders: &Folders) -> Result<()> {
    let settings = Settings::load(&[], &Flags::default())?;
    // This may restart the process, so it comes before the temporary folder is created.
    let device = super::best_device();
    let scratch = tempfile::tempdir()?;
    let run = LoadedRun::load(args, &settings, folders, device, scratch.path())?;
    if let Some(items) = &args.mrbench_h {
        return Ok(emit(Answer::to_jsonl(&run.answers(items)?)?)?);
    }
    if let Some(pattern) = args.diagnose {
        return Ok(emit_json(&run.diagnose(pattern)?)?);
    }
    run.print_results()
}

/// A run folder's trained model, ready to be evaluated.
struct LoadedRun {
    inputs: RunInputs,
    predictor: Predictor,
    /// Set if `--steering` was given.
    steering: Option<Steering>,
}

impl LoadedRun {
    /// Reads the run folder, and prepares its corpus in the folder `scratch`.
    fn load(
        args: &Args,
        settings: &Settings,
        folders: &Folders,
        device: Device,
        scratch: &Path,
    ) -> Result<Self, UsageError> {
        let run_dir = cover_protocol::run_folder(&args.run_dir, &mut say)?;
        let defaults_to_f32 = cover_models::lacks_bf16(device)?;
        let config = SavedRunConfig::read(&run_dir, &args.overrides(), defaults_to_f32)?;
        overrides::check(args, &config)?;
        let inputs = RunInputs {
            config,
            data: super::data_folder(settings, folders),
            // An evaluation works without a store, so a store that cannot be opened is no error.
            store: Store::open(&folders.store).ok(),
        };
        let corpus = inputs.corpus(scratch)?;
        let network = Network::new(device, &inputs.config.params, &corpus, || inputs.backbone())?;

        let [torch_file, safetensors_file] = RUN_WEIGHTS.map(|name| run_dir.join(name));
        let (file, state_dict) = if safetensors_file.exists() && !torch_file.exists() {
            (&safetensors_file, tensor_file::read(&safetensors_file)?.0)
        } else {
            (&torch_file, tensor_file::read_torch(&torch_file)?)
        };
        let predictor = Predictor::new(network, state_dict, corpus).with_context(|| {
            format!("{} does not fit config.json and the corpus", file.display())
        })?;

        let mut steering = None;
        if args.steering {
            steering = Some(predictor.steering(inputs.config.steering, &Callbacks::NONE)?);
        }
        Ok(Self {
            inputs,
            predictor,
            steering,
        })
    }

    /// The answers to those MR-Bench-H items in the file `items` that come from the run's corpus.
    fn answers(&self, items: &Path) -> Result<Vec<Answer>, UsageError> {
        let config = &self.inputs.config;
        let clips = self.predictor.predict_clips(
            Item::read_all(items)?,
            self.steering,
            &Callbacks::NONE,
        )?;
        let mut answers = clips.answers(&config.method, config.seed, None)?;
        if config.evaluation.tau_test.is_some() && self.steering.is_none() {
            answers.extend(clips.answers(
                &config.method,
                config.seed,
                config.evaluation.tau_test,
            )?);
        }
        if answers.is_empty() {
            return Err(UsageError::new(format!(
                "no item of {} is from `{}`",
                items.display(),
                self.predictor.corpus.name()
            )));
        }
        Ok(answers)
    }

    /// Diagnoses the model under `pattern`, which needs the test split's annotations.
    fn diagnose(&self, pattern: ModalityMask) -> Result<Diagnosis, UsageError> {
        let Some(cases) = self.inputs.cases(&self.predictor.corpus)? else {
            return Err(
                UsageError::new("a diagnosis needs the test split's annotations")
                    .hint("use --set mrbench_dir=DIR"),
            );
        };
        Ok(self.predictor.diagnose(pattern, &cases, &Callbacks::NONE)?)
    }

    /// Scores the test split, and prints the authors' `results.json` or `results_steering.json`.
    fn print_results(&self) -> Result<()> {
        let corpus = &self.predictor.corpus;
        let cases = self.inputs.cases(corpus)?;
        let predictions = self
            .predictor
            .predict(corpus.test(), self.steering, &Callbacks::NONE)?;
        let scorer = Scorer {
            cases: cases.as_deref(),
            ..Scorer::new(corpus.label_range(), corpus.test().labels())
        };
        let evaluation = &self.inputs.config.evaluation;
        let results = match self.steering {
            Some(steering) => scorer.steering_results(&predictions, steering)?,
            None => scorer.results(
                &predictions,
                evaluation.tau_test,
                Some(evaluation.rate_streams),
            )?,
        };
        Ok(emit_json(&results)?)
    }
}
