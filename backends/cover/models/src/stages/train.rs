//! The `train` stage, for fusion models and baselines.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cover_protocol::annotations::{self, CaseType};
use cover_protocol::corpus::Corpus;
use cover_protocol::outputs::{BEST_WEIGHTS, HISTORY, PREDICTIONS};
use cover_protocol::settings::{TrainSettings, UnimodalLabels, input, stage};
use engine::worker::StageContext;
use formats::files;
use nn::training::Callbacks;
use nn::{Module, OutOfMemory, tensor_file};
use sweeps::from_params;

use super::open_corpus;
use crate::fusion::Data;
use crate::{Trained, cuda, network};

/// The file in the checkpoint folder that holds the state of a training.
const CHECKPOINT: &str = "training.safetensors";
/// The file in the checkpoint folder that holds the memory margin: the bytes of free GPU memory that
/// the next attempt leaves unused, because earlier attempts ran out of memory.
const MEMORY_MARGIN: &str = "withheld-bytes";
/// The bytes that each out-of-memory error adds to the memory margin.
const MEMORY_MARGIN_STEP: u64 = 2 << 30;

/// Trains the job's model, continuing from its checkpoint if there is one.
pub fn run(context: &StageContext, callbacks: &Callbacks) -> Result<()> {
    if network::is_baseline(&context.job.params) {
        train_baseline(context, callbacks)
    } else {
        train_fusion(context, callbacks)
    }
}

/// Trains a baseline, and saves it in the job's output folder.
fn train_baseline(context: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let corpus = open_corpus(context)?;
    let model = network::new_baseline(context.device, &context.job.params, &corpus)?;
    let trained = model
        .train(&corpus, &context.checkpoints.join(CHECKPOINT), callbacks)
        .map_err(cuda::recognise_out_of_memory)?;
    save(&model, &trained, &context.out)
}

/// Trains and saves a fusion model. If memory runs out, the next attempt leaves more of it free.
fn train_fusion(context: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let settings: TrainSettings = from_params(&context.job.params)?;
    let corpus = open_corpus(context)?;
    let data = training_data(context, &settings, &corpus)?;
    let backbone_folder = || context.input(input::BACKBONE);
    let mut model = network::new_fusion(context.device, &settings, &corpus, backbone_folder)?;

    let margin_file = context.checkpoints.join(MEMORY_MARGIN);
    let mut margin: u64 = 0;
    if margin_file.try_exists()? {
        margin = fs::read_to_string(&margin_file)?.parse()?;
    }
    model.fit_to_memory(model.backend.free_memory().saturating_sub(margin));
    if model.recomputed_layers > 0 {
        eprintln!(
            "{} of {} layers are recomputed to fit the memory",
            model.recomputed_layers, model.decoder.config.layers
        );
    }

    let trained = model
        .train(&data, &context.checkpoints.join(CHECKPOINT), callbacks)
        .map_err(cuda::recognise_out_of_memory);
    if let Err(error) = &trained
        && error.is::<OutOfMemory>()
    {
        files::write(
            &margin_file,
            (margin + MEMORY_MARGIN_STEP).to_string().as_bytes(),
        )?;
        eprintln!("the next attempt will recompute more layers, if there are any left");
    }
    save(&model, &trained?, &context.out)
}

/// The corpus, with the unimodal labels and conflict flags that the settings' losses need.
fn training_data<'a>(
    context: &StageContext,
    settings: &TrainSettings,
    corpus: &'a Corpus,
) -> Result<Data<'a>> {
    let annotations_folder = || context.dependency(stage::ANNOTATE).map(|job| &job.folder);
    let split = corpus.train();
    let unimodal = match settings.unimodal_labels {
        None => None,
        Some(UnimodalLabels::Human) => {
            let labels = split.unimodal_labels();
            Some(labels.context("the corpus has no unimodal labels")?.clone())
        }
        Some(UnimodalLabels::Annotations) => Some(annotations::judgments(
            annotations_folder()?,
            corpus,
            split,
        )?),
    };
    let mut conflicts = None;
    if settings.conflict_weight != 1.0 {
        let cases = annotations::cases(annotations_folder()?, corpus, split)?;
        let flags = cases
            .iter()
            .map(|case| case.case_type == CaseType::Conflict);
        conflicts = Some(flags.collect());
    }
    Ok(Data {
        corpus,
        unimodal,
        conflicts,
    })
}

/// Writes a finished training's best weights, history and predictions into the folder `out`.
fn save(model: &impl Module, trained: &Trained, out: &Path) -> Result<()> {
    let weights = model.state_dict(&trained.best)?;
    tensor_file::write(&out.join(BEST_WEIGHTS), &weights, None)?;
    files::write(&out.join(HISTORY), &serde_json::to_vec(&trained.history)?)?;
    trained.table.save(&out.join(PREDICTIONS))
}
