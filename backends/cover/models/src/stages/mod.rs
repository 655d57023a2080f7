//! The code that a worker process runs for each of the paper's stages.

mod predict;
mod train;

use anyhow::{Result, bail};
use cover_protocol::annotations;
use cover_protocol::corpus::{self, Corpus};
use cover_protocol::outputs::{CORPUS, HISTORY};
use cover_protocol::prepare;
use cover_protocol::settings::{AnnotateSettings, input, stage};
use engine::machine;
use engine::worker::{StageContext, StageOutcome};
use nn::training::{Callbacks, Interrupted};
use sweeps::from_params;

use crate::expert;

/// Runs one job, and writes its output to [`StageContext::out`].
pub fn run(context: &StageContext) -> Result<StageOutcome> {
    let callbacks = Callbacks {
        interrupt: context.stop_requested(),
        report: &|done, total, values| context.progress.update(done, total, values),
        history: Some(&context.checkpoints.join(HISTORY)),
    };
    let result = match &*context.job.stage {
        stage::PREPARE => prepare_corpus(context),
        stage::HIDE => hide_modalities(context),
        stage::ANNOTATE => annotate(context, &callbacks),
        stage::TRAIN => train::run(context, &callbacks),
        stage::PREDICT => predict::run(context, &callbacks),
        other => bail!("this release has no stage `{other}`"),
    };
    match result {
        Ok(()) => Ok(StageOutcome::Finished),
        Err(error) if error.is::<Interrupted>() => Ok(StageOutcome::Interrupted),
        Err(error) => Err(error),
    }
}

/// Opens the corpus that the job's `prepare` dependency has written.
fn open_corpus(context: &StageContext) -> Result<Corpus> {
    Corpus::open(&context.dependency(stage::PREPARE)?.folder.join(CORPUS))
}

fn prepare_corpus(context: &StageContext) -> Result<()> {
    let settings = from_params(&context.job.params)?;
    // The demo corpus is generated, and has no input file.
    let source = context.input(input::CORPUS).ok();
    prepare::run(&settings, source, &context.out.join(CORPUS))
}

fn hide_modalities(context: &StageContext) -> Result<()> {
    let settings = from_params(&context.job.params)?;
    corpus::hide(&open_corpus(context)?, settings, &context.out.join(CORPUS))
}

/// Runs the `annotate` stage, from human labels, a supplied file or newly trained experts.
fn annotate(context: &StageContext, callbacks: &Callbacks) -> Result<()> {
    let corpus = open_corpus(context)?;
    let out = &context.out;
    match from_params(&context.job.params)? {
        AnnotateSettings::Human => annotations::from_human_labels(&corpus, out),
        AnnotateSettings::Supplied { .. } => {
            annotations::from_supplied(&corpus, context.input(input::ANNOTATIONS)?, out)
        }
        AnnotateSettings::Experts {
            expert_epochs,
            expert_seeds,
        } => {
            let judgments = expert::judge(
                &corpus,
                expert_epochs,
                expert_seeds,
                spare_cores(context),
                &context.checkpoints,
                callbacks,
            )?;
            if corpus.train().masks().is_some() {
                annotations::training_judgments(&corpus, &judgments[0], out)
            } else {
                annotations::from_experts(&corpus, &judgments, out)
            }
        }
    }
}

/// The number of cores beyond the job's own threads that the experts may use when those cores are
/// idle, since every training waits for the experts. Under Slurm, the other cores are not ours.
fn spare_cores(context: &StageContext) -> usize {
    if std::env::var_os("SLURM_JOB_ID").is_some() {
        0
    } else {
        machine::cores().saturating_sub(context.threads)
    }
}
