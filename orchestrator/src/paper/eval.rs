//! `orch eval`: the authors' result files, from a run folder in their layout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use protocol::annotations::{self, Case};
use protocol::corpus::{Corpus, SplitName, known};
use protocol::evaluate::Scorer;
use protocol::settings::{CorpusSource, Prepare};
use protocol::{DataFolder, RunConfig, backbone_folder, prepare};
use trainer::fusion::Fusion;
use trainer::parameters::Weights;
use trainer::training::Watcher;
use trainer::{Engine, tensor_file};

use super::stages;
use crate::exit::refusal;
use crate::output::{emit_json, say};
use crate::settings::{Flags, Folders, Settings};
use crate::worker::Device;

/// The authors' T, for a corpus that has no processed file to say it.
const FRAMES: usize = 50;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder with config.json and best.pt (or best.safetensors)
    run_dir: PathBuf,
    /// Add robust mode at this threshold, as in results_override.json
    #[arg(long, value_name = "TAU")]
    tau_test: Option<String>,
    /// Steer the activations, as in results_steering.json
    #[arg(long, conflicts_with = "tau_test")]
    steering: bool,
    /// Override config.json, such as llm_path=FOLDER or data_dir=FOLDER
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The result is JSON in any case
    #[arg(long, hide = true, value_parser = ["json"])]
    format: Option<String>,
}

/// The processed file that the run names, or else the corpus in the data folder.
fn corpus(config: &RunConfig, data: &DataFolder, scratch: &Path) -> Result<Corpus> {
    let known = known::find(&config.dataset)
        .with_context(|| format!("`{}` is not one of the paper's corpora", config.dataset))?;
    let named = config.data_dir.join(format!("{}.pt", known.name));
    let others = data
        .places(known)
        .map_err(|fault| anyhow::anyhow!(fault.message))?;
    let Some(file) = [&named]
        .into_iter()
        .chain(&others)
        .find(|path| path.exists())
    else {
        bail!(
            "{} is neither at {} nor in {}\n(hint: use --data DIR or --set data_dir=DIR; get it from {})",
            known.title,
            named.display(),
            data.root.display(),
            known.source
        );
    };
    let source = CorpusSource::of(file);
    let frames = match (config.frames, source) {
        (Some(frames), _) => frames,
        (None, CorpusSource::Processed) => prepare::processed_frames(file)?,
        (None, _) => FRAMES,
    };
    let label_range = [known.label_range.lo, known.label_range.hi];
    let out = scratch.join(stages::CORPUS);
    prepare::run(
        &Prepare {
            dataset: known.name.into(),
            source,
            frames,
            label_range,
        },
        Some(file),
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

fn weights(model: &Fusion, run_dir: &Path) -> Result<Weights> {
    let [torch, ours] = ["best.pt", "best.safetensors"].map(|name| run_dir.join(name));
    let (path, named) = if ours.exists() && !torch.exists() {
        (&ours, tensor_file::read(&ours)?.0)
    } else {
        (&torch, tensor_file::read_torch(&torch)?)
    };
    model
        .import(named)
        .with_context(|| format!("{} does not fit config.json and the corpus", path.display()))
}

pub fn run(args: &Args, folders: &Folders) -> Result<()> {
    let data = &Settings::load(&[], &Flags::default())?.data_folder(folders);
    let scratch = tempfile::tempdir()?;
    let load = || {
        let device = if Engine::check_cuda().is_ok() {
            Device::Gpu
        } else {
            Device::Cpu
        };
        let set: Vec<_> = args
            .set
            .iter()
            .cloned()
            .chain(args.tau_test.iter().map(|tau| format!("tau_test={tau}")))
            .collect();
        let config = RunConfig::read(&args.run_dir, &set, device == Device::Cpu)?;
        let corpus = corpus(&config, data, scratch.path())?;
        let folder = || {
            backbone_folder(&config.training.backbone, &mut say).context(
                "cannot get the backbone (another can be named with --set llm_path=FOLDER)",
            )
        };
        let model = stages::model(device, &config.training, &corpus, folder)?;
        anyhow::Ok((
            weights(&model, &args.run_dir)?,
            cases(&config, data, &corpus)?,
            model,
            corpus,
            config,
        ))
    };
    let (weights, cases, model, corpus, config) = load().map_err(refusal)?;

    let steering = args.steering.then_some(config.steering);
    let predictions = model
        .predict_split(&weights, corpus.test(), steering, &Watcher::NONE)?
        .context("it was interrupted")?;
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
