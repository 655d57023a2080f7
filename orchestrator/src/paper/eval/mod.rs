//! `orch eval`: the authors' result files, from a run folder in their layout.

mod inputs;
mod overrides;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cover_protocol::RunConfig;
use cover_protocol::corpus::Corpus;
use cover_protocol::evaluate::Scorer;
use cover_protocol::mrbench_h::{Answer, Item};
use cover_protocol::pattern::Key;
use cover_protocol::settings::Steering;
use cover_protocol::{RUN_WEIGHTS, run_folder};
use nn::tensor_file;
use nn::training::Callbacks;
use store::Store;

use super::predict::{Model, Trained};
use super::stages;
use crate::exit::{refusal, refuse};
use crate::output::{emit, emit_json, say};
use crate::settings::{Flags, Folders, Settings};
use crate::worker::Device;
use inputs::Inputs;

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
    diagnose: Option<Key>,
    /// Print JSONL predictions for the MR-Bench-H items of the run's corpus; --steering is then calibrated
    #[arg(long, value_name = "ITEMS", conflicts_with = "diagnose")]
    mrbench_h: Option<PathBuf>,
    /// Override config.json, such as llm_path=FOLDER or data_dir=FOLDER
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The result is JSON in any case
    #[arg(long, hide = true, value_parser = ["json"])]
    format: Option<String>,
}

fn with_weights(model: Model, run_dir: &Path, corpus: Corpus) -> Result<Trained> {
    let [torch, ours] = RUN_WEIGHTS.map(|name| run_dir.join(name));
    let (path, named) = if ours.exists() && !torch.exists() {
        (&ours, tensor_file::read(&ours)?.0)
    } else {
        (&torch, tensor_file::read_torch(&torch)?)
    };
    model
        .with(named, corpus)
        .with_context(|| format!("{} does not fit config.json and the corpus", path.display()))
}

impl Args {
    /// The flags as overrides of `config.json`.
    fn overrides(&self) -> Vec<String> {
        let calibrated = self.steering && self.mrbench_h.is_some();
        let calibrated = calibrated.then(|| "steering=calibrated".to_owned());
        let tau = self.tau_test.iter().map(|tau| format!("tau_test={tau}"));
        calibrated
            .into_iter()
            .chain(self.set.iter().cloned())
            .chain(tau)
            .collect()
    }
}

fn load(inputs: &Inputs, device: Device, run_dir: &Path, scratch: &Path) -> Result<Trained> {
    let corpus = inputs.corpus(scratch)?;
    let model = Model::new(device, &inputs.config.params, &corpus, || inputs.backbone())?;
    with_weights(model, run_dir, corpus)
}

fn print_clips(
    trained: &Trained,
    config: &RunConfig,
    items: &Path,
    steering: Option<Steering>,
) -> Result<()> {
    let predict = || trained.clips(Item::read_all(items)?, steering, &Callbacks::NONE);
    let clips = predict().map_err(refusal)?;
    let (method, seed) = (&config.method, config.seed);
    let mut answers = clips.answers(method, seed, None)?;
    if let (Some(tau), None) = (config.evaluation.tau_test, steering) {
        answers.extend(clips.answers(method, seed, Some(tau))?);
    }
    if answers.is_empty() {
        refuse!(
            "no item of {} is from `{}`",
            items.display(),
            trained.corpus.name()
        );
    }
    Ok(emit(Answer::lines(&answers)?)?)
}

pub fn run(args: &Args, folders: &Folders) -> Result<()> {
    let settings = &Settings::load(&[], &Flags::default())?;
    let data = &super::data_folder(settings, folders);
    let device = stages::best_device();
    let scratch = tempfile::tempdir()?;
    let run_dir = run_folder(&args.run_dir, &mut say).map_err(refusal)?;
    let config = RunConfig::read(
        &run_dir,
        &args.overrides(),
        stages::defaults_to_f32(device)?,
    )
    .map_err(refusal)?;
    overrides::check(args, &config).map_err(refusal)?;
    let inputs = Inputs {
        config: &config,
        data,
        // An evaluation needs no store, so one that cannot be opened is no obstacle.
        store: Store::open(&folders.store).ok(),
    };
    let trained = load(&inputs, device, &run_dir, scratch.path()).map_err(refusal)?;
    let (corpus, callbacks) = (&trained.corpus, &Callbacks::NONE);
    let steering = args
        .steering
        .then(|| trained.steering(config.steering, callbacks));
    let steering = steering.transpose().map_err(refusal)?;
    if let Some(items) = &args.mrbench_h {
        return print_clips(&trained, &config, items, steering);
    }
    let cases = inputs.cases(corpus).map_err(refusal)?;
    if let Some(pattern) = args.diagnose {
        let Some(cases) = cases else {
            refuse!(
                "a diagnosis needs the test split's annotations\n(hint: use --set mrbench_dir=DIR)"
            );
        };
        let diagnosis = trained.diagnose(pattern, &cases, callbacks);
        return Ok(emit_json(&diagnosis.map_err(refusal)?)?);
    }
    let predictions = trained.predict(corpus.test(), steering, callbacks)?;
    let scorer = Scorer {
        cases: cases.as_deref(),
        ..Scorer::new(corpus.label_range(), corpus.test().labels())
    };
    Ok(emit_json(&match steering {
        Some(steering) => scorer.steering_results(&predictions, steering)?,
        None => scorer.results(
            &predictions,
            config.evaluation.tau_test,
            Some(config.evaluation.rate_streams),
        )?,
    })?)
}
