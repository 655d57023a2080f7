//! `orch eval`: the authors' result files, from a run folder in their layout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use protocol::annotations::{self, Case};
use protocol::corpus::known::{self, Known};
use protocol::corpus::{Corpus, LabelRange, SplitName};
use protocol::evaluate::Scorer;
use protocol::hub::{Hub, RUN_WEIGHTS, RunName};
use protocol::mrbench_h::{Answer, Item};
use protocol::pattern::Key;
use protocol::settings::{CUSTOM, CorpusSource, DEMO, Prepare, Steering};
use protocol::{DataFolder, RunConfig, backbone_folder, demo, prepare};
use serde_json::json;
use trainer::tensor_file;
use trainer::training::Watcher;

use super::predict::{Model, Trained};
use super::stages;
use crate::exit::{refusal, refuse};
use crate::output::{emit, emit_json, say};
use crate::settings::{Flags, Folders, Settings};
use crate::worker::Device;

/// The authors' T, for a corpus that has no processed file to say it.
const FRAMES: usize = 50;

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

/// The file of one of the paper's corpora: the one that the run names, or else the data folder's.
fn corpus_file(known: &Known, config: &RunConfig, data: &DataFolder) -> Result<PathBuf> {
    let named = config.data_dir.join(format!("{}.pt", known.name));
    let others = data
        .places(known)
        .map_err(|fault| anyhow::anyhow!(fault.message))?;
    for file in config.corpus_file.iter().chain([&named]).chain(&others) {
        let fits = match config.frames {
            _ if !file.exists() => false,
            Some(frames) if CorpusSource::of(file) == CorpusSource::Processed => {
                prepare::processed_frames(file)? == frames
            }
            _ => true,
        };
        if fits {
            return Ok(file.clone());
        }
    }
    bail!(
        "{}{} is neither at {} nor in {}\n(hint: use --data DIR or --set data_dir=DIR; get it from {})",
        known.title,
        config
            .frames
            .map(|frames| format!(" with {frames} frames"))
            .unwrap_or_default(),
        named.display(),
        data.root.display(),
        known.source
    )
}

/// Prepares the run's corpus in the folder `scratch`.
fn corpus(config: &RunConfig, data: &DataFolder, scratch: &Path) -> Result<Corpus> {
    let ends = |range: LabelRange| [range.lo, range.hi];
    let (dataset, label_range, file) = match (
        known::find(&config.dataset),
        config.params.get("label_range"),
    ) {
        (Some(known), _) => (
            known.name,
            ends(known.label_range),
            Some(corpus_file(known, config, data)?),
        ),
        (None, _) if config.dataset == DEMO => (DEMO, ends(demo::LABEL_RANGE), None),
        (None, Some(range)) => (
            CUSTOM,
            serde_json::from_value(json!(range))?,
            Some(config.dataset.clone().into()),
        ),
        (None, None) => bail!(
            "`{}` is neither one of the paper's corpora nor the absolute path of a pickle with a `label_range`",
            config.dataset
        ),
    };
    let source = file.as_deref().map_or(CorpusSource::Demo, CorpusSource::of);
    let frames = match (config.frames, source, &file) {
        (Some(frames), ..) => frames,
        (None, CorpusSource::Processed, Some(file)) => prepare::processed_frames(file)?,
        (None, ..) => FRAMES,
    };
    let (out, dataset) = (scratch.join(stages::CORPUS), dataset.into());
    prepare::run(
        &Prepare {
            dataset,
            source,
            frames,
            label_range,
        },
        file.as_deref(),
        &out,
    )?;
    Corpus::open(&out)
}

/// The test split's cases, if the run's folder of annotations or the data folder's has them.
fn cases(config: &RunConfig, data: &DataFolder, corpus: &Corpus) -> Result<Option<Vec<Case>>> {
    let folders = [config.mrbench_dir.clone(), data.annotations()];
    let folder = folders
        .iter()
        .find(|folder| annotations::file(folder, corpus.name(), SplitName::Test).exists());
    if folder.is_none() {
        say(&format!(
            "{} has no test annotations of {}, so MR-Bench-A is left out",
            folders[0].display(),
            corpus.name()
        ));
    }
    folder
        .map(|folder| annotations::cases(folder, corpus, corpus.test()))
        .transpose()
}

/// The folder itself or, if there is none and it reads like one, that of a run on the hub.
fn run_folder(name: &Path) -> Result<PathBuf> {
    let is_local = name
        .iter()
        .next()
        .is_some_and(|first| Path::new(first).exists());
    match name.to_str().and_then(RunName::parse).filter(|_| !is_local) {
        Some(run) => Hub::from_env().fetch_run(&run, &mut say).with_context(|| {
            format!(
                "there is no folder `{}`, and no such run can be had from the hub",
                name.display()
            )
        }),
        None => Ok(name.into()),
    }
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

fn load(
    args: &Args,
    device: Device,
    data: &DataFolder,
    scratch: &Path,
) -> Result<(RunConfig, Trained)> {
    let run_dir = run_folder(&args.run_dir)?;
    let config = RunConfig::read(
        &run_dir,
        &args.overrides(),
        stages::defaults_to_f32(device)?,
    )?;
    let corpus = corpus(&config, data, scratch)?;
    let folder = || {
        backbone_folder(&config.training()?.backbone, &mut say)
            .context("cannot get the backbone (another can be named with --set llm_path=FOLDER)")
    };
    let model = Model::new(device, &config.params, &corpus, folder)?;
    Ok((config, with_weights(model, &run_dir, corpus)?))
}

/// Nothing interrupts an evaluation but a signal, which ends the process.
fn whole<T>(result: Result<Option<T>>) -> Result<T> {
    result?.context("it was interrupted")
}

fn print_clips(
    trained: &Trained,
    config: &RunConfig,
    items: &Path,
    steering: Option<Steering>,
) -> Result<()> {
    let predict = || whole(trained.clips(Item::read_all(items)?, steering, &Watcher::NONE));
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
    let data = &Settings::load(&[], &Flags::default())?.data_folder(folders);
    let device = stages::best_device();
    let scratch = tempfile::tempdir()?;
    let (config, trained) = load(args, device, data, scratch.path()).map_err(refusal)?;
    let (corpus, watcher) = (&trained.corpus, &Watcher::NONE);
    let steering = args
        .steering
        .then(|| whole(trained.steering(config.steering, watcher)));
    let steering = steering.transpose().map_err(refusal)?;
    if let Some(items) = &args.mrbench_h {
        return print_clips(&trained, &config, items, steering);
    }
    let cases = cases(&config, data, corpus).map_err(refusal)?;
    if let Some(pattern) = args.diagnose {
        let Some(cases) = cases else {
            refuse!(
                "a diagnosis needs the test split's annotations\n(hint: use --set mrbench_dir=DIR)"
            );
        };
        let diagnosis = whole(trained.diagnose(pattern, &cases, watcher));
        return Ok(emit_json(&diagnosis.map_err(refusal)?)?);
    }
    let predictions = whole(trained.predict(corpus.test(), steering, watcher))?;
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
