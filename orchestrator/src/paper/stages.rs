//! What a worker does for each stage of the paper's workload.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use cover_protocol::annotations::{self, CaseType};
use cover_protocol::corpus::Corpus;
use cover_protocol::settings::{Annotate, DEMO, Precision, Training, UnimodalLabels, input, stage};
use formats::files;
use sweeps::{Params, Value, from_params};

use cover_models::baselines::Model;
use cover_models::fusion::{Data, Fusion};
use cover_models::{Trained, backbone, expert};
use nn::OutOfMemory;
use nn::parameters::StateDict;
use nn::self_test::DecoderShape;
use nn::training::{Callbacks, Interrupted};
use nn::{Backend, Module, tensor_file};

use crate::output::say;
use crate::worker::{Device, StageContext, StageOutcome};
use crate::{cuda, machine};

/// The prepared corpus, in the output of `prepare`.
pub const CORPUS: &str = "corpus.safetensors";
/// The prediction table, in the output of `train` and of `predict`.
pub const PREDICTIONS: &str = "predictions.safetensors";
/// The weights of the best epoch under the authors' names, in the output of `train`.
pub const BEST: &str = "best.safetensors";
/// Each epoch's losses and validation, in the output of `train`.
pub const HISTORY: &str = "history.json";
/// A training's state, among the job's checkpoints.
const CHECKPOINT: &str = "training.safetensors";

/// Among them too: the memory that the next attempt must do without.
const SHORTAGE: &str = "withheld-bytes";
/// What each attempt that runs out of memory adds to that.
const MEMORY_STEP: u64 = 2 << 30;

/// Runs one job.
pub fn run(job: &StageContext) -> Result<StageOutcome> {
    let callbacks = Callbacks {
        interrupt: job.stop_requested(),
        report: &|done, total, values| job.progress.update(done, total, values),
        history: Some(&job.checkpoints.join(HISTORY)),
    };
    let result = match &*job.job.stage {
        stage::PREPARE => prepare(job),
        stage::HIDE => hide(job),
        stage::ANNOTATE => annotate(job, &callbacks),
        stage::TRAIN => train(job, &callbacks),
        stage::PREDICT => super::predict::run(job, &callbacks),
        other => bail!("this release has no stage `{other}`"),
    };
    match result {
        Ok(()) => Ok(StageOutcome::Finished),
        Err(error) if error.is::<Interrupted>() => Ok(StageOutcome::Interrupted),
        Err(error) => Err(error),
    }
}

fn prepare(job: &StageContext) -> Result<()> {
    let source = job.input(input::CORPUS).ok();
    cover_protocol::prepare::run(
        &from_params(&job.job.params)?,
        source,
        &job.out.join(CORPUS),
    )
}

fn hide(job: &StageContext) -> Result<()> {
    let settings = from_params(&job.job.params)?;
    cover_protocol::corpus::hide(&corpus(job)?, settings, &job.out.join(CORPUS))
}

pub(super) fn corpus(job: &StageContext) -> Result<Corpus> {
    Corpus::open(&job.dependency(stage::PREPARE)?.folder.join(CORPUS))
}

fn annotate(job: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let corpus = corpus(job)?;
    match from_params(&job.job.params)? {
        Annotate::Human => annotations::from_human_labels(&corpus, &job.out),
        Annotate::Supplied { .. } => {
            annotations::from_supplied(&corpus, job.input(input::ANNOTATIONS)?, &job.out)
        }
        Annotate::Experts {
            expert_epochs,
            expert_seeds,
        } => {
            let judgments = expert::judge(
                &corpus,
                expert_epochs,
                expert_seeds,
                spare_cores(job),
                &job.checkpoints,
                callbacks,
            )?;
            match corpus.train().keys() {
                Some(_) => annotations::training_judgments(&corpus, &judgments[0], &job.out),
                None => annotations::from_experts(&corpus, &judgments, &job.out),
            }
        }
    }
}

/// The cores beyond a job's share, which was fixed when it started. Trainings wait for the experts,
/// who so take what falls idle, unless Slurm has given the other cores to someone else.
fn spare_cores(job: &StageContext) -> usize {
    match std::env::var_os("SLURM_JOB_ID") {
        Some(_) => 0,
        None => machine::cores().saturating_sub(job.threads),
    }
}

/// The model of a training for a corpus. `folder` is asked for unless the backbone is the demo's.
pub(super) fn model<P: AsRef<Path>>(
    device: Device,
    settings: &Training,
    corpus: &Corpus,
    folder: impl FnOnce() -> Result<P> + Send,
) -> Result<Fusion> {
    // A card takes about as long to start as a tokenizer to load.
    let (backend, backbone) = std::thread::scope(|scope| {
        let backbone = scope.spawn(|| {
            if settings.backbone == DEMO {
                Ok(backbone::demo())
            } else {
                backbone::open(folder()?.as_ref())
            }
        });
        (
            backend(device, settings.precision),
            backbone
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        )
    });
    let backend = backend?;
    let backbone = backbone?;
    if device == Device::Gpu {
        let decoder = DecoderShape::new(&backbone.config, settings.lora_r);
        cuda::self_test::ensure_passed(&backend, Some(decoder))?;
    }
    Fusion::new(&backend, backbone, settings, corpus.frames(), corpus.dims())
}

/// A GPU if the trainer can use one. A build that could have says why it does not. This may restart
/// the process: see [`cuda::activate`].
pub(super) fn best_device() -> Device {
    let Err(error) = cuda::activate() else {
        return Device::Gpu;
    };
    if cfg!(feature = "cuda") {
        say(&format!("using the CPU: {error:#}\n"));
    }
    Device::Cpu
}

/// Whether the default precision is f32, as it is on the CPU and on a GPU without bf16.
pub(super) fn defaults_to_f32(device: Device) -> Result<bool> {
    Ok(device == Device::Cpu || cuda::check_bf16(cuda::activate()?.capability).is_err())
}

pub(super) fn backend(device: Device, precision: Precision) -> Result<Backend> {
    match device {
        Device::Gpu => {
            let capability = cuda::activate()?.capability;
            if precision == Precision::Bf16 {
                cuda::check_bf16(capability)?;
            }
            cuda_toolkit::load_cublas()?;
            cover_models::cuda_backend(precision)
        }
        Device::Cpu => {
            ensure!(
                precision == Precision::F32,
                "the CPU runs f32 only, not bf16"
            );
            Ok(Backend::cpu())
        }
    }
}

fn train(job: &StageContext, callbacks: &Callbacks) -> Result<()> {
    if is_baseline(&job.job.params) {
        return train_baseline(job, callbacks);
    }
    let (settings, corpus): (Training, _) = (from_params(&job.job.params)?, corpus(job)?);
    let annotated = || job.dependency(stage::ANNOTATE).map(|need| &need.folder);
    let unimodal = match settings.unimodal_labels {
        None => None,
        Some(UnimodalLabels::Human) => Some(
            corpus
                .train()
                .unimodal_labels()
                .context("the corpus has no unimodal labels")?
                .clone(),
        ),
        Some(UnimodalLabels::Annotations) => Some(annotations::judgments(
            annotated()?,
            &corpus,
            corpus.train(),
        )?),
    };
    let cases = (settings.conflict_weight != 1.0)
        .then(|| annotations::cases(annotated()?, &corpus, corpus.train()))
        .transpose()?;
    let conflicts = cases.map(|cases| {
        cases
            .iter()
            .map(|case| case.case_type == CaseType::Conflict)
            .collect()
    });

    let mut model = model(job.device, &settings, &corpus, || {
        job.input(input::BACKBONE)
    })?;
    let shortage = job.checkpoints.join(SHORTAGE);
    let withheld = withheld_memory(&shortage)?;
    model.fit_to_memory(model.backend.free_memory().saturating_sub(withheld));
    if model.recomputed_layers > 0 {
        eprintln!(
            "{} of {} layers are recomputed to fit the memory",
            model.recomputed_layers, model.decoder.config.layers
        );
    }
    let data = Data {
        corpus: &corpus,
        unimodal,
        conflicts,
    };
    let trained = model.train(&data, &job.checkpoints.join(CHECKPOINT), callbacks);
    let trained = trained.map_err(cuda::recognise_out_of_memory);
    if trained
        .as_ref()
        .is_err_and(|error| error.is::<OutOfMemory>())
    {
        files::write(&shortage, (withheld + MEMORY_STEP).to_string().as_bytes())?;
        eprintln!("the next attempt will recompute more layers, if there are any left");
    }
    let trained = trained?;
    save(job, &model.state_dict(&trained.best)?, &trained)
}

/// The bytes that an attempt leaves out of its plan, because earlier ones ran out of memory.
fn withheld_memory(note: &Path) -> Result<u64> {
    Ok(match note.try_exists()? {
        true => std::fs::read_to_string(note)?.parse()?,
        false => 0,
    })
}

pub(super) fn is_baseline(params: &Params) -> bool {
    let method = params.get("method").and_then(Value::as_str);
    method.and_then(cover_protocol::baselines::find).is_some()
}

/// The baseline of a training's parameters, for a corpus.
pub(super) fn baseline(device: Device, params: &Params, corpus: &Corpus) -> Result<Model> {
    let backend = backend(device, Precision::F32)?;
    if device == Device::Gpu {
        cuda::self_test::ensure_passed(&backend, None)?;
    }
    Model::new(
        &backend,
        &serde_json::to_value(params)?,
        corpus.frames(),
        corpus.dims(),
        corpus.label_range().hi as f32,
    )
}

fn train_baseline(job: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let corpus = corpus(job)?;
    let model = baseline(job.device, &job.job.params, &corpus)?;
    let trained = model.train(&corpus, &job.checkpoints.join(CHECKPOINT), callbacks);
    let trained = trained.map_err(cuda::recognise_out_of_memory)?;
    save(job, &model.state_dict(&trained.best)?, &trained)
}

fn save(job: &StageContext, best: &StateDict, trained: &Trained) -> Result<()> {
    tensor_file::write(&job.out.join(BEST), best, None)?;
    formats::files::write(
        &job.out.join(HISTORY),
        &serde_json::to_vec(&trained.history)?,
    )?;
    trained.table.save(&job.out.join(PREDICTIONS))
}
